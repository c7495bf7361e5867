"""Prompt lookup: guesses the next tokens from earlier text."""

import math
import re
from collections.abc import Callable, Collection
from itertools import count

from mobile_llm.engine.generation import Generation
from mobile_llm.engine.speculation.drafter import Draft, Drafter, Offer

NGRAMS = (4, 2, 1)
# How often a match of each length goes on for one more token, until the reply has shown otherwise. The length 0 stands
# for a copy that is expected to go on after an edited word.
PRIOR = (0.5, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
LONGEST = len(PRIOR) - 1
LEARNING_RATE = 0.4  # for the log-odds of one length
SHARED_RATE = 0.5  # for those of all: a reply that has been copying will go on to
COPY = 3  # a match of this length is followed through an edit
EDIT_TOKENS = 6  # the most that an edit may add or skip
WORD_REST = re.compile(rb"[\w\xc3-\xdf]")  # a letter of an alphabet: those past ASCII take two bytes in UTF-8
WORD_START = re.compile(rb" " + WORD_REST.pattern)
LEAST_CHANCE = 0.2  # a guess that is less likely than this is not worth its logits' way to the host


class PromptLookup(Drafter):
    name = "prompt lookup"

    def __init__(self) -> None:
        self._copying: dict[Generation, Copying] = {}

    def draft(self, reply: Generation, offer: Offer) -> Draft:
        if reply not in self._copying:
            prompt = reply.tokens[: reply.prompt_tokens]
            self._copying[reply] = Copying(prompt, reply.sampler.end_tokens, reply.spell)
        guesses, chances = self._copying[reply].guess(reply.tokens, offer.most)
        count, gain = offer.best(chances)
        return Draft(guesses[:count], gain, chances[:count])

    def forget(self, reply: Generation) -> None:
        self._copying.pop(reply, None)


def _longer(length: int) -> int:
    """The length of a match after one more token."""
    return min(length + 1 if length else NGRAMS[0], LONGEST)


class Copying:
    """Follows the place in the text that the reply seems to be copying. It learns from every token, drafted or not."""

    def __init__(self, prompt: list[int], ends: Collection[int], spell: Callable[[int], bytes]) -> None:
        """The tokens of `ends` are never guessed."""
        self._tokens, self._ends, self._spell = list(prompt), ends, spell
        self._index: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        for n in NGRAMS:
            self._index.update(zip(zip(*(prompt[start:] for start in range(n)), strict=False), count(n)))
        self._odds = [math.log(chance / (1 - chance)) for chance in PRIOR]
        self._copying = 0.0  # added to them all
        self._source: int | None = None  # the position of the token expected next
        self._length = 0  # of the match that ends there
        self._edit_start = self._edit_tokens = 0  # where the copy broke off in its source, and the tokens since

    def _push(self, token: int) -> None:
        tokens, source = self._tokens, self._source
        tokens.append(token)
        if source is not None:
            hit = tokens[source] == token
            surprise = hit - self._chance(self._length)
            self._odds[self._length] += LEARNING_RATE * surprise
            self._copying += SHARED_RATE * surprise
            self._source, self._length = (source + 1, _longer(self._length)) if hit else self._past_edit(source, token)
        end = len(tokens)
        for n in NGRAMS:
            ngram = tuple(tokens[-n:])
            found = self._index.get(ngram, end)
            self._index[ngram] = end
            if found < end and n > self._length:
                length = self._match_length(found)
                if self._source is None or self._length or length >= COPY:  # a stray word does not end an edit
                    self._source, self._length = found, length

    def guess(self, text: list[int], most: int) -> tuple[list[int], list[float]]:
        """Up to `most` tokens to follow the text, and each one's chance if those before it are right."""
        tokens, guesses, chances = self._tokens, list[int](), list[float]()
        for token in text[len(tokens) :]:
            self._push(token)
        length = self._length
        for position in range(0) if self._source is None else range(self._source, self._source + most):
            guess = tokens[position] if position < len(tokens) else guesses[position - len(tokens)]
            if math.prod(chances) * self._chance(length) < LEAST_CHANCE or guess in self._ends:
                break
            guesses.append(guess)
            chances.append(self._chance(length))
            length = _longer(length)
        return guesses, chances

    def _chance(self, length: int) -> float:
        return (1 + math.tanh((self._odds[length] + self._copying) / 2)) / 2

    def _match_length(self, position: int) -> int:
        tokens, limit = self._tokens, min(position, LONGEST)
        return next((n for n in range(limit) if tokens[position - 1 - n] != tokens[-1 - n]), limit)

    def _past_edit(self, source: int, token: int) -> tuple[int | None, int]:
        """Where a copy goes on that has `token` in place of the one at `source`, and the length that it counts as."""
        if self._length >= COPY:
            self._edit_start, self._edit_tokens = source, 0
        elif self._length or self._edit_tokens >= EDIT_TOKENS:
            return None, 0
        self._edit_tokens += 1
        near = self._tokens[self._edit_start : min(source + EDIT_TOKENS, len(self._tokens) - 1)]
        if token in near:
            return self._edit_start + near.index(token) + 1, COPY
        # A word takes the place of a whole word, which may be several tokens if it was misspelt.
        spelling, stop = self._spell(token), self._edit_start + len(near)
        if WORD_START.match(spelling) or (self._length and WORD_REST.match(spelling)):
            source += 1
        while source < stop and WORD_REST.match(self._spell(self._tokens[source])):
            source += 1
        return source, 0
