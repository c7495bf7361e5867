"""Fits a chat into the context by leaving out its oldest turns."""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.messages import clean_messages

Messages = Sequence[Mapping[str, Any]]
SMALLEST_TURN = 2  # tokens


class PromptTooLongError(MobileLLMError):
    """A prompt of `tokens` tokens does not fit in a context of `context`."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)
        self.tokens, self.context = tokens, context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens} tokens, and the context holds {self.context}, the reply included.\n"
            "Shorten the prompt, or raise the context (--context)."
        )


class Cut(NamedTuple):
    """Where the last chat was cut. Cutting its next turns in the same place keeps what has been read of use."""

    start: int = 0  # the index of the first message kept, system messages aside
    checksum: int = 0  # of those before it


class Fitted(NamedTuple):
    prompt: list[int]
    cut: Cut
    dropped: int  # messages


def fit(messages: Messages, encode: Callable[[Messages], list[int]], limit: int, last: Cut) -> Fitted:
    """A prompt of at most `limit` tokens if there is one, or else the shortest: system messages and the last turn."""
    cleaned = clean_messages(messages)
    questions = [index for index, message in enumerate(cleaned) if message["role"] == "user"]
    starts = [0, *questions[1:]]

    def checksum(index: int) -> int:
        return zlib.crc32(ascii([each["content"] for each in cleaned[:index] if each["role"] != "system"]).encode())

    def kept(start: int) -> Messages:
        return [each for index, each in enumerate(messages) if index >= start or cleaned[index]["role"] == "system"]

    @cache
    def prompt(start: int) -> list[int]:
        return encode(kept(start))

    if last.start in starts and checksum(last.start) == last.checksum:
        starts = starts[starts.index(last.start) :]
    start = starts[0]
    if len(starts) > limit // SMALLEST_TURN or len(prompt(start)) > limit:
        # Every new cut means reading all the rest again, so it frees half of the room.
        target = (len(prompt(starts[-1])) + limit) // 2
        starts = starts[-(limit // SMALLEST_TURN + 1) :]
        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda each: len(prompt(each)) <= target)]
    return Fitted(prompt(start), Cut(start, checksum(start)), len(messages) - len(kept(start)))
