"""The checks and timings that a start has left undone, on a thread beside the loaded model."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace

from mobile_llm.errors import MobileLLMError
from mobile_llm.selection import last_choice
from mobile_llm.selection.effort import InBackground, Postponed
from mobile_llm.selection.request import Choice
from mobile_llm.selection.selector import Selector

STOP_SECONDS = 5.0
NO_ROOM = "There is too little memory to check and tune beside this model. `mobile-llm tune MODEL` does it instead."


class Preparation:
    """It ends with the process, and its children with it. What it has found by then is in the cache."""

    def __init__(self, start: Selector, held_bytes: int, may_work: Callable[[], bool]) -> None:
        self.choice: Choice | None = None  # the best so far
        self.notice = ""
        self._effort = InBackground(may_work)
        request = replace(start.request, held_bytes=held_bytes)
        selector = Selector(request, self._effort, verdicts=dict(start.verdicts), programs=dict(start.programs))
        selector.settled = start.settled
        self.thread = threading.Thread(target=self._prepare, args=[selector], name="mobile-llm-tuning", daemon=True)
        self.thread.start()

    @property
    def ended(self) -> bool:
        return not self.thread.is_alive()

    def stop(self) -> None:
        self._effort.stopping.set()
        if self.thread is not threading.current_thread():  # the garbage collector calls this on any thread
            self.thread.join(STOP_SECONDS)

    def _prepare(self, selector: Selector) -> None:
        with contextlib.suppress(Postponed, MobileLLMError):  # the next start meets the same refusal, and tells it
            for tunes in (False, True):
                self._effort.tunes, selector = tunes, replace(selector, pending=False)
                choice = self.choice = selector.select()
                self.notice = NO_ROOM if self._effort.short_of_memory else choice.notice
                if not selector.pending:
                    break
            if selector.settled and not selector.pending:
                last_choice.save(selector.request, choice)
