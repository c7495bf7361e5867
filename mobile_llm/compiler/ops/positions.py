"""Learned position embeddings."""

import numpy as np

from mobile_llm.compiler.batch import Batch
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.graph import Floats, Op, node


@node
class Positions(Op):
    """table[position]: learned position embeddings. The host sends their rows."""

    table: Floats  # [positions, width]

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def weight_bytes(self) -> int:
        return self.table[0].nbytes

    def reference(self, run: Evaluation) -> Floats:
        return self._rows(run.batch)

    def lower(self, b: Builder) -> None:
        b.bucket.floats[self] = b.host_input(self, self._rows)

    def _rows(self, batch: Batch) -> Floats:
        spans = zip(batch.starts, batch.rows, strict=True)
        return np.concatenate([self.table[start : start + len(rows)] for start, rows in spans])
