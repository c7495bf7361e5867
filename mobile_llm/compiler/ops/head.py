"""The language-model head, and the choice of its highest logits on the device."""

from dataclasses import replace

from mobile_llm.compiler import gpu_products, products
from mobile_llm.compiler.builder import Builder, float_stride
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops import rowwise
from mobile_llm.compiler.ops.activations import softcap
from mobile_llm.compiler.ops.matmul import product_inputs
from mobile_llm.compiler.packing import Piece, packed_row_bytes, pieces, rows_that_fit
from mobile_llm.compiler.program import Argument, Place
from mobile_llm.graph import Floats, Graph, Op, node
from mobile_llm.kernels import library
from mobile_llm.kernels.abi import STEP_OUTPUTS, TOP_BINS, TOP_PARTS, TOP_SLOTS
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.tensor import Tensor


@node
class Head(Op):
    """softcap(x times weight * scale), for the tokens of a batch that ask for logits."""

    x: Op
    weight: Tensor  # [vocabulary, x.width]; the very object in Embed.table when the two are tied
    scale: float = 1.0
    softcap: float = 0.0
    likely: float = 0.0  # the share of the rows, from the first on, that a `likely` batch is content with

    @property
    def likely_rows(self) -> int:
        return round(self.likely * self.width / 64) * 64 or self.width

    @property
    def width(self) -> int:
        return self.weight.rows

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    def reference(self, run: Evaluation) -> Floats:
        return softcap(run.product(run[self.x], self.weight) * self.scale, self.softcap)

    def lower(self, b: Builder) -> None:
        program, parts, forms = b.program, head_pieces(b, self.weight), b.forms_for(self.matrices)
        chosen = self.x.split(self.x.width)[0]  # stands for the tokens that the head takes
        rowwise.convert(b, chosen, self.x, forms, head=True)
        inputs = product_inputs(b, chosen, forms)
        if not program.logits:
            for piece in parts:
                stride = float_stride(piece.rows)
                program.logits.append((Place(b.buffer("floats", 4 * stride * FEW_TOKENS), 0, stride), piece.rows))
            program.candidates.nbytes = FEW_TOKENS * len(parts) * TOP_SLOTS * 8
        find_peaks = library.kernel(b.config, "top_peaks", b.config.lanes_for(TOP_BINS // b.config.vector))
        select = library.kernel(b.config, "top_select", b.config.lanes_for(TOP_BINS))
        for number, (piece, (out, rows)) in enumerate(zip(parts, program.logits, strict=True)):
            result: list[Argument] = [out.buffer, out.stride, b.nothing, 0]
            own = [replace(piece, first_row=0)]
            scale, cap = self.scale, self.softcap
            if b.config.in_groups:
                gpu_products.side_by_side(b, chosen, own, result, scale=scale, cap=cap, count_at=STEP_OUTPUTS)
            else:
                products.launch(b, own, self.weight.cols, inputs, result, scale=scale, cap=cap, count_at=STEP_OUTPUTS)
            peaks = b.scratch("floats", 4 * FEW_TOKENS * TOP_PARTS * TOP_BINS)
            logits: list[Argument] = [out.buffer, out.stride, rows, -(-rows // (TOP_PARTS * TOP_BINS)), peaks]
            b.launch(find_peaks, logits, lambda n: (TOP_PARTS, n.tokens, 1))
            found: list[Argument] = [program.candidates, number, len(parts), piece.first_row]
            b.launch(select, [*logits, *found], lambda n: (1, n.tokens, 1))
            b.bucket.first_piece = b.bucket.first_piece or len(b.launches)


def with_head(hidden: Op, weight: Tensor, scale: float = 1.0, softcap: float = 0.0) -> Graph:
    """A language model: its outputs are "hidden" and "logits"."""
    return Graph({"hidden": hidden, "logits": Head(hidden, weight, scale, softcap)})


def head_pieces(b: Builder, weight: Tensor) -> list[Piece]:
    """A piece's logits must fit one allocation too. The likely rows are a piece of their own."""
    most, head = rows_that_fit(b, max(packed_row_bytes(weight), 8 * FEW_TOKENS)), b.graph.head
    cut = head.likely_rows if isinstance(head, Head) and head.weight is weight else weight.rows
    if cut == weight.rows:
        return pieces(b, (weight,), most)
    likely, rest = b.pool.once((weight, cut), lambda: (weight.take(slice(cut)), weight.take(slice(cut, None))))
    others = [replace(piece, first_row=cut + piece.first_row) for piece in pieces(b, (rest,), most)]
    return pieces(b, (likely,), most) + others
