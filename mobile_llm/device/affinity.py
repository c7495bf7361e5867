"""Which cores do the work. Android changes a process's cores as it runs, so a choice is a rule and not a mask."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from mobile_llm.device import cpu
from mobile_llm.device.clock import running_time
from mobile_llm.device.cpu import Core

LOOK_SECONDS = 1.0  # between looks at the usable cores, while work is submitted
EVERY_CORE = range(1024)  # the kernel cuts this down to the process's cpuset, and lets it grow with that


@dataclass(frozen=True)
class Placement:
    """A number of threads, on the cores that reach some speed. `Placement()` is the first of the candidates."""

    threads: int = 0
    slowest_khz: int = 0
    pinned: bool = False  # the threads are kept off the slower cores
    chip: tuple[int, ...] = ()  # the top speeds of the cores that it was made for; () holds on any

    def covers(self, cores: list[Core]) -> bool:
        """A choice made in the background, without the big cores, says nothing of them."""
        return not self.chip or Counter(core.top_khz for core in cores) <= Counter(self.chip)

    def resolve(self, cores: list[Core], candidates: "Candidates") -> tuple[int, frozenset[int] | None]:
        """The number of threads on these cores, and the cores that they are pinned to, if they are."""
        if self.threads and not self.chip:
            return self.threads, None
        fast = frozenset(core.number for core in cores if core.top_khz >= self.slowest_khz)
        if not (self.threads and self.covers(cores) and len(fast) >= min(2, self.threads)):
            return candidates(cores)[0].resolve(cores, candidates)
        return min(self.threads, len(fast)), fast if self.pinned and len(fast) < len(cores) else None


Candidates = Callable[[list[Core]], list[Placement]]


def for_workers(cores: list[Core]) -> list[Placement]:
    """Those worth timing for the CPU's kernels, the likeliest first: whole clusters, then parts of a large one."""
    chip = tuple(core.top_khz for core in cores)
    ends = sorted({sum(other >= speed for other in chip) for speed in chip})
    counts = [end for end in reversed(ends) if end >= min(2, len(chip))]
    if len(counts) > 1 and counts[1] >= 4:  # beside that many, the little cores add more heat than speed
        counts[:2] = counts[1], counts[0]
    for start, end in pairwise(ends if len(ends) > 1 else [0, *ends]):
        parts = 3 if start and end - start >= 6 else 2 if end - start >= 4 else 1
        counts += [start + (end - start) * part // parts for part in range(1, parts)]
    return [
        Placement(count, chip[count - 1], pinned, chip)
        for count in counts
        for pinned in ([True, False] if chip[count - 1] > chip[-1] else [False])
    ]


def for_gpu_host(cores: list[Core]) -> list[Placement]:
    """For the threads that feed a GPU, which idles while they wait on a little core: off those, anywhere, the best."""
    chip = tuple(core.top_khz for core in cores)
    speeds = sorted(set(chip))
    pinned = [Placement(1, speed, True, chip) for speed in speeds[1:] if chip[1] >= speed or speed == speeds[1]]
    return [*pinned[:1], Placement(1, speeds[0], False, chip), *pinned[1:]]


class Affinity:
    """Keeps some threads to a placement. `helpers` gives their ids; the caller is pinned only for a while."""

    _last_to_pin: ClassVar[int | None] = None  # the id of one; two runners on a GPU share its driver's threads

    def __init__(self, placement: Placement, candidates: Candidates, helpers: Callable[[], Iterable[int]]) -> None:
        self._placement, self._candidates, self._helpers = placement, candidates, helpers
        self.threads, self.mask = placement.resolve(cpu.usable_cores(), candidates)
        self._unpinned: Iterable[int] = EVERY_CORE
        self._due = 0.0

    def follow(self, *, now: bool = False) -> None:
        """Before each submission. Masks are set again at each look, since a change of cpuset may undo them."""
        if running_time() < self._due and not now and Affinity._last_to_pin in (None, id(self)):
            return
        self._due, cores = running_time() + LOOK_SECONDS, cpu.usable_cores()
        self.threads, self.mask = self._placement.resolve(cores, self._candidates)
        if self.mask or Affinity._last_to_pin:
            self._unpinned, Affinity._last_to_pin = _unpinned_mask({core.number for core in cores}), id(self)
            self._pin_helpers(self.mask)

    @contextlib.contextmanager
    def caller_pinned(self) -> Iterator[None]:
        """The thread is the user's, so it is let go again."""
        if not self.mask:
            yield
            return
        with cpu.steady_view():
            try:
                _pin(0, self.mask)
                yield
            finally:
                _pin(0, self._unpinned)

    def release(self) -> None:
        if self.mask:
            self._pin_helpers(None)

    def _pin_helpers(self, mask: frozenset[int] | None) -> None:
        for thread in self._helpers():
            _pin(thread, mask or self._unpinned)


def foreign_threads() -> set[int]:
    """The ids of the threads that Python did not start, such as a driver's."""
    try:
        return set(map(int, os.listdir("/proc/self/task"))) - {thread.native_id for thread in threading.enumerate()}
    except OSError:
        return set()


def _unpinned_mask(usable: set[int]) -> Iterable[int]:
    """Every core, so that a thread shares in a cpuset's growth; but a narrower mask of the user's (taskset) stays."""
    with cpu.steady_view():
        _pin(0, EVERY_CORE)
        if cpu.allowed_numbers(cpu.THREAD_STATUS) <= usable:
            return EVERY_CORE
        _pin(0, usable)
    return usable


def _pin(thread: int, mask: Iterable[int]) -> None:
    with contextlib.suppress(OSError, AttributeError):  # the thread has ended, or the cores have been taken away
        os.sched_setaffinity(thread, mask)
