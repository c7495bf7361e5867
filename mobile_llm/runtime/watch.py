"""A driver's blocking calls, made on another thread: nothing can interrupt them, but the caller can give up."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from mobile_llm.device import clock
from mobile_llm.errors import DeviceError

Result = TypeVar("Result")
Job = tuple[Callable[[], Any], queue.SimpleQueue[Any]]  # a call, and where its result or error goes
LIMIT_SECONDS = 120.0


class Watch:
    """Not an executor: its threads are joined at exit, and Ctrl-C can strike while a future's lock is held."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._gave_up, self._process = False, os.getpid()
        (thread := threading.Thread(target=_serve, args=[self._jobs], name="mobile-llm-gpu", daemon=True)).start()
        self.thread_id = thread.native_id or 0
        weakref.finalize(self, self._jobs.put, None)

    @property
    def forked(self) -> bool:
        """A forked child has neither this thread nor the driver's."""
        return os.getpid() != self._process

    @property
    def hung(self) -> bool:
        return self._gave_up or self.forked

    def call(self, blocking: Callable[[], Result]) -> Result:
        """After one call has hung, all fail at once."""
        if not self.hung:
            outcomes: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()
            self._jobs.put((blocking, outcomes))
            for timeout in clock.timeouts(LIMIT_SECONDS):
                try:
                    outcome = outcomes.get(timeout=timeout)
                except queue.Empty:
                    continue
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
            self._gave_up = True
        if not self._gave_up:
            raise DeviceError("its driver does not work in a forked process")
        raise DeviceError(f"it gave no answer in {LIMIT_SECONDS:.0f} s")


def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        try:
            job[1].put(job[0]())
        except Exception as error:
            job[1].put(error)
        del job
