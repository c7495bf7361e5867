"""Launches of a GPU's matrix kernels."""

from copy import copy
from itertools import groupby
from typing import NamedTuple

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.ops import rowwise
from mobile_llm.compiler.ops.activations import Activation
from mobile_llm.compiler.packing import Piece
from mobile_llm.compiler.program import Argument, Buffer
from mobile_llm.compiler.tiles import Tiles
from mobile_llm.graph import Floats, Op
from mobile_llm.kernels import gpu_products
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8, STEP_TOKENS
from mobile_llm.kernels.baseline import BaselineConfig
from mobile_llm.kernels.config import FEW_TOKENS, MatrixShape, round_up
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.weights.quants.layout import BLOCK

MOST_PARTS = 3  # matrices in one launch


def side_by_side(
    b: Builder,
    x: Op,
    parts: list[Piece],
    result: list[Argument],
    *,
    bias: Floats | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
    count_at: int = STEP_TOKENS,
) -> None:
    """softcap(x times each part * scale + bias), into the floats of `result` from each part's first row on."""
    if isinstance(b.config, BaselineConfig):
        for part in parts:
            _baseline(b, x, part, result, [b.constant(bias), float(scale), float(cap), int(bias is not None)])
        return
    for _, alike in groupby(parts, lambda part: part.layout.quant is None):
        remaining = list(alike)
        if _config(b).widens(remaining[0].layout, b.tokens):
            matmul(b, quantized(b, x), remaining, result, bias, scale)
            continue
        for start in range(0, len(remaining), MOST_PARTS):
            joined = remaining[start : start + MOST_PARTS]
            # Only a single token gains by one launch; apart, the kernels are fewer and need fewer registers.
            for own in [[part] for part in joined] if b.tokens > 1 else [joined]:
                _matvec(b, x, own, result, bias=bias, scale=scale, cap=cap, count_at=count_at, joined=joined)


def gated(b: Builder, op: Op, x: Op, gates: list[Piece], ups: list[Piece], activation: Activation) -> None:
    """activation(x times gates) * (x times ups), as the value of `op`."""
    mixed = bool(gates[0].layout.quant) != bool(ups[0].layout.quant)
    if b.prefill or mixed or isinstance(b.config, BaselineConfig):  # no kernel has the sums of both
        gate, up = copy(op), copy(op)
        spans = quantized(b, x) if not mixed and _config(b).widens(gates[0].layout, b.tokens) else None
        for product, parts in ((gate, gates), (up, ups)):
            if spans:
                matmul(b, spans, parts, b.result(product, AS_FLOATS))
            else:
                side_by_side(b, x, parts, b.result(product, AS_FLOATS))
        rowwise.Gate(up, gate, activation).lower(b, result=op)
        del b.bucket.floats[gate], b.bucket.floats[up]
        return
    forms = b.wanted(op)
    result = b.result(op, forms)
    for pair in zip(gates, ups, strict=True):
        _matvec(b, x, list(pair), result, forms=forms, activation=activation)


def routed_shape(b: Builder, parts: list[Piece], cols: int, used: int) -> MatrixShape:
    """A prompt leaves each expert few tokens, so it takes the kernels of a decode step."""
    layouts = [part.layout for part in parts]
    return _config(b).matrix_shape(layouts, parts[0].rows * used, cols, min(b.tokens, FEW_TOKENS), gated=True)


