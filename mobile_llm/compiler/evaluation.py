"""One batch through a graph in float32 NumPy: what the operations' references compute with."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.batch import Batch, SequenceState
from mobile_llm.graph import Floats, Op, ReferenceKV, State
from mobile_llm.weights.tensor import Tensor

RowSource = Callable[[Tensor, int, int], Floats]  # as Tensor.floats
PageSource = Callable[[State, SequenceState, int], NDArray[np.uint8]]  # by the page's index in the sequence

SLICE_WEIGHTS = 1 << 20  # dequantised at a time


class Evaluation:
    """`run[op]` is the value of an operation that has been evaluated: [tokens, width]."""

    def __init__(self, batch: Batch, kv: ReferenceKV, page: PageSource, rows: RowSource = Tensor.floats) -> None:
        self.batch, self.kv, self.page, self._rows = batch, kv, page, rows
        self.values: dict[Op, Floats] = {}

    def __getitem__(self, op: Op) -> Floats:
        return self.values[op]

    def sequences(self) -> Iterator[tuple[SequenceState, int, slice]]:
        """Each sequence, the position of its first new token, and the rows of its new tokens."""
        for extension, start, rows in zip(self.batch.extensions, self.batch.starts, self.batch.rows, strict=True):
            yield extension.sequence, start, slice(rows.start, rows.stop)

    def groups(self, tokens: int) -> Iterator[slice]:
        """The tokens to compute together. In decode they go one by one, as BLAS's order of sums follows the shape."""
        size = max(tokens, 1) if self.batch.prefill else 1
        return (slice(start, start + size) for start in range(0, tokens, size))

    def product(self, x: Floats, weight: Tensor) -> Floats:
        """x times the transpose of a weight that is never whole in memory."""
        result = np.empty((len(x), weight.rows), np.float32)
        step = max(1, SLICE_WEIGHTS // weight.cols)
        for start in range(0, weight.rows, step):
            rows = self._rows(weight, start, min(start + step, weight.rows))
            for group in self.groups(len(x)):
                result[group, start : start + step] = x[group] @ rows.T
        return result
