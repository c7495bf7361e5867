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
    """A prompt of `tokens` tokens does not fit in a context of `context`. A huge one is not `counted` to its end."""

    def __init__(self, tokens: int, context: int, counted: bool = True) -> None:
        super().__init__(tokens, context, counted)
        self.tokens, self.context, self.counted = tokens, context, counted

    def __str__(self) -> str:
        return (
            f"The prompt has {'' if self.counted else 'at least '}{self.tokens} tokens, "
            f"and the context holds {self.context}, the reply included.\n"
            "Shorten the prompt, or raise the context (--context)."
        )


class Cut(NamedTuple):
    """Where a chat was cut. Cutting its next turns in the same place keeps what has been read of use."""

    start: int = 0  # the index of the first message kept, system messages aside
    checksum: int = 0  # of those before it, and of the context that they did not fit


class Fitted(NamedTuple):
    prompt: list[int]
    cut: Cut
    dropped: int  # messages
    superseded: list[int] | None = None  # if the cut is new: the prompt as the last one would have left it


def fit(
    messages: Messages, encode: Callable[[Messages], list[int]], context: int, room: int, cuts: Sequence[Cut]
) -> Fitted:
    """A prompt that leaves `room` for the reply, if it can. System messages and the last turn always stay."""
    cleaned = clean_messages(messages)
    questions = [index for index, message in enumerate(cleaned) if message["role"] == "user"]
    starts = [0, *questions[1:]]

    def checksum(index: int) -> int:
        before = [each["content"] for each in cleaned[:index] if each["role"] != "system"]
        return zlib.crc32(ascii([context, before]).encode())

    def kept(start: int) -> Messages:
        return [each for index, each in enumerate(messages) if index >= start or cleaned[index]["role"] == "system"]

    @cache
    def prompt(start: int) -> list[int]:
        return encode(kept(start))

    last = next(
        (cut for cut in sorted(cuts, reverse=True) if cut.start in starts and checksum(cut.start) == cut.checksum),
        Cut(),
    )
    starts = starts[starts.index(last.start) :]
    superseded = None
    start, most_turns = starts[0], context // SMALLEST_TURN + 1
    if len(starts) > most_turns or len(prompt(start)) > context - room:
        superseded = prompt(start) if len(starts) <= most_turns else []
        free = context - len(prompt(starts[-1]))
        spare = free - min(room, (free + 1) // 2)  # for old turns: a long question does not cost them all
        if len(starts) > most_turns or len(prompt(start)) > context - free + spare:
            # Every new cut means reading all the rest again, so it leaves half of that space empty.
            target, starts = context - free + spare // 2, starts[-most_turns:]
            start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: len(prompt(at)) <= target)]
    return Fitted(
        prompt(start),
        Cut(start, checksum(start)),
        len(messages) - len(kept(start)),
        superseded if start != last.start else None,
    )
