"""What the replies of one loaded model share: its executable and caches, the governor, and the user's callbacks."""

from collections.abc import Callable
from dataclasses import dataclass

from mobile_llm.compiler.batch import SequenceState
from mobile_llm.device import ram
from mobile_llm.engine.prompt_cache import PromptCache
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.power.governor import Governor
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.kv_cache import CacheFull
from mobile_llm.selection.loader import Loader

# Beyond one full context, the KV cache may take this share of the memory that is free.
ACTIVE_SHARE = 1 / 2  # for replies under way
IDLE_SHARE = 1 / 8  # for the prompt cache, but within the next two bounds
LEAST_IDLE_BYTES, MOST_IDLE_BYTES = 128 << 20, 1 << 30
MOVING = DeviceError("the model was being moved to a faster one")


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


class Session:
    def __init__(self, loader: Loader, executable: Executable, governor: Governor, listeners: Listeners) -> None:
        self.loader, self.governor, self.listeners = loader, governor, listeners
        self.failure: str | None = None  # why the executable is of no use, until it is replaced
        self._use(executable)

    def _use(self, executable: Executable) -> None:
        self.executable, self.cache = executable, executable.new_cache()
        self.prompts = PromptCache(self.cache)

    def fail(self, error: DeviceError) -> None:
        """Every sequence is lost. `recover` loads the next executable."""
        self.prompts.entries = []
        self.failure = str(error).partition("\n")[0].rstrip(".") or "no cause was given"

    def recover(self, *, idle: bool = False) -> None:
        """If it is `idle`, with no sequence under way, the model also moves to a device that has proved faster."""
        if idle and not self.failure and self.loader.has_better():
            self.fail(MOVING)
        if self.failure:
            try:
                self._use(self.loader.replace(self.executable))
            except MobileLLMError as refusal:
                raise DeviceError(f"The device failed: {self.failure}. {refusal}") from refusal
            self.failure = None

    def finish_tuning(self) -> None:
        """For a benchmark, with no sequence under way: nothing is left to run in the background."""
        if self.loader.finish_tuning():
            self.fail(MOVING)
            self.recover()

    def reserve(self, state: SequenceState, tokens: int) -> bool:
        """Whether there is room for a sequence's next tokens, at the prompt cache's expense if need be."""
        return self.with_room(lambda: self.cache.reserve(state, tokens))

    def with_room(self, take_pages: Callable[[], None]) -> bool:
        while True:
            self.cache.allowance = _idle_allowance if self.prompts.entries else _active_allowance
            try:
                take_pages()
            except CacheFull:
                if not self.prompts.evict():
                    return False
            else:
                return True

    def close(self) -> None:
        self.prompts.entries = []
        self.loader.close()
        self.executable.close()


def _active_allowance(taken: int) -> int:
    return int(ACTIVE_SHARE * (ram.available_bytes() + taken))


def _idle_allowance(taken: int) -> int:
    free = ram.available_bytes() + taken
    return int(min(max(IDLE_SHARE * free, LEAST_IDLE_BYTES), MOST_IDLE_BYTES, ACTIVE_SHARE * free))
