"""What a trial's results should be, and how far from that a sound device may stray."""

import numpy as np

from mobile_llm.compiler import ops
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import activate
from mobile_llm.graph import Floats, Op
from mobile_llm.kernels.widening import NOISE_LIMIT
from mobile_llm.selection.synthetic import PERIOD, Pattern
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

# Of a value's usual size. Float32 in any order of summing stays well inside it, even rounding toward zero.
TOLERANCE = 3e-4
# Of a token's whole result, as a root mean square. A value that lies between two of the cache's levels may round either
# way, and a token that attends to one position alone then shows a whole level in one of a head's 32 or more values.
# For values of up to 4 times the usual size, a level is 4 / 1024 as a half, 4 / 127 in q8_0 and 4 / 8 in q4_0. Over
# sqrt(32) that is 7e-4, 5.6e-3 and 0.088. The finer two also leave room for a second such value.
ATTENTION_TOLERANCE = {"f16": 2e-3, "q8_0": 1.5e-2, "q4_0": 0.1}
# More, with int8 products. Rounding takes 0.6% (rms) from each of normal queries, keys and values, and 0.5% from the
# weights: 1.2% together. The worst of several hundred tokens reaches 2.1% with four heads of 32, and more with fewer.
INT8_ATTENTION_TOLERANCE = 0.04
# Of a token's whole result, where its experts' hidden values are rounded to int8, which leaves about 1% of noise.
EXPERTS_TOLERANCE = 0.03
CLOSE_SCORES = 1e-5  # of two experts, between which a sound device may choose either


class Reference(Evaluation):
    """Any operation of a synthetic model, from given `values` of those before it."""

    int8_attention = False  # whether the kernels on trial have int8 products

    def product(self, x: Floats, weight: Tensor) -> Floats:
        return _repeated(x @ _pattern(weight).T, weight)

    def expect(self, op: Op) -> tuple[Floats, Floats]:
        """The values, which are also kept, and the error allowed in each."""
        if op in self.values:
            return self[op], np.abs(self[op]) * np.float32(TOLERANCE)
        for source in op.inputs:
            self.expect(source)
        self.values[op] = op.reference(self)
        return self[op], self._allowed(op)

    def allowed_of_experts(self, op: ops.Experts, *, widened: bool) -> Floats:
        """As a root mean square over each token's values."""
        rounded = layout_of(op.down.type).quant is not None
        allowed = (NOISE_LIMIT if widened else EXPERTS_TOLERANCE if rounded else TOLERANCE) * _rms(self[op])
        if op.bias is not None and op.used < op.count:
            scores = np.sort(op.probabilities(self[op.logits]) + op.bias, axis=1)
            allowed[scores[:, -op.used] - scores[:, -op.used - 1] < CLOSE_SCORES] = np.inf
        return allowed

    def _allowed(self, op: Op) -> Floats:
        usual = _rms(self[op])
        match op:
            case ops.Attention() | ops.EncoderAttention():
                stored = ATTENTION_TOLERANCE[self.kv if op.state else "f16"]
                return np.float32(stored + self.int8_attention * INT8_ATTENTION_TOLERANCE) * usual
            case ops.Head():
                return TOLERANCE * (_usual_product(self[op.x], op.weight) + op.softcap / 100)
            case ops.Matmul():
                usual = np.concatenate([_usual_product(self[op.x], weight) for weight in op.weights], axis=1)
                return TOLERANCE * (usual if op.bias is None else usual + np.abs(op.bias))
            case ops.GatedMatmul():
                gate, up = (self.product(self[op.x], weight) for weight in op.matrices)
                usual_gate, usual_up = (_usual_product(self[op.x], weight) for weight in op.matrices)
                activated = np.abs(activate(gate, op.activation))
                return (TOLERANCE * (activated * usual_up + usual_gate * (np.abs(up) + usual_up))).astype(np.float32)
            case ops.Gate():  # far below 0, an activation is right only to the precision of its input
                gate = self[op.gate].repeat(op.width // op.gate.width, axis=1)
                usual = usual + np.abs(self[op.x]) * (1 + np.abs(gate)) / 100
        return TOLERANCE * (usual + np.abs(self[op]))


def _usual_product(x: Floats, weight: Tensor) -> Floats:
    """The usual size of each sum: [tokens, rows]."""
    return _repeated(np.linalg.norm(x, axis=1, keepdims=True) * _rms(_pattern(weight)).T, weight)


def _pattern(weight: Tensor) -> Floats:
    assert isinstance(weight.reader, Pattern)
    return weight.reader.floats


def _repeated(values: Floats, weight: Tensor) -> Floats:
    return values[:, (np.arange(weight.rows) if weight.stored_rows is None else weight.stored_rows) % PERIOD]


def _rms(values: Floats) -> Floats:
    return np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=1, keepdims=True)).astype(np.float32)
