"""Launches of the CPU's matrix kernels."""

from typing import Any

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.packing import Piece
from mobile_llm.compiler.program import Argument, Buffer
from mobile_llm.compiler.tiles import Tiles
from mobile_llm.graph import Floats
from mobile_llm.kernels import cpu_products
from mobile_llm.kernels.abi import AS_FLOATS, STEP_TOKENS
from mobile_llm.kernels.config import round_up
from mobile_llm.kernels.widening import OUTLIER_RATIO, TILE_TOKENS, spans_bytes
from mobile_llm.weights.quants.layout import BLOCK, Layout


def with_spans(b: Builder, inputs: list[Argument], cols: int, outlier_ratio: int) -> list[Argument]:
    """INPUTS of common.cl whose floats are also quantised, for products that widen their weights."""
    tokens = b.config.q8_tokens(b.tokens)
    spans = b.scratch("q8", spans_bytes(cols, tokens))
    kernel = cpu_products.converter(b.config, "quantize_spans", Q8_TOKENS=tokens, ROUTED=False, GATHERED=False)
    arguments = [b.program.step, STEP_TOKENS, cols, *inputs[:2], spans, b.nothing, outlier_ratio]
    b.launch(kernel, arguments, lambda n: (1, -(-n.tokens // TILE_TOKENS), 1))
    return [*inputs[:2], spans]


def quantize_tiles(
    b: Builder, x: list[Argument], cols: int, spans: Buffer, tiles: Tiles, sources: Buffer | None
) -> None:
    """The rows of the experts' tiles as spans: from the same rows of x, or from the tokens that `sources` names."""
    constants = {"Q8_TOKENS": tiles.q8_rows, "ROUTED": True, "GATHERED": sources is not None}
    kernel, most = cpu_products.converter(b.config, "quantize_spans", **constants), cpu_products.MOST_TOKENS
    arguments = [tiles.buffer, 0, cols, *x, spans, sources or b.nothing, OUTLIER_RATIO]
    b.launch(
        kernel, arguments, lambda n: (1, -(-min(n.tokens * tiles.used, most) // TILE_TOKENS), tiles.count(n.tokens))
    )


def _rounded_to_bf16(b: Builder, inputs: list[Argument], cols: int) -> list[Argument]:
    tokens = b.config.q8_tokens(b.tokens)
    blocks = b.scratch("floats", 2 * round_up(cols, 32) * tokens)
    kernel = cpu_products.converter(b.config, "round_bf16", WIDTH=cols, TOKENS=tokens)
    b.launch(kernel, [*inputs[:2], blocks], lambda n: (1, n.tokens, 1))
    return [blocks, 0, b.nothing]


def _paired(
    b: Builder, inputs: list[Argument], layouts: tuple[Layout, ...], cols: int, count_at: int
) -> list[Argument]:
    """Each type of weights has its own pairs of tokens, in the place of the first part with that type."""
    size, pairs = cpu_products.pairs_bytes(cols), b.once("token pairs", lambda: b.buffer("q8", 0))
    pairs.nbytes = max(pairs.nbytes, len(layouts) * size)
    blocks = round_up(cols, max(layout.step for layout in layouts)) // BLOCK  # a step may reach past the row
    for layout in dict.fromkeys(layout for layout in layouts if layout.quant):
        kernel = cpu_products.pair_tokens(b.config, layout)
        arguments: list[Argument] = [b.program.step, count_at, blocks, inputs[2], pairs, layouts.index(layout) * size]
        b.launch(kernel, arguments, lambda n: (-(-blocks // cpu_products.PAIRED_BLOCKS), 1, 1))
    return [*inputs[:2], pairs]


def launch(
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
    count_at: int = STEP_TOKENS,
    tiles: Tiles | None = None,
) -> None:
    """The parts lie side by side, or with an activation they are the gate and what it gates."""
    layouts = tuple(part.layout for part in parts)
    features: dict[str, Any] = {
        "bias": bias is not None,
        "softcap": bool(cap),
        "routed_rows": tiles.q8_rows if tiles else 0,
    }
    kernel = cpu_products.matrix(b.config, layouts, cols, b.tokens, forms=forms, activation=activation, **features)
    if b.config.takes_bf16(layouts) and not tiles:
        inputs = _rounded_to_bf16(b, inputs, cols)
    if b.config.pairs_tokens(b.tokens) and not tiles and any(layout.quant for layout in layouts):
        inputs = _paired(b, inputs, layouts, cols, count_at)
    arguments: list[Argument] = [
        tiles.buffer if tiles else b.program.step,
        count_at,
        cols,
        *inputs,
        *result,
        parts[0].first_row,
    ]
    for part in reversed(parts):
        arguments += [part.buffer, part.rows]
    arguments += [b.constant(bias), float(scale), float(cap)]
    rows, tokens = cpu_products.group_shape(b.config, b.tokens)
    across = sum(-(-part.rows // rows) for part in (parts[:1] if activation else parts))
    if tiles:
        b.launch(kernel, arguments + tiles.arguments, lambda n: (across, 1, tiles.count(n.tokens)))
    else:
        b.launch(kernel, arguments, lambda n: (across, -(-n.tokens // tokens), 1))
