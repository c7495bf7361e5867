"""From bytes to tokens: a schema's automaton, walked over a vocabulary."""

import functools
import heapq
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.automaton import Automaton, State, open_patterns, repeats
from mobile_llm.text.schema.compiler import Schema
from mobile_llm.text.schema.mask_keys import MaskKeys
from mobile_llm.text.schema.patterns import Pattern
from mobile_llm.text.schema.strings import InPattern, fits_pattern

MAX_MASKS = 256  # remembered at once, at a bit a token
MAX_TRANSITIONS = 16_384  # remembered at once, from a state by a whole token
MAX_PATTERNS = 8  # whose tokens are remembered at once
NOT_PLAIN = np.iinfo(np.int32).max
QUOTES_OR_ESCAPES = re.compile(rb'["\\]')
ENDS_A_STRING = re.compile(rb'([^"\\]*")[,:}\]\s]')  # as JSON does, unlike the quote that opens a quotation
# Text that may stand in any string: UTF-8 with no quote, backslash or control. Its last character may be unfinished.
PLAIN = re.compile(
    rb"(?:[ !#-\[\]-\x7f]++|[\xc2-\xdf]T|\xe0(?:[\xa0-\xbf]|\Z)T|[\xe1-\xec\xee\xef]TT|\xed(?:[\x80-\x9f]|\Z)T"
    rb"|\xf0(?:[\x90-\xbf]|\Z)TT|[\xf1-\xf3]TTT|\xf4(?:[\x80-\x8f]|\Z)TT)++".replace(b"T", rb"(?:[\x80-\xbf]|\Z)")
)


class Best(NamedTuple):
    """The sampler keeps only the `most` allowed tokens with the highest `scores`, and any that tie with the last."""

    scores: NDArray[np.float32]
    most: int

    def contenders(self, suspects: NDArray[np.intp], mask: NDArray[np.bool_]) -> Iterator[int]:
        """From the best down, while they could be kept. The caller enters each one that is allowed in `mask`."""
        kept = self.scores[mask]
        kept = np.partition(kept, -self.most)[-self.most :] if len(kept) > self.most else kept
        heap = sorted(kept.tolist())
        for token in suspects[np.argsort(-self.scores[suspects])].tolist():
            score, is_full = float(self.scores[token]), len(heap) == self.most
            if is_full and score < heap[0]:
                return
            yield token
            if mask[token]:
                (heapq.heapreplace if is_full else heapq.heappush)(heap, score)


class Trie:
    """Tokens that share their first `depth` bytes. It branches only where it is walked."""

    __slots__ = ("branches", "depth", "ending", "tokens")

    def __init__(self, tokens: list[int], depth: int = 0) -> None:
        self.tokens, self.depth = tokens, depth  # sorted by their bytes
        self.ending: list[int] = []
        self.branches: list[tuple[int, Trie]] | None = None

    def branch(self, token_bytes: Sequence[bytes]) -> list[tuple[int, "Trie"]]:
        if self.branches is not None:
            return self.branches
        next_byte = itemgetter(slice(self.depth, self.depth + 1))
        branches, first = [], 0
        while first < len(self.tokens):
            byte = next_byte(token_bytes[self.tokens[first]])
            end = bisect_right(self.tokens, byte, first, key=lambda token: next_byte(token_bytes[token]))
            if byte:
                branches.append((byte[0], Trie(self.tokens[first:end], self.depth + 1)))
            else:
                self.ending = self.tokens[first:end]
            first = end
        self.branches = branches
        return branches


