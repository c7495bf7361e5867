"""Follows thinking as it is sampled: to keep it within a budget, and to hold a schema back until it ends.

Markers are followed as bytes, since a model may spell one in several tokens, and in more than one way.
"""

from collections.abc import Callable, Collection
from enum import Enum, auto
from functools import cached_property

from mobile_llm.text.markers import CHANNEL, THINKING, THINKING_MARKERS
from mobile_llm.text.tokenizer import Tokenizer

MOST_BLANK = 8  # bytes of white space around a block, after which the schema decides
TAIL = 32  # bytes kept of the reply's end: more than any marker


class Phase(Enum):
    START = auto()  # nothing but white space, or a part of an opening marker
    THINKING = auto()
    CLOSED = auto()  # nothing but white space since the closing marker
    ANSWER = auto()


class MarkerTokens:
    """A vocabulary's tokens as parts of thinking markers, which may be control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._markup = tokenizer, "\n".join(THINKING_MARKERS).encode()
        spellings = ((token, text.encode()) for text, token in tokenizer.control.items())
        self._control = {token: text for token, text in spellings if text in self._markup}

    def spell(self, token: int) -> bytes:
        return self._control.get(token) or self._tokenizer.piece(token)

    def toward(self, marker: bytes, tail: bytes) -> int | None:
        """The longest token that goes on with `marker`, of which `tail` may end in a part."""
        rest = marker[max(count for count in range(len(marker)) if tail.endswith(marker[:count])) :]
        starts = (rest[:count] for count in range(len(rest), 0, -1))
        return next((self._parts[start] for start in starts if start in self._parts), None)

    @cached_property
    def _parts(self) -> dict[bytes, int]:
        plain = {text: token for token, text in enumerate(self._tokenizer.token_bytes) if text in self._markup}
        return plain | {text: token for token, text in self._control.items()}


class ThinkingGate:
    """`closing` is given if the prompt has opened a block. A block is closed for the model after `budget` tokens.

    Under a schema, `opening` is the marker that the model may begin with in place of its answer.
    """

    def __init__(
        self,
        tokens: MarkerTokens,
        end_tokens: Collection[int],
        closing: str | None,
        budget: int | None,
        opening: str | None,
    ) -> None:
        self._tokens, self._end_tokens, self._budget = tokens, end_tokens, budget
        self._phase, self._closing = Phase.THINKING if closing else Phase.START, (closing or "").encode()
        self._opening = (opening or "").encode()
        self._tail = b""  # of this phase
        self._spent = 0

    def choose(self, draw: Callable[[], int], allows: Callable[[int], bool]) -> int | None:
        """None leaves the choice to the sampler. `draw` samples with no regard to the schema. It changes nothing."""
        tokens, tail = self._tokens, self._tail
        if self._phase is Phase.THINKING and self._budget is not None and self._spent >= self._budget:
            return tokens.toward(b"\n" + self._closing, tail)
        if not self._opening or self._phase is Phase.ANSWER:
            return None
        if self._phase is Phase.START and tail.strip():
            return tokens.toward(self._opening, tail)
        piece = tokens.spell(token := draw())
        if self._phase is Phase.THINKING:  # the turn may not end here, nor may this token begin the answer
            overshoots = (tail + piece).partition(self._closing)[2].strip()
            return tokens.toward(self._closing, tail) if overshoots or token in self._end_tokens else token
        if piece.isspace():
            return token if len(tail) < MOST_BLANK else None
        opens = self._phase is Phase.START and piece and self._opening.startswith(piece.strip()) and not allows(token)
        return token if opens and (piece.strip() == self._opening or piece == piece.rstrip()) else None

    def accept(self, token: int, allows: Callable[[int], bool]) -> bool:
        """Whether the token stands before the answer, and so is none of the schema's."""
        piece = self._tokens.spell(token)
        text = self._tail + piece
        self._tail = text[-TAIL:]
        if self._phase is Phase.THINKING:
            self._spent += 1
            if self._closing in text:
                self._phase, self._tail = Phase.CLOSED, b""
            return True
        if self._phase is Phase.ANSWER:
            if not self._opening and CHANNEL.encode() in text:
                self._open(CHANNEL)
            return False
        head = text.lstrip()
        if not head:
            return True
        is_answer = self._opening and head == piece.lstrip() and allows(token)  # "[" may begin JSON or [THINK]
        if not is_answer and (self._phase is Phase.START or not self._opening):
            for opening in THINKING:
                if head.startswith(opening.encode()):
                    self._open(opening)
                    return True
            if any(opening.encode().startswith(head) for opening in THINKING):
                return True
        self._phase = Phase.ANSWER
        return False

    def _open(self, opening: str) -> None:
        self._phase, self._closing, self._tail = Phase.THINKING, THINKING[opening].encode(), b""
