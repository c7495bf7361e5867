"""Matrix products, the embedding, and the head with its choice of candidates."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from mobile_llm import graph as ops
from mobile_llm.compiler import rowwise
from mobile_llm.compiler.builder import Builder, float_stride, forms_for
from mobile_llm.compiler.packing import Piece, packed_row_bytes, pieces, rows_that_fit
from mobile_llm.compiler.program import Argument, Place
from mobile_llm.graph import Floats, Op
from mobile_llm.kernels import library
from mobile_llm.kernels.config import FEW_TOKENS, round_up
from mobile_llm.kernels.library import AS_FLOATS, AS_RECORDS, TOP_BINS, TOP_CANDIDATES, TOP_PARTS, TOP_SLOTS
from mobile_llm.weights.quants.layout import layout_of

MOST_PARTS = 3  # matrices in one launch
COUNT, OUTPUTS = 1, 3  # words of the step buffer


def matmul(b: Builder, op: ops.Matmul) -> None:
    parts: list[Piece] = []
    column = 0
    for _, run in groupby(op.weights, lambda weight: layout_of(weight.type)):
        tensors = tuple(run)
        own = pieces(b, tensors, rows_that_fit(b, packed_row_bytes(tensors[0])))
        parts += [replace(piece, first_row=column + piece.first_row) for piece in own]
        column += sum(tensor.rows for tensor in tensors)
    inputs, result = _inputs(b, op.x, forms_for(op.weights)), b.result(op, AS_FLOATS)
    for start in range(0, len(parts), MOST_PARTS):
        joined = parts[start : start + MOST_PARTS]
        # On a GPU only a single token gains by one launch; apart, the kernels are fewer and need fewer registers.
        for own in [[part] for part in joined] if b.config.in_groups and b.tokens > 1 else [joined]:
            _launch(b, own, op.x.width, inputs, result, bias=op.bias, scale=op.scale, joined=joined)


def gated_matmul(b: Builder, op: ops.GatedMatmul) -> None:
    rows, forms = rows_that_fit(b, max(packed_row_bytes(op.gate), packed_row_bytes(op.up))), b.wanted(op)
    inputs = _inputs(b, op.x, forms_for((op.gate, op.up)))
    if b.prefill and b.config.in_groups:  # a lane has no registers for the sums of both
        gate, up = ops.Matmul(op.x, (op.gate,)), ops.Matmul(op.x, (op.up,))
        for product in (gate, up):
            result = b.result(product, AS_FLOATS)
            for piece in pieces(b, product.weights, rows):
                _launch(b, [piece], op.x.width, inputs, result)
        rowwise.gate_into(b, op, ops.Gate(up, gate, op.activation))
        return
    result = b.result(op, forms)
    for pair in zip(pieces(b, (op.gate,), rows), pieces(b, (op.up,), rows), strict=True):
        _launch(b, list(pair), op.x.width, inputs, result, forms=forms, activation=op.activation)


def embed(b: Builder, op: ops.Embed) -> None:
    if op.table is not b.graph.head:
        stride = float_stride(op.width)
        place = Place(b.once(op, lambda: b.buffer("input", 4 * stride * b.config.chunk)), 0, stride)
        b.bucket.floats[op] = b.program.lookups[op] = place
        return
    out = b.new_floats(op)
    for piece in _head_pieces(b):
        kernel = library.simple(b.config, "embed", library.unpacker(b.config, piece.layout, op.width))
        table: list[Argument] = [piece.buffer, piece.first_row, piece.rows, float(op.scale)]
        b.launch(kernel, [b.program.step, *table, out.buffer, out.stride], lambda count, _: (1, count, 1))
        _as_images(b, weights=[1])


def head(b: Builder) -> None:
    graph, parts = b.graph, _head_pieces(b)
    chosen = graph.hidden.split(graph.hidden.width)[0]  # stands for the tokens that the head takes
    rowwise.convert(b, chosen, graph.hidden, forms_for((graph.head,)), head=True)
    inputs = _inputs(b, chosen, forms_for((graph.head,)))
    if not b.program.logits:
        for piece in parts:
            stride = float_stride(piece.rows)
            b.program.logits.append((Place(b.buffer("floats", 4 * stride * FEW_TOKENS), 0, stride), piece.rows))
        b.program.found.nbytes = FEW_TOKENS * len(parts) * TOP_SLOTS * 8
    sizes = {"BINS": TOP_BINS, "PARTS": TOP_PARTS, "SLOTS": TOP_SLOTS, "WANTED": TOP_CANDIDATES}
    find_peaks = library.simple(b.config, "top_peaks", "", b.config.lanes_for(TOP_BINS // b.config.vector), **sizes)
    select = library.simple(b.config, "top_select", "", b.config.lanes_for(TOP_BINS), **sizes)
    for number, (piece, (out, rows)) in enumerate(zip(parts, b.program.logits, strict=True)):
        result: list[Argument] = [out.buffer, out.stride, b.nothing, 0]
        own = [replace(piece, first_row=0)]
        _launch(b, own, graph.head.cols, inputs, result, scale=graph.scale, cap=graph.softcap, count_at=OUTPUTS)
        peaks = b.scratch("floats", 4 * FEW_TOKENS * TOP_PARTS * TOP_BINS)
        logits: list[Argument] = [out.buffer, out.stride, rows, -(-rows // (TOP_PARTS * TOP_BINS)), peaks]
        b.launch(find_peaks, logits, lambda count, _: (TOP_PARTS, count, 1))
        b.launch(select, [*logits, b.program.found, number, len(parts), piece.first_row], lambda n, _: (1, n, 1))


def _head_pieces(b: Builder) -> list[Piece]:
    """A piece's logits must fit one allocation too."""
    return pieces(b, (b.graph.head,), rows_that_fit(b, max(packed_row_bytes(b.graph.head), 8 * FEW_TOKENS)))


