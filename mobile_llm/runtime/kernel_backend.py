"""A graph run by kernels, on a GPU or on CPU threads."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mobile_llm.compiler.program import Buffer, Program, State
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Floats
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig, power_of_two_below, round_up
from mobile_llm.kernels.library import PAGE, TOP_SLOTS
from mobile_llm.runtime.base import Backend, Candidates, Info, Snapshot
from mobile_llm.runtime.runner import Progress, Runner

GROWTH = 256  # positions by which the KV cache grows, or a quarter of its size once that is more
NOT_FINITE = 3e38  # how top_peaks.cl reports it
MOST_PREPARED = 64
SUBMISSION_SECONDS = 0.06  # for which a GPU may be kept from the screen
SHORTEST_CHUNK = 32  # fewer tokens leave a matrix kernel's lanes idle, and take as long


class NotFinite(DeviceError):
    """The device still answers, but not with numbers."""


class KernelBackend(Backend):
    def __init__(
        self, program: Program, runner: Runner, config: KernelConfig, context: int, info: Info, progress: Progress
    ) -> None:
        self.program, self.runner, self.config, self.info = program, runner, config, info
        self.context, self.chunk, self.position = context, min(config.chunk, context), 0
        self.state_format = f"kernels-1 {config.family} {config.dot} {config.vector} {config.chunk}"
        self.overflowed = False  # it has failed by NotFinite
        self._token_seconds = 0.0  # of a prompt, where submissions must be kept short
        self._room = GROWTH  # positions that the caches have room for
        self._written = 0  # the furthest position since the last start, which tells what the rings still hold
        self._outputs = 0
        self._prepared: dict[tuple[Any, ...], list[Any]] = {}
        sizes = {buffer: buffer.nbytes for buffer in program.buffers}
        sizes |= {state.buffer: _bytes_for(state, self._room) for state in program.states}
        try:
            runner.build(program.launches, progress)
            runner.allocate(sizes, progress)
        except BaseException:
            runner.close()
            raise

    def keep_submissions_short(self, token_seconds: float) -> None:
        """From the speed of prefill. Where even the shortest chunk takes too long, its layers go a few at a time."""
        self._token_seconds = token_seconds
        self.chunk = min(self.chunk, max(SHORTEST_CHUNK, power_of_two_below(int(SUBMISSION_SECONDS / token_seconds))))
        self._prepared.clear()

    def use_runner(self, runner: Runner) -> None:
        """One that stands for the same device and buffers, such as a recorder."""
        self.runner = runner
        self._prepared.clear()

    def submit(self, tokens: Sequence[int], outputs: int) -> None:
        if not 0 <= outputs <= min(len(tokens), FEW_TOKENS):
            raise ValueError(f"cannot give {outputs} outputs for {len(tokens)} tokens")
        self._take(tokens, self._bucket_for(len(tokens)), outputs, whole=outputs > 0)

    def wait(self) -> None:
        self.runner.wait()

    def candidates(self) -> list[Candidates]:
        found = read_candidates(self.program, self.runner, self._outputs)
        with self._watching_logits():
            return [top or self._everything(output) for output, top in enumerate(found)]

    def logits(self, output: int) -> Floats:
        return self._logit_rows(output, 1)[0]

    def score(self, tokens: Sequence[int]) -> Iterator[Floats]:
        self._take(tokens, self.config.chunk, 0, whole=True)
        return (self._head_rows(first, len(tokens)) for first in range(0, len(tokens), FEW_TOKENS))

    @property
    def earliest(self) -> int:
        earliest = 0
        for state in self.program.states:
            if state.recurrent:
                return self.position
            if state.reach is not None and self._written > state.capacity:
                earliest = max(earliest, self._written - state.capacity + state.reach)
        return min(earliest, self.position)

    def rewind(self, position: int) -> None:
        if position == 0:
            self._written = 0
        elif not self.earliest <= position <= self.position:
            raise ValueError(f"cannot rewind to {position}, only to 0 or {self.earliest}..{self.position}")
        self.position = position

    def snapshot(self, *, whole: bool) -> Snapshot:
        states = self._states(whole)
        arrays = [self.runner.read(state.buffer, 0, _bytes_for(state, self.position)) for state in states]
        return Snapshot(self.position, [np.array([self._written], np.int64).view(np.uint8), *arrays])

    def restore(self, snapshot: Snapshot, *, whole: bool) -> None:
        states = self._states(whole)
        sizes = [8, *(_bytes_for(state, snapshot.position) for state in states)]
        if not 0 <= snapshot.position <= self.context or sizes != [array.nbytes for array in snapshot.arrays]:
            raise MobileLLMError("The saved state is not of this model and these settings. Start without it.")
        self._make_room(snapshot.position)
        for state, array in zip(states, snapshot.arrays[1:], strict=True):
            self.runner.write(state.buffer, array)
        self.position, self._written = snapshot.position, int(snapshot.arrays[0].view(np.int64)[0])

    def close(self) -> None:
        self._prepared.clear()
        self.runner.close()

    def _bucket_for(self, tokens: int) -> int:
        return next((bucket for bucket in self.program.buckets if bucket >= tokens), 0)

    def _take(self, tokens: Sequence[int], bucket: int, outputs: int, *, whole: bool) -> None:
        count, end = len(tokens), self.position + len(tokens)
        if not 1 <= count <= min(self.chunk, self.context - self.position):
            raise ValueError(f"cannot take {count} tokens at position {self.position} of {self.context}")
        self._make_room(end)
        inputs = {self.program.step: np.array([self.position, count, count - outputs, outputs, *tokens], np.int32)}
        for op, place in self.program.lookups.items():
            rows = inputs[place.buffer] = np.zeros((count, place.stride), np.float32)
            rows[:, : op.width] = op.table.lookup(list(tokens)) * op.scale
        self._written = max(self._written, end)
        self._start(inputs, bucket, count, whole, outputs, (end - 1) // self.program.span)
        self.position = end

    def _start(
        self, inputs: dict[Buffer, np.ndarray], bucket: int, count: int, whole: bool, outputs: int, last_span: int
    ) -> None:
        key = (bucket, count, whole, outputs, last_span)
        if key not in self._prepared:
            if len(self._prepared) >= MOST_PREPARED:
                self._prepared.clear()
            self._prepared[key] = self._prepare(*key)
        self._outputs = outputs
        for part in self._prepared[key]:
            for buffer, values in inputs.items():  # writing waits for the part before, which uses the inputs up
                self.runner.write(buffer, values)
            self.runner.start(part)

    def _prepare(self, bucket: int, count: int, whole: bool, outputs: int, last_span: int) -> list[Any]:
        own = self.program.buckets[bucket]
        body = (own.body if whole else own.body[: own.remembering]) if count else []
        head = self.program.buckets[self._bucket_for(outputs)].head if outputs else []
        work = [(launch, launch.groups(count, last_span)) for launch in body]
        work += [(launch, launch.groups(outputs, 0)) for launch in head]
        seconds = max(count, SHORTEST_CHUNK) * self._token_seconds if bucket > FEW_TOKENS else 0
        size = -(-len(work) // max(1, round(seconds / SUBMISSION_SECONDS)))
        return [self.runner.prepare(work[start : start + size]) for start in range(0, len(work), max(size, 1))]

    def _make_room(self, positions: int) -> None:
        if positions > self._room:
            room = round_up(max(positions, self._room + self._room // 4), GROWTH)
            for state in self.program.states:
                if _bytes_for(state, room) > _bytes_for(state, self._room):
                    self.runner.grow(state.buffer, _bytes_for(state, room))
            self._room = room

    def _states(self, whole: bool) -> list[State]:
        return [state for state in self.program.states if whole or state.recurrent or state.reach is not None]

    def _head_rows(self, first: int, count: int) -> Floats:
        outputs = min(count - first, FEW_TOKENS)
        self._start({self.program.step: np.array([0, 0, first, outputs], np.int32)}, 1, 0, False, outputs, 0)
        return self._logit_rows(0, outputs)

    def _logit_rows(self, first: int, count: int) -> Floats:
        pieces = []
        for place, rows in self.program.logits:
            raw = self.runner.read(place.buffer, 4 * first * place.stride, 4 * count * place.stride)
            pieces.append(raw.view(np.float32).reshape(count, -1)[:, :rows])
        logits = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        with self._watching_logits():
            _require_finite(float(np.abs(logits).max()))
        return logits

    def _everything(self, output: int) -> Candidates:
        logits = self.logits(output)
        return Candidates(np.arange(len(logits), dtype=np.int32), logits)

    @contextlib.contextmanager
    def _watching_logits(self) -> Iterator[None]:
        try:
            yield
        except NotFinite:
            self.overflowed = True
            raise


def read_candidates(program: Program, runner: Runner, outputs: int) -> Iterator[Candidates | None]:
    """What top_select.cl found for each output; None where ties left it too many to list."""
    pieces = len(program.logits)
    found = runner.read(program.found, 0, outputs * pieces * TOP_SLOTS * 8)
    return (_merged(program, output) for output in found.view(np.int32).reshape(outputs, pieces, TOP_SLOTS, 2))


def _merged(program: Program, pieces: np.ndarray) -> Candidates | None:
    """Each piece of the head gives all its logits above a bar of its own; the highest bar holds for all."""
    tokens, logits, bar = [], [], -np.inf
    for pairs, (_, rows) in zip(pieces, program.logits, strict=True):
        count, values = int(pairs[0, 0]), pairs.view(np.float32)[:, 1]
        _require_finite(float(values[0]))
        if not 0 < count < TOP_SLOTS:
            return None
        tokens.append(pairs[1 : count + 1, 0])
        logits.append(values[1 : count + 1])
        if len(pieces) > 1 and count < rows:
            bar = max(bar, logits[-1].min())
    if len(pieces) == 1:
        return Candidates(tokens[0], logits[0])
    kept = np.concatenate(logits) >= bar
    return Candidates(np.concatenate(tokens)[kept], np.concatenate(logits)[kept])


def _bytes_for(state: State, positions: int) -> int:
    """The start of the buffer that this many positions occupy."""
    pages = -(-positions // PAGE)
    return min(state.buffer.nbytes, pages * state.page_bytes) if state.page_bytes else state.buffer.nbytes


def _require_finite(highest: float) -> None:
    if not highest < np.float32(NOT_FINITE):
        raise NotFinite("its logits were not finite")
