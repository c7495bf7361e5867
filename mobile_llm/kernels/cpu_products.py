"""The CPU's matrix kernels, specialised for their weights. cl/cpu/matrix.cl explains the constants."""

from functools import lru_cache

from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig, round_up
from mobile_llm.kernels.cpu import CPUConfig
from mobile_llm.kernels.library import unpacker
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, read, renamed
from mobile_llm.kernels.widening import TILE_TOKENS
from mobile_llm.weights.quants.layout import BLOCK, LONGEST_STEP, Layout

MOST_TOKENS = 256  # of a group, whose sums are on the stack
LARGEST_PAIR = 11 * 16  # bytes of a TokenPair, with two scales a block and minima
PAIRED_BLOCKS = 32  # of a group of pair_tokens


def group_shape(config: KernelConfig, bucket: int) -> tuple[int, int]:
    """Rows and tokens. In prefill a group reads all the activations, so it needs more rows to be worth that."""
    tokens = config.q8_tokens(bucket)
    if bucket <= FEW_TOKENS:
        return 32, tokens
    return 64, min(round_up(tokens, TILE_TOKENS), MOST_TOKENS)


def converter(config: KernelConfig, name: str, **constants: int) -> Kernel:
    """The kernel of cpu/`name`.cl, which gives a product's inputs the form that it takes."""
    return Kernel(name, defines(constants) + read(CL / f"cpu/{name}.cl"), config.vector, 1)


def pairs_bytes(cols: int) -> int:
    """Of a step's tokens, for any one type of weights."""
    return round_up(cols, LONGEST_STEP) // BLOCK * FEW_TOKENS // 2 * LARGEST_PAIR


def pair_tokens(config: KernelConfig, layout: Layout) -> Kernel:
    text = defines({"Q8_TOKENS": FEW_TOKENS, "SOME": PAIRED_BLOCKS}) + _token_pair(config, layout, 0)
    return Kernel("pair_tokens", text + read(CL / "cpu/pair_tokens.cl"), config.vector, 1)


def _token_pair(config: KernelConfig, layout: Layout, cols: int) -> str:
    return unpacker(config, layout, cols) + read(CL / "cpu/token_pair.cl")


@lru_cache(256)
def matrix(
    config: KernelConfig,
    layouts: tuple[Layout, ...],
    cols: int,
    bucket: int,
    *,
    forms: int = AS_FLOATS,
    activation: str | None = None,  # makes it gated
    bias: bool = False,
    softcap: bool = False,
    routed_rows: int = 0,  # if the matrices are experts: the rows that their inputs are laid out for
) -> Kernel:
    assert isinstance(config, CPUConfig)
    job = "matvec" if bucket == 1 else "matvec_few" if bucket <= FEW_TOKENS else "matmul"
    name = "_".join(
        [
            job,
            *["routed"] * bool(routed_rows),
            *["gated"] * bool(activation),
            *dict.fromkeys(layout.type.name for layout in layouts),
        ]
    )
    rows, tokens = group_shape(config, bucket)
    constants: Constants = {
        "PARTS": len(layouts),
        "ROWS": rows,
        "VECTORS": rows // config.vector,
        "TOKENS": tokens,
        "TOGETHER": 1 if bucket == 1 else config.together,
        "UNROLL": 8 if bucket == 1 else 1,
        "Q8_TOKENS": routed_rows or config.q8_tokens(bucket),
        "ROUTED": bool(routed_rows),
        "FORMS": forms,
        "GATED": bool(activation),
        "PAIRED": bool(activation) and len(set(layouts)) == 1 and layouts[0].quant is not None and bucket == 1,
        "ACTIVATION": f"ACTIVATION_{activation or 'none'}",
        "WIDENED": any(config.widens(layout, bucket) for layout in layouts),
        "BIAS": bias,
        "SOFTCAP": softcap,
    }
    text = defines(constants)
    for part, layout in enumerate(layouts):
        if (first := layouts.index(layout)) < part:
            text += defines({f"multiply_{part}": f"multiply_{first}"})
        elif config.widens(layout, bucket):  # the columns are an argument, so that matrices of a type share it
            text += renamed(unpacker(config, layout, "cols") + read(CL / "cpu/widened.cl"), f"_{part}")
        elif layout.quant and config.pairs_tokens(bucket) and not routed_rows:
            own = defines({"PAIRS_AT": part * pairs_bytes(cols)}) + read(CL / "cpu/arm_pairs.cl")
            text += renamed(_token_pair(config, layout, cols) + own, f"_{part}")
        else:
            loops = "blocks" if layout.quant else "bf16" if config.takes_bf16(layouts) and not routed_rows else "floats"
            loops = "float_panels" if loops == "floats" and bucket > FEW_TOKENS else loops
            text += renamed(unpacker(config, layout, cols) + read(CL / f"cpu/{loops}.cl"), f"_{part}")
    return Kernel(name, text + read(CL / "cpu/matrix.cl").replace("NAME", name), config.vector, 1)
