"""Each quantised GGUF type: where its block keeps the quants and scales, and how they make a weight.

    weight = d * unit * sub-scale * (quant - zero)  +  m                (a type without sub-scales)
                                                    -  m * sub-minimum  (a type with them)

The kernels know no type. They get the constants of a `Quant`, and words in the layout of layout.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import cast

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from mobile_llm.weights.quants import codebooks
from mobile_llm.weights.quants.blocks import Blocks, Words, bit_plane, fields, pair_plane, plane


class NewerType(IntEnum):
    """Those that the gguf package lacks."""

    Q2_0 = 42


Q2_0 = cast(Type, NewerType.Q2_0)
GGML_QUANT_SIZES.setdefault(Q2_0, (64, 18))
TYPES_BY_NUMBER = {int(type): type for type in (*Type, Q2_0)}

# Prefill rounds weights as if a table reached 128, so smaller ones are multiplied by a power of two, and d divided.
MXFP4_VALUES = tuple(8 * sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
EXPONENT_BIAS = 128 + 3
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Quant:
    d: int  # byte offset of the half-precision scale
    quants: Callable[[Blocks], list[Words]]  # each of the planes, in the order of the weights
    planes: tuple[tuple[int, int], ...]  # (bits, lowest bit) of each part of a quant; bits is 1, 2, 4 or 8
    zero: int = 0
    m: int | None = None  # byte offset of the half-precision minimum
    signed: bool = False  # a quant is a whole signed byte, and has no zero
    values: tuple[int, ...] | None = None  # if a quant is an index: the 16 signed bytes that it picks from
    group: int = 32  # weights that share a sub-scale: 16 or 32
    slots: Callable[[Blocks], Words] | None = None  # a group's sub-scale, and in the upper half its sub-minimum
    slot_bits: int = 0
    signed_slots: bool = False  # sub-scales are in two's complement
    unit: float = 1.0  # a power of two, which would make d subnormal if it were folded in
    exponent: bool = False  # the file has d as one byte e, for 2 ** (e - EXPONENT_BIAS)
    widened: bool = False  # the quants take more bits than in the file

    @property
    def lookup(self) -> bool:
        return self.values is not None

    def halves(self, blocks: Blocks) -> list[Words]:
        """The bits of d, and of any m."""
        if self.exponent:
            return [blocks.look_up(_powers_of_two(), blocks.bytes(self.d, 1))[0]]
        return [blocks.halves(offset, 1)[0] for offset in (self.d, self.m) if offset is not None]


@cache
@np.errstate(over="ignore")
def _powers_of_two() -> Words:
    """As halves, which hold them from 2 ** -24 to 2 ** 15. A larger one is infinite, and so is noticed."""
    return np.exp2(np.arange(256.0) - EXPONENT_BIAS).astype(np.float16).view(np.uint16).astype(np.uint32)


def q3_k_slots(blocks: Blocks) -> Words:
    """The file has 32 added to each."""
    return (fields(blocks.bytes(96, 8), 4, 8) | fields(blocks.bytes(104, 4), 2, 4) << 4) ^ 32


def q4_k_slots(blocks: Blocks) -> Words:
    """12 bytes: 4 scales, 4 minima, then the nibbles of 4 more of each, whose top bits are above the first 8."""
    scales, minima, nibbles = blocks.bytes(4, 12).reshape(3, 4, -1)
    first = scales & 63 | (minima & 63) << 8
    second = nibbles & 15 | scales >> 6 << 4 | (nibbles >> 4 | minima >> 6 << 4) << 8
    return np.concatenate([first, second])


def iq4_xs_slots(blocks: Blocks) -> Words:
    """The file has 6 bits each, with 32 added. They go to the top of a byte, and so are 4 times as large."""
    return (fields(blocks.bytes(4, 4), 4, 1) << 2 | fields(blocks.bytes(2, 2), 2, 1) << 6) ^ 128


def codebook_type(
    name: str, quants: Callable[[Blocks], list[Words]], scales: Callable[[Blocks], Words], unit: float, group: int = 32
) -> Quant:
    factor = 2 ** int(np.log2(127 / max(codebooks.values(name, 1))))
    quant = Quant(0, quants, FOUR, signed=True, values=codebooks.values(name, factor), unit=unit / factor, widened=True)
    return replace(quant, group=group, slots=lambda blocks: codebooks.odd(scales(blocks)), slot_bits=5)


FOUR, FIVE = ((4, 0),), ((4, 0), (1, 4))

# fmt: off
QUANTS = {
    Type.Q1_0: Quant(0, lambda b: [bit_plane(b, 2, 4)], ((1, 1),), zero=1),
    Q2_0: Quant(0, lambda b: [pair_plane(b.words(2, 4))], ((2, 0),), zero=1),
    Type.Q4_0: Quant(0, lambda b: [plane(b.words(2, 4), 4, 4)], FOUR, zero=8),
    Type.Q4_1: Quant(0, lambda b: [plane(b.words(4, 4), 4, 4)], FOUR, m=2),
    Type.Q5_0: Quant(0, lambda b: [plane(b.words(6, 4), 4, 4), bit_plane(b, 2, 1)], FIVE, zero=16),
    Type.Q5_1: Quant(0, lambda b: [plane(b.words(8, 4), 4, 4), bit_plane(b, 4, 1)], FIVE, m=2),
    Type.Q8_0: Quant(0, lambda b: [b.words(2, 8)], ((8, 0),), signed=True),
    Type.Q2_K: Quant(80, lambda b: [plane(b.words(16, 16), 2, 8)], ((2, 0),), m=82,
                     group=16, slots=lambda b: b.bytes(0, 16), slot_bits=8),
    Type.Q3_K: Quant(108, lambda b: [plane(b.words(32, 16), 2, 8), plane(b.words(0, 8), 1, 8)], ((2, 0), (1, 2)),
                     zero=4, group=16, slots=q3_k_slots, slot_bits=6, signed_slots=True),
    Type.Q4_K: Quant(0, lambda b: [plane(b.words(16, 32), 4, 8)], FOUR, m=2, slots=q4_k_slots, slot_bits=16),
    Type.Q5_K: Quant(0, lambda b: [plane(b.words(48, 32), 4, 8), plane(b.words(16, 8), 1, 8)], FIVE, m=2,
                     slots=q4_k_slots, slot_bits=16),
    Type.Q6_K: Quant(208, lambda b: [plane(b.words(0, 32), 4, 16), plane(b.words(128, 16), 2, 8)], ((4, 0), (2, 4)),
                     zero=32, group=16, slots=lambda b: b.bytes(192, 16), slot_bits=8, signed_slots=True),
    Type.IQ4_NL: Quant(0, lambda b: [plane(b.words(2, 4), 4, 4)], FOUR, signed=True, values=IQ4_VALUES),
    Type.IQ4_XS: Quant(0, lambda b: [plane(b.words(8, 32), 4, 4)], FOUR, signed=True, values=IQ4_VALUES,
                       slots=iq4_xs_slots, slot_bits=8, signed_slots=True, unit=1 / 4),
    Type.MXFP4: Quant(0, lambda b: [plane(b.words(1, 4), 4, 4)], FOUR, signed=True, values=MXFP4_VALUES, exponent=True),
    Type.IQ2_XXS: codebook_type("IQ2_XXS", codebooks.iq2_xxs, lambda b: b.words(2, 16)[1::2] >> 28, 1 / 8),
    Type.IQ2_XS: codebook_type("IQ2_XS", codebooks.iq2_xs, lambda b: fields(b.bytes(66, 8), 4, 1), 1 / 8, group=16),
    Type.IQ2_S: codebook_type("IQ2_S", codebooks.iq2_s, lambda b: fields(b.bytes(74, 8), 4, 1), 1 / 8, group=16),
    Type.IQ3_XXS: codebook_type("IQ3_XXS", codebooks.iq3_xxs, lambda b: b.words(66, 8) >> 28, 1 / 4),
    Type.IQ3_S: codebook_type("IQ3_S", codebooks.iq3_s, lambda b: fields(b.bytes(106, 4), 4, 1), 1),
}
# fmt: on
FLOATS = (Type.F32, Type.F16, Type.BF16)
WIDER = Type.Q8_0  # what any other type runs as
