"""A mixture of experts. compiler/expert_launches.py lowers it."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.expert_launches import LEAST_TOTAL, Lowering
from mobile_llm.compiler.ops.activations import Activation, activate, sigmoid
from mobile_llm.graph import Floats, Op, node
from mobile_llm.weights.tensor import Tensor

Gating = Literal["softmax", "sigmoid"]


class Expert(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


@node
class Experts(Op):
    """The weighted sum of the gated feed-forwards that the router's logits choose for each token.

    The `used` experts with the highest probability + bias are chosen, the first of any that tie. Each is weighted by
    its probability, divided by the chosen ones' total if `normalised`, times its entry of `scales`.
    """

    x: Op
    logits: Op  # one for each expert
    # Each holds one expert's rows after the other's. Where `gate` is `up`, an expert's gate comes before its up.
    gate: Tensor
    up: Tensor
    down: Tensor
    used: int
    scales: Floats
    activation: Activation = "silu"
    gating: Gating = "softmax"
    normalised: bool = True
    bias: Floats | None = None

    @cached_property
    def width(self) -> int:
        return self.x.width

    @property
    def count(self) -> int:
        return self.logits.width

    @property
    def stored(self) -> int:
        """Expert e has the weights at e % stored. Only a synthetic model stores fewer than it has."""
        return self.down.rows // self.width

    @property
    def tensors(self) -> Expert:
        return Expert(self.gate, self.up, self.down)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.tensors))

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices) // self.stored * self.used

    def step_bytes(self, tokens: int) -> float:
        """If each token chose its experts at random."""
        return self.weight_bytes / self.used * self.count * (1 - (1 - self.used / self.count) ** tokens)

    def rows_of(self, index: int) -> tuple[range, range, range]:
        """A stored expert's rows of `gate`, `up` and `down`."""
        hidden, joined = self.down.cols, self.gate is self.up
        gate = index * hidden * (1 + joined)
        up, down = gate + hidden * joined, index * self.width
        return range(gate, gate + hidden), range(up, up + hidden), range(down, down + self.width)

    def expert(self, index: int) -> Expert:
        """Always the same tensors, so that their dequantised rows can be kept."""
        if index not in self._experts:
            parts = zip(self.tensors, self.rows_of(index), strict=True)
            self._experts[index] = Expert(*(tensor.take(rows) for tensor, rows in parts))
        return self._experts[index]

    @cached_property
    def _experts(self) -> dict[int, Expert]:
        return {}

    def probabilities(self, logits: Floats) -> Floats:
        if self.gating == "sigmoid":
            return sigmoid(logits)
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def route(self, logits: Floats) -> tuple[NDArray[np.intp], Floats]:
        """The chosen experts, best first, and their weights: [tokens, used]."""
        probabilities = self.probabilities(logits)
        scores = logits if self.bias is None else probabilities + self.bias
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.used]
        weights = np.take_along_axis(probabilities, chosen, axis=1)
        if self.normalised:
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), LEAST_TOTAL)
        return chosen, weights * self.scales[chosen]

    def reference(self, run: Evaluation) -> Floats:
        chosen, weights = self.route(run[self.logits])
        results = np.empty((*chosen.shape, self.width), np.float32)
        for index in np.unique(chosen):
            expert, places = self.expert(int(index) % self.stored), np.nonzero(chosen == index)
            x = run[self.x][places[0]]
            hidden = activate(run.product(x, expert.gate), self.activation) * run.product(x, expert.up)
            results[places] = run.product(hidden, expert.down)
        return (results * weights[..., None]).sum(axis=1)

    def lower(self, b: Builder) -> None:
        Lowering(b, self).lower()
