"""What a trial's results should be, and how far from that a sound device may stray."""

from collections.abc import Sequence

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.graph import Floats, Graph, KVType, Op
from mobile_llm.runtime import numpy_ops
from mobile_llm.runtime.numpy_backend import NumpyBackend
from mobile_llm.selection.synthetic import PERIOD, Pattern
from mobile_llm.weights.tensor import Tensor

# Of a value's usual size. Float32 in any order of summing stays well inside it, even rounding toward zero.
TOLERANCE = 3e-4
# Of a token's whole result: a key that lies between two of the cache's levels may round either way.
ATTENTION_TOLERANCE = {"f16": 4e-3, "q8_0": 3e-2, "q4_0": 0.15}


class Reference(NumpyBackend):
    """Any operation of a stand-in graph, from given values of those before it."""

    def __init__(self, graph: Graph, context: int, kv: KVType, chunk: int) -> None:
        super().__init__(graph, context, kv, chunk=chunk)
        self._kv = kv

    def expect(self, op: Op, tokens: Sequence[int], values: dict[Op, Floats]) -> tuple[Floats, Floats]:
        """The values, which are also added to `values`, and the error allowed in each."""
        if op in values:
            return values[op], np.abs(values[op]) * np.float32(TOLERANCE)
        for source in op.inputs:
            self.expect(source, tokens, values)
        if isinstance(op, ops.Matmul | ops.GatedMatmul):
            return _matrix_result(op, values[op.x])
        values[op] = self._run(op, tokens, values)
        usual = _rms(values[op])
        if isinstance(op, ops.Attention):
            return values[op], ATTENTION_TOLERANCE[self._kv] * usual
        if isinstance(op, ops.Gate):  # far below 0, an activation is right only to the precision of its input
            usual = usual + np.abs(values[op.x]) * (1 + np.abs(values[op.gate])) / 100
        return values[op], TOLERANCE * (usual + np.abs(values[op]))

    def expect_logits(self, hidden: Floats) -> tuple[Floats, Floats]:
        graph = self._graph
        logits, usual = _product(hidden, graph.head)
        return numpy_ops.softcap(logits * graph.scale, graph.softcap), TOLERANCE * (usual + graph.softcap / 100)


def _matrix_result(op: ops.Matmul | ops.GatedMatmul, x: Floats) -> tuple[Floats, Floats]:
    if isinstance(op, ops.GatedMatmul):
        (gate, usual_gate), (up, usual_up) = _product(x, op.gate), _product(x, op.up)
        activated = numpy_ops.activate(gate, op.activation)
        return activated * up, TOLERANCE * (np.abs(activated) * usual_up + usual_gate * (np.abs(up) + usual_up))
    products, usual = np.concatenate([_product(x, weight) for weight in op.weights], axis=2)
    bias = 0 if op.bias is None else op.bias
    return products * op.scale + bias, TOLERANCE * (usual + np.abs(bias))


def _product(x: Floats, weight: Tensor) -> Floats:
    """The product, and the usual size of such a sum: [2, tokens, rows]."""
    assert isinstance(weight.reader, Pattern)
    rows = weight.reader.floats
    usual = np.linalg.norm(x, axis=1, keepdims=True) * _rms(rows).T
    return np.stack([x @ rows.T, usual])[..., np.arange(weight.rows) % PERIOD]


def _rms(values: Floats) -> Floats:
    return np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=1, keepdims=True)).astype(np.float32)