class Vocabulary:
    """Each token's bytes, empty for one that may never be chosen, and what was learnt about them. For one thread."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.token_bytes = token_bytes
        self.automaton = Automaton()
        self.masks: dict[State, NDArray[np.uint8]] = {}
        self.after = functools.lru_cache(MAX_TRANSITIONS)(self._after)
        self.spelt_in = functools.lru_cache(MAX_PATTERNS)(self._spelt_in)

    def _after(self, state: State, token: int) -> State | None:
        text = self.token_bytes[token]
        return self.automaton.read(state, text) if text else None

    def trie(self, tokens: Iterable[int]) -> Trie:
        return Trie(sorted(tokens, key=self.token_bytes.__getitem__))

    @functools.cached_property
    def every_token(self) -> Trie:
        return self.trie(token for token, text in enumerate(self.token_bytes) if text)

    @functools.cached_property
    def quoting_tokens(self) -> Trie:
        return self.trie(token for token, text in enumerate(self.token_bytes) if QUOTES_OR_ESCAPES.search(text))

    @functools.cached_property
    def closing_tokens(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.token_bytes) if text[-1:] == b'"'}

    @functools.cached_property
    def plain_lengths(self) -> NDArray[np.int32]:
        lengths = (
            len(text.decode(errors="replace")) if PLAIN.fullmatch(text) else NOT_PLAIN for text in self.token_bytes
        )
        return np.fromiter(lengths, np.int32, len(self.token_bytes))

    @functools.cached_property
    def code_points(self) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.uint32]]:
        """The plain tokens of whole characters, where each begins among the code points, and those of all in a row.

        A token that ends in U+FFFD may end inside a character, and is left to `unfinished_tokens`.
        """
        tokens = np.flatnonzero(self.plain_lengths != NOT_PLAIN)
        text = b"\0".join(map(self.token_bytes.__getitem__, tokens.tolist())).decode(errors="replace")
        codes, lengths = np.frombuffer(text.encode("utf-32-le"), "<u4"), self.plain_lengths[tokens]
        starts = np.cumsum(lengths + 1) - lengths - 1
        is_whole = codes[starts + lengths - 1] != 0xFFFD
        return tokens[is_whole], starts[is_whole], codes

    @functools.cached_property
    def unfinished_tokens(self) -> Trie:
        is_unfinished = self.plain_lengths != NOT_PLAIN
        is_unfinished[self.code_points[0]] = False
        return self.trie(np.flatnonzero(is_unfinished).tolist())

    @functools.cached_property
    def mask_keys(self) -> MaskKeys:
        return MaskKeys(self.automaton, self.token_bytes)

    def mask(self, state: State, best: Best | None = None) -> NDArray[np.bool_]:
        mask = self.cached_mask(self.mask_keys.state(state))
        if state.has_distinct:
            suspects = np.flatnonzero(mask & self.may_repeat(state))
            mask[suspects] = False
            for token in best.contenders(suspects, mask) if best else suspects.tolist():
                mask[token] = self._after(state, token) is not None
        return mask

    def may_repeat(self, state: State) -> NDArray[np.bool_]:
        """The tokens that could make a duplicate. Plain text cannot, unless it goes on spelling an earlier string."""
        if self.automaton.split(state)[0] < 0 or (texts := repeats(state)) is None:
            return np.ones(len(self.token_bytes), np.bool_)
        suspects = self.plain_lengths == NOT_PLAIN
        for text in texts:
            suspects[self.beginnings(text)] = True
        return suspects

    def beginnings(self, text: bytes) -> list[int]:
        """The tokens with which `text` begins."""
        tokens, trie = [], self.every_token
        for byte in text:
            if not (following := dict(trie.branch(self.token_bytes)).get(byte)):
                break
            trie = following
            trie.branch(self.token_bytes)
            tokens += trie.ending
        return tokens

    def cached_mask(self, state: State) -> NDArray[np.bool_]:
        if state in self.masks:
            self.masks[state] = self.masks.pop(state)  # now the last to be dropped
            return np.unpackbits(self.masks[state], count=len(self.token_bytes)).view(np.bool_)
        # Inside a string nearly every token is allowed: one comparison settles the plain ones, and few need a walk.
        room, others = self.automaton.split(state)
        if room < 0:
            mask = np.zeros(len(self.token_bytes), np.bool_)
        else:
            mask = self.plain_lengths <= int(min(room, NOT_PLAIN - 1))
            mask[self.walk(self.quoting_tokens, state)] = True
            for frame in open_patterns(state):
                mask[self.matching(frame)] = True
                mask[self.walk(self.unfinished_tokens, state)] = True
        if others:
            mask[self.walk(self.every_token, others)] = True
        if len(self.masks) >= MAX_MASKS:
            del self.masks[next(iter(self.masks))]
        self.masks[state] = np.packbits(mask)
        return mask

    def matching(self, frame: InPattern) -> NDArray[np.intp]:
        """The plain tokens of whole characters that a pattern allows next. All are run through it at once."""
        assert frame.rule.pattern
        tokens, starts, lengths = self.spelt_in(frame.rule.pattern)
        distances = frame.rule.pattern.distances_after(frame.node, self.code_points[2], starts, lengths)
        return tokens[lengths + distances < frame.rule.longest - frame.length + 1]

    def _spelt_in(self, pattern: Pattern) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.int32]]:
        """Those of `code_points` whose characters all occur in the pattern, with their starts and lengths."""
        tokens, starts, codes = self.code_points
        lengths, foreign = self.plain_lengths[tokens], np.append(0, np.cumsum(~pattern.uses(codes), dtype=np.int32))
        usable = foreign[starts + lengths] == foreign[starts]
        return tokens[usable], starts[usable], lengths[usable]

    def walk(self, trie: Trie, state: State) -> list[int]:
        allowed, pending, step = [], [(trie, state)], self.automaton.step
        while pending:
            trie, state = pending.pop()
            for byte, branch in trie.branch(self.token_bytes) if trie.branches is None else trie.branches:
                if byte in state.next_bytes and (following := step(state, byte)):
                    pending.append((branch, following))
            allowed += trie.ending
        return allowed


class Constraint:
    """One reply's place in its schema. `prefill` is the text that the reply continues."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary, prefill: str = "") -> None:
        automaton = vocabulary.automaton
        state = automaton.read(automaton.start(schema.root, 0), prefill.lstrip().encode(errors="replace"))
        if state is None:
            raise MobileLLMError(
                "The last message is the assistant's, so the reply continues it, but the schema allows no such start.\n"
                "End with a user's message, or with the beginning of the JSON."
            )
        self.vocabulary = vocabulary
        self.enter(state)

    def enter(self, state: State) -> None:
        self.state = state
        # The room is in characters of plain text, and -1 outside strings.
        self.room, others = self.vocabulary.automaton.split(state)
        texts = repeats(state) if self.room > 0 else []
        self.repeating = range(256) if texts is None else {text[0] for text in texts}  # first bytes that need a walk
        only_patterns = self.room == 0 and not others and not state.has_distinct
        self.patterns = list(open_patterns(state)) if only_patterns else []

    @property
    def complete(self) -> bool:
        """The text so far validates, so the reply may end."""
        return self.state.complete

    @property
    def finished(self) -> bool:
        """It validates and nothing can follow."""
        return self.state.complete and len(self.state.frames) == 1

    def allows(self, token: int) -> bool:
        text = self.vocabulary.token_bytes[token]
        if not text or text[0] not in self.state.next_bytes:
            return False
        is_plain = self.room > 0 and text[0] not in self.repeating and PLAIN.fullmatch(text)
        if is_plain and len(text.decode(errors="replace")) <= self.room:
            return True
        if self.patterns and text.isascii() and PLAIN.fullmatch(text):  # this builds no states
            return any(fits_pattern(frame, text) for frame in self.patterns)
        if self.state.has_distinct and not self.vocabulary.after(self.vocabulary.mask_keys.state(self.state), token):
            return False  # found out among states that recur, without a search for an ending that differs
        return self.vocabulary.after(self.state, token) is not None

    def closing_instead(self, token: int, ends_turn: bool) -> int | None:
        """If this token would end a string in a way that the schema forbids, one that only closes the string.

        A model that wants `",` where only `}` may follow is done with the string. Given the next best tokens instead,
        it would add to it, perhaps for ever.
        """
        ending = self.room >= 0 and ENDS_A_STRING.match(b'",' if ends_turn else self.vocabulary.token_bytes[token])
        if not ending or self.allows(token):
            return None
        closings = map(self.vocabulary.closing_tokens.get, (ending[1], b'"'))
        return next((closing for closing in closings if closing is not None and self.allows(closing)), None)

    def mask(self, scores: NDArray[np.float32] | None = None, most: int = 0) -> NDArray[np.bool_]:
        """`allows`, for every token. With `scores`, those that `most` allowed ones outscore may be left out."""
        mask = self.vocabulary.mask(self.state, None if scores is None else Best(scores, most))
        if not self.complete and not mask.any():
            raise MobileLLMError("This model has no token for what the schema needs next. Try another model.")
        return mask

    def advance(self, token: int) -> None:
        state = self.after(token)
        if state is None:
            raise ValueError(f"the schema does not allow token {token} here")
        self.enter(state)

    def after(self, token: int) -> State | None:
        return self.vocabulary.after(self.state, token)
