"""The matrix kernels of a GPU, specialised for a config and for tensor types."""

from mobile_llm.kernels import library
from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.config import FEW_TOKENS, MatrixShape
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import Kernel
from mobile_llm.kernels.unpack import Unpacker
from mobile_llm.weights.quants.layout import Layout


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
        ROWS=shape.rows,
        SLICES=shape.slices,
        TOKENS=shape.tokens,
        UNROLLED=bucket == 1 and config.dot != "float",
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
