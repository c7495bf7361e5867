"""GGUF's tensor types."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.weights.quants.types import Q2_0, QUANTS


def is_supported(type: Type) -> bool:
    """Whether tensors of this type can be run, directly or by way of a wider type."""
    try:
        dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def dequantize(raw: NDArray[np.uint8], type: Type) -> NDArray[np.float32]:
    """[rows, row_bytes] of a file as [rows, cols] floats."""
    if type not in (Type.Q1_0, Q2_0):  # which the gguf package lacks
        return gguf.quants.dequantize(raw, type)
    blocks = raw.reshape(len(raw), -1, 18)  # a half, then 128 signs or 64 pairs of bits
    d = blocks[..., :2].view(np.float16).astype(np.float32)
    if type == Q2_0:
        pairs = blocks[..., 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
        return ((pairs.astype(np.float32) - 1) * d[..., None]).reshape(len(raw), -1)
    return np.where(np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little"), d, -d).reshape(len(raw), -1)


def random_rows(type: Type, rows: int, cols: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Valid rows, [rows, row_bytes], whose weights have a mean near 0 and a variance near 1 / cols."""
    if type not in QUANTS:
        floats = rng.standard_normal((rows, cols), np.float32) / np.float32(cols**0.5)
        return gguf.quants.quantize(floats, type).view(np.uint8)
    count = rows * cols // gguf.GGML_QUANT_SIZES[type][0]
    d, m = _unit_scales(type)
    sizes = rng.uniform(0.7, 1.3, count) * rng.choice([-1, 1], count) / cols**0.5
    return _random_blocks(type, d * sizes, m * sizes, rng).reshape(rows, -1)


def _random_blocks(type: Type, d: np.ndarray, m: np.ndarray, rng: np.random.Generator) -> NDArray[np.uint8]:
    size = gguf.GGML_QUANT_SIZES[type][1]
    noise = rng.bit_generator.random_raw(len(d) * size // 8 + 1).view(np.uint8)
    blocks = noise[: len(d) * size].reshape(-1, size)
    if QUANTS[type].exponent:
        blocks[:, QUANTS[type].d] = np.rint(np.log2(np.abs(d))) + 128  # the format's own bias
        return blocks
    for offset, halves in ((QUANTS[type].d, d), (QUANTS[type].m, m)):
        if offset is not None:
            blocks[:, offset : offset + 2].view(np.float16)[:, 0] = halves
    return blocks


@cache
def _unit_scales(type: Type) -> tuple[float, float]:
    """The d and m that give random blocks a mean near 0 and a variance of 1."""

    def sample(d: float, m: float) -> NDArray[np.float32]:
        return dequantize(_random_blocks(type, np.full(256, d), np.full(256, m), np.random.default_rng(0)), type)

    m = 0.0 if QUANTS[type].m is None else -float(sample(1, 0).mean() / sample(0, 1).mean())
    deviation = float(sample(1, m).std())
    return 1 / deviation, m / deviation
