"""What the replies of one loaded model share: its executable and caches, the governor, and the user's callbacks."""

from collections.abc import Callable
from dataclasses import dataclass

from mobile_llm.compiler.batch import SequenceState
from mobile_llm.device import ram
from mobile_llm.engine.prompt_cache import PromptCache
from mobile_llm.engine.speculation import Costs
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.power.governor import Governor
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.kv_cache import CacheFull

# Beyond one full context, the KV cache may take this share of the memory that is free.
ACTIVE_SHARE = 1 / 2  # for replies under way
IDLE_SHARE = 1 / 8  # for the prompt cache, but within the next two bounds
LEAST_IDLE_BYTES, MOST_IDLE_BYTES = 128 << 20, 1 << 30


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
    """`load(failed=...)` gives the best executable, or the next after one that has failed."""

    def __init__(self, load: Callable[..., Executable], governor: Governor, listeners: Listeners) -> None:
        self._load, self.governor, self.listeners = load, governor, listeners
        self.failure: str | None = None  # why the executable has failed, until it is replaced
        self._use(load(failed=None))

    def _use(self, executable: Executable) -> None:
        self.executable, self.cache, self.costs = executable, executable.new_cache(), Costs()
        self.prompts = PromptCache(self.cache)

    def fail(self, error: DeviceError) -> None:
        """Every sequence is lost. `recover` loads the next executable."""
        self.prompts.entries = []
        self.failure = str(error).partition("\n")[0].rstrip(".") or "no cause was given"

    def recover(self) -> None:
        if self.failure:
            try:
                self._use(self._load(failed=self.executable))
            except MobileLLMError as refusal:
                raise DeviceError(f"The device failed: {self.failure}. {refusal}") from refusal
            self.failure = None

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
        self.executable.close()


def _active_allowance(taken: int) -> int:
    return int(ACTIVE_SHARE * (ram.available_bytes() + taken))


def _idle_allowance(taken: int) -> int:
    free = ram.available_bytes() + taken
    return int(min(max(IDLE_SHARE * free, LEAST_IDLE_BYTES), MOST_IDLE_BYTES, ACTIVE_SHARE * free))
