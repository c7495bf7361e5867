"""The paged KV cache: pools of pages that sequences reach through their page tables, as in vLLM.

Convolution and delta-rule states are pages too, one for a sequence. A fork shares every page, and a page is copied when
one of its users is about to change it. So a common prefix and a checkpoint are both forks.

There are no reference counts, which Ctrl-C could leave wrong: a page is free if no living sequence lists it.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.batch import DROPPED, SequenceState
from mobile_llm.compiler.pages import committed, first_kept
from mobile_llm.compiler.program import Buffer, StateBuffer
from mobile_llm.graph import Retention
from mobile_llm.kernels.abi import PAGE

GROWTH = 4  # pages by which a pool of keys and values grows, or a quarter of its size once that is more


class CacheFull(Exception):
    """There is no page for a sequence until another gives some up."""


class Memory(Protocol):
    """The part of a Runner that a cache needs."""

    def grow(self, buffer: Buffer, nbytes: int) -> None: ...
    def copy(self, buffer: Buffer, source: int, target: int, nbytes: int) -> None: ...
    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None: ...
    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class Snapshot:
    """Sequences copied out of a cache. Only one of the same model, state format and settings can read them."""

    sequences: list[tuple[int, int, list[list[int]]]]  # length, furthest, and each pool's table of indices of `pages`
    pages: list[NDArray[np.uint8]]  # for each buffer of each pool, those in use


def first_pages(state: StateBuffer) -> int:
    """How many a pool starts with."""
    return min(state.buffer.nbytes // state.page_bytes, GROWTH)


class PagePool:
    """The layers of one Retention. A page's number is the same in all their buffers."""

    def __init__(self, states: list[StateBuffer]) -> None:
        self.states, self.pages = [state for state in states if not state.scratch], first_pages(states[0])
        self.with_scratch = states
        self.page_bytes = sum(state.page_bytes for state in states)
        self.budgeted = min(state.buffer.nbytes // state.page_bytes for state in states)  # enough for any one sequence
        self.most = min(DROPPED, *(state.most_pages for state in states))

    @property
    def extra_bytes(self) -> int:
        return max(0, self.pages - self.budgeted) * self.page_bytes


class KVCache:
    """The memory budget counts one full context. Beyond that the pools grow only by what `allowance` gives them."""

    def __init__(self, states: Sequence[StateBuffer], memory: Memory) -> None:
        alike: dict[Retention, list[StateBuffer]] = defaultdict(list)
        for state in dict.fromkeys(states):
            alike[state.retention].append(state)
        self.pools = {retention: PagePool(states) for retention, states in alike.items()}
        self.allowance: Callable[[int], int] = lambda taken: 0  # all the bytes beyond the budget that it may have
        self._memory = memory
        self._sequences: WeakSet[SequenceState] = WeakSet()

    @property
    def extra_bytes(self) -> int:
        return sum(pool.extra_bytes for pool in self.pools.values())

    @property
    def forgets(self) -> bool:
        """Whether a sequence may be unable to go back to an earlier length."""
        return any(not retention.paged or retention.window for retention in self.pools)

    @property
    def rewinds(self) -> bool:
        """Whether a sequence can always take back its last batch of up to FEW_TOKENS."""
        return all(retention.paged or retention.rewind for retention in self.pools)

    def new_sequence(self) -> SequenceState:
        """Its pages are free again once it is truncated to 0, or nothing refers to it."""
        sequence = SequenceState(tables={retention: array("H") for retention in self.pools})
        self._sequences.add(sequence)
        return sequence

    def fork(self, sequence: SequenceState) -> SequenceState:
        sequence.shared = True
        twin = replace(sequence, tables={retention: table[:] for retention, table in sequence.tables.items()})
        self._sequences.add(twin)
        return twin

    def earliest(self, sequence: SequenceState) -> int:
        """The least length but 0 that `truncate` can reach. It is above the sequence's own if that is spoilt."""
        earliest = 0
        for retention, table in sequence.tables.items():
            if not retention.paged and sequence.length:
                kept = sequence.furthest - retention.rewind if retention.rewind else sequence.committed
                earliest = max(earliest, sequence.length + 1 if sequence.torn else kept)
            elif retention.window and table and table[0] == DROPPED:
                earliest = max(earliest, table.count(DROPPED) * PAGE + retention.window - 1)
        return earliest

    def truncate(self, sequence: SequenceState, length: int) -> None:
        if length and not self.earliest(sequence) <= length <= sequence.length:
            raise ValueError(f"cannot rewind to {length}, only to 0 or {self.earliest(sequence)}..{sequence.length}")
        sequence.shared |= length // PAGE != sequence.length // PAGE
        sequence.length = length
        for retention, table in sequence.tables.items():
            del table[_pages(retention, length) :]
        sequence.furthest, sequence.torn = sequence.furthest if length else 0, False

    def reserve(self, sequence: SequenceState, tokens: int) -> None:
        """Give a sequence pages of its own for its next tokens. After CacheFull it holds the same tokens as before."""
        for retention, table in sequence.tables.items():
            first = first_kept(retention, sequence.length)
            if first and table[first - 1] != DROPPED:
                table[:first] = array("H", [DROPPED] * first)
            changed = sequence.length // PAGE if retention.paged else 0
            for index in range(changed, len(table)) if sequence.shared else ():
                if table[index] in self._used(retention, but=sequence):
                    table[index] = self._copy(retention, table[index])
            if (missing := _pages(retention, sequence.length + tokens) - len(table)) > 0:
                table.extend(self._take(retention, missing))
        sequence.shared = False

    def advance(self, sequence: SequenceState, tokens: int) -> None:
        """A batch with its next tokens has been started."""
        sequence.furthest = max(sequence.furthest, sequence.length + tokens)
        sequence.committed = sequence.length + committed(tokens)
        sequence.length += tokens
        sequence.torn = False

    def nbytes(self, sequences: Sequence[SequenceState]) -> int:
        """Of the pages that they use."""
        page_bytes = {kind: sum(state.page_bytes for state in pool.states) for kind, pool in self.pools.items()}
        return sum(len(_pages_of(sequences, kind)) * size for kind, size in page_bytes.items())

    def snapshot(self, sequences: Sequence[SequenceState]) -> Snapshot:
        arrays, renumbered = [], {}
        for retention, pool in self.pools.items():
            pages = sorted(_pages_of(sequences, retention))
            renumbered[retention] = {page: index for index, page in enumerate(pages)} | {DROPPED: DROPPED}
            for state in pool.states:
                size = state.page_bytes
                parts = [self._memory.read(state.buffer, page * size, count * size) for _, page, count in _runs(pages)]
                arrays.append(parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts]))
        described = [
            (
                each.length,
                each.furthest,
                [[new[page] for page in each.tables[kind]] for kind, new in renumbered.items()],
            )
            for each in sequences
        ]
        return Snapshot(described, arrays)

    def restore(self, snapshot: Snapshot) -> list[SequenceState]:
        """Raises ValueError if it is of another shape, and CacheFull."""
        counts = [
            len({page for _, _, tables in snapshot.sequences for page in tables[index]} - {DROPPED})
            for index in range(min(len(tables) for _, _, tables in snapshot.sequences))
        ]
        pools = list(zip(self.pools.items(), counts, strict=True))
        sizes = [count * state.page_bytes for (_, pool), count in pools for state in pool.states]
        if sizes != [pages.nbytes for pages in snapshot.pages]:
            raise ValueError("the snapshot is of another cache")
        places = [self._take(retention, count) for (retention, _), count in pools]
        arrays = iter(snapshot.pages)
        for pool, pages in zip(self.pools.values(), places, strict=True):
            for state in pool.states:
                values = next(arrays).reshape(-1, state.page_bytes)
                for index, page, count in _runs(pages):
                    self._memory.write(state.buffer, values[index : index + count], page * state.page_bytes)
        sequences = []
        for length, furthest, tables in snapshot.sequences:
            sequence = self.new_sequence()
            for retention, pages, table in zip(self.pools, places, tables, strict=True):
                sequence.tables[retention].extend(DROPPED if index == DROPPED else pages[index] for index in table)
            sequence.length, sequence.committed, sequence.furthest, sequence.shared = length, length, furthest, True
            sequences.append(sequence)
        return sequences

    def _used(self, retention: Retention, but: SequenceState | None = None) -> set[int]:
        return _pages_of([sequence for sequence in self._sequences if sequence is not but], retention)

    def _take(self, retention: Retention, count: int) -> list[int]:
        """The lowest free pages, so that memory that has never been touched stays so."""
        pool, used = self.pools[retention], self._used(retention)
        if (needed := len(used) + count) > pool.pages:
            most = pool.budgeted
            if needed > most:
                most += (self.allowance(self.extra_bytes) - self.extra_bytes + pool.extra_bytes) // pool.page_bytes
            if needed > min(most, pool.most):
                raise CacheFull
            ample = max(needed, pool.pages + max(GROWTH, pool.pages // 4)) if retention.paged else needed
            pages = min(ample, most, pool.most)
            for state in pool.with_scratch:
                self._memory.grow(state.buffer, pages * state.page_bytes)
            pool.pages = pages
        return [page for page in range(pool.pages) if page not in used][:count]

    def _copy(self, retention: Retention, page: int) -> int:
        (copy,) = self._take(retention, 1)
        for state in self.pools[retention].states:
            self._memory.copy(state.buffer, page * state.page_bytes, copy * state.page_bytes, state.page_bytes)
        return copy


def _pages(retention: Retention, length: int) -> int:
    """The length of a page table."""
    return -(-length // PAGE) if retention.paged else min(length, 1)


def _pages_of(sequences: Sequence[SequenceState], retention: Retention) -> set[int]:
    return set().union(*(sequence.tables[retention] for sequence in sequences)) - {DROPPED}


def _runs(pages: list[int]) -> Iterator[tuple[int, int, int]]:
    """For each run of consecutive pages: its index in the list, its first page and its length."""
    for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0]):
        pairs = list(run)
        yield *pairs[0], len(pairs)
