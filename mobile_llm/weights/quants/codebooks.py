"""The IQ2 and IQ3 types, whose weights are entries of a codebook with a sign each, as planes of 4 bits.

A magnitude is one of at most 8 levels, so this is exact: level l becomes 8 + l, or with a minus sign 7 - l.
"""

from functools import cache

import gguf.quants
import numpy as np

from mobile_llm.weights.quants.blocks import Blocks, Words, fields

SIGN_SHIFTS = np.array([0, 7, 14, 21], np.uint32)[:, None]


def values(name: str, factor: int) -> tuple[int, ...]:
    """What each of the 16 quants stands for, times the factor."""
    levels = [*(level * factor for level in getattr(gguf.quants, name).grid_map), *[0] * 8][:8]
    return *(-level for level in reversed(levels)), *levels


def iq2_xxs(blocks: Blocks) -> list[Words]:
    """Each 32 weights have four indexes, then a word of signs and a sub-scale."""
    indexes = blocks.bytes(2, 64).reshape(8, 2, 4, -1)[:, 0].reshape(32, -1)
    return _signed(blocks, _entries(blocks, "IQ2_XXS", indexes), _sevens(blocks.words(2, 16)[1::2]), 7)


def iq2_xs(blocks: Blocks) -> list[Words]:
    halves = blocks.halves(2, 32)
    return _signed(blocks, _entries(blocks, "IQ2_XS", halves & 511), halves >> 9, 7)


def iq2_s(blocks: Blocks) -> list[Words]:
    indexes = blocks.bytes(2, 32) | fields(blocks.bytes(66, 8), 2, 1) << 8
    return _signed(blocks, _entries(blocks, "IQ2_S", indexes), blocks.bytes(34, 32), 8)


def iq3_xxs(blocks: Blocks) -> list[Words]:
    entries = _entries(blocks, "IQ3_XXS", blocks.bytes(2, 64))
    return _signed(blocks, entries[::2] | entries[1::2] << 4, _sevens(blocks.words(66, 8)), 7)


def iq3_s(blocks: Blocks) -> list[Words]:
    entries = _entries(blocks, "IQ3_S", blocks.bytes(2, 64) | fields(blocks.bytes(66, 8), 1, 1) << 8)
    return _signed(blocks, entries[::2] | entries[1::2] << 4, blocks.bytes(74, 32), 8)


def odd(scales: Words) -> Words:
    """A stored sub-scale s stands for 2s + 1."""
    return scales << 1 | 1


def _entries(blocks: Blocks, name: str, indexes: Words) -> Words:
    return blocks.look_up(_codebook(name), indexes)


def _sevens(words: Words) -> Words:
    return (words[:, None] >> SIGN_SHIFTS & 127).reshape(-1, words.shape[-1])


def _signed(blocks: Blocks, levels: Words, signs: Words, bits: int) -> list[Words]:
    return [levels ^ blocks.look_up(_sign_masks(bits), signs)]


@cache
def _codebook(name: str) -> Words:
    """The levels of each entry: the first four in the bytes' low nibbles, and any others in the high ones."""
    type = getattr(gguf.quants, name)
    type.init_grid()
    return _nibbles(np.searchsorted(type.grid_map, type.grid.reshape(type.grid_shape)))


@cache
def _sign_masks(bits: int) -> Words:
    """What turns eight levels into quants. Where only seven signs are stored, the number of minuses is even."""
    minus = np.arange(1 << bits)[:, None] >> np.arange(8) & 1
    if bits == 7:
        minus[:, 7] = minus.sum(axis=1) & 1
    return _nibbles(8 - minus)


def _nibbles(quants: np.ndarray) -> Words:
    places = np.arange(quants.shape[1])
    return (quants << (places % 4 * 8 + places // 4 * 4)).sum(axis=1).astype(np.uint32)
