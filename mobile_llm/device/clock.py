"""The clock of every limit and timing. It stands still while Android freezes the process or the user suspends it.

The freezer sends no signal, so a heartbeat thread looks at the time now and then. A beat that comes late, with no
processor time to show for it, reveals a freeze. The longer nobody asks for the time, the rarer the beats become: a
freeze adds about a beat to an interval, or a tenth of a long one, and an idle process is all but never woken.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Iterator

SHORTEST_BEAT = 0.05  # seconds
IDLE_SHARE = 0.1  # of the time since the clock was last read, for which the heartbeat sleeps
LATENESS = 0.25  # seconds by which a busy system may delay a beat
SLICE = 0.25  # seconds; the longest single wait under a limit


class _Clock:
    def __init__(self) -> None:
        self.seen, self.running = time.monotonic(), 0.0
        self.forget_heartbeat()

    def forget_heartbeat(self) -> None:
        """Also in a forked child, which has neither its parent's threads nor its processor time."""
        self.lock = threading.RLock()  # a signal handler may read the clock
        self.wakeups: queue.SimpleQueue[None] | None = None
        self.worked, self.asked, self.beat = time.process_time(), self.running, SHORTEST_BEAT

    def read(self) -> float:
        with self.lock:
            self.asked = self.advance()
            if self.wakeups is None:
                self.wakeups = queue.SimpleQueue()
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    threading.Thread(target=self.pulse, args=[self.wakeups], name="heartbeat", daemon=True).start()
            elif self.beat > SHORTEST_BEAT:
                self.beat = SHORTEST_BEAT
                self.wakeups.put(None)
            return self.asked

    def advance(self) -> float:
        """A call that holds the GIL also keeps the heartbeat waiting, but it uses the processor meanwhile."""
        now, worked = time.monotonic(), time.process_time()
        passed, explained = now - self.seen, self.beat + worked - self.worked
        self.seen, self.worked = now, worked
        self.running += passed if passed <= explained + LATENESS else explained
        return self.running

    def pulse(self, wakeups: queue.SimpleQueue[None]) -> None:
        while True:
            with self.lock:
                beat = self.beat = max(SHORTEST_BEAT, IDLE_SHARE * (self.advance() - self.asked))
            with contextlib.suppress(queue.Empty):
                wakeups.get(timeout=beat)


_clock = _Clock()
os.register_at_fork(after_in_child=_clock.forget_heartbeat)


def running_time() -> float:
    """Seconds in which this process has been able to run, waiting included. Only differences mean anything."""
    return _clock.read()


def timeouts(limit: float) -> Iterator[float]:
    """Timeouts for repeated waits, until `limit` seconds of running time have passed. The last one is 0."""
    deadline = running_time() + limit
    while (left := deadline - running_time()) > 0:
        yield min(left, SLICE)
    yield 0.0
