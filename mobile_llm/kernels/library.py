"""Each shared kernel, specialised for a config and a model's sizes. The .cl files explain the constants."""

from functools import lru_cache

from gguf import GGMLQuantizationType as Type

from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.config import KernelConfig, MatrixShape
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, read, renamed
from mobile_llm.weights.quants.layout import Layout


def simple(config: KernelConfig, name: str, before: str = "", lanes: int = 0, /, **constants: int | str) -> Kernel:
    """The kernel of ops/`name`.cl."""
    text = defines(constants) + before + read(CL / f"ops/{name}.cl")
    return Kernel(name, text, config.vector, lanes or config.lanes)


def unpacker(config: KernelConfig, layout: Layout, cols: int | str) -> str:
    constants: dict[str, int | str] = {"TILE": config.tile_rows, "COLS": cols}
    constants |= {"STEP": layout.step, "WORDS": layout.words}
    if quant := layout.quant:
        (low_bits, lowest_bit), *high = quant.planes
        constants |= {"FLOAT_BITS": 0, "HEADER": layout.header, "GROUP": quant.group, "ZERO": quant.zero}
        constants |= {"LOW_BITS": low_bits, "LOWEST_BIT": lowest_bit, "HIGH_BITS": high[0][0] if high else 0}
        constants |= {"SIGNED": quant.signed, "LOOKUP": quant.lookup, "HAS_MINIMUM": quant.m is not None}
        constants |= {"SLOT_BITS": quant.slot_bits, "FIRST_SLOT": layout.first_slot, "SUB_ZERO": quant.sub_zero}
    else:
        constants |= {"FLOAT_BITS": 32 * layout.words // layout.step, "BRAIN_FLOAT": layout.type == Type.BF16}
    return defines(constants) + read(CL / "unpack.cl")


@lru_cache(256)
def matrix(
    config: KernelConfig,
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
    alike = len(set(layouts)) == 1 and layouts[0].quant is not None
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
        "PAIRED": bool(activation) and alike and bucket == 1 and not config.in_groups,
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
        loops = tile + read(CL / ("cpu/bf16.cl" if config.takes_bf16(layouts) else "multiply.cl"))
        unpack = unpacker(config, layout, "cols" if config.in_groups else cols)
        text += renamed(defines({"UNROLL": config.unroll(layout, bucket)}) + unpack + loops, f"_{part}")
    entry = "gpu/matmul.cl" if config.in_groups and job == "matmul" else "ops/matrix.cl"
    return Kernel(name, text + read(CL / entry).replace("NAME", name), shape.vector, shape.lanes)
