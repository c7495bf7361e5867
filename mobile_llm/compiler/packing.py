"""Weights on their way into buffers: repacked a slice at a time, so that they are never held twice."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import gguf
import numpy as np

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.packer import packer_for
from mobile_llm.compiler.program import Buffer
from mobile_llm.kernels.config import round_up
from mobile_llm.weights.quants.layout import Layout, layout_of
from mobile_llm.weights.quants.types import QUANTS
from mobile_llm.weights.tensor import Tensor

SLICE_BYTES = 1 << 18  # small enough for the repacking to stay in the processor's cache
WORTH_COMPILING = 32 << 20  # bytes of one layout and width, from which a compiled packer repays its loading
MOST_LACKING = 4 * max(layout_of(type).lacking(1) for type in QUANTS)  # bytes that kernels read past a row's end


@dataclass(frozen=True)
class Piece:
    """Consecutive rows in one allocation."""

    buffer: Buffer
    layout: Layout
    first_row: int
    rows: int


def rows_that_fit(b: Builder, row_bytes: int) -> int:
    """In whole tiles and blocks of activations, and at least one of those."""
    unit = max(32, b.config.tile_rows)
    return max(unit, (b.max_alloc - MOST_LACKING * unit) // row_bytes // unit * unit)


def packed_row_bytes(tensor: Tensor) -> int:
    return layout_of(tensor.type).row_bytes(tensor.cols)


def worth_compiling(b: Builder, layout: Layout, cols: int, nbytes: int) -> Callable[[], bool]:
    """Counts these weights among those that one packer would serve. The answer is known once all are counted."""
    alike: Counter[tuple[Layout, int]] = b.pool.once("packed bytes", Counter)
    alike[layout, cols] += nbytes
    return lambda: alike[layout, cols] >= WORTH_COMPILING


def pieces(b: Builder, tensors: tuple[Tensor, ...], most_rows: int) -> list[Piece]:
    """Tensors of one layout, one under the other."""

    def piece(start: int, stop: int) -> Piece:
        buffer = b.buffer(
            "weights", round_up(stop - start, tile) * layout.row_bytes(cols) + 4 * tile * layout.lacking(cols)
        )
        worth = worth_compiling(b, layout, cols, buffer.nbytes)
        buffer.content = lambda: packed(tensors, start, stop, tile, compiled=worth())
        return Piece(buffer, layout, start, stop - start)

    layout, cols = layout_of(tensors[0].type), tensors[0].cols
    rows, tile = sum(tensor.rows for tensor in tensors), b.config.tile_rows
    starts = range(0, rows, most_rows)
    return b.pool.once((tensors, most_rows), lambda: [piece(start, min(start + most_rows, rows)) for start in starts])


def packed(tensors: tuple[Tensor, ...], start: int, stop: int, tile: int, *, compiled: bool) -> Iterator[np.ndarray]:
    layout, row_bytes = layout_of(tensors[0].type), packed_row_bytes(tensors[0])
    rows = round_up(SLICE_BYTES // row_bytes + 1, tile)
    for first in range(start, stop, rows):
        parts = list(_rows(tensors, first, min(first + rows, stop)))
        raw = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if compiled:
            words = np.empty(round_up(len(raw), tile) * row_bytes, np.uint8)
            packer_for(layout, tensors[0].cols, tile)(raw, words)
            yield words
        else:
            yield layout.pack(raw, tile)


def rows_to_pack(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    """In the type of the tensor's layout."""
    type = layout_of(tensor.type).type
    return tensor.read(start, stop) if type == tensor.type else gguf.quants.quantize(tensor.floats(start, stop), type)


def _rows(tensors: tuple[Tensor, ...], start: int, stop: int) -> Iterator[np.ndarray]:
    for tensor in tensors:
        own = max(start, 0), min(stop, tensor.rows)
        if own[0] < own[1]:
            yield rows_to_pack(tensor, *own)
        start, stop = start - tensor.rows, stop - tensor.rows
