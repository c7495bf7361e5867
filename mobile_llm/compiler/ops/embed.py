"""Where a graph's values come from: an embedding table, or the caller."""

import numpy as np

from mobile_llm.compiler.batch import Batch
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.head import head_pieces
from mobile_llm.compiler.program import Argument
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library
from mobile_llm.kernels.unpack import Unpacker
from mobile_llm.weights.tensor import Tensor


@node
class Input(Op):
    """batch.inputs[name]."""

    name: str
    size: int

    @property
    def width(self) -> int:
        return self.size

    def reference(self, run: Evaluation) -> Floats:
        return run.batch.inputs[self.name]

    def lower(self, b: Builder) -> None:
        place = b.host_input(self, lambda batch: batch.inputs[self.name])
        b.bucket.floats[self] = b.program.named_inputs[self.name] = place


@node
class Embed(Op):
    """table[token] * scale. The table stays in its file, and the host sends its rows, unless it is also the head's."""

    table: Tensor
    scale: float = 1.0
    replaceable: bool = True  # by the embeddings that a batch brings, which are not scaled
    on_device: bool = False  # the table is the head of another graph in the pool

    @property
    def width(self) -> int:
        return self.table.cols

    @property
    def weight_bytes(self) -> int:
        return self.table.row_bytes

    def reference(self, run: Evaluation) -> Floats:
        return self._rows(run.batch)

    def lower(self, b: Builder) -> None:
        if not (self.on_device or (b.graph.head and self.table in b.graph.head.matrices and self.replaceable)):
            b.program.host_reads_ids = True
            b.bucket.floats[self] = b.host_input(self, self._rows)
            return
        given, out = b.host_input(self, self._given), b.new_floats(self)
        for piece in head_pieces(b, self.table):
            kernel = library.kernel(b.config, "embed", TYPE=Unpacker(piece.layout, signed_dot=False), COLS=self.width)
            table: list[Argument] = [piece.buffer, piece.first_row, piece.rows, float(self.scale)]
            b.launch(kernel, [b.program.step, *table, given.buffer, out.buffer, out.stride], lambda n: (1, n.tokens, 1))

    def _rows(self, batch: Batch) -> Floats:
        return self._replaced(self.table.lookup(batch.tokens) * self.scale, batch)

    def _given(self, batch: Batch) -> Floats | None:
        if not batch.embeddings():
            return None
        return self._replaced(np.zeros((len(batch.tokens), self.width), np.float32), batch)

    def _replaced(self, values: Floats, batch: Batch) -> Floats:
        for rows, embeddings in batch.embeddings() if self.replaceable else ():
            values[rows] = embeddings
        return values
