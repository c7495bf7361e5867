"""When the slow work behind a choice is done: at once, at a start, or in the background of a loaded model.

All of it is remembered step by step, so work that is postponed or cut short is taken up again where it stopped.
"""

import enum
import math
import threading
from collections.abc import Callable
from typing import TypeVar

from mobile_llm.device import activity, ram
from mobile_llm.device.clock import running_time
from mobile_llm.runtime.runner import Progress, no_progress

Result = TypeVar("Result")

START_SECONDS = 1.0  # of timing, after which a start begins no other
QUIET_SECONDS = 1.0  # without a reply, before a timing begins
LOOK_SECONDS = 0.25
LEAST_RAM = 512 << 20  # that must be available for a child beside a loaded model


class Priority(enum.Enum):
    NEEDED = enum.auto()  # the model cannot run without it
    CHOICE = enum.auto()  # it decides between the GPU and the CPU
    TUNING = enum.auto()


class Postponed(Exception):
    """This work is left for another time."""


class _Disturbed(Exception):
    """A reply has begun beside a timing."""


class Effort:
    """Everything at once, for a user who has asked for it. No step of tuning begins after `tuning_seconds` of them."""

    niceness = 0  # of the children that build and check
    concludes = True  # the GPU and the CPU are compared again even if their tuning is unfinished

    def __init__(self, progress: Progress = no_progress, tuning_seconds: float = math.inf) -> None:
        self.progress, self._tuning_seconds = progress, tuning_seconds
        self._deadline: float | None = None

    def build(self, priority: Priority, work: Callable[[], Result]) -> Result:
        """Work that may run beside a reply: builds and checks. Or Postponed."""
        if priority is Priority.TUNING:
            if self._deadline is None:
                self._deadline = running_time() + self._tuning_seconds
            if running_time() >= self._deadline:
                raise Postponed
        return work()

    def time(self, priority: Priority, work: Callable[[], Result]) -> Result:
        """Work that may not. Or Postponed."""
        return Effort.build(self, priority, work)

    def look(self) -> bool:
        """While a child is waited for. True if it may be starved just now, so that its silence means nothing."""
        return False


class AtStart(Effort):
    """Only what the model needs. A start that needs nothing takes a timing, since a short command is never idle."""

    concludes = False

    def __init__(self, progress: Progress = no_progress, *, may_time: bool = True) -> None:
        super().__init__(progress)
        self._seconds_left = START_SECONDS * may_time

    def build(self, priority: Priority, work: Callable[[], Result]) -> Result:
        if priority is not Priority.NEEDED:
            raise Postponed
        self._seconds_left = 0
        return work()

    def time(self, priority: Priority, work: Callable[[], Result]) -> Result:
        if priority is Priority.NEEDED:
            return self.build(priority, work)
        began = running_time()
        if self._seconds_left <= 0 or not activity.idle_since(began):
            raise Postponed
        result = work()
        self._seconds_left -= running_time() - began
        if not activity.idle_since(began):  # another model has replied meanwhile
            raise Postponed
        return result


class InBackground(Effort):
    """Builds at a low priority, and times only while no model is busy. `may_work` is False on a hot or flat phone."""

    niceness = 10
    concludes = False

    def __init__(self, may_work: Callable[[], bool]) -> None:
        super().__init__()
        self.stopping = threading.Event()
        self.tunes = False  # not until the GPU and the CPU have been compared
        self.short_of_memory = False
        self._may_work = may_work
        self._timing_since: float | None = None

    def build(self, priority: Priority, work: Callable[[], Result]) -> Result:
        self._wait_until(priority, self._may_work)
        return work()

    def time(self, priority: Priority, work: Callable[[], Result]) -> Result:
        while True:
            self._wait_until(priority, lambda: _is_quiet() and self._may_work())
            self._timing_since = running_time()
            try:
                result = work()
                self.look()
            except _Disturbed:
                continue
            finally:
                self._timing_since = None
            return result

    def look(self) -> bool:
        if self.stopping.is_set():
            raise Postponed
        if self._timing_since is not None and not activity.idle_since(self._timing_since):
            raise _Disturbed
        return not _is_quiet()

    def _wait_until(self, priority: Priority, ready: Callable[[], bool]) -> None:
        if priority is Priority.TUNING and not self.tunes:
            raise Postponed
        while not (self.stopping.is_set() or ready()):
            self.stopping.wait(LOOK_SECONDS)
        self.short_of_memory = ram.obtainable_bytes() < LEAST_RAM
        if self.stopping.is_set() or self.short_of_memory:
            raise Postponed


def _is_quiet() -> bool:
    return activity.idle_since(running_time() - QUIET_SECONDS)
