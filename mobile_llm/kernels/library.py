"""Each shared kernel, specialised for a config and a model's sizes. The .cl files explain the constants."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from gguf import GGMLQuantizationType as Type

from mobile_llm.kernels import templates
from mobile_llm.kernels.config import KernelConfig
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import CL, Kernel, defines, read
from mobile_llm.kernels.unpack import Unpacker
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


def simple(config: KernelConfig, name: str, before: str = "", lanes: int = 0, /, **constants: int | str) -> Kernel:
    """The kernel of ops/`name`.cl."""
    if name in ("norm", "gate", "conv", "delta_rule", "top_peaks", "top_select", "read_bandwidth"):
        return kernel(config, name, lanes, **constants)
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
        constants |= {"UNIT": f"{quant.unit}f", "TABLE": ", ".join(Unpacker(layout, True).table) if quant.lookup else 0}
    else:
        constants |= {"FLOAT_BITS": 32 * layout.words // layout.step, "BRAIN_FLOAT": layout.type == Type.BF16}
    return defines(constants) + read(CL / "unpack.cl")
