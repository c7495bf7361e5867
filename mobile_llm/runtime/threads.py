"""The threads that run the CPU's kernels. The thread that waits for the work joins in it."""

import ctypes
import queue
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.kernels.cpu import TALLY

Job = tuple[Any, ...]  # an entry point, its three arguments, and what must outlive the call


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._job: Job | None = None
        self._workers = 0

    def start(self, entry: Any, table: NDArray[np.int64], memory: object) -> None:
        """Each job has counters of its own and keeps its memory alive, so a thread that comes late does no harm."""
        counters = (ctypes.c_int * (TALLY * (2 + self.threads)))()
        self._job = (entry, table.ctypes.data, counters, self.threads, table, memory)
        for worker in range(self.threads - 1):
            if worker >= self._workers:
                threading.Thread(target=_work, args=[self._jobs], name="mobile-llm", daemon=True).start()
                self._workers += 1
            self._jobs.put(self._job)

    def wait(self) -> None:
        if self._job:
            self._job[0](*self._job[1:4])
            self._job = None

    def close(self) -> None:
        self.wait()
        for _ in range(self._workers):
            self._jobs.put(None)
        self._workers = 0

    __del__ = close


def _work(jobs: queue.SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job[0](*job[1:4])
        del job
