"""Launches of a GPU's matrix kernels."""

from collections.abc import Sequence
from copy import copy

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.ops import rowwise
from mobile_llm.compiler.ops.activations import Activation
from mobile_llm.compiler.packing import Piece
from mobile_llm.compiler.program import Argument, Place
from mobile_llm.graph import Floats, Op
from mobile_llm.kernels import gpu_products
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8, STEP_TOKENS
from mobile_llm.kernels.gpu import GPUConfig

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
    inputs = _inputs(b, x, parts)
    for start in range(0, len(parts), MOST_PARTS):
        joined = parts[start : start + MOST_PARTS]
        # Only a single token gains by one launch; apart, the kernels are fewer and need fewer registers.
        for own in [[part] for part in joined] if b.tokens > 1 else [joined]:
            _launch(b, own, x.width, inputs, result, bias=bias, scale=scale, cap=cap, count_at=count_at, joined=joined)


def gated(b: Builder, op: Op, x: Op, gates: list[Piece], ups: list[Piece], activation: Activation) -> None:
    """activation(x times gates) * (x times ups), as the value of `op`."""
    inputs, forms = _inputs(b, x, [*gates, *ups]), b.wanted(op)
    if b.prefill:  # a lane has no registers for the sums of both
        gate, up = copy(op), copy(op)
        for product, parts in ((gate, gates), (up, ups)):
            result = b.result(product, AS_FLOATS)
            for part in parts:
                _launch(b, [part], x.width, inputs, result)
        rowwise.Gate(up, gate, activation).lower(b, result=op)
        return
    result = b.result(op, forms)
    for pair in zip(gates, ups, strict=True):
        _launch(b, list(pair), x.width, inputs, result, forms=forms, activation=activation)


def _inputs(b: Builder, x: Op, parts: list[Piece]) -> list[Argument]:
    forms = sum({AS_Q8 if part.layout.quant else AS_FLOATS for part in parts})
    missing = forms & AS_Q8 if x not in b.bucket.q8 else 0
    if forms & AS_FLOATS and b.bucket.floats[x].at:
        missing |= AS_FLOATS
    if missing:
        rowwise.convert(b, x, x, missing)
    place = b.bucket.floats[x] if forms & AS_FLOATS else Place(b.nothing, 0, 0)
    return [place.buffer, place.stride, b.bucket.q8[x] if forms & AS_Q8 else b.nothing]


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
    count_at: int = STEP_TOKENS,
    joined: list[Piece] | None = None,
) -> None:
    """`joined` are the parts that a single token takes in one launch, whose order of sums a few must follow."""
    assert isinstance(b.config, GPUConfig)
    layouts = tuple(part.layout for part in parts)
    side_by_side = [part.rows for part in (parts[:1] if activation else parts)]
    alike = joined if joined and not b.prefill else parts
    rows = parts[0].rows if activation else sum(part.rows for part in alike)
    shape = b.config.matrix_shape([part.layout for part in alike], rows, cols, b.tokens)
    features = {"bias": bias is not None, "softcap": bool(cap)}
    kernel = gpu_products.matrix(
        b.config, layouts, cols, shape, b.tokens, forms=forms, activation=activation, **features
    )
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
