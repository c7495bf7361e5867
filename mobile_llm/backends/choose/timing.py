"""Times paths against each other on the first layers of a stand-in, in a child process."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mobile_llm.backends import ops
from mobile_llm.backends.base import KVType
from mobile_llm.backends.choose import budget, marker, verdicts
from mobile_llm.backends.choose.paths import Path
from mobile_llm.backends.choose.stand_in import parcel, stand_in
from mobile_llm.backends.kernel_backend import KernelBackend
from mobile_llm.backends.ops import Op, Plan
from mobile_llm.device import child, ram
from mobile_llm.errors import DeviceError

SAMPLE_BYTES = 160 << 20  # of weights; several times a phone's caches
CONTEXT = 512
DECODED = 4  # tokens in a round
FEWEST_ROUNDS, HEAT_SECONDS = 3, 0.5
PROMPT_TOKENS, REPLY_TOKENS = 200, 200  # of a typical turn; earlier turns are in the cache


class Speed(NamedTuple):
    """Seconds a token for the whole model, from the best round."""

    prefill: float
    decode: float
    spread: float = 1.0  # the median round over the best

    @property
    def turn(self) -> float:
        return PROMPT_TOKENS * self.prefill + REPLY_TOKENS * self.decode


class Heat(NamedTuple):
    """Two paths timed in alternation, so that heat and other apps weigh on both alike."""

    path: Path
    speed: Speed
    holder: Speed


def race(
    holder: Path, rivals: list[Path], plan: Plan, kv: KVType, deadline: float, tick: Callable[[], None]
) -> Iterator[Heat]:
    """Each rival that runs against the holder; but for the first, none starts after the deadline (monotonic).

    With no rivals, the holder alone. The heats that were finished come before any ChildFailed.
    """
    heats: list[Heat] = []

    def hear(heat: Heat | None) -> None:
        heats.extend([heat] if heat else [])
        tick()

    paths, (sampled, share) = [holder, *rivals], sample(plan)
    limit = verdicts.KERNEL_SECONDS if all(path.on_gpu for path in paths) else verdicts.PROGRAM_SECONDS
    try:
        with marker.marked(max(paths, key=lambda path: path.on_gpu)):
            child.run(_race, paths, parcel(sampled), share, kv, deadline, limit=limit, on_report=hear)
    except child.ChildFailed:
        yield from heats
        raise
    yield from heats


def sample(plan: Plan) -> tuple[Plan, float]:
    """The first layers and as large a share of the head, and that share."""
    stream, op = set(), plan.hidden.inputs[0]
    while isinstance(op, ops.Add):
        stream.add(op)
        op = op.x
    sums = list(itertools.accumulate(budget.bytes_of(budget.matrices_of(op)) for op in plan.ops))
    wanted = sums[-1] * min(SAMPLE_BYTES, ram.available_bytes() // 4) / budget.bytes_of(budget.matrices(plan))
    ends = ((op, done) for op, done in zip(plan.ops, sums, strict=True) if op in stream and done >= wanted)
    last, done = next(ends, (None, sums[-1]))
    return stand_in(plan, max(1, plan.vocabulary * done // sums[-1]), last=last), done / sums[-1]


def _race(paths: list[Path], parcel: tuple[list[Op], Plan], share: float, kv: KVType, deadline: float) -> None:
    with contextlib.closing(_open(paths[0], parcel[1], kv)) as holder:
        if not paths[1:]:
            child.report(Heat(paths[0], *_alternate([holder], share) * 2))
        for path in paths[1:]:
            with contextlib.suppress(DeviceError), contextlib.closing(_open(path, parcel[1], kv)) as rival:
                child.report(Heat(path, *_alternate([rival, holder], share)))
            if time.monotonic() > deadline:
                return


def _open(path: Path, plan: Plan, kv: KVType) -> KernelBackend:
    program = path.lower(plan, CONTEXT, kv)
    for buffer in program.buffers:
        if buffer.role == "weights" and buffer.content:
            buffer.content = partial(_repeated, buffer.content, buffer.nbytes)
    return KernelBackend(program, path.runner(), path.variant, CONTEXT, path.info(""), lambda *_: child.report(None))


def _repeated(content: Callable[[], Iterable[np.ndarray]], nbytes: int) -> Iterator[np.ndarray]:
    """The first tiles over and over, which saves packing the rest."""
    first = next(iter(content())).reshape(-1).view(np.uint8)
    return (first[: nbytes - start] for start in range(0, nbytes, len(first)))


def _alternate(backends: list[KernelBackend], share: float) -> list[Speed]:
    """The first round, which pays for cold pages and a slow clock, is no threat to a best-of."""
    rounds: list[list[tuple[float, float]]] = []
    end = time.monotonic() + HEAT_SECONDS * len(backends)
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append([_round(backend) for backend in backends])
    speeds = []
    for own in zip(*rounds, strict=True):
        prefill, decode = zip(*own, strict=True)
        speeds.append(Speed(min(prefill) / share, min(decode) / share, statistics.median(decode) / min(decode)))
    return speeds


def _round(backend: KernelBackend) -> tuple[float, float]:
    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        backend.submit([0] * tokens, 1)
        backend.wait()
        return (time.perf_counter() - began) / tokens

    child.report(None)
    backend.rewind(0)
    return seconds(backend.chunk), statistics.median(seconds(1) for _ in range(DECODED))
