"""A graph run by NumPy: the reference, and the last resort where no kernel works."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.batch import DROPPED, Batch, Extension, SequenceState
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops import Head
from mobile_llm.compiler.pages import pages_for
from mobile_llm.compiler.program import Buffer, StateBuffer
from mobile_llm.device import ram
from mobile_llm.graph import Floats, Graph, ReferenceKV, State
from mobile_llm.kernels.abi import TOP_CANDIDATES
from mobile_llm.runtime.candidates import NotFinite
from mobile_llm.runtime.executable import Candidates, Executable, Info, Outputs
from mobile_llm.runtime.kv_cache import KVCache
from mobile_llm.weights.tensor import Tensor

KEPT_SHARE = 0.25  # of the available memory may hold dequantised weights; the rest are read again for each batch
CHUNK = 64


def state_buffers(
    states: Iterable[State], context: int, kv: ReferenceKV, chunk: int = CHUNK
) -> dict[State, StateBuffer]:
    def buffer_for(state: State) -> StateBuffer:
        retention, size = state.retention(context), state.page_bytes(kv)
        return StateBuffer(Buffer("state", pages_for(retention, context, chunk) * size), retention, size, DROPPED)

    return {state: buffer_for(state) for state in states}


class HostMemory:
    """The states of NumPy's executables. Those that are given the same one share their common states."""

    def __init__(self) -> None:
        self.states: dict[State, StateBuffer] = {}
        self._arrays: dict[Buffer, NDArray[np.uint8]] = {}

    def add(self, states: dict[State, StateBuffer]) -> None:
        for state, stored in states.items():
            if self.states.setdefault(state, stored) is stored:
                self._arrays[stored.buffer] = np.zeros(stored.buffer.nbytes, np.uint8)

    def page(self, state: State, sequence: SequenceState, index: int) -> NDArray[np.uint8]:
        stored = self.states[state]
        return self._arrays[stored.buffer].reshape(-1, stored.page_bytes)[sequence.tables[stored.retention][index]]

    def grow(self, buffer: Buffer, nbytes: int) -> None:
        if (missing := nbytes - self._arrays[buffer].nbytes) > 0:
            self._arrays[buffer] = np.pad(self._arrays[buffer], (0, missing))

    def copy(self, buffer: Buffer, source: int, target: int, nbytes: int) -> None:
        self.write(buffer, self._arrays[buffer][source : source + nbytes], target)

    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None:
        self._arrays[buffer][start : start + values.nbytes] = values.reshape(-1).view(np.uint8)

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        return self._arrays[buffer][start : start + nbytes].copy()


class NumpyExecutable(Executable):
    state_format = "numpy-3"

    def __init__(
        self,
        graph: Graph,
        context: int,
        kv: ReferenceKV = "f16",
        *,
        chunk: int = CHUNK,
        memory: HostMemory | None = None,
        most_kept: int | None = None,  # bytes of dequantised weights
    ) -> None:
        self.info = Info("numpy", "NumPy", None, None, "the float32 reference")
        self.graph, self.context, self.kv = graph, context, kv
        self.chunk = graph.buckets[-1] if graph.buckets else chunk
        self.largest_batch = max(self.chunk, graph.least_chunk)
        self.memory = memory or HostMemory()
        self.memory.add(state_buffers(graph.states, context, kv, self.largest_batch))
        last_users = {source: op for op in graph.ops for source in op.inputs}
        self._last_users = {op: user for op, user in last_users.items() if op not in graph.outputs.values()}
        self._kept: dict[tuple[Tensor, int], Floats] = {}
        self._room = int(min(ram.available_bytes() * KEPT_SHARE, most_kept or np.inf))

    def new_cache(self) -> KVCache:
        return KVCache([self.memory.states[state] for state in self.graph.states], self.memory)

    def close(self) -> None:
        self.memory = HostMemory()
        self._kept.clear()

    def evaluation(self, batch: Batch) -> Evaluation:
        return Evaluation(batch, self.kv, self.memory.page, self._floats)

    @np.errstate(all="ignore")  # an overflow shows in the outputs, which are checked
    def _start(self, batch: Batch) -> Outputs:
        run = self.evaluation(batch)
        for op in self.graph.ops[: -1 if self.graph.head else None]:
            run.values[op] = op.reference(run)
            for source in op.inputs:
                if self._last_users.get(source) is op:
                    run.values.pop(source, None)
        return NumpyOutputs(self, run)

    def _floats(self, weight: Tensor, start: int, stop: int) -> Floats:
        rows = self._kept.get((weight, start))
        if rows is None:
            rows = weight.floats(start, stop)
            if rows.nbytes <= self._room:
                self._kept[weight, start] = rows
                self._room -= rows.nbytes
        return rows


class NumpyOutputs(Outputs):
    def __init__(self, executable: NumpyExecutable, run: Evaluation) -> None:
        self._executable, self._run = executable, run
        self._logits = self._head(run.batch.outputs, together=False)

    def wait(self) -> None:
        """The work is done when `run` returns."""

    def candidates(self) -> list[Candidates]:
        result, head = [], self._executable.graph.head
        rows = head.likely_rows if self._run.batch.likely and isinstance(head, Head) else None
        for logits in _finite(self._logits[:, :rows]):
            rank = max(0, len(logits) - TOP_CANDIDATES)
            tokens = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
            result.append(Candidates(tokens.astype(np.int32), logits[tokens]))
        return result

    def logits(self, output: int) -> Floats:
        return _finite(self._logits[output].copy())

    def head(self, tokens: Sequence[int]) -> Floats:
        self._logits = self._head(tokens, together=self._run.batch.prefill)
        return _finite(self._logits)

    def __getitem__(self, name: str) -> Floats:
        return _finite(self._run[self._executable.graph.outputs[name]])

    @np.errstate(all="ignore")
    def _head(self, tokens: Sequence[int], *, together: bool) -> Floats:
        head = self._executable.graph.head
        if not (head and tokens):
            return np.empty((0, 0), np.float32)
        run = self._executable.evaluation(Batch([Extension(SequenceState(), tokens)], prefill=together))
        run.values = {source: self._run[source][list(tokens)] for source in head.inputs}
        return head.reference(run)


def _finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise NotFinite("The model's results are not finite even in float32. Its file may be damaged: pull it again.")
    return values
