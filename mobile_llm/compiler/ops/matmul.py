"""Products with weight matrices. compiler/products.py and gpu_products.py launch their kernels."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from mobile_llm.compiler import gpu_products, products
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops import rowwise
from mobile_llm.compiler.ops.activations import Activation, activate
from mobile_llm.compiler.packing import Piece, packed_row_bytes, pieces, rows_that_fit
from mobile_llm.compiler.program import Argument, Place
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8
from mobile_llm.kernels.widening import NORM_OUTLIER_RATIO, OUTLIER_RATIO
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

MOST_PARTS = 3  # matrices in one launch


@node
class Matmul(Op):
    """x times each of the weights ([rows, x.width], of any types), side by side; then * scale + bias."""

    x: Op
    weights: tuple[Tensor, ...]
    bias: Floats | None = None  # [width]
    scale: float = 1.0

    @property
    def width(self) -> int:
        return sum(weight.rows for weight in self.weights)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.weights

    def reference(self, run: Evaluation) -> Floats:
        result = np.concatenate([run.product(run[self.x], weight) for weight in self.weights], axis=1) * self.scale
        return result if self.bias is None else result + self.bias

    def lower(self, b: Builder) -> None:
        parts: list[Piece] = []
        column = 0
        for _, alike in groupby(self.weights, lambda weight: layout_of(weight.type)):
            tensors = tuple(alike)
            own = pieces(b, tensors, rows_that_fit(b, packed_row_bytes(tensors[0])))
            parts += [replace(piece, first_row=column + piece.first_row) for piece in own]
            column += sum(tensor.rows for tensor in tensors)
        if b.config.in_groups:
            gpu_products.side_by_side(b, self.x, parts, b.result(self, AS_FLOATS), bias=self.bias, scale=self.scale)
            return
        inputs, result = cpu_inputs(b, self.x, self.weights), b.result(self, AS_FLOATS)
        for start in range(0, len(parts), MOST_PARTS):
            joined = parts[start : start + MOST_PARTS]
            products.launch(b, joined, self.x.width, inputs, result, bias=self.bias, scale=self.scale)


@node
class GatedMatmul(Op):
    """activation(x times gate) * (x times up)."""

    x: Op
    gate: Tensor
    up: Tensor
    activation: Activation

    @property
    def width(self) -> int:
        return self.up.rows

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self.gate, self.up

    def reference(self, run: Evaluation) -> Floats:
        return activate(run.product(run[self.x], self.gate), self.activation) * run.product(run[self.x], self.up)

    def lower(self, b: Builder) -> None:
        rows, forms = rows_that_fit(b, max(map(packed_row_bytes, self.matrices))), b.wanted(self)
        gates, ups = pieces(b, (self.gate,), rows), pieces(b, (self.up,), rows)
        if b.config.in_groups:
            gpu_products.gated(b, self, self.x, gates, ups, self.activation)
            return
        inputs, result = cpu_inputs(b, self.x, self.matrices), b.result(self, forms)
        for pair in zip(gates, ups, strict=True):
            products.launch(b, list(pair), self.x.width, inputs, result, forms=forms, activation=self.activation)


def cpu_inputs(b: Builder, x: Op, weights: tuple[Tensor, ...]) -> list[Argument]:
    """As `product_inputs`, with int8 spans in place of q8 blocks where the weights are widened."""
    inputs = product_inputs(b, x, b.forms_for(weights))
    widened = any(b.config.widens(layout_of(weight.type), b.tokens) for weight in weights)
    outlier_ratio = NORM_OUTLIER_RATIO if isinstance(x, rowwise.Norm) else OUTLIER_RATIO
    return products.with_spans(b, inputs, x.width, outlier_ratio) if widened else inputs


def product_inputs(b: Builder, x: Op, forms: int) -> list[Argument]:
    """INPUTS of common.cl."""
    missing = forms & AS_Q8 if x not in b.bucket.q8 else 0
    if forms & AS_FLOATS and b.bucket.floats[x].at:
        missing |= AS_FLOATS
    if missing:
        rowwise.convert(b, x, x, missing)
    place = b.bucket.floats[x] if forms & AS_FLOATS else Place(b.nothing, 0, 0)
    return [place.buffer, place.stride, b.bucket.q8[x] if forms & AS_Q8 else b.nothing]
