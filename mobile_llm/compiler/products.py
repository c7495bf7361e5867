"""Launches of the matrix kernels."""

from collections.abc import Sequence

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.packing import Piece
from mobile_llm.compiler.program import Argument
from mobile_llm.graph import Floats
from mobile_llm.kernels import library
from mobile_llm.kernels.abi import AS_FLOATS, STEP_TOKENS
from mobile_llm.kernels.config import round_up


def _rounded_to_bf16(b: Builder, inputs: list[Argument], cols: int) -> list[Argument]:
    tokens = b.config.q8_tokens(b.tokens)
    blocks = b.scratch("floats", 2 * round_up(cols, 32) * tokens)
    kernel = library.simple(b.config, "round_bf16", WIDTH=cols, TOKENS=tokens)
    b.launch(kernel, [*inputs[:2], blocks], lambda n: (1, n.tokens, 1))
    return [blocks, 0, b.nothing]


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
    b.launch(kernel, arguments, lambda n: (across, -(-n.tokens // tokens), 1))
    read_as_images(b, weights=range(first_weights, first_weights + 2 * len(parts), 2), q8=[2 + len(inputs)])


def read_as_images(b: Builder, **arguments: Sequence[int]) -> None:
    """Marks the last launch's arguments of each role, if the config reads that role through the texture unit."""
    launch = b.launches[-1]
    for role in b.config.images:
        launch.images |= dict.fromkeys(arguments.get(role, ()), launch.kernel.vector if role == "weights" else 4)
