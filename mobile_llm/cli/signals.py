"""Lets a chat save what it has before a closed terminal (SIGHUP) or `kill` (SIGTERM) ends it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Termination:
    """Turns the first of these signals into SystemExit. Later ones are ignored: a hangup often comes twice."""

    def __init__(self) -> None:
        self.status = 0  # to exit with, once a signal has come
        self.hurry: Callable[[], None] | None = None

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        numbers = [each for each in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(each) != signal.SIG_IGN]
        before = {number: signal.signal(number, self.receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def receive(self, number: int, _: object) -> None:
        if self.status:
            return
        self.status = 128 + number
        if not self.hurry:
            raise SystemExit(self.status)
        threading.Thread(target=self.hurry).start()  # the interrupted code may hold a lock that this needs

    @contextlib.contextmanager
    def deferred(self, hurry: Callable[[], None] | None = None) -> Iterator[None]:
        """A signal calls `hurry`, or else that of an outer block, and the exit waits for the outermost one's end."""
        outer, status = self.hurry, self.status
        self.hurry = hurry or outer or (lambda: None)
        try:
            yield
        finally:
            self.hurry = outer
            if self.status != status and not outer:
                raise SystemExit(self.status)
