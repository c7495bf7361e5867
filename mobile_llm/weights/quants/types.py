"""Each quantised GGUF type: where its block keeps the quants and scales, and how they make a weight.

    weight = d * (sub-scale - sub_zero) * (quant - zero)  +  m        (a type without sub-scales)
                                                          -  m * sub-minimum        (a type with them)

The kernels know no type. They get the constants of a `Quant`, and words in the layout of layout.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Words = NDArray[np.integer]  # uint32 [field, block]. A word of quants holds four neighbours, one in each byte.
EVERY_BYTE = 0x01010101
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Blocks:
    """Blocks as the file has them: [block, byte]. Fields are read from all of them at once."""

    raw: NDArray[np.uint8]

    def _read(self, offset: int, count: int, kind: str) -> Words:
        fields = self.raw[:, offset : offset + count * np.dtype(kind).itemsize].view(kind)
        return np.array(fields.T, np.uint32, order="C")

    def words(self, offset: int, count: int) -> Words:
        return self._read(offset, count, "<u4")

    def bytes(self, offset: int, count: int) -> Words:
        return self._read(offset, count, "u1")

    def half(self, offset: int) -> Words:
        return self._read(offset, 1, "<u2")[0]


@dataclass(frozen=True)
class Quant:
    d: int  # byte offset of the half-precision scale
    quants: Callable[[Blocks], list[Words]]  # each of the planes, in the order of the weights
    planes: tuple[tuple[int, int], ...]  # (bits, lowest bit) of each part of a quant; bits is 1, 2, 4 or 8
    zero: int = 0
    m: int | None = None  # byte offset of the half-precision minimum
    signed: bool = False  # a quant is a whole signed byte, and has no zero
    lookup: bool = False  # a quant is an index into IQ4_VALUES
    group: int = 32  # weights that share a sub-scale: 16 or 32
    slots: Callable[[Blocks], Words] | None = None  # a group's sub-scale, and in the upper half its sub-minimum
    slot_bits: int = 0
    sub_zero: int = 0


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


def bit_plane(packed: Words) -> Words:
    """Words whose bit i belongs to weight i, as a plane of layout.py."""
    return _spread_halves().take(packed & 0xFFFF) | _spread_halves().take(packed >> 16) << 4


@cache
def _spread_halves() -> Words:
    """Every 16 bits, with bit i moved to bit i // 4 of byte i % 4. The product spreads a nibble over four bytes."""
    halves = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([((halves >> 4 * i & 15) * 0x00204081 & EVERY_BYTE) << i for i in range(4)])


def q3_k_slots(blocks: Blocks) -> Words:
    return fields(blocks.bytes(96, 8), 4, 8) | fields(blocks.bytes(104, 4), 2, 4) << 4


def q4_k_slots(blocks: Blocks) -> Words:
    """12 bytes: 4 scales, 4 minima, then the nibbles of 4 more of each, whose top bits are above the first 8."""
    scales, minima, nibbles = blocks.bytes(4, 12).reshape(3, 4, -1)
    first = scales & 63 | (minima & 63) << 8
    second = nibbles & 15 | scales >> 6 << 4 | (nibbles >> 4 | minima >> 6 << 4) << 8
    return np.concatenate([first, second])


def iq4_xs_slots(blocks: Blocks) -> Words:
    return fields(blocks.bytes(4, 4), 4, 1) | fields(blocks.bytes(2, 2), 2, 1) << 4


FOUR, FIVE = ((4, 0),), ((4, 0), (1, 4))

# fmt: off
QUANTS = {
    Type.Q1_0: Quant(0, lambda b: [bit_plane(b.words(2, 4))], ((1, 1),), zero=1),
    Type.Q4_0: Quant(0, lambda b: [plane(b.words(2, 4), 4, 4)], FOUR, zero=8),
    Type.Q4_1: Quant(0, lambda b: [plane(b.words(4, 4), 4, 4)], FOUR, m=2),
    Type.Q5_0: Quant(0, lambda b: [plane(b.words(6, 4), 4, 4), bit_plane(b.words(2, 1))], FIVE, zero=16),
    Type.Q5_1: Quant(0, lambda b: [plane(b.words(8, 4), 4, 4), bit_plane(b.words(4, 1))], FIVE, m=2),
    Type.Q8_0: Quant(0, lambda b: [b.words(2, 8)], ((8, 0),), signed=True),
    Type.Q2_K: Quant(80, lambda b: [plane(b.words(16, 16), 2, 8)], ((2, 0),), m=82,
                     group=16, slots=lambda b: b.bytes(0, 16), slot_bits=8),
    Type.Q3_K: Quant(108, lambda b: [plane(b.words(32, 16), 2, 8), plane(b.words(0, 8), 1, 8)], ((2, 0), (1, 2)),
                     zero=4, group=16, slots=q3_k_slots, slot_bits=6, sub_zero=32),
    Type.Q4_K: Quant(0, lambda b: [plane(b.words(16, 32), 4, 8)], FOUR, m=2, slots=q4_k_slots, slot_bits=16),
    Type.Q5_K: Quant(0, lambda b: [plane(b.words(48, 32), 4, 8), plane(b.words(16, 8), 1, 8)], FIVE, m=2,
                     slots=q4_k_slots, slot_bits=16),
    Type.Q6_K: Quant(208, lambda b: [plane(b.words(0, 32), 4, 16), plane(b.words(128, 16), 2, 8)], ((4, 0), (2, 4)),
                     zero=32, group=16, slots=lambda b: b.bytes(192, 16) ^ 128, slot_bits=8, sub_zero=128),
    Type.IQ4_NL: Quant(0, lambda b: [plane(b.words(2, 4), 4, 4)], FOUR, signed=True, lookup=True),
    Type.IQ4_XS: Quant(0, lambda b: [plane(b.words(8, 32), 4, 4)], FOUR, signed=True, lookup=True,
                       slots=iq4_xs_slots, slot_bits=8, sub_zero=32),
}
# fmt: on
FLOATS = (Type.F32, Type.F16, Type.BF16)
WIDER = Type.Q8_0  # what any other type runs as
