"""A reply as its reader sees it: pieces of text, and the counts and times so far."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mobile_llm.engine.generator import Generator
from mobile_llm.text.stream import Delta, ReplyStream
from mobile_llm.text.tool_calls import ToolCall

SENTENCE_TOKENS = 60  # the most that a low battery allows for finishing a sentence
SENTENCE_END = re.compile(r"""(?:(?<!\d)\.|[!?…。！？])["'”’)*]*\s*$|\n\s*$""")  # "3." may become "3.5"


@dataclass(frozen=True, slots=True)
class Piece:
    """One token, and what it adds. Part of a character or of a marker comes with a later token."""

    token: int
    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class Reply(Iterator[Piece]):
    """Nothing runs until the first piece is asked for, which ends the model's previous reply."""

    def __init__(self, generator: Generator, stream: ReplyStream | None, dropped_messages: int = 0) -> None:
        self.finish_reason: str | None = None  # stop, length, context, tool_calls, battery, cancelled or error
        self.tool_calls: list[ToolCall] = []
        self.prompt_tokens = generator.prompt_tokens
        self.cached_tokens = 0  # those of the prompt's that were not read again
        self.generated_tokens = 0
        self.dropped_messages = dropped_messages
        self.prefill_seconds = 0.0  # up to the first token
        self.decode_seconds = 0.0  # from the first token to the latest
        self._generator, self._machine, self._stream = generator, generator.machine, stream
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._began: float | None = None
        self._on_low_battery = 0  # tokens

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, to append to a chat's messages."""
        extras = {"reasoning_content": self.thinking, "tool_calls": [call.to_openai() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    def read(self) -> str:
        """Run to the end, and return the text."""
        for _ in self:
            pass
        return self.text

    def cancel(self) -> None:
        """From any thread: end the reply at its next token or chunk of the prompt, or at once if it is paused."""
        self._generator.cancelled.set()

    def close(self) -> None:
        """End the reply, and wait until it has let go of the model."""
        self.cancel()
        self._end("cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Piece:
        if self.finish_reason or self._generator.cancelled.is_set():
            self._end("cancelled")
            raise StopIteration
        try:
            with self._machine.taken_by(self) if self._began is None else self._machine.lock:
                piece = self._next_piece()
        except BaseException as error:
            self._end("error" if isinstance(error, Exception) else "cancelled")
            raise
        if piece is None:
            raise StopIteration
        return piece

    def _next_piece(self) -> Piece | None:
        generator = self._generator
        if self._began is None:
            self._began = time.perf_counter()
            generator.read_prompt()
            self.cached_tokens = generator.cached_tokens
        sampled = generator.next()
        elapsed = time.perf_counter() - self._began
        if not self.generated_tokens:
            self.prefill_seconds = elapsed
        if sampled is None:
            self._end("cancelled" if generator.cancelled.is_set() else "length")
            return None
        self.decode_seconds = elapsed - self.prefill_seconds
        self.generated_tokens += 1

        reason, delta = sampled.finish_reason, Delta()
        if self._stream:
            delta = self._stream.push(sampled.token, last=reason is not None)
            reason = "stop" if self._stream.stopped else reason
        if not reason and self._machine.governor.low_battery and self._sentence_is_over(delta):
            reason, held = "battery", self._stream.finish() if self._stream else Delta()
            delta = Delta(delta.text + held.text, delta.thinking + held.thinking, delta.tool_calls + held.tool_calls)
        self._text.append(delta.text)
        self._thinking.append(delta.thinking)
        self.tool_calls += delta.tool_calls
        if reason:
            self._end("tool_calls" if reason == "stop" and self.tool_calls else reason)
        return Piece(sampled.token, delta.text, delta.thinking, delta.tool_calls, sampled.logprob, sampled.top_logprobs)

    def _sentence_is_over(self, delta: Delta) -> bool:
        self._on_low_battery += 1
        latest = "".join([*self._thinking[-2:], delta.thinking] if delta.thinking else [*self._text[-2:], delta.text])
        ended = bool(delta.text or delta.thinking) and SENTENCE_END.search(latest) is not None
        return ended or self._on_low_battery >= SENTENCE_TOKENS

    def _end(self, reason: str) -> None:
        if self._machine.user is self:
            with self._machine.lock:
                if self._machine.user is self:
                    self._generator.release()
                    self._machine.user = None
        self.finish_reason = self.finish_reason or reason
