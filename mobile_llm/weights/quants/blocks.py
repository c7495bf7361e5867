"""Fields of GGUF's blocks, and the bit operations that regroup them.

The types' functions use only these, integer operators and changes of shape, so that native.py can trace them into C.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.integer]  # uint32 [field, block]. A word of quants holds four neighbours, one in each byte.
EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class Blocks:
    """Blocks as the file has them: [block, byte]. Fields are read from all of them at once."""

    raw: NDArray[np.uint8]

    def fields(self, offset: int, count: int, size: int) -> Words:
        return np.array(self.raw[:, offset : offset + count * size].view(f"<u{size}").T, np.uint32, order="C")

    def look_up(self, table: Words, indexes: Words) -> Words:
        return table.take(indexes)

    def words(self, offset: int, count: int) -> Words:
        return self.fields(offset, count, 4)

    def halves(self, offset: int, count: int) -> Words:
        return self.fields(offset, count, 2)

    def bytes(self, offset: int, count: int) -> Words:
        return self.fields(offset, count, 1)


def fields(packed: Words, bits: int, run: int) -> Words:
    """GGUF's usual packing: each `run` words hold one run in their bytes' lowest bits, the next above that."""
    runs = packed.reshape(-1, 1, run, packed.shape[-1])
    split = runs >> np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    split &= ((1 << bits) - 1) * EVERY_BYTE
    return split.reshape(-1, packed.shape[-1])


def plane(packed: Words, bits: int, run: int) -> Words:
    """Quants in that packing as a plane of layout.py, without unpacking them; `packed` is used up.

    A byte of a plane holds neighbouring words' fields, so each square of words by fields is transposed.
    """
    side, count = 8 // bits, packed.shape[-1]
    for apart in (1, 2, 4)[: side.bit_length() - 1]:
        low, high = packed.reshape(-1, 2, apart, count).swapaxes(0, 1)
        shift = apart * bits
        differing = (low >> shift ^ high) & 255 // ((1 << shift) + 1) * EVERY_BYTE  # 0x55, 0x33 or 0x0F
        high ^= differing
        low ^= differing << shift
    return packed.reshape(-1, run // side, side, count).swapaxes(1, 2).reshape(-1, count)


def pair_plane(packed: Words) -> Words:
    """Words whose bits 2i and 2i + 1 belong to weight i, as a plane: their four by four fields are transposed."""
    for shift, mask in ((6, 0x00CC00CC), (12, 0x0000F0F0)):
        differing = (packed >> shift ^ packed) & mask
        packed = packed ^ differing ^ differing << shift
    return packed


def bit_plane(blocks: Blocks, offset: int, count: int) -> Words:
    """Words whose bit i belongs to weight i, as a plane."""
    packed = blocks.words(offset, count)
    return blocks.look_up(spread_bits(), packed & 0xFFFF) | blocks.look_up(spread_bits(), packed >> 16) << 4


@cache
def spread_bits() -> Words:
    """Every 16 bits, with bit i moved to bit i // 4 of byte i % 4. The product spreads a nibble over four bytes."""
    halves = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([((halves >> 4 * i & 15) * 0x00204081 & EVERY_BYTE) << i for i in range(4)])
