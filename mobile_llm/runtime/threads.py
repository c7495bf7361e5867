"""The threads that run the CPU's kernels. The thread that waits for the work joins in it."""

import ctypes
import os
import queue
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.device.affinity import Affinity, Placement, for_workers
from mobile_llm.kernels.cpu import COUNTER_INTS

Job = tuple[Any, ...]  # an entry point, its three arguments, and what must outlive the call

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class ThreadPool:
    """A number is that many threads, anywhere. Under a placement, they follow the cores that the process has."""

    def __init__(self, placement: Placement | int) -> None:
        self._job: Job | None = None
        self._workers: list[int] = []  # their ids
        self._forget_workers()
        self.placement = placement if isinstance(placement, Placement) else Placement(placement)
        self._affinity = Affinity(self.placement, for_workers, self._workers.copy)
        _pools.add(self)

    @property
    def threads(self) -> int:
        return self._affinity.threads

    def start(self, entry: Any, table: NDArray[np.int64], memory: object) -> None:
        """Each job has counters of its own and keeps its memory alive, so a thread that comes late does no harm."""
        self._affinity.follow()
        while len(self._workers) < self.threads - 1:
            (worker := threading.Thread(target=_work, args=[self._jobs], name="mobile-llm", daemon=True)).start()
            self._workers.append(worker.native_id or 0)
            self._affinity.follow(now=True)
        counters = (ctypes.c_int * (COUNTER_INTS * (2 + self.threads)))()
        self._job = (entry, table.ctypes.data, counters, self.threads, table, memory)
        for _ in range(self.threads - 1):
            self._jobs.put(self._job)

    def wait(self) -> None:
        if self._job:
            with self._joining, self._affinity.caller_pinned():
                if job := self._job:
                    job[0](*job[1:4])
                self._job = None

    def close(self) -> None:
        self.wait()
        for _ in self._workers:
            self._jobs.put(None)
        self._workers.clear()

    __del__ = close

    def _forget_workers(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._joining = threading.RLock()  # a job has a place for one caller
        self._workers.clear()


def _work(jobs: queue.SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job[0](*job[1:4])
        del job


def _before_fork() -> None:
    """A child has none of the workers, and would wait for ever for the groups that they had taken."""
    for pool in list(_pools):
        pool.wait()


def _in_forked_child() -> None:
    for pool in list(_pools):
        pool._forget_workers()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
