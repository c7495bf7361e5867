"""Turns a reply's tokens into text, thinking and tool calls as they come."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mobile_llm.text.markers import THINKING, Scanner, open_thinking
from mobile_llm.text.messages import clean_tools
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import BARE, CALL_MARKERS, FORMATS, CallFormat, ToolCall, Unfinished, bare_openings

_PROMPT_TAIL = 24  # tokens: enough for an opening marker spelled a byte at a time
_CALL_HEAD = 512  # characters within which a call with no marker shows itself
_CALL_RETRIES = 32  # how often a call's strings may quote its closing marker; each costs a parse


@dataclass
class Delta:
    """What one token adds to a reply."""

    text: str = ""
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyStream:
    """Without `chat_prompt`, the ids that the reply continues, everything is text. Calls are read only with `tools`.

    The reply passes through states, each a method that takes text and returns what is left for the next one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Iterable[str] = (),
        chat_prompt: Sequence[int] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.stopped = False  # a stop string has ended the text
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = Scanner([stop] if isinstance(stop, str) else stop)
        self._tools = {tool["function"]["name"]: tool["function"] for tool in clean_tools(tools)}
        self._delta = Delta()
        self._last = False
        self._calls = 0
        self._blank: list[str] = []  # white space, which is dropped if markup turns out to be next to it
        self._head = ""  # the reply's first characters, while they may be a marker
        self._body: list[str] = []  # the call being read
        self._markers: dict[int, bytes] = {}  # control tokens that are markup, and so must be seen
        self._prefixed = False
        self._state: Callable[[str], str | None]
        self._read_text(trim=False)
        if chat_prompt is not None:
            markup = "".join([*THINKING, *THINKING.values(), *(CALL_MARKERS if self._tools else ())])
            self._markers = {token: text.encode() for text, token in tokenizer.control.items() if text in markup}
            self._prefixed = tokenizer.add_space_prefix
            self._state = self._start
            if closing := open_thinking(tokenizer.decode(chat_prompt[-_PROMPT_TAIL:])):
                self._read_thinking(closing)

    @property
    def in_thinking(self) -> bool:
        return self._state == self._thinking

    def push(self, token: int, last: bool = False) -> Delta:
        """With `last`, the delta includes what `finish` would give."""
        piece = self._markers.get(token) or self._tokenizer.piece(token)
        if self._prefixed:  # SentencePiece begins a turn with a space that is no part of it
            piece, self._prefixed = piece.removeprefix(b" "), False
        return self._feed(piece, last)

    def finish(self) -> Delta:
        """Gives up whatever was held back. Some formats end a call only with the reply."""
        return self._feed(b"", True)

    def _feed(self, piece: bytes, last: bool) -> Delta:
        self._delta, self._last = Delta(), last
        rest: str | None = self._utf8.decode(piece, last)
        while rest is not None and not self.stopped:
            rest = self._state(rest)
        if last:
            self._say("" if self._calls or self.in_thinking else self._take_blank(), flush=True)
        return self._delta

    def _start(self, text: str) -> str | None:
        """Thinking, and a call with no marker, count only at the start: later, the model is writing about them."""
        if not self._head:
            visible = text.lstrip()
            self._blank.append(text[: len(text) - len(visible)])
            text = visible
        head, self._head = self._head + text, ""
        if opening := next(filter(head.startswith, THINKING), None):
            self._read_thinking(THINKING[opening])
            return head[len(opening) :]
        calls, packed = bare_openings(self._tools), "".join(head[:_CALL_HEAD].split())
        if any(map(packed.startswith, calls)):
            self._read_call(BARE)
            return head
        undecided = any(call.startswith(packed) for call in calls) and len(head) < _CALL_HEAD
        if not self._last and (undecided or any(opening.startswith(head) for opening in THINKING)):
            self._head = head
            return None
        self._state = self._text
        return self._take_blank() + head

    def _read_thinking(self, closing: str) -> None:
        self._state, self._scanner, self._trim = self._thinking, Scanner([closing]), True

    def _thinking(self, text: str) -> str | None:
        text, closing, rest = self._scanner.feed(text, self._last)
        self._delta.thinking += self._without_edges(text)
        if not closing:
            return None
        self._read_text(trim=True)
        self._state = self._start
        return rest

    def _read_text(self, trim: bool) -> None:
        self._state = self._text
        self._scanner, self._trim = Scanner(FORMATS if self._tools else ()), trim

    def _text(self, text: str) -> str | None:
        text, opening, rest = self._scanner.feed(text, self._last)
        self._say(self._without_edges(text) if self._tools or self._trim else text)
        if not self._tools and not self._trim:
            self._say(self._take_blank())
        if not opening:
            return None
        self._read_call(FORMATS[opening])
        return rest

    def _read_call(self, form: CallFormat) -> None:
        self._state, self._scanner = self._call, Scanner([form.closing])
        self._form, self._retries = form, _CALL_RETRIES

    def _call(self, text: str) -> str | None:
        text, closing, rest = self._scanner.feed(text, self._last)
        self._body.append(text)
        if not closing and not self._last:
            return None
        form, body = self._form, "".join(self._body)
        try:
            calls = form.read(body, self._tools, self._calls)
        except Unfinished:
            if closing and self._retries:
                self._body.append(closing)
                self._retries -= 1
                return rest
            calls = []
        if closing == form.opening:  # one call ends where the next begins
            closing, rest = "", closing + rest
        self._body.clear()
        self._read_text(trim=self._trim)
        if calls:
            self._delta.tool_calls += calls
            self._calls += len(calls)
            self._blank.clear()
        else:
            self._say(self._without_edges(form.opening + body + (closing or "")))
        return rest

    def _without_edges(self, text: str) -> str:
        """Drops the white space after markup, and holds back that which may come before some."""
        if self._trim:
            self._blank.clear()
            text = text.lstrip()
            self._trim = not text
        visible = text.rstrip()
        released = self._take_blank() + visible if visible else ""
        self._blank.append(text[len(visible) :])
        return released

    def _take_blank(self) -> str:
        blank, self._blank = "".join(self._blank), []
        return blank

    def _say(self, text: str, flush: bool = False) -> None:
        if not self.stopped and (text or flush):
            text, stop, _ = self._stops.feed(text, flush)
            self._delta.text += text
            self.stopped = stop is not None
