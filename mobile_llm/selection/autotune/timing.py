"""Times targets against each other on the first layers of a stand-in, in a child process."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.device import child, ram
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Graph, KVType, Op
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.selection import budget, crash_sentinel
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.synthetic import parcel, synthetic_model
from mobile_llm.selection.targets import Target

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
    """Two targets timed in alternation, so that heat and other apps weigh on both alike."""

    target: Target
    speed: Speed
    holder: Speed


def race(
    holder: Target, rivals: list[Target], graph: Graph, kv: KVType, deadline: float, tick: Callable[[], None]
) -> Iterator[Heat]:
    """Each rival that runs against the holder; but for the first, none starts after the deadline (monotonic).

    With no rivals, the holder alone. The heats that were finished come before any ChildFailed.
    """
    heats: list[Heat] = []

    def hear(heat: Heat | None) -> None:
        heats.extend([heat] if heat else [])
        tick()

    targets, (sampled, share) = [holder, *rivals], sample(graph)
    limit = verdicts.KERNEL_SECONDS if all(target.on_gpu for target in targets) else verdicts.PROGRAM_SECONDS
    try:
        with crash_sentinel.marked(max(targets, key=lambda target: target.on_gpu)):
            child.run(_race, targets, parcel(sampled), share, kv, deadline, limit=limit, on_report=hear)
    except child.ChildFailed:
        yield from heats
        raise
    yield from heats


def sample(graph: Graph) -> tuple[Graph, float]:
    """The first layers and as large a share of the head, and that share."""
    body, stream, op = graph.ops[:-1], set(), graph.outputs["hidden"].inputs[0]
    while op.residual:
        stream.add(op)
        op = op.residual
    sums = list(itertools.accumulate(budget.bytes_of(op.matrices) for op in body))
    wanted = sums[-1] * min(SAMPLE_BYTES, ram.available_bytes() // 4) / budget.bytes_of(graph.matrices)
    ends = ((op, done) for op, done in zip(body, sums, strict=True) if op in stream and done >= wanted)
    last, done = next(ends, (None, sums[-1]))
    return synthetic_model(graph, max(1, graph.vocabulary * done // sums[-1]), last=last), done / sums[-1]


def _race(targets: list[Target], parcel: tuple[list[Op], Graph], share: float, kv: KVType, deadline: float) -> None:
    with contextlib.closing(_open(targets[0], parcel[1], kv)) as holder:
        if not targets[1:]:
            child.report(Heat(targets[0], *_alternate([holder], share) * 2))
        for target in targets[1:]:
            with contextlib.suppress(DeviceError), contextlib.closing(_open(target, parcel[1], kv)) as rival:
                child.report(Heat(target, *_alternate([rival, holder], share)))
            if time.monotonic() > deadline:
                return


def _open(target: Target, graph: Graph, kv: KVType) -> KernelExecutable:
    program = target.compile(graph, CONTEXT, kv)
    for buffer in program.buffers:
        if buffer.role == "weights" and buffer.content:
            buffer.content = partial(_repeated, buffer.content, buffer.nbytes)
    return target.open().load(program, lambda *_: child.report(None))


def _repeated(content: Callable[[], Iterable[np.ndarray]], nbytes: int) -> Iterator[np.ndarray]:
    """The first tiles over and over, which saves packing the rest."""
    first = next(iter(content())).reshape(-1).view(np.uint8)
    return (first[: nbytes - start] for start in range(0, nbytes, len(first)))


def _alternate(executables: list[KernelExecutable], share: float) -> list[Speed]:
    """The first round, which pays for cold pages and a slow clock, is no threat to a best-of."""
    rounds: list[list[tuple[float, float]]] = []
    end = time.monotonic() + HEAT_SECONDS * len(executables)
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append([_round(executable) for executable in executables])
    speeds = []
    for own in zip(*rounds, strict=True):
        prefill, decode = zip(*own, strict=True)
        speeds.append(Speed(min(prefill) / share, min(decode) / share, statistics.median(decode) / min(decode)))
    return speeds


def _round(executable: KernelExecutable) -> tuple[float, float]:
    def seconds(tokens: int) -> float:
        began = time.perf_counter()
        executable.run(Batch([Extension(sequence, [0] * tokens, 1)], prefill=tokens > 1), cache).wait()
        return (time.perf_counter() - began) / tokens

    child.report(None)
    cache = executable.new_cache()
    sequence = cache.new_sequence()
    return seconds(executable.chunk), statistics.median(seconds(1) for _ in range(DECODED))