def _inputs(b: Builder, x: Op, forms: int) -> list[Argument]:
    """INPUTS of common.cl."""
    missing = forms & AS_RECORDS if x not in b.bucket.records else 0
    if forms & AS_FLOATS and b.bucket.floats[x].at:
        missing |= AS_FLOATS
    if missing:
        rowwise.convert(b, x, x, missing)
    place = b.bucket.floats[x] if forms & AS_FLOATS else Place(b.nothing, 0, 0)
    return [place.buffer, place.stride, b.bucket.records[x] if forms & AS_RECORDS else b.nothing]


def _rounded_to_bf16(b: Builder, inputs: list[Argument], cols: int) -> list[Argument]:
    tokens = b.config.record_tokens(b.tokens)
    blocks = b.scratch("floats", 2 * round_up(cols, 32) * tokens)
    kernel = library.simple(b.config, "round_bf16", WIDTH=cols, TOKENS=tokens)
    b.launch(kernel, [*inputs[:2], blocks], lambda count, _: (1, count, 1))
    return [blocks, 0, b.nothing]


def _launch(
    b: Builder,
    parts: list[Piece],
    cols: int,
    inputs: list[Argument],
    result: list[Argument],
    *,
    forms: int = AS_FLOATS,
    activation: str | None = None,
    bias: Floats | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
    count_at: int = COUNT,
    joined: list[Piece] | None = None,
) -> None:
    """`joined` are the parts that a single token takes in one launch, whose order of sums a few must follow."""
    layouts = tuple(part.layout for part in parts)
    side_by_side = [part.rows for part in (parts[:1] if activation else parts)]
    alike = joined if joined and not b.prefill else parts
    rows = parts[0].rows if activation else sum(part.rows for part in alike)
    shape = b.config.matrix_shape([part.layout for part in alike], rows, cols, b.tokens)
    features = {"bias": bias is not None, "softcap": bool(cap)}
    kernel = library.matrix(b.config, layouts, cols, shape, b.tokens, forms=forms, activation=activation, **features)
    if b.config.takes_bf16(layouts):
        inputs = _rounded_to_bf16(b, inputs, cols)
    arguments: list[Argument] = [b.program.step, count_at, cols, *inputs, *result, parts[0].first_row]
    first_weights = len(arguments)
    for part in reversed(parts):
        arguments += [part.buffer, part.rows]
    arguments += [b.constant(bias), float(scale), float(cap)]
    across, tokens = sum(-(-rows // shape.rows) for rows in side_by_side), shape.tokens * shape.token_lanes
    b.launch(kernel, arguments, lambda count, _: (across, -(-count // tokens), 1))
    _as_images(b, weights=range(first_weights, first_weights + 2 * len(parts), 2), records=[2 + len(inputs)])


def _as_images(b: Builder, **arguments: Sequence[int]) -> None:
    """Marks the last launch's arguments of each role, if the config reads that role through the texture unit."""
    launch = b.launches[-1]
    for role in b.config.images:
        launch.images |= dict.fromkeys(arguments.get(role, ()), launch.kernel.vector if role == "weights" else 4)
