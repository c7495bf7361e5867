"""Reads the highest logits that top_select.cl found."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import Program
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.abi import TOP_GUESS, TOP_SLOTS
from mobile_llm.runtime.executable import Candidates
from mobile_llm.runtime.runner import Runner

NOT_FINITE = 3e38  # how top_peaks.cl reports it


class NotFinite(DeviceError):
    """The device still answers, but not with numbers."""


def read_candidates(program: Program, runner: Runner, outputs: int) -> Iterator[Candidates | None]:
    """What top_select.cl found for each output; None where ties left it too many to list."""
    return (merged(program, pieces) for pieces in read_slots(program, runner, outputs))


def read_slots(program: Program, runner: Runner, outputs: int) -> NDArray[np.int32]:
    """[output][piece of the head][word]."""
    shape = outputs, len(program.logits), 2 * TOP_SLOTS
    return runner.read(program.candidates, 0, 4 * math.prod(shape)).view(np.int32).reshape(shape)


def merged(program: Program, pieces: NDArray[np.int32]) -> Candidates | None:
    """Each piece of the head gives all its logits above a bar of its own; the highest bar holds for all."""
    tokens, logits, bar, guess = [], [], -np.inf, int(pieces[0, TOP_GUESS])
    for pairs, (_, rows) in zip(pieces.reshape(-1, TOP_SLOTS, 2), program.logits, strict=False):
        count, values = int(pairs[0, 0]), pairs.view(np.float32)[:, 1]
        require_finite(float(values[0]))
        if not 0 < count < TOP_SLOTS - 1:
            return None
        tokens.append(pairs[1 : count + 1, 0])
        logits.append(values[1 : count + 1])
        if len(pieces) > 1 and count < rows:
            bar = max(bar, logits[-1].min())
    if len(pieces) == 1:
        return Candidates(tokens[0], logits[0], guess)
    kept = np.concatenate(logits) >= bar
    return Candidates(np.concatenate(tokens)[kept], np.concatenate(logits)[kept], guess)


def require_finite(highest: float) -> None:
    if not highest < np.float32(NOT_FINITE):
        raise NotFinite("its logits were not finite")
