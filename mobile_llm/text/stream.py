"""Turns a reply's tokens into text, thinking and tool calls as they come."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mobile_llm.text.arguments import Unfinished
from mobile_llm.text.markers import CHANNEL, CHANNEL_END, THINKING, THINKING_MARKERS, Scanner, open_thinking
from mobile_llm.text.messages import clean_tools
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import BARE, CALL_MARKERS, FORMATS, CallFormat, ToolCall, bare_openings

_PROMPT_TAIL = 24  # tokens: enough for an opening marker spelled a byte at a time
_CALL_HEAD = 512  # characters within which a call with no marker shows itself
_CALL_RETRIES = 32  # how often a call's strings may quote its closing marker; each costs a parse
_SURROGATES = range(0xD800, 0xE000)


@dataclass
class Delta:
    """What one token adds to a reply."""

    text: str = ""
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyStream:
    """Without `chat_prompt`, the ids that the reply continues, everything is text. Calls are read only with `tools`.

    `prefill` is the end of the prompt that already belongs to the reply. It sets the state, and is not given again.
    A `verbatim` answer, which may follow thinking, has no markup in it.
    The reply passes through states, each a method that takes text and returns what is left for the next one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Iterable[str] = (),
        chat_prompt: Sequence[int] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        prefill: str = "",
        verbatim: bool = False,
    ) -> None:
        self.stop_string: str | None = None  # that has ended the text
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = self._markup_stops = Scanner(())
        self._symbols: dict[int, str] = {}  # control tokens that a stop string spells: a surrogate for each
        self._tools = {tool["function"]["name"]: tool["function"] for tool in clean_tools(tools)}
        self._delta = Delta()
        self._last = False
        self._calls = 0
        self._blank: list[str] = []  # white space, which is dropped if markup turns out to be next to it
        self._head = ""  # the reply's first characters, while they may be a marker
        self._body: list[str] = []  # the call being read
        self._markers: dict[int, bytes] = {}  # control tokens that are markup, and so must be seen
        self._cut_short = False  # the reply ended at a limit, and not by the model's choice
        self._echo = 0  # characters of the prefill that are still held back
        plain = verbatim or chat_prompt is None
        self._openings = [] if plain else [CHANNEL, CHANNEL_END, *(FORMATS if self._tools else ())]
        self._state: Callable[[str], str | None]
        self._read_text(trim=False)
        if chat_prompt is not None:
            markup = "".join([*THINKING_MARKERS, *(CALL_MARKERS if self._tools else ())])
            self._markers = {token: text.encode() for text, token in tokenizer.control.items() if text in markup}
            self._state = self._start
            if prefill:
                self._pass_over(prefill)
            elif closing := open_thinking(tokenizer.decode(chat_prompt[-_PROMPT_TAIL:])):
                self._read_thinking(closing)
        self._prefixed = tokenizer.add_space_prefix and chat_prompt is not None and not prefill
        self._watch([stop] if isinstance(stop, str) else list(stop), chat_prompt is not None)

    @property
    def in_thinking(self) -> bool:
        return self._state in (self._thinking, self._call_in_thinking)

    @property
    def awaited_closing(self) -> str | None:
        return self._closing if self.in_thinking else None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int, last: bool = False) -> Delta:
        """With `last`, the delta includes what `finish` would give."""
        piece = self._markers.get(token) or self._tokenizer.piece(token)
        if self._prefixed:  # SentencePiece begins a turn with a space that is no part of it
            piece, self._prefixed = piece.removeprefix(b" "), False
        self._cut_short = last and token not in self._tokenizer.end_tokens
        return self._feed(piece, last, self._symbols.get(token, ""))

    def finish(self) -> Delta:
        """Gives up whatever was held back. Some formats end a call only with the reply."""
        return self._feed(b"", True)

    def _watch(self, stops: list[str], is_chat: bool) -> None:
        """Markers and control tokens never reach the text, so stop strings that spell them are looked for earlier.

        There a control token is a surrogate, which decoded bytes cannot hold.
        """
        self._stops = Scanner(stops)
        markers = [*THINKING_MARKERS, *(filter(None, CALL_MARKERS) if self._tools else ())] if is_chat else []
        spelt = {text: token for text, token in self._tokenizer.control.items() if any(text in each for each in stops)}
        hidden = {text: token for text, token in spelt.items() if text and token not in self._markers}
        self._symbols = {token: chr(code) for token, code in zip(hidden.values(), _SURROGATES, strict=False)}
        self._spelled_stops = {}
        for stop in stops:
            symbolic = stop
            for text, token in hidden.items():
                symbolic = symbolic.replace(text, self._symbols.get(token, text))
            if symbolic != stop or any(marker in stop for marker in markers):
                self._spelled_stops[symbolic] = stop
        self._markup_stops = Scanner(self._spelled_stops)

    def _pass_over(self, prefill: str) -> None:
        self._feed(prefill.encode(errors="replace"), False)
        opening = self._form.opening if self._state == self._call else ""
        self._echo = len("".join([*self._blank, self._head, opening, *self._body, self._scanner.held]))
        self._calls = 0

    def _feed(self, piece: bytes, last: bool, symbol: str = "") -> Delta:
        text, stop, _ = self._markup_stops.feed(self._utf8.decode(piece, last) + symbol, last)
        self._delta, self._last = Delta(), last or stop is not None
        rest: str | None = text.translate(dict.fromkeys(map(ord, self._symbols.values()))) if self._symbols else text
        while rest is not None and not self.stopped:
            rest = self._state(rest)
        if self._last:
            self._say("" if self._calls or self.in_thinking else self._take_blank(), flush=True)
        if stop is not None and not self.stopped:
            self.stop_string = self._spelled_stops[stop]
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
        if closing := next(filter(head.startswith, THINKING.values()), None):  # of a block that the prompt had closed
            self._read_answer()
            return head[len(closing) :]
        calls, packed = bare_openings(self._tools), "".join(head[:_CALL_HEAD].split())
        if any(map(packed.startswith, calls)):
            self._read_call(BARE)
            return head
        undecided = any(call.startswith(packed) for call in calls) and len(head) < _CALL_HEAD
        if not self._last and (undecided or any(marker.startswith(head) for marker in THINKING_MARKERS)):
            self._head = head
            return None
        self._state = self._text
        return self._take_blank() + head

    def _read_thinking(self, closing: str) -> None:
        self._state, self._closing, self._trim, self._echo = self._thinking, closing, True, 0
        self._scanner = Scanner([closing, *(FORMATS if self._tools else ())])

    def _thinking(self, text: str) -> str | None:
        text, marker, rest = self._scanner.feed(text, self._last)
        self._think(text)
        if not marker:
            return None
        if marker == self._closing:
            self._read_answer()
        else:
            self._state, self._scanner, self._body = self._call_in_thinking, Scanner([self._closing]), [marker]
        return rest

    def _call_in_thinking(self, text: str) -> str | None:
        """If the block is closed later, the model only thought of the call. If the turn ends first, it made it."""
        text, closing, rest = self._scanner.feed(text, self._last)
        self._body.append(text)
        if not closing and not self._last:
            return None
        held, self._body = "".join(self._body), []
        if closing:
            self._think(held)
            self._read_answer()
            return rest
        reader = ReplyStream(self._tokenizer, chat_prompt=[], tools=list(self._tools.values()))
        found = reader._feed(held.encode(), last=True)
        if found.tool_calls and not (self._cut_short and found.text.strip()):
            self._delta.tool_calls += [replace(call, index=self._calls + call.index) for call in found.tool_calls]
            held, self._echo = found.text, 0
        self._think(held)
        return None

    def _read_answer(self) -> None:
        """After a thinking block, the reply starts anew."""
        self._read_text(trim=True)
        self._state, self._echo = self._start, 0

    def _read_text(self, trim: bool) -> None:
        self._state, self._scanner, self._trim = self._text, Scanner(self._openings), trim

    def _text(self, text: str) -> str | None:
        text, marker, rest = self._scanner.feed(text, self._last)
        self._say(self._without_edges(text) if self._tools or self._trim else text)
        if not self._tools and not self._trim:
            self._say(self._take_blank())
        if not marker:
            return None
        if marker == CHANNEL:
            self._say(self._take_blank())
            self._read_thinking(CHANNEL_END)
        elif marker != CHANNEL_END:
            self._read_call(FORMATS[marker])
        return rest

    def _read_call(self, form: CallFormat) -> None:
        if not self._trim and self._stops.would_find("".join(self._blank)):  # white space that the call would drop
            self._say(self._take_blank())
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
            self._echo = 0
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

    def _without_echo(self, text: str) -> str:
        text, self._echo = text[self._echo :], max(self._echo - len(text), 0)
        return text

    def _think(self, text: str) -> None:
        self._delta.thinking += self._without_echo(self._without_edges(text))

    def _say(self, text: str, flush: bool = False) -> None:
        text = self._without_echo(text)
        if not self.stopped and (text or flush):
            text, self.stop_string, _ = self._stops.feed(text, flush)
            self._delta.text += text
