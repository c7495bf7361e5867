"""How words in the layout of weights/quants/layout.py become quants and scales, as C expressions, for every family.

The expressions hold for one row in a `uint`, and for many in a vector. They are written in the primitives
byte_fields, low_half, high_half, unsigned_to_float, signed_field, bits_to_float and look_up.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type

from mobile_llm.weights.quants.blocks import EVERY_BYTE
from mobile_llm.weights.quants.layout import BLOCK, Layout
from mobile_llm.weights.quants.types import Quant


@dataclass(frozen=True)
class Variable:
    """An unsigned index, name * factor + constant, that is known only at run time. Arithmetic on it gives C.

    It may be divided by up to 6 while it is below 64, and by a power of two always.
    """

    name: str
    factor: int = 1
    constant: int = 0

    def __str__(self) -> str:
        code = self.name + f" * {self.factor}" * (self.factor != 1) + f" + {self.constant}" * bool(self.constant)
        return code if code == self.name else f"({code})"

    def __add__(self, other: "Index") -> "Variable":
        if isinstance(other, Variable):
            return Variable(f"({self} + {other})")
        return Variable(self.name, self.factor, self.constant + other)

    __radd__ = __add__

    def __mul__(self, number: int) -> "Variable":
        return Variable(self.name, self.factor * number, self.constant * number)

    def __floordiv__(self, number: int) -> "Variable":
        if self.factor % number == 0:
            return Variable(self.name, self.factor // number, self.constant // number)
        if number % self.factor == 0 and self.constant < self.factor:
            return Variable(f"({self.name} / {number // self.factor})")
        if number.bit_count() == 1:
            return Variable(f"({self} / {number})")
        # No GPU divides, and a compiler that does not know the index to be small takes 15 instructions for it.
        return Variable(f"({self} * {-(-256 // number)} >> 8)")

    def __mod__(self, number: int) -> "Index":
        if self.factor % number == 0:
            return self.constant % number
        return Variable(f"({self} % {number})" if number.bit_count() == 1 else f"({self} - {self // number * number})")


Index = int | Variable
Word = Callable[[Index], str]  # from the number of a word to C for its value


@dataclass(frozen=True)
class Unpacker:
    layout: Layout
    signed_dot: bool  # whether the dot product reads quants as signed

    @property
    def quant(self) -> Quant:
        assert self.layout.quant
        return self.layout.quant

    @property
    def blocks(self) -> int:
        """In a step."""
        return self.layout.step // BLOCK

    @property
    def groups(self) -> int:
        """The scales of a block."""
        return BLOCK // self.quant.group

    @property
    def block_words(self) -> int:
        return sum(bits for bits, _ in self.quant.planes)

    @property
    def has_minimum(self) -> bool:
        return self.quant.m is not None

    @property
    def has_sub_scales(self) -> bool:
        return bool(self.quant.slot_bits)

    @property
    def offset(self) -> int:
        """What `quants` has added to each. A signed byte meets an unsigned dot product with 128 more."""
        return 128 if self.quant.signed and not self.signed_dot else self.quant.zero

    @property
    def largest_quant(self) -> int:
        """That `quants` can give, read as unsigned."""
        return 255 if self.quant.signed else sum((1 << bits) - 1 << lowest for bits, lowest in self.quant.planes)

    @property
    def table(self) -> tuple[str, ...]:
        """The 16 values of a type whose quants are indexes, with `offset` added, as 4 words."""
        values = (np.array(self.quant.values) + self.offset).astype(np.uint8)
        return tuple(f"{word:#010x}u" for word in values.view("<u4"))

    @property
    def table_halves(self) -> list[tuple[str, str]]:
        """For the first 8 values and the last 8: the sign that they share, and their sizes as two words."""
        halves = np.reshape(self.quant.values or (), (2, 8))
        assert all((half <= 0).all() or (half >= 0).all() for half in halves)
        words = np.abs(halves).astype(np.uint8).view("<u4")
        return [
            ("-" if half.min() < 0 else "+", f"{a:#x}u, {b:#x}u") for half, (a, b) in zip(halves, words, strict=True)
        ]

    @property
    def table_name(self) -> str:
        return self.table[0][2:-1]

    def table_value(self, index: str) -> str:
        """The byte of `table` for the low 4 bits of one row's `index`."""
        word = "({i} & 8 ? {i} & 4 ? {3} : {2} : {i} & 4 ? {1} : {0})".format(*self.table, i=index)
        return f"({word} >> 8 * ({index} & 3) & 255u)"

    def row_words(self, cols: str) -> str:
        steps = f"(({cols} + {self.layout.step - 1}u) / {self.layout.step})"
        if not self.layout.quant or self.has_sub_scales:
            return f"({steps} * {self.layout.words})"
        return f"({steps} * {self.layout.header} + {cols} / {BLOCK}u * {self.block_words})"

    def quants(self, j: Index, word: Word) -> str:
        """Quants 4j to 4j + 3 of a block, one in each byte. `word` counts from the block's first."""
        if self.quant.lookup:
            return f"look_up({word(j // 2)}, {j % 2}, (uint4)({', '.join(self.table)}))"
        if self.quant.signed:
            return f"({word(j)} ^ 0x80808080u)" if self.offset else word(j)
        planes = [
            _byte_fields(word(index), j * bits % 8, bits, lowest)
            for index, (bits, lowest) in zip(self.quant_words_of(j), self.quant.planes, strict=True)
        ]
        return planes[0] if len(planes) == 1 else f"({' | '.join(planes)})"

    def quant_words_of(self, j: Index) -> list[Index]:
        """The word of a block that `quants` reads of each plane."""
        planes = [bits for bits, _ in self.quant.planes]
        return [j * bits // 8 + sum(planes[:plane]) for plane, bits in enumerate(planes)]

    def quant_words(self, first: int, count: int) -> list[Index]:
        return list(dict.fromkeys(word for j in range(first, first + count) for word in self.quant_words_of(j)))

    def level(self, j: Index, byte: Index, planes: list[str]) -> str:
        """Quant 4j + byte of one row's block, less its offset, as a float. `planes` are the quant_words_of(j)."""
        if self.quant.lookup:
            bits = self.table_value(f"({planes[0]} >> {byte * 8 + j % 2 * 4})")
        else:
            words = dict(zip(self.quant_words_of(j), planes, strict=False))
            bits = f"({_shifted(self.quants(j, words.__getitem__), byte * 8)} & 255u)"
        if self.quant.signed and self.signed_dot:
            return f"(float)((int)({bits} ^ 128u) - 128)"
        return f"(float)((int){bits} - {self.offset})"

    def peak(self, scale: str, minimum: str) -> str:
        """The largest size that a weight can have under this scale and minimum."""
        top = self.largest_quant
        if self.has_minimum:
            return f"fmax(fabs({minimum}), fabs({scale} * {top}.0f + {minimum})) + ({scale} - {scale})"
        levels = self.quant.values or ((128,) if self.quant.signed else (self.quant.zero, top - self.quant.zero))
        return f"fabs({scale}) * {max(map(abs, levels))}.0f"

    def scale_word(self, group: Index) -> Index:
        """The word of a step that has the scale of this group, counted through the step."""
        return (group + self.layout.first_slot) // self._slots if self.has_sub_scales else 0

    def minimum_word(self, group: Index) -> Index:
        return self.scale_word(group) if self.has_sub_scales else 1

    def d(self, first_word: str) -> str:
        """The scale of a step's sub-scales."""
        return f"(low_half({first_word}) * {self.quant.unit}f)" if self.quant.unit != 1 else f"low_half({first_word})"

    def m(self, first_word: str) -> str:
        """That of its sub-minima, which are subtracted."""
        return f"high_half(({first_word} ^ 0x80000000u))"

    def scale(self, group: Index, word: str, d: str) -> str:
        """A weight is scale * (quant - offset) + minimum. Only a type with sub-scales reads `d`."""
        if not self.has_sub_scales:
            return self._own_half(group, word)
        return f"({d} * {self._sub_scale(group, word, 0)})"

    def minimum(self, group: Index, word: str, m: str) -> str:
        if not self.has_sub_scales:
            return self._own_half(group, word)
        return f"({m} * {self._sub_scale(group, word, self._sub_bits)})"

    def weight(self, j: Variable, k: int, word: Word) -> str:
        """Weight 4j + k of a step of one row, as a float. `word` counts from the step's first."""
        if not self.layout.quant:
            return self.float_weight(k, word(j * (self.layout.words // 2) + self.float_word(k)))
        body, group = j // 8 * self.block_words + self.layout.header, j // (self.quant.group // 4)
        level = self.level(j % 8, k, [word(body + index) for index in self.quant_words_of(j % 8)])
        weight = f"{self.scale(group, word(self.scale_word(group)), self.d(word(0)))} * {level}"
        if self.has_minimum:
            weight += f" + {self.minimum(group, word(self.minimum_word(group)), self.m(word(0)))}"
        return f"({weight})"

    def float_word(self, i: int) -> int:
        """The word of a step that has weight i, of a type that is not quantised."""
        return i if self.layout.type == Type.F32 else i // 2

    def float_weight(self, i: int, word: str) -> str:
        if self.layout.type == Type.F32:
            return f"bits_to_float({word})"
        if self.layout.type == Type.BF16:
            return f"bits_to_float({word} & 0xFFFF0000u)" if i % 2 else f"bits_to_float({word} << 16)"
        return f"high_half({word})" if i % 2 else f"low_half({word})"

    @property
    def _slots(self) -> int:
        """In a word."""
        return 32 // self.quant.slot_bits

    @property
    def _sub_bits(self) -> int:
        return self.quant.slot_bits // (2 if self.has_minimum else 1)

    def _sub_scale(self, group: Index, word: str, above: int) -> str:
        shift = (group + self.layout.first_slot) % self._slots * self.quant.slot_bits + above
        if self.quant.signed_slots:
            return f"signed_field({word}, {shift}, {self._sub_bits})"
        return f"unsigned_to_float({_shifted(word, shift)} & {(1 << self._sub_bits) - 1}u)"

    def _own_half(self, block: Index, word: str) -> str:
        shift = block // (self.blocks // 2) * 16
        return f"high_half({word})" if shift == 16 else f"low_half({_shifted(word, shift)})"


def _shifted(word: str, shift: Index) -> str:
    return f"({word} >> {shift})" if shift else word


def _byte_fields(word: str, shift: Index, bits: int, lowest: int) -> str:
    """The field of `bits` bits at `shift` in each byte, moved to bit `lowest`."""
    mask = (1 << bits) - 1 << lowest
    if isinstance(shift, Variable):
        return f"byte_fields({word}, (int){shift} - {lowest}, {mask})"
    moved = f"{word} << {lowest - shift}" if shift < lowest else _shifted(word, shift - lowest)
    return f"({moved} & {mask * EVERY_BYTE:#010x}u)"
