"""The matrix kernels of a GPU, specialised for a config and for tensor types."""

from functools import lru_cache

from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.config import MatrixShape
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.library import unpacker
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, read, renamed
from mobile_llm.weights.quants.layout import Layout


@lru_cache(256)
def matrix(
    config: GPUConfig,
    layouts: tuple[Layout, ...],
    cols: int,
    shape: MatrixShape,
    bucket: int,
    *,
    forms: int = AS_FLOATS,
    activation: str | None = None,  # makes it gated
    bias: bool = False,
    softcap: bool = False,
) -> Kernel:
    q8_tokens = config.q8_tokens(bucket)
    job = "matvec" if bucket == 1 else "matvec_few" if q8_tokens < config.chunk else "matmul"
    name = "_".join([job, *["gated"] * bool(activation), *dict.fromkeys(layout.type.name for layout in layouts)])
    constants: Constants = {
        "PARTS": len(layouts),
        "ROWS": shape.rows,
        "SLICES": shape.slices,
        "TOKENS": shape.tokens,
        "TOGETHER": shape.together,
        "TOKEN_LANES": shape.token_lanes,
        "Q8_TOKENS": q8_tokens,
        "FORMS": forms,
        "GATED": bool(activation),
        "PAIRED": False,
        "ACTIVATION": f"ACTIVATION_{activation}",
        "BIAS": bias,
        "SOFTCAP": softcap,
    }
    text = defines(constants) + config.matrix_prologue(layouts, bucket)
    for part, layout in enumerate(layouts):
        if (first := layouts.index(layout)) < part:
            text += defines({f"multiply_{part}": f"multiply_{first}"})
            continue
        tile = config.tile_source(layout, bucket) if layout.quant else ""
        loops = tile + read(CL / "gpu/multiply.cl")
        unpack = unpacker(config, layout, "cols")
        text += renamed(defines({"UNROLL": config.unroll(layout, bucket)}) + unpack + loops, f"_{part}")
    entry = "gpu/matmul.cl" if job == "matmul" else "gpu/matvec.cl"
    return Kernel(name, text + read(CL / entry).replace("NAME", name), shape.vector, shape.lanes)
