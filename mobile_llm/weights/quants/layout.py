"""The one layout in which every kernel family reads a matrix.

A matrix is uint32 [tile, step, word, row of the tile], so one vector load takes the same word of neighbouring rows.
A step is 8 floats, or the GGUF blocks whose half-precision scales fill a word: two, or one with sub-scales.

    no sub-scales    d | d' << 16,  [m | m' << 16],  quants
    sub-scales       d | m << 16,  slots (a word holds as many as fit whole; they follow d where m is absent),  quants

The quants of each 32 weights are planes. A plane of b bits is b words; word j of the 8 words of byte-sized quants
is in its word j * b / 8, shifted up by j * b % 8.

A row with an odd number of blocks lacks the quants of its last step's second one. Kernels read whatever follows in
their place, under a scale of zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.weights.quants.blocks import Blocks, Words
from mobile_llm.weights.quants.types import FLOATS, QUANTS, WIDER, Quant

BLOCK = 32  # weights that meet one block of int8 activations


@dataclass(frozen=True)
class Layout:
    type: Type
    quant: Quant | None  # None for floats
    step: int  # weights
    words: int  # in a step
    header: int = 0  # words before the quants
    first_slot: int = 0

    def steps(self, cols: int) -> int:
        return -(-cols // self.step)

    def lacking(self, cols: int) -> int:
        """The words of a row's last step that are not stored."""
        return (self.words - self.header) // 2 if self.quant and not self.quant.slots and cols % self.step else 0

    def row_bytes(self, cols: int) -> int:
        return (self.steps(cols) * self.words - self.lacking(cols)) * 4

    def pack(self, raw: NDArray[np.uint8], tile: int) -> Words:
        """[rows, row_bytes] of a file as [tile, word of the row, row]. What is padded weighs zero."""
        weights, size = GGML_QUANT_SIZES[self.type]
        step_bytes, cols = self.step // weights * size, raw.shape[1] // size * weights
        padding = (0, -len(raw) % tile), (0, -raw.shape[1] % step_bytes)
        raw = np.pad(raw, padding) if padding != ((0, 0), (0, 0)) else raw
        words = self.step_words(raw.reshape(-1, step_bytes))
        tiles = words.reshape(self.words, len(raw) // tile, tile, -1).transpose(1, 3, 0, 2)
        return np.ascontiguousarray(tiles.reshape(len(tiles), -1, tile)[:, : self.row_bytes(cols) // 4])

    def step_words(self, steps: np.ndarray, blocks_of: Callable[[np.ndarray], Blocks] = Blocks) -> Words:
        """[step, byte] of a file as [word, step]."""
        if self.quant is None:
            return blocks_of(steps).words(0, self.words)
        size = GGML_QUANT_SIZES[self.type][1]
        blocks = [blocks_of(steps[:, start : start + size]) for start in range(0, steps.shape[1], size)]
        quants = [_side_by_side(self.quant, self.quant.quants(block)) for block in blocks]
        return np.concatenate([self._header(self.quant, blocks), *quants])

    def _header(self, quant: Quant, blocks: list[Blocks]) -> Words:
        halves = [half for kind in zip(*map(quant.halves, blocks), strict=True) for half in kind]
        header = np.zeros((self.header, len(halves[0])), halves[0].dtype)
        for i, half in enumerate(halves):
            header[i // 2] |= half << 16 * (i % 2)
        if quant.slots:
            for i, slot in enumerate(quant.slots(blocks[0]), self.first_slot):
                word, place = divmod(i, 32 // quant.slot_bits)
                header[word] |= slot << place * quant.slot_bits
        return header


def _side_by_side(quant: Quant, planes: list[Words]) -> Words:
    """The planes of each 32 weights together."""
    count = planes[0].shape[-1]
    parts = [plane.reshape(-1, bits, count) for plane, (bits, _) in zip(planes, quant.planes, strict=True)]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).reshape(-1, count)


@cache
def layout_of(type: Type) -> Layout:
    """How tensors of this type are held. Its `.type` is a wider one where the kernels lack the type itself."""
    weights, size = GGML_QUANT_SIZES[type]
    if type in FLOATS:
        return Layout(type, None, step=8, words=2 * size)
    if type not in QUANTS:
        return layout_of(WIDER)
    quant = QUANTS[type]
    halves = 1 if quant.m is None else 2
    step, header, first_slot = 2 * weights, halves, 0
    if quant.slots:
        step, first_slot = weights, -(-16 * halves // quant.slot_bits)
        header = -(-(first_slot + weights // quant.group) // (32 // quant.slot_bits))
    words = header + step // BLOCK * sum(bits for bits, _ in quant.planes)
    return Layout(type, quant, step, words, header, first_slot)


LONGEST_STEP = max(layout_of(type).step for type in QUANTS)  # a padded row reads this far into the activations


def is_widened(type: Type) -> bool:
    """Whether its quants take more bits in memory than in the file."""
    layout = layout_of(type)
    return layout.type != type or bool(layout.quant and layout.quant.widened)
