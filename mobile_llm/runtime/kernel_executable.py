"""A program run by kernels, on a GPU or on CPU threads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from mobile_llm.compiler.batch import Batch
from mobile_llm.compiler.program import Buffer, Extent, Place, Program
from mobile_llm.graph import Floats
from mobile_llm.kernels.abi import TOP_GUESS
from mobile_llm.kernels.config import FEW_TOKENS, power_of_two_below
from mobile_llm.runtime.candidates import NotFinite, merged, read_slots, require_finite
from mobile_llm.runtime.executable import Candidates, Executable, Info, Outputs
from mobile_llm.runtime.expert_cache import ExpertCache
from mobile_llm.runtime.kv_cache import KVCache
from mobile_llm.runtime.runner import REMAPPED_BYTES, Runner

MOST_PREPARED = 128
SUBMISSION_SECONDS = 0.06  # for which a GPU may be kept from the screen
CHUNK_SECONDS = 1.0  # weights are widened once for each chunk, but other requests and the governor wait for it
SHORT_TURN = 4 * FEW_TOKENS  # widening on a GPU moves more bytes than four steps do
SHORTEST_CHUNK = 32  # fewer tokens leave a matrix kernel's lanes idle, and take as long


class Owner(Protocol):
    """A runtime.device.Device."""

    runner: Runner
    info: Info

    def unload(self, program: Program) -> None: ...


class Segment(NamedTuple):
    """One submission of a step, and the host's work before it."""

    before: Callable[[Any], None] | None
    prepared: Any


