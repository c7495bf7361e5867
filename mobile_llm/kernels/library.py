"""Each shared kernel, specialised for a config and a model's sizes. The .cl files explain the constants."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from mobile_llm.kernels import templates
from mobile_llm.kernels.config import KernelConfig
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import CL, Kernel, defines, read
from mobile_llm.kernels.unpack import Unpacker, Variable
from mobile_llm.weights.quants.layout import Layout


@lru_cache(512)
def kernel(config: KernelConfig, name: str, lanes: int = 0, /, **constants: Hashable) -> Kernel:
    """The template `name`.cl, from the first of the config's folders that has it. NAME is its entry point."""
    own: dict[str, Any] = {
        "NAME": name.replace("/", "_"),
        "VECTOR": config.vector,
        "LANES": lanes or config.lanes,
        **constants,
    }
    folders = (*config.folders, "ops/", "") if isinstance(config, GPUConfig) else ("ops/", "")
    file = next(file for folder in folders if templates.exists(file := f"{folder}{name}.cl"))
    words, shared = _vocabulary(config, own["VECTOR"])
    code, origins = zip(*templates.flatten(file, words, shared | own), strict=True)
    return Kernel(str(own["NAME"]), "\n".join(code) + "\n", own["VECTOR"], own["LANES"], origins)


@lru_cache(32)
def _vocabulary(config: KernelConfig, vector: int) -> tuple[templates.Vocabulary, dict[str, Any]]:
    """With the constants that every template of this config finds."""
    constants: dict[str, Any] = {"VECTOR": vector, "TILE": config.tile_rows, "IN_GROUPS": config.in_groups}
    if not isinstance(config, GPUConfig):
        return templates.vocabulary(("formulas.cl", "simd.cl"), constants), constants
    constants |= config.constants
    return templates.vocabulary(("formulas.cl", *config.primitives), constants), constants


def unpacker(config: KernelConfig, layout: Layout, cols: int | str) -> str:
    """unpack.cl, for the CPU's matrix kernels."""
    constants: dict[str, int | str] = {"TILE": config.tile_rows, "COLS": cols}
    constants |= {"STEP": layout.step, "WORDS": layout.words}
    type, word, j, group = Unpacker(layout, signed_dot=True), "word({})".format, Variable("j"), Variable("group")
    if quant := layout.quant:
        (low_bits, lowest_bit), *high = quant.planes
        constants |= {"FLOAT_BITS": 0, "HEADER": layout.header, "GROUP": quant.group, "ZERO": quant.zero}
        constants |= {"LOW_BITS": low_bits, "LOWEST_BIT": lowest_bit, "HIGH_BITS": high[0][0] if high else 0}
        constants |= {"SIGNED": quant.signed, "LOOKUP": quant.lookup, "HAS_MINIMUM": type.has_minimum}
        constants |= {"SLOT_BITS": quant.slot_bits}
        unpacked = {
            "SIGNED": type.quants(j, word),
            "UNSIGNED": Unpacker(layout, signed_dot=False).quants(j, word),
            "D": type.d(word(0)),
            "M": type.m(word(0)),
            "SCALE": type.scale(group, word(type.scale_word(group)), "d"),
            "MINIMUM": type.minimum(group, word(type.minimum_word(group)), "m") if type.has_minimum else "0.0f",
        }
    else:
        constants |= {"FLOAT_BITS": 32 * layout.words // layout.step}
        packed = word(Variable("i") * layout.words // layout.step)
        unpacked = {"EVEN": type.float_weight(0, packed), "ODD": type.float_weight(1, packed)}
    return defines(constants | {f"UNPACKED_{name}": code for name, code in unpacked.items()}) + read(CL / "unpack.cl")
