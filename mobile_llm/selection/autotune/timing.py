"""Times targets against each other on the first layers of a synthetic model, in a child process."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from mobile_llm import disk_cache
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.program import Program, kernels_of
from mobile_llm.device import child, ram
from mobile_llm.device.clock import running_time
from mobile_llm.graph import Graph, KVType, Op
from mobile_llm.kernels.config import power_of_two_below
from mobile_llm.kernels.source import Kernel
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.selection import budget, crash_sentinel
from mobile_llm.selection.effort import Effort
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.synthetic import parcel, synthetic_model
from mobile_llm.selection.targets import Target

Result = TypeVar("Result")

SAMPLE_BYTES = 160 << 20  # of weights; several times a phone's caches
CONTEXT = 1024
FEWEST_TOKENS, MOST_TOKENS = 32, 256  # of prefill in a round
PREFILL_SECONDS = 0.5  # that these may take; a GPU's kernel driver ends a much longer submission
DECODED = 4  # tokens in a round
FEWEST_ROUNDS, SECONDS_EACH = 3, 0.5
PROMPT_TOKENS, REPLY_TOKENS = 200, 200  # of a typical turn; earlier turns are in the cache


class Speed(NamedTuple):
    """Seconds a token for the whole model, from the best round."""

    prefill: float
    decode: float
    spread: float = 1.0  # the median round over the best

    @property
    def turn(self) -> float:
        return PROMPT_TOKENS * self.prefill + REPLY_TOKENS * self.decode


class Sample:
    """A part of a model, to time targets on. The methods that start a child raise ChildFailed."""

    def __init__(self, graph: Graph, kv: KVType) -> None:
        (self.graph, self.share), self.kv = sample(graph), kv
        self._programs: dict[Target, Program] = {}

    def build_key(self, target: Target) -> str:
        """The same for targets whose kernels have the same source."""
        sources = target.sources(kernels_of(self._program(target).launches))
        return disk_cache.key_of("built", target.compiler(), sorted(sources))

    def decode_kernels(self, target: Target) -> list[tuple[Kernel, object]]:
        bucket = self._program(target).buckets[1]
        return [(launch.kernel, launch.images) for launch in (*bucket.body, *bucket.head)]

    def build(self, target: Target, effort: Effort) -> None:
        """Into the cache."""
        self._run(_build, [target], effort, effort.niceness)

    def race(self, targets: list[Target], effort: Effort) -> list[Speed]:
        """They are timed in alternation, so that heat and other apps weigh on all alike."""
        return self._run(_race, targets, effort, 0)

    def _run(self, function: Callable[..., Result], targets: list[Target], effort: Effort, niceness: int) -> Result:
        limit = max(map(verdicts.silence_allowed, targets))
        arguments = targets, parcel(self.graph), self.share, self.kv
        with crash_sentinel.armed(max(targets, key=lambda target: target.on_gpu)):
            return child.run(function, *arguments, limit=limit, on_wait=effort.look, niceness=niceness)

    def _program(self, target: Target) -> Program:
        if (key := target.unplaced) not in self._programs:
            self._programs[key] = key.compile(self.graph, CONTEXT, self.kv)
        return self._programs[key]


def sample(graph: Graph) -> tuple[Graph, float]:
    """The first layers and as large a share of the head, and that share."""
    body, stream, op = graph.ops[:-1], set(), graph.outputs["hidden"].inputs[0]
    while op.residual:
        stream.add(op)
        op = op.residual
    sums = list(itertools.accumulate(map(budget.token_bytes, body)))
    wanted = sums[-1] * min(SAMPLE_BYTES, ram.obtainable_bytes() // 4) / sum(map(budget.token_bytes, graph.ops))
    ends = ((op, done) for op, done in zip(body, sums, strict=True) if op in stream and done >= wanted)
    last, done = next(ends, (None, sums[-1]))
    return synthetic_model(graph, max(1, graph.vocabulary * done // sums[-1]), last=last), done / sums[-1]


def _build(targets: list[Target], parcel: tuple[list[Op], Graph], share: float, kv: KVType) -> None:
    for target in targets:
        with contextlib.closing(target.runner()) as runner:
            runner.build(target.compile(parcel[1], CONTEXT, kv).launches, lambda *_: child.report(None))


def _race(targets: list[Target], parcel: tuple[list[Op], Graph], share: float, kv: KVType) -> list[Speed]:
    with contextlib.ExitStack() as opened:
        executables = [opened.enter_context(contextlib.closing(_open(target, parcel[1], kv))) for target in targets]
        return _alternate(executables, share)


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
    """A first round pays for cold pages and a slow clock, and shows how many tokens the others can afford."""
    slowest = max(_round(executable, FEWEST_TOKENS)[0] for executable in executables)
    tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, power_of_two_below(int(PREFILL_SECONDS / slowest))))
    rounds: list[list[tuple[float, float]]] = []
    end = running_time() + SECONDS_EACH * len(executables)
    while len(rounds) < FEWEST_ROUNDS or running_time() < end:
        order = -1 if len(rounds) % 2 else 1  # so that none always runs in the same one's wake
        rounds.append([_round(executable, tokens) for executable in executables[::order]][::order])
    speeds = []
    for own in zip(*rounds, strict=True):
        prefill, decode = zip(*own, strict=True)
        speeds.append(Speed(min(prefill) / share, min(decode) / share, statistics.median(decode) / min(decode)))
    return speeds


def _round(executable: KernelExecutable, prompt_tokens: int) -> tuple[float, float]:
    def seconds(tokens: int) -> float:
        ids = [(sequence.length + index) % vocabulary for index in range(tokens)]  # equal ones would share experts
        began = running_time()
        executable.run(Batch([Extension(sequence, ids, 1)], prefill=tokens > 1), cache).wait()
        return (running_time() - began) / tokens

    child.report(None)
    cache = executable.new_cache()
    sequence, vocabulary = cache.new_sequence(), sum(rows for _, rows in executable.program.logits)
    return seconds(min(prompt_tokens, executable.chunk)), statistics.median(seconds(1) for _ in range(DECODED))
