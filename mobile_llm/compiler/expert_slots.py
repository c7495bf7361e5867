"""Where a layer's experts lie on the device. Each is in a slot: its own, or one of a few that a cache shares out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mobile_llm.compiler import packing
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.packing import MOST_LACKING, Piece, packed_row_bytes, rows_that_fit
from mobile_llm.compiler.program import Buffer, Launch
from mobile_llm.kernels.config import round_up
from mobile_llm.weights.quants.layout import layout_of

if TYPE_CHECKING:
    from mobile_llm.compiler.ops.experts import Experts

GATE, UP, DOWN = range(3)


@dataclass(frozen=True)
class Shelf:
    """One allocation: the same rows of one of the three matrices, for consecutive slots."""

    matrix: int
    piece: Piece
    slots: range
    slot_rows: int  # the piece's rows, padded to whole tiles
    slot_bytes: int


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    op: "Experts"
    slots: int
    shelves: list[Shelf]

    def of(self, matrix: int) -> list[Shelf]:
        return [shelf for shelf in self.shelves if shelf.matrix == matrix]


@dataclass(frozen=True, eq=False)
class Fetch:
    """The place in a bucket where the host must put experts into slots, and name those slots in the tiles."""

    layer: ExpertLayer
    tiles: Buffer
    count_tiles: Callable[[int], int]  # for a number of tokens
    products: list[Launch]  # all that read the slots, which may be run several times over some of the tiles


def expert_layer(b: Builder, op: "Experts") -> ExpertLayer:
    if b.graph.cached_experts is None:
        return b.pool.once(op, lambda: _layer(b, op, op.stored, filled=True))
    return b.once(op, partial(_layer, b, op, min(b.graph.cached_experts, op.stored), filled=False))


def _layer(b: Builder, op: "Experts", slots: int, *, filled: bool) -> ExpertLayer:
    """A gate and an up are cut alike, since one kernel takes both."""
    tensors, tile, shelves = op.tensors, b.config.tile_rows, []
    for matrices in ((GATE, UP), (DOWN,)):
        row_bytes = max(packed_row_bytes(tensors[matrix]) for matrix in matrices)
        height, most_rows = len(op.rows_of(0)[matrices[0]]), rows_that_fit(b, row_bytes)
        for first_row in range(0, height, most_rows):
            rows = min(most_rows, height - first_row)
            padded = round_up(rows, tile)
            together = max(1, (b.max_alloc - MOST_LACKING * tile) // (padded * row_bytes))
            for own in (range(slots)[first : first + together] for first in range(0, slots, together)):
                for matrix in matrices:
                    layout, cols = layout_of(tensors[matrix].type), tensors[matrix].cols
                    slot_bytes = padded * layout.row_bytes(cols)
                    buffer = b.buffer("weights", len(own) * slot_bytes + 4 * tile * layout.lacking(cols))
                    shelves.append(Shelf(matrix, Piece(buffer, layout, first_row, rows), own, padded, slot_bytes))
                    worth = packing.worth_compiling(b, layout, cols, buffer.nbytes)
                    buffer.content = partial(_content, op, shelves[-1], tile, worth) if filled else None
    return ExpertLayer(op, slots, shelves)


def rows_on(shelf: Shelf, op: "Experts", expert: int) -> range:
    """The rows of the matrix's tensor that a slot holds for this expert."""
    return op.rows_of(expert)[shelf.matrix][shelf.piece.first_row :][: shelf.piece.rows]


def _content(op: "Experts", shelf: Shelf, tile: int, worth_compiling: Callable[[], bool]) -> Iterator[np.ndarray]:
    tensor = op.tensors[shelf.matrix]
    for rows in (rows_on(shelf, op, expert) for expert in shelf.slots):
        yield from packing.packed((tensor,), rows.start, rows.stop, tile, compiled=worth_compiling())