class KernelExecutable(Executable):
    def __init__(self, device: Owner, program: Program) -> None:
        self.device, self.program, self.config = device, program, program.config
        self.runner, self.info = device.runner, device.info
        self.context, self.largest_batch = program.context, max(program.buckets)
        self.chunk = min(program.chunk, self.largest_batch)
        self.short_turn = SHORT_TURN if program.widens_in_memory and not program.routes else 0
        self.state_format = f"kernels-3 {self.config.family} {self.config.dot} {self.config.vector}"
        self.overflowed = False  # it has failed by NotFinite
        self.experts = ExpertCache(program) if program.fetches else None
        self._token_seconds = 0.0  # of a prompt, where submissions must be kept short
        self._prepared: dict[tuple[Any, ...], list[Segment]] = {}

    def keep_submissions_short(self, token_seconds: float) -> None:
        """From the speed of prefill. A chunk that takes longer than a submission may goes a few layers at a time."""
        self._token_seconds = token_seconds
        if len(self.program.buckets) > 1:  # a graph with one bucket needs all its tokens together
            fitting = power_of_two_below(int(CHUNK_SECONDS / token_seconds))
            self.chunk = min(self.chunk, max(SHORTEST_CHUNK, fitting))
        self._prepared.clear()

    def use_runner(self, runner: Runner) -> None:
        """One that stands for the same device and buffers, such as a recorder."""
        self.runner = runner
        self._prepared.clear()

    def new_cache(self) -> KVCache:
        return KVCache(self.program.states, self.device.runner)

    def close(self) -> None:
        self._prepared.clear()
        if self.experts:
            self.experts.close()
        self.device.unload(self.program)

    def _start(self, batch: Batch) -> Outputs:
        program, inputs = self.program, {}
        for place, rows_of in program.inputs:
            if (rows := rows_of(batch)) is not None:
                inputs[place.buffer] = np.zeros((len(rows), place.stride), np.float32)
                inputs[place.buffer][:, : rows.shape[1]] = rows
        bucket = max(program.buckets) if batch.prefill else self._bucket_for(len(batch.tokens))
        extent = Extent(len(batch.tokens), len(batch.extensions), batch.last_position // program.split)
        self.submit(batch, inputs, batch.outputs, (bucket, extent, batch.whole or not program.logits))
        return KernelOutputs(self, batch, inputs)

    def submit(
        self,
        batch: Batch,
        inputs: dict[Buffer, Floats],
        outputs: Sequence[int],
        body: tuple[int, Extent, bool] | None = None,
    ) -> None:
        """The head on the tokens of `outputs`, after the `body`: its bucket, its extent, and whether all of it."""
        key = (body, len(outputs), batch.likely)
        if key not in self._prepared:
            if len(self._prepared) >= MOST_PREPARED:
                self._prepared.clear()
            self._prepared[key] = self._prepare(*key)
        written: dict[Buffer, np.ndarray] = {self.program.step: batch.step(self.program.retentions, outputs), **inputs}
        for segment in self._prepared[key]:
            if segment.before:
                segment.before(self.runner)
            if batch.copies is not None:
                self.runner.follow(written, batch.copies, segment.prepared)
                continue
            for buffer, values in written.items():  # writing waits for the segment before, which uses small inputs up
                self.runner.write(buffer, values)
            self.runner.start(segment.prepared)
            written = {buffer: values for buffer, values in written.items() if values.nbytes <= REMAPPED_BYTES}

    def _bucket_for(self, tokens: int) -> int:
        return next(bucket for bucket in self.program.buckets if bucket >= tokens)

    def _prepare(self, body: tuple[int, Extent, bool] | None, outputs: int, likely: bool) -> list[Segment]:
        work, seconds = [], 0.0
        if body:
            tokens, extent, whole = body
            bucket = self.program.buckets[tokens]
            work = [(launch, launch.groups(extent)) for launch in bucket.body[: None if whole else bucket.remembering]]
            seconds = max(extent.tokens, SHORTEST_CHUNK) * self._token_seconds if tokens > FEW_TOKENS else 0
        if outputs:
            bucket = self.program.buckets[self._bucket_for(outputs)]
            head = bucket.head[: bucket.first_piece if likely else None]
            work += [(launch, launch.groups(Extent(outputs))) for launch in head]
        size = max(1, -(-len(work) // max(1, math.ceil(seconds / SUBMISSION_SECONDS))))
        fetches = self.experts.host_work if self.experts else {}
        befores = [
            partial(fetches[launch], extent.tokens) if launch in fetches else launch.before for launch, _ in work
        ]
        starts = [index for index, before in enumerate(befores) if before or index % size == 0]
        return [Segment(befores[at], self.runner.prepare(work[at:to])) for at, to in pairwise([*starts, len(work)])]


class KernelOutputs(Outputs):
    def __init__(self, executable: KernelExecutable, batch: Batch, inputs: dict[Buffer, Floats]) -> None:
        self._executable, self._batch, self._inputs = executable, batch, inputs
        self._program, self._outputs = executable.program, len(batch.outputs)

    def wait(self) -> None:
        self._executable.runner.wait()

    def candidates(self) -> list[Candidates]:
        slots = read_slots(self._program, self._executable.runner, self._outputs)
        try:
            found = [merged(self._program, pieces[: 1 if self._batch.likely else None]) for pieces in slots]
        except NotFinite:
            self._executable.overflowed = True
            raise
        return [top or self._everything(output, int(slots[output, 0, TOP_GUESS])) for output, top in enumerate(found)]

    def logits(self, output: int) -> Floats:
        return self._read(self._program.logits, output, 1)[0]

    def head(self, tokens: Sequence[int]) -> Floats:
        self._executable.submit(self._batch, self._inputs, tokens)
        self._outputs = len(tokens)
        return self._read(self._program.logits, 0, len(tokens))

    def __getitem__(self, name: str) -> Floats:
        return self._read([self._program.outputs[name]], 0, len(self._batch.tokens))

    def _everything(self, output: int, guess: int) -> Candidates:
        logits = self.logits(output)
        return Candidates(np.arange(len(logits), dtype=np.int32), logits, guess)

    def _read(self, pieces: list[tuple[Place, int]], first: int, count: int) -> Floats:
        """Some tokens' values, with the pieces side by side."""
        parts = []
        for place, width in pieces:
            raw = self._executable.runner.read(place.buffer, 4 * first * place.stride, 4 * count * place.stride)
            parts.append(raw.view(np.float32).reshape(count, -1)[:, place.at : place.at + width])
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        try:
            require_finite(float(np.abs(values).max()))
        except NotFinite:
            self._executable.overflowed = True
            raise
        return values
