"""A graph run by NumPy: the reference, and the last resort where no kernel works."""

from collections.abc import Iterator, Sequence

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.device import ram
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Floats, Graph, Op
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.kernels.library import TOP_CANDIDATES
from mobile_llm.runtime import numpy_ops
from mobile_llm.runtime.base import Backend, Candidates, Info, Snapshot
from mobile_llm.runtime.numpy_ops import History, KVCache, ReferenceKV
from mobile_llm.weights.tensor import Tensor

KEPT_SHARE = 0.25  # of the available memory may hold dequantised weights; the rest are read again for each submission
SCORED_ROWS = 32  # of logits at a time


class NumpyBackend(Backend):
    state_format = "numpy-1"

    def __init__(self, graph: Graph, context: int, kv: ReferenceKV = "f16", *, chunk: int = 64) -> None:
        self.info = Info("numpy", "NumPy", None, None, "the float32 reference")
        self.context, self.chunk, self.position = context, min(chunk, context), 0
        self._graph = graph
        self._last_user = {source: op for op in graph.ops for source in op.inputs}
        caches = dict.fromkeys(op.cache for op in graph.ops if isinstance(op, ops.Attention))
        self._caches = {cache: KVCache(cache, context, self.chunk, kv) for cache in caches}
        self._convs = {op: numpy_ops.conv_history(op) for op in graph.ops if isinstance(op, ops.Conv)}
        self._deltas = {op: numpy_ops.delta_state(op) for op in graph.ops if isinstance(op, ops.DeltaRule)}
        self._kept: dict[tuple[Tensor, int], Floats] = {}
        self._room = int(ram.available_bytes() * KEPT_SHARE)
        self._logits = np.empty((0, graph.vocabulary), np.float32)

    def submit(self, tokens: Sequence[int], outputs: int) -> None:
        if not 0 <= outputs <= min(len(tokens), FEW_TOKENS):
            raise ValueError(f"cannot give {outputs} outputs for {len(tokens)} tokens")
        hidden = self._forward(tokens)
        self._logits = self._head(hidden[-outputs:]) if outputs else self._logits[:0]

    def wait(self) -> None:
        """A submission is done when `submit` returns."""

    def candidates(self) -> list[Candidates]:
        result = []
        for logits in finite(self._logits):
            rank = max(0, len(logits) - TOP_CANDIDATES)
            tokens = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
            result.append(Candidates(tokens.astype(np.int32), logits[tokens]))
        return result

    def logits(self, output: int) -> Floats:
        return finite(self._logits[output].copy())

    def score(self, tokens: Sequence[int]) -> Iterator[Floats]:
        hidden = self._forward(tokens)
        return (finite(self._head(hidden[row : row + SCORED_ROWS])) for row in range(0, len(hidden), SCORED_ROWS))

    @property
    def earliest(self) -> int:
        if self._deltas:
            return self.position
        return max((past.oldest + (past.reach or 0) for past in self._histories(whole=False) if past.oldest), default=0)

    def rewind(self, position: int) -> None:
        if position == 0:
            for past in self._histories(whole=True):
                past.oldest = 0
            for state in self._deltas.values():
                state.fill(0)
        elif not self.earliest <= position <= self.position:
            raise ValueError(f"cannot rewind to {position}, only to 0 or {self.earliest}..{self.position}")
        self.position = position

    def snapshot(self, *, whole: bool) -> Snapshot:
        arrays = [past.read(past.needed(self.position).start, self.position) for past in self._histories(whole=whole)]
        arrays += [state.copy() for state in self._deltas.values()]
        return Snapshot(self.position, [array.reshape(-1).view(np.uint8) for array in arrays])

    def restore(self, snapshot: Snapshot, *, whole: bool) -> None:
        histories, states = self._histories(whole=whole), list(self._deltas.values())
        sizes = [len(past.needed(snapshot.position)) * past.rows[0].nbytes for past in histories]
        sizes += [state.nbytes for state in states]
        if not 0 <= snapshot.position <= self.context or sizes != [array.nbytes for array in snapshot.arrays]:
            raise MobileLLMError("The saved state is not of this model and these settings. Start without it.")
        arrays = iter(snapshot.arrays)
        for past in histories:
            past.oldest = past.needed(snapshot.position).start
            past.write(past.oldest, next(arrays).view(past.rows.dtype).reshape(-1, *past.rows.shape[1:]))
        for state in states:
            state[...] = next(arrays).view(np.float32).reshape(state.shape)
        self.position = snapshot.position

    def close(self) -> None:
        for held in (self._caches, self._convs, self._deltas, self._kept):
            held.clear()

    def _histories(self, *, whole: bool) -> list[History]:
        """All of them, or only those that forget."""
        return [past for past in (*self._caches.values(), *self._convs.values()) if whole or past.reach is not None]

    def _floats(self, weight: Tensor, start: int, stop: int) -> Floats:
        rows = self._kept.get((weight, start))
        if rows is None:
            rows = weight.floats(start, stop)
            if rows.nbytes <= self._room:
                self._kept[weight, start] = rows
                self._room -= rows.nbytes
        return rows

    @np.errstate(all="ignore")  # an overflow shows in the logits, which are checked
    def _head(self, hidden: Floats) -> Floats:
        return numpy_ops.head(self._graph, hidden, self._floats)

    @np.errstate(all="ignore")
    def _forward(self, tokens: Sequence[int]) -> Floats:
        if not 1 <= len(tokens) <= min(self.chunk, self.context - self.position):
            raise ValueError(f"cannot take {len(tokens)} tokens at position {self.position} of {self.context}")
        values: dict[Op, Floats] = {}
        for op in self._graph.ops:
            values[op] = self._run(op, tokens, values)
            for source in op.inputs:
                if self._last_user[source] is op:
                    values.pop(source, None)
        self.position += len(tokens)
        return values[self._graph.hidden]

    def _run(self, op: Op, tokens: Sequence[int], values: dict[Op, Floats]) -> Floats:
        match op:
            case ops.Slice():
                return values[op.x][:, op.start : op.start + op.size]
            case ops.Embed():
                return numpy_ops.embed(op, tokens)
            case ops.Norm():
                return numpy_ops.norm(op, values[op.x])
            case ops.Add():
                return numpy_ops.add(op, values[op.x], values[op.y])
            case ops.Gate():
                return numpy_ops.gate(op, values[op.x], values[op.gate])
            case ops.Matmul():
                return numpy_ops.matmul(op, values[op.x], self._floats)
            case ops.GatedMatmul():
                return numpy_ops.gated_matmul(op, values[op.x], self._floats)
            case ops.Attention():
                k, v = (None if source is None else values[source] for source in (op.k, op.v))
                return numpy_ops.attention(op, values[op.q], k, v, self._caches[op.cache], self.position)
            case ops.Conv():
                return numpy_ops.conv(op, values[op.x], self._convs[op], self.position)
            case ops.DeltaRule():
                q, k, v, alpha, beta = (values[source] for source in op.inputs)
                return numpy_ops.delta_rule(op, q, k, v, alpha, beta, self._deltas[op])
        raise TypeError(f"{type(op).__name__} has no NumPy form")


def finite(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise DeviceError("The model's logits are not finite even in float32. Its file may be damaged: pull it again.")
    return logits
