"""The matrix kernels of a GPU, specialised for a config and for tensor types."""

from mobile_llm.kernels import library
from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.config import FEW_TOKENS, MatrixShape
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import Kernel
from mobile_llm.kernels.unpack import Unpacker
from mobile_llm.kernels.widening import OUTLIER_RATIO, QUIET_RATIO, SPAN
from mobile_llm.weights.quants.layout import Layout

# The rows of a span that follow its int8, in the layouts of cl/gpu/spans.cl. Each has a word for every row or token.
RATIO_ROW = SPAN // 4  # the scale before over this one; in the weights' first span, the scale of their last
PEAK_ROW = RATIO_ROW + 1  # the largest size among its values, from which its scale comes
OFFSET_ROW = LOUD_ROW = RATIO_ROW + 2  # -128 times the sum of the inputs; a bit for each loud block of the weights
UNIT_ROW, ANY_LOUD_ROW = RATIO_ROW + 3, RATIO_ROW + 4  # of the weights, in their first span
SPAN_ROWS = RATIO_ROW + 5
LIST_HEADER = 2  # entries before a token's outliers

SPANS = {name: value for name, value in list(globals().items()) if name.endswith(("_ROW", "_ROWS", "_HEADER"))}
SPANS |= {"SPAN": SPAN, "OUTLIER_RATIO": OUTLIER_RATIO, "QUIET_RATIO": QUIET_RATIO}


def matvec(
    config: GPUConfig,
    layouts: tuple[Layout, ...],
    shape: MatrixShape,
    bucket: int,
    *,
    forms: int = AS_FLOATS,
    activation: str | None = None,  # makes it gated
    bias: bool = False,
    softcap: bool = False,
    routed: bool = False,
) -> Kernel:
    """For matrices that are all quantised, or all of floats. Each weight is used exactly as it is."""
    quantised = layouts[0].quant is not None
    template = "matvec" if quantised else "matmul_floats" if bucket > FEW_TOKENS else "matvec_floats"
    job = "matmul" if template == "matmul_floats" else "matvec" if bucket == 1 else "matvec_few"
    types = [layout.type.name for layout in layouts]
    return library.kernel(
        config,
        template,
        shape.lanes,
        NAME="_".join([job, *["routed"] * routed, *["gated"] * bool(activation), *dict.fromkeys(types)]),
        TYPES=tuple(Unpacker(layout, config.signed_dot) for layout in layouts),
        VECTOR=shape.vector,
        GATED_ROWS=shape.rows if activation else 0,
        TOKENS=shape.tokens,
        SINGLE=bucket == 1,
        RUN=config.decode_blocks,
        UNROLLED=bucket == 1 and config.unrolls(layouts),
        FORMS=forms,
        GATED=bool(activation),
        ACTIVATION=f"ACTIVATION_{activation}",
        BIAS=bias,
        SOFTCAP=softcap,
        ROUTED=routed,
    )


def baseline(config: GPUConfig, layout: Layout, *, routed: bool = False) -> Kernel:
    """One kernel for any number of tokens."""
    name = f"matvec_{'routed_' * routed}{layout.type.name}"
    return library.kernel(config, "matvec", config.group, NAME=name, TYPE=Unpacker(layout, False), ROUTED=routed)


def span_bytes(cols: int) -> int:
    """Of one row or token as int8."""
    return -(-cols // SPAN) * SPAN_ROWS * 4


def outlier_bytes(cols: int) -> int:
    """Of one token's list."""
    return 8 * (LIST_HEADER + 1 + cols // OUTLIER_RATIO)


def quantize_spans(config: GPUConfig) -> tuple[Kernel, int]:
    """With the tokens of a group."""
    lanes = min(config.most_lanes, 16 * config.span_slices)
    slices = min(config.span_slices, lanes)
    kernel = library.kernel(config, "quantize_spans", lanes, SLICES=slices, **_spans(config))
    return kernel, lanes // slices


def widen(config: GPUConfig, layout: Layout) -> Kernel:
    """A group takes a tile of rows."""
    vectors = config.row_tile // 4
    slices = max(1, min(config.span_slices, config.most_lanes // vectors))
    own = {"NAME": f"widen_{layout.type.name}", "TYPE": Unpacker(layout, signed_dot=False), "SLICES": slices}
    return library.kernel(config, "widen", vectors * slices, BYTE_FLOATS=config.byte_floats, **own, **_spans(config))


def matmul(config: GPUConfig, ragged: bool = False) -> tuple[Kernel, MatrixShape]:
    """For every type, once it is widened. A `ragged` result does not consist of aligned vectors of 4 floats."""
    shape = config.prefill_shape()
    own = {"ROWS": shape.rows, "TOKENS": shape.tokens, "ROW_VECTORS": shape.vector // 4, "UNROLL": config.prefill_words}
    return library.kernel(config, "matmul", shape.lanes, RAGGED=ragged, **own, **_spans(config)), shape


def _spans(config: GPUConfig) -> dict[str, int]:
    return SPANS | {"TOKEN_TILE": config.token_tile, "ROW_TILE": config.row_tile}
