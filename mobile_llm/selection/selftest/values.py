"""The host's side of a kernel's inputs and results: floats and q8 blocks, with guard values all around."""

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import SLACK, Buffer, Place
from mobile_llm.graph import Floats
from mobile_llm.kernels.abi import Q8_WORDS
from mobile_llm.kernels.config import round_up

Words = NDArray[np.uint32]
GUARD = 0x4B4B4B4B  # as a float 1.3e7: harmless times a padded weight of 0, and ruinous anywhere else


def word_count(buffer: Buffer) -> int:
    return (buffer.nbytes + SLACK) // 4


def guarded(buffer: Buffer) -> Words:
    return np.full(word_count(buffer), GUARD, np.uint32)


def float_cells(words: Words, place: Place, count: int, width: int) -> Words:
    """A view: [token, value]."""
    return words[: count * place.stride].reshape(count, -1)[:, place.at : place.at + width]


def q8_cells(words: Words, room: int, count: int, width: int) -> Words:
    """A view of a buffer with `room` for that many tokens: [token, block, word]."""
    return words[: -(-width // 32) * room * Q8_WORDS].reshape(-1, room, Q8_WORDS)[:, :count].transpose(1, 0, 2)


def to_q8(values: Floats) -> Words:
    """As `quantize` of common.cl."""
    blocks = _blocks(values)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    codes = np.rint(blocks / np.maximum(scales, 1e-30)).astype(np.int8)
    total, first = (codes[..., :end].sum(axis=2, keepdims=True, dtype=np.int32) for end in (32, 16))
    return np.concatenate([part.view(np.uint32) for part in (codes, scales, total, first, total.astype("f4"))], axis=2)


def from_q8(q8: Words, width: int) -> Floats:
    q8 = np.ascontiguousarray(q8)
    codes = q8[..., :8].view(np.int8).astype(np.float32)
    return (codes * q8[..., 8:9].view(np.float32)).reshape(len(q8), -1)[:, :width]


def sums_agree(q8: Words) -> bool:
    """Whether the words after a q8 block's scale are those that its codes call for."""
    expected = to_q8(from_q8(q8, 32 * q8.shape[1]))
    alike = (expected[..., :8] == q8[..., :8]).all(axis=2)  # all but blocks too faint to scale
    return bool((expected[alike, 9:] == q8[alike, 9:]).all())


def rounding(values: Floats) -> Floats:
    """The most by which each value moves on its way into a q8 block."""
    halves = np.abs(_blocks(values)).max(axis=2) * np.float32(0.51 / 127)
    return np.repeat(halves, 32, axis=1)[:, : values.shape[1]]


def _blocks(values: Floats) -> Floats:
    width = values.shape[1]
    return np.pad(values, ((0, 0), (0, round_up(width, 32) - width))).reshape(len(values), -1, 32)
