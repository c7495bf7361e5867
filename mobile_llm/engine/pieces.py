"""Turns a reply's tokens into pieces of text, and ends the reply where the text says so."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mobile_llm.text.stream import Delta, ReplyStream
from mobile_llm.text.tool_calls import ToolCall

SENTENCE_TOKENS = 60  # the most that a low battery allows for finishing a sentence
SENTENCE_END = re.compile(r"""(?:(?<!\d)\.|[!?…。！？])["'”’)*]*\s*$|\n\s*$""")  # "3." may become "3.5"


class Sampled(NamedTuple):
    token: int
    finish_reason: str | None  # set on the last one
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """One token, and what it adds. Part of a character or of a marker comes with a later token."""

    token: int
    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class Detokenizer:
    """Without a stream, as for a file that has no tokenizer, the pieces have no text."""

    def __init__(self, stream: ReplyStream | None) -> None:
        self._stream = stream
        self._called = False
        self._recent: list[Delta] = []  # the last three, in which a sentence's end is looked for
        self._on_low_battery = 0  # tokens

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string if self._stream else None

    def push(self, sampled: Sampled, low_battery: bool) -> tuple[Piece, str | None]:
        """The token's piece, and the finish reason if it is the last."""
        reason, delta = sampled.finish_reason, Delta()
        if self._stream:
            delta = self._stream.push(sampled.token, last=reason is not None)
            reason = "stop" if self._stream.stopped else reason
        self._recent = [*self._recent[-2:], delta]
        if not reason and low_battery and self._sentence_is_over(delta):
            reason, held = "battery", self._stream.finish() if self._stream else Delta()
            delta = Delta(delta.text + held.text, delta.thinking + held.thinking, delta.tool_calls + held.tool_calls)
        self._called |= bool(delta.tool_calls)
        piece = Piece(
            sampled.token, delta.text, delta.thinking, delta.tool_calls, sampled.logprob, sampled.top_logprobs
        )
        return piece, "tool_calls" if reason == "stop" and self._called else reason

    def _sentence_is_over(self, delta: Delta) -> bool:
        self._on_low_battery += 1
        latest = "".join(each.thinking if delta.thinking else each.text for each in self._recent)
        ended = bool(delta.text or delta.thinking) and SENTENCE_END.search(latest) is not None
        return ended or self._on_low_battery >= SENTENCE_TOKENS
