"""The backend and the governor, and whose turn it is to use them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from mobile_llm.engine.speculation import Costs
from mobile_llm.engine.state import State
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.governor import Governor


class User(Protocol):
    def cancel(self) -> None: ...
    def close(self) -> None: ...


@dataclass
class Listeners:
    """The user's callbacks. They may be replaced at any time, so the parts are given these methods instead."""

    on_notice: Callable[[str], None]
    on_progress: Callable[[str, int, int], None] | None

    def notify(self, text: str) -> None:
        self.on_notice(text)

    def progress(self, label: str, done: int, total: int) -> None:
        if self.on_progress:
            self.on_progress(label, done, total)


@dataclass
class Machine:
    """What the replies of one model share. They take turns: a new user of the backend ends the last one."""

    state: State
    governor: Governor
    progress: Callable[[str, int, int], None]
    costs: Costs = field(default_factory=Costs)
    lock: threading.RLock = field(default_factory=threading.RLock)  # held by whoever is calling the backend
    user: User | None = None
    closed: bool = False

    def check_open(self) -> None:
        if self.closed:
            raise MobileLLMError("This model has been closed. Open it again with LLM().")

    @contextlib.contextmanager
    def taken_by(self, user: User | None) -> Iterator[None]:
        """The last user may be in a long prefill or a pause on another thread, so it is cancelled before the wait."""
        if last := self.user:
            last.cancel()
        with self.lock:
            self.check_open()
            if self.user:
                self.user.close()
            self.user = user
            yield
