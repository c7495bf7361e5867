"""Streams experts from storage: each layer keeps those in its slots that have lately been chosen most.

Only experts that a token has chosen are read. The kernels, and so the bits, are those of a model that fits.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from mobile_llm.compiler.expert_slots import ExpertLayer, Fetch, rows_on
from mobile_llm.compiler.packer import Bytes, packer_for
from mobile_llm.compiler.program import Buffer, Extent, Program
from mobile_llm.kernels.abi import TILE_ROWS, TILE_SLOT, TILE_WORDS
from mobile_llm.runtime.expert_reads import READ_BYTES, Read, Readers
from mobile_llm.runtime.runner import Runner

DECAY = 0.97  # of an expert's popularity, for each token
WAVE = 8  # experts that are read at a time, while those before them are multiplied
PROBES = 4

Tiles = dict[int, list[list[int]]]  # by expert


@dataclass
class Traffic:
    """Counted in experts that a layer's step has asked for."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    read_seconds: float = 0.0  # for which reads were under way


class Slots:
    """Which of one layer's experts are where."""

    def __init__(self, experts: int, slots: int) -> None:
        self.holding: dict[int, int] = {}  # expert: slot
        self._slots, self._popularity = slots, [0.0] * experts

    def count(self, choices: dict[int, int], tokens: int) -> None:
        """How many of a step's tokens chose each expert."""
        kept = DECAY**tokens
        self._popularity = [popularity * kept for popularity in self._popularity]
        for expert, chosen in choices.items():
            self._popularity[expert] += (1 - kept) * chosen / tokens

    def by_popularity(self, experts: Iterable[int]) -> list[int]:
        """The least first."""
        return sorted(experts, key=self._popularity.__getitem__)

    def vacate(self, count: int, keep: Iterable[int]) -> list[int]:
        """Up to that many empty slots, at the expense of any expert but those to `keep`."""
        empty = []
        if len(self.holding) < self._slots:
            empty = sorted({*range(self._slots)} - {*self.holding.values()})[:count]
        evicted = self.by_popularity(self.holding.keys() - keep)[: count - len(empty)]
        return empty + [self.holding.pop(expert) for expert in evicted]


class ExpertCache:
    """A slot counts as empty from before it is written until it is whole, so a failure leaves nothing wrong behind."""

    def __init__(self, program: Program) -> None:
        self.traffic, self._tile = Traffic(), program.config.tile_rows
        layers = dict.fromkeys(fetch.layer for fetch in program.fetches)
        self.layers = {layer: Slots(layer.op.stored, layer.slots) for layer in layers}
        self._packers = {
            shelf.piece.buffer: packer_for(shelf.piece.layout, layer.op.tensors[shelf.matrix].cols, self._tile)
            for layer in layers
            for shelf in layer.shelves
        }
        self._readers = Readers()
        self._staged: list[tuple[Buffer, Bytes, int]] = []  # for a device whose memory the readers cannot reach
        self._began = 0.0
        self.host_work = {fetch.products[0]: partial(self._fetch, fetch) for fetch in program.fetches}

    @contextlib.contextmanager
    def counting(self, traffic: Traffic) -> Iterator[None]:
        """What happens meanwhile is counted there, and nowhere else."""
        usual, self.traffic = self.traffic, traffic
        try:
            yield
        finally:
            self.traffic = usual

    def probe(self, runner: Runner) -> float:
        """Reads a few experts, again and again into the same slots, and gives the best of the bytes a second."""
        layer, slots = next(iter(self.layers.items()))
        own, speeds = slots.vacate(min(layer.op.used, WAVE), ()), []
        for turn in range(PROBES):
            coming = {expert % layer.op.stored: slot for expert, slot in enumerate(own, turn * len(own))}
            with self.counting(probed := Traffic()):
                self._start_reads(runner, layer, coming)
                self._finish_reads(runner)
            speeds.append(probed.bytes_read / probed.read_seconds)
        return max(speeds)

    def close(self) -> None:
        self._readers.close()

    def _fetch(self, fetch: Fetch, tokens: int, runner: Runner) -> None:
        """Runs the products on all but the last wave of experts, and leaves the tiles of that one for the step."""
        self._readers.abandon()  # any that an interruption has left
        layer, slots, count = fetch.layer, self.layers[fetch.layer], fetch.count_tiles(tokens)
        tiles: Tiles = {}
        for tile in runner.read(fetch.tiles, 0, 4 * TILE_WORDS * count).view(np.int32).reshape(count, -1).tolist():
            if tile[TILE_ROWS]:
                tiles.setdefault(tile[TILE_SLOT], []).append(tile)
        slots.count({expert: sum(tile[TILE_ROWS] for tile in own) for expert, own in tiles.items()}, tokens)
        ready = {expert: slots.holding[expert] for expert in tiles if expert in slots.holding}
        missing = slots.by_popularity(tiles.keys() - ready.keys())  # so that those read last are worth keeping
        self.traffic.hits += len(ready)
        self.traffic.misses += len(missing)

        def name(wave: dict[int, int]) -> None:
            table = np.zeros((count, TILE_WORDS), np.int32)
            own = [(tile, slot) for expert, slot in wave.items() for tile in tiles[expert]]
            table[: len(own)], table[: len(own), TILE_SLOT] = zip(*own, strict=True)
            runner.write(fetch.tiles, table)

        while missing:
            coming = dict(zip(missing, slots.vacate(min(WAVE, len(missing)), ready.keys()), strict=False))
            self._start_reads(runner, layer, coming)
            if ready:
                name(ready)
                runner.start(runner.prepare([(launch, launch.groups(Extent(tokens))) for launch in fetch.products]))
                runner.wait()
            self._finish_reads(runner)
            slots.holding |= coming
            ready, missing = coming, missing[len(coming) :]
        name(ready)

    def _start_reads(self, runner: Runner, layer: ExpertLayer, slots: dict[int, int]) -> None:
        self._began, self._staged = time.perf_counter(), []
        self._readers.start(read for expert, slot in slots.items() for read in self._reads(runner, layer, expert, slot))

    def _finish_reads(self, runner: Runner) -> None:
        self._readers.wait()
        for staged in self._staged:
            runner.write(*staged)
        self._staged = []
        self.traffic.read_seconds += time.perf_counter() - self._began

    def _reads(self, runner: Runner, layer: ExpertLayer, expert: int, slot: int) -> Iterator[Read]:
        for shelf in layer.shelves:
            if slot in shelf.slots:
                buffer, start = shelf.piece.buffer, (slot - shelf.slots.start) * shelf.slot_bytes
                if (memory := runner.host_memory(buffer)) is None:
                    memory = np.empty(shelf.slot_bytes, np.uint8)
                    self._staged.append((buffer, memory, start))
                    start = 0
                tensor, rows = layer.op.tensors[shelf.matrix], rows_on(shelf, layer.op, expert)
                self.traffic.bytes_read += len(rows) * tensor.row_bytes
                most = max(1, READ_BYTES // tensor.row_bytes // self._tile) * self._tile
                for first in range(0, len(rows), most):
                    destination = memory[start + first * (shelf.slot_bytes // shelf.slot_rows) :]
                    yield Read(tensor, rows[first : first + most], self._packers[buffer], destination)
