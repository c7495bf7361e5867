"""The sequences that no reply is using, kept so that the next prompts read only what is new."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mobile_llm.compiler.batch import SequenceState
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.kv_cache import KVCache

MOST_ENTRIES = 32
RECENT_CHECKPOINTS = 2  # of a chat, before and after its last question; the one after its first message is kept too
CHEAP_TOKENS = 4  # to read these again costs less than the further pass over the weights that a checkpoint takes
LONGEST_OPENING = 32  # tokens that a template puts between the last message and the reply


@dataclass(eq=False)
class Entry:
    tokens: list[int]  # that the state begins with
    state: SequenceState
    prompt_tokens: int  # how many were read as a prompt; the decode kernels gave the rest, with slightly other bits


def common_prefix(first: list[int], second: list[int]) -> int:
    """By halving, as whole slices compare many times faster than their items."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def checkpoints_for(prompt: list[int], end_tokens: Collection[int], start: int) -> list[int]:
    """Where a model that cannot go back freely keeps checkpoints while it reads `prompt` from `start`.

    After the first message, for another chat; before the last, for an edit; and after the last, for a retry and for
    templates that write an old reply differently from a new one.
    """
    ends = [position + 1 for position, token in enumerate(prompt[:-1]) if token in end_tokens]
    if not ends or len(prompt) - ends[-1] > LONGEST_OPENING:
        ends.append(len(prompt) - 1)
    return sorted({end if end > start + CHEAP_TOKENS else start for end in (ends[0], *ends[-2:]) if end >= start})


class PromptCache:
    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.entries: list[Entry] = []  # the least recently used first

    def resume(self, tokens: list[int], others: Iterable[Entry] = ()) -> SequenceState:
        """A new sequence that holds as many of the first `tokens` as it can share with an entry or with `others`."""
        lengths = {entry: self.reusable(entry, tokens) for entry in (*self.entries, *others)}
        best = max(reversed(lengths), key=lengths.__getitem__, default=None)
        if best is None or not lengths[best]:
            return self.cache.new_sequence()
        self.entries.sort(key=lambda entry: entry is best and 2 * lengths[best] > len(best.tokens))
        state = self.cache.fork(best.state)
        self.cache.truncate(state, lengths[best])
        return state

    def reusable(self, entry: Entry, tokens: list[int]) -> int:
        length = common_prefix(entry.tokens, tokens)
        # A prompt that only happens to begin like somebody's reply must get the bits that it would get alone.
        whole_reply = length == len(entry.tokens) > entry.prompt_tokens + 1
        if length < entry.prompt_tokens + FEW_TOKENS and not whole_reply:
            length = min(length, entry.prompt_tokens)
        return length if self.cache.earliest(entry.state) <= length else 0

    def ends_in_reply(self, tokens: list[int]) -> bool:
        """Whether an entry holds all of `tokens`, and decoded the last of them."""
        return any(self.reusable(entry, tokens) == len(tokens) > entry.prompt_tokens for entry in self.entries)

    def add(self, entry: Entry) -> None:
        """It takes the place of the entries that it extends, but for those that are needed as checkpoints."""
        earlier = self.lineage(entry.tokens)
        shorter = [each for each in earlier if len(each.tokens) < len(entry.tokens)] if self.cache.forgets else []
        kept = [*shorter[:1], *shorter[1:][-RECENT_CHECKPOINTS:]]
        others = [each for each in self.entries if each not in earlier]
        self.entries = [*others, *kept[1:], entry, *kept[:1]][-MOST_ENTRIES:] if entry.tokens else self.entries

    def lineage(self, tokens: list[int]) -> list[Entry]:
        """The entries that `tokens` begin with, the shortest first."""
        found = (entry for entry in self.entries if entry.tokens == tokens[: len(entry.tokens)])
        return sorted(found, key=lambda entry: len(entry.tokens))

    def drop_superseded(self, old: list[int], new: list[int]) -> None:
        """A chat has lost its oldest turns, so what was held of it is of no more use."""
        shared = common_prefix(old, new)
        self.entries = [
            entry for entry in self.entries if common_prefix(entry.tokens, old) <= max(shared, len(entry.tokens) // 2)
        ]

    def keep_only(self, tokens: list[int]) -> None:
        state = self.resume(tokens)
        self.entries = [Entry(tokens[: state.length], state, state.length)] if state.length else []

    def evict(self) -> bool:
        """Drop the least recently used entry, if there is any."""
        if not self.entries:
            return False
        self.cache.truncate(self.entries.pop(0).state, 0)
        return True