def routed(
    b: Builder,
    parts: list[Piece],
    cols: int,
    inputs: tuple[Buffer, int],
    result: list[Argument],
    tiles: Tiles,
    *,
    forms: int,
    activation: str | None,
) -> None:
    """Each tile's rows of `inputs` times its expert: one matrix, or with an activation a gate and what it gates."""
    config, (x, stride), first = _config(b), inputs, parts[0]
    b.program.routes = True
    weights = [argument for part in parts for argument in (part.buffer, part.rows)]
    common: list[Argument] = [cols, stride, *result, first.first_row, *weights, b.nothing, 1.0, 0.0]
    if isinstance(config, BaselineConfig):
        kernel = gpu_products.baseline(config, first.layout, routed=True)
        where: list[Argument] = [tiles.buffer, tiles.source_word, tiles.first_slot, tiles.end_slot, tiles.slot_rows]
        b.launch(kernel, [x, *common, 0, *where], lambda n: (-(-first.rows // kernel.lanes), tiles.count(n.tokens), 1))
        return
    shape, layouts = routed_shape(b, parts, cols, tiles.used), tuple(part.layout for part in parts)
    bucket = min(b.tokens, FEW_TOKENS)
    kernel = gpu_products.matvec(config, layouts, shape, bucket, forms=forms, activation=activation, routed=True)
    across = -(-first.rows // shape.rows)
    arguments: list[Argument] = [x, _vector_bits(shape), tiles.buffer, 0, *common, *tiles.arguments]
    b.launch(kernel, arguments, lambda n: (across, 1, tiles.count(n.tokens)))
    _read_as_images(b, [x, *(part.buffer for part in parts)])


class Spans(NamedTuple):
    """A value as quantize_spans.cl leaves it. It lasts until the next is made, which clears `wanted`."""

    cols: int
    floats: tuple[Buffer, int]
    inputs: Buffer
    outliers: Buffer
    wanted: Buffer  # a bit for each column in which some token has an outlier


def quantized(b: Builder, x: Op) -> Spans:
    """Two masks take turns, so that each launch can clear the next one's."""
    config, words = _config(b), b.once("mask words", lambda: max(matrix.cols for matrix in b.graph.matrices) // BLOCK)
    masks: list[Buffer] = b.once("masks", lambda: [b.buffer("floats", 4 * words) for _ in range(2)])
    masks.reverse()
    floats, tokens = _held_as(b, x, AS_FLOATS), round_up(b.tokens, 64)
    inputs = b.scratch("q8", tokens * gpu_products.span_bytes(x.width))
    outliers = b.scratch("floats", tokens * gpu_products.outlier_bytes(x.width))
    kernel, together = gpu_products.quantize_spans(config)
    arguments: list[Argument] = [b.program.step, *floats, x.width, inputs, outliers, *masks, words]
    b.launch(kernel, arguments, lambda n: (-(-n.tokens // together), 1, 1))
    return Spans(x.width, floats, inputs, outliers, masks[0])


def matmul(
    b: Builder, spans: Spans, parts: list[Piece], result: list[Argument], bias: Floats | None = None, scale: float = 1.0
) -> None:
    """Each part is widened and multiplied a slab of rows at a time, in scratch memory that all the layers share."""
    b.program.widens_in_memory = True
    config, cols = _config(b), spans.cols
    ragged = any(part.rows % 4 or part.first_row % 4 for part in parts)
    (kernel, shape), tile = gpu_products.matmul(config, ragged), config.row_tile
    wide, exact = b.once("widened", lambda: (b.buffer("q8", 0), b.buffer("floats", 0)))
    finish: list[Argument] = [b.constant(bias), int(bias is not None), float(scale)]

    def slab(part: Piece, start: int, rows: int) -> None:
        tiles = -(-rows // tile)
        wide.nbytes = max(wide.nbytes, tiles * tile * gpu_products.span_bytes(cols))
        exact.nbytes = max(exact.nbytes, tiles * tile * 2 * cols)
        place = [*result[:2], part.first_row + start]
        arguments: list[Argument] = [part.buffer, start, cols, spans.wanted, wide, exact]
        arguments += [b.program.step, rows, spans.outliers, *spans.floats, *place]
        b.launch(gpu_products.widen(config, part.layout), arguments, lambda n: (tiles, 1, 1))
        _read_as_images(b, [part.buffer])
        arguments = [wide, spans.inputs, b.program.step, cols, rows, spans.outliers, exact, *place, *finish]
        tokens = shape.tokens * shape.token_lanes
        b.launch(kernel, arguments, lambda n: (-(-n.tokens // tokens), -(-rows // shape.rows), 1))
        _read_as_images(b, [wide, spans.inputs])

    row_bytes = gpu_products.span_bytes(cols) + 2 * cols
    most = max(1, min(config.widened_bytes, b.max_alloc) // row_bytes // tile) * tile
    for part in parts:
        rows = round_up(-(-part.rows // -(-part.rows // most)), tile)
        for start in range(0, part.rows, rows):
            slab(part, start, min(rows, part.rows - start))


def _held_as(b: Builder, x: Op, form: int) -> tuple[Buffer, int]:
    """The buffer that has x in this form from its start, and its stride: in floats, or in q8 blocks."""
    if x not in b.bucket.q8 if form == AS_Q8 else b.bucket.floats[x].at:
        rowwise.convert(b, x, x, form)
    if form == AS_Q8:
        return b.bucket.q8[x], b.config.q8_tokens(b.tokens)
    return b.bucket.floats[x].buffer, b.bucket.floats[x].stride


def _matvec(
    b: Builder,
    x: Op,
    parts: list[Piece],
    result: list[Argument],
    *,
    forms: int = AS_FLOATS,
    activation: str | None = None,
    bias: Floats | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
    count_at: int = STEP_TOKENS,
    joined: list[Piece] | None = None,
) -> None:
    """`joined` are the parts that a single token takes in one launch, whose order of sums a few must follow."""
    config, layouts, alike = _config(b), tuple(part.layout for part in parts), joined or parts
    quantised = layouts[0].quant is not None
    rows = parts[0].rows if activation else sum(part.rows for part in alike)
    if b.prefill and not quantised:
        shape = config.float_shape()
    else:
        shape = config.matrix_shape([part.layout for part in alike], rows, x.width, b.tokens, bool(activation))
    kernel = gpu_products.matvec(
        config, layouts, shape, b.tokens, forms=forms, activation=activation, bias=bias is not None, softcap=bool(cap)
    )
    inputs, stride = _held_as(b, x, AS_Q8 if quantised else AS_FLOATS)
    arguments: list[Argument] = [inputs, _vector_bits(shape), b.program.step, count_at, x.width, stride]
    arguments += [*result, parts[0].first_row]
    for part in parts:
        arguments += [part.buffer, part.rows]
    arguments += [b.constant(bias), float(scale), float(cap)]
    across = sum(-(-part.rows // shape.rows) for part in (parts[:1] if activation else parts))
    tokens, several = shape.tokens * shape.token_lanes, b.tokens > 1
    b.launch(kernel, arguments, lambda n: (-(-n.tokens // tokens), across, 1) if several else (across, 1, 1))
    _read_as_images(b, [inputs, *(part.buffer for part in parts)])


def _baseline(b: Builder, x: Op, part: Piece, result: list[Argument], finish: list[Argument]) -> None:
    kernel, (inputs, stride) = gpu_products.baseline(_config(b), part.layout), _held_as(b, x, AS_FLOATS)
    arguments = [inputs, x.width, stride, *result, part.first_row, part.buffer, part.rows, *finish]
    b.launch(kernel, arguments, lambda n: (-(-part.rows // kernel.lanes), n.tokens, 1))


def _read_as_images(b: Builder, buffers: list[Buffer]) -> None:
    """Marks these arguments of the last launch, where the config reads their role through the texture unit."""
    launch = b.launches[-1]
    for index, argument in enumerate(launch.arguments):
        if isinstance(argument, Buffer) and argument in buffers and argument.role in b.config.images:
            launch.images[index] = launch.kernel.vector if argument.role == "weights" else 4


def _vector_bits(shape: MatrixShape) -> int:
    """A group's vectors of rows are 2 to this power. As an argument, it lets matrices of any size share a kernel."""
    return (shape.rows // shape.vector).bit_length() - 1


def _config(b: Builder) -> GPUConfig:
    assert isinstance(b.config, GPUConfig)
    return b.config
