"""A reply as its reader sees it: pieces of text, and the counts and times so far."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from mobile_llm.device.clock import running_time
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.pieces import Piece
from mobile_llm.engine.scheduler import Scheduler
from mobile_llm.engine.speculation.tally import Tally
from mobile_llm.text.tool_calls import ToolCall


class Reply(Iterator[Piece]):
    """Nothing runs until it is started or read. Reading any reply of a model decodes all that are under way."""

    def __init__(self, generation: Generation, scheduler: Scheduler, dropped_messages: int = 0) -> None:
        self.tool_calls: list[ToolCall] = []
        self.prompt_tokens = generation.prompt_tokens
        self.dropped_messages = dropped_messages
        self.prefill_seconds = 0.0  # up to the first token
        self.decode_seconds = 0.0  # from the first token to the latest
        self._generation, self.scheduler = generation, scheduler
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._began: float | None = None
        self._reason: str | None = None

    @property
    def finish_reason(self) -> str | None:
        """stop, length, context, tool_calls, battery, cancelled or error; None until the last piece."""
        return self._reason or ("cancelled" if self._generation.cancelled else None)

    @property
    def stop_string(self) -> str | None:
        """The one of `stop` that ended it."""
        return self._generation.detokenizer.stop_string

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt's that were not read again."""
        return self._generation.cached_tokens

    @property
    def generated_tokens(self) -> int:
        return self._generation.taken

    @property
    def drafts(self) -> Tally:
        """How many tokens were `drafted` and `accepted`, and the `gain` in speed."""
        return self._generation.tally

    @property
    def message(self) -> dict[str, Any]:
        """The reply so far, to append to a chat's messages."""
        extras = {"reasoning_content": self.thinking, "tool_calls": [call.to_openai() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    @property
    def tiles(self) -> tuple[float, int]:
        """How many tiles of its pictures have been encoded for it, and how many have to be."""
        pictures = self._generation.pictures
        return pictures.tiles_done(), pictures.new_tiles

    def start(self) -> Self:
        """Join the model's queue without waiting. It then runs to its end as any reply of the model is read."""
        self._generation.unattended = True
        self._join()
        return self

    def read(self) -> str:
        """Run to the end, and return the text."""
        for _ in self:
            pass
        return self.text

    def cancel(self) -> None:
        """From any thread: end the reply at its next token or chunk of the prompt, or at once if it is paused."""
        self.scheduler.cancel(self._generation)

    close = cancel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._generation.cancelled = True  # unlike `cancel`, this takes no lock, as it may run anywhere

    def __next__(self) -> Piece:
        generation = self._generation
        if not self.finish_reason:
            wait_any([self])
        if self.finish_reason:
            raise StopIteration
        piece, self._reason, time = generation.ready.popleft()
        elapsed = time - (self._began or time)
        if not generation.taken:
            self.prefill_seconds = elapsed
        if piece is None:
            raise generation.error or StopIteration
        self.decode_seconds = elapsed - self.prefill_seconds
        generation.taken += 1
        self._text.append(piece.text)
        self._thinking.append(piece.thinking)
        self.tool_calls += piece.tool_calls
        return piece

    def _join(self) -> None:
        if self._began is None and not self._generation.over:
            self._began = running_time()
            self.scheduler.add(self._generation)


def wait_any(replies: Sequence[Reply]) -> list[Reply]:
    """Those of one model's replies that can be read without waiting; at least one. An exception ends them all."""
    unfinished = [reply for reply in replies if not reply.finish_reason]
    try:
        for reply in replies:
            reply._join()
        if replies:
            replies[0].scheduler.wait_any([reply._generation for reply in replies])
    except Exception:
        for reply in unfinished:
            reply._reason = "error"
        raise
    return [reply for reply in replies if reply._generation.readable]
