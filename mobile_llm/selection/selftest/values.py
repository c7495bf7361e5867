"""The host's side of a kernel's inputs and results: floats and records of int8, with guard values all around."""

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import SLACK, Buffer, Place
from mobile_llm.graph import Floats
from mobile_llm.kernels.config import round_up
from mobile_llm.kernels.library import RECORD_BYTES

Words = NDArray[np.uint32]
GUARD = 0x4B4B4B4B  # as a float 1.3e7: harmless times a padded weight of 0, and ruinous anywhere else
RECORD = RECORD_BYTES // 4


def word_count(buffer: Buffer) -> int:
    return (buffer.nbytes + SLACK) // 4


def guarded(buffer: Buffer) -> Words:
    return np.full(word_count(buffer), GUARD, np.uint32)


def float_cells(words: Words, place: Place, count: int, width: int) -> Words:
    """A view: [token, value]."""
    return words[: count * place.stride].reshape(count, -1)[:, place.at : place.at + width]


def record_cells(words: Words, room: int, count: int, width: int) -> Words:
    """A view of a buffer with `room` for that many tokens: [token, block, word]."""
    return words[: -(-width // 32) * room * RECORD].reshape(-1, room, RECORD)[:, :count].transpose(1, 0, 2)


def to_records(values: Floats) -> Words:
    """As `quantize` of common.cl."""
    blocks = _blocks(values)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    codes = np.rint(blocks / np.maximum(scales, 1e-30)).astype(np.int8)
    total, first = (codes[..., :end].sum(axis=2, keepdims=True, dtype=np.int32) for end in (32, 16))
    return np.concatenate([part.view(np.uint32) for part in (codes, scales, total, first, total.astype("f4"))], axis=2)


def from_records(records: Words, width: int) -> Floats:
    records = np.ascontiguousarray(records)
    codes = records[..., :8].view(np.int8).astype(np.float32)
    return (codes * records[..., 8:9].view(np.float32)).reshape(len(records), -1)[:, :width]


def sums_agree(records: Words) -> bool:
    """Whether the words after a record's scale are those that its codes call for."""
    expected = to_records(from_records(records, 32 * records.shape[1]))
    alike = (expected[..., :8] == records[..., :8]).all(axis=2)  # all but blocks too faint to scale
    return bool((expected[alike, 9:] == records[alike, 9:]).all())


def rounding(values: Floats) -> Floats:
    """The most by which each value moves on its way into a record."""
    halves = np.abs(_blocks(values)).max(axis=2) * np.float32(0.51 / 127)
    return np.repeat(halves, 32, axis=1)[:, : values.shape[1]]


def _blocks(values: Floats) -> Floats:
    width = values.shape[1]
    return np.pad(values, ((0, 0), (0, round_up(width, 32) - width))).reshape(len(values), -1, 32)
