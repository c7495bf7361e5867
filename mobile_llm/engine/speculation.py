"""Prompt lookup: guesses the next tokens from earlier text, and decides how many guesses are worth checking."""

import math
import re
from collections import deque
from collections.abc import Callable, Collection
from itertools import count
from statistics import median

from mobile_llm.kernels.config import FEW_TOKENS

LONGEST_DRAFT = 7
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
MARGIN = 1.1  # a draft must promise this gain
EXTRA_TOKEN_COST = 0.15  # in steps, until measured
AGEING_STEPS = 128  # one measurement of each cost is forgotten this often, so that a bad patch rules nothing out


class Costs:
    """The time of a step of each size, in steps of one token. Medians, since a phone is never quiet."""

    def __init__(self) -> None:
        self._single: deque[float] = deque(maxlen=5)  # seconds
        self._ratios: dict[int, deque[float]] = {size: deque(maxlen=5) for size in range(2, FEW_TOKENS + 1)}
        self._extras = deque([EXTRA_TOKEN_COST] * 2, maxlen=5)  # the cost of a token past the first, at any size
        self._steps = 0
        self._estimate()

    @property
    def known(self) -> bool:
        return bool(self._single)

    def record(self, size: int, seconds: float) -> None:
        self._steps += 1
        if size == 1:
            self._single.append(max(seconds, 1e-9))
        elif self._single:
            ratio = max(1.0, seconds / median(self._single))
            self._ratios[size].append(ratio)
            self._extras.append((ratio - 1) / (size - 1))
            self._estimate()
        if self._steps % AGEING_STEPS == 0:
            self._extras.append(EXTRA_TOKEN_COST)
            for ratios in filter(None, self._ratios.values()):
                ratios.popleft()
            self._estimate()

    def _estimate(self) -> None:
        """Kernels take tokens in tiles, so each size has its own cost. Until it is measured, a line stands in."""
        extra = median(self._extras)
        self.of = {1: 1.0} | {
            size: median(ratios if len(ratios) > 2 else [*ratios, 1 + extra * (size - 1)])
            for size, ratios in self._ratios.items()
        }


def _longer(length: int) -> int:
    """The length of a match after one more token."""
    return min(length + 1 if length else NGRAMS[0], LONGEST)


class Drafter:
    """Follows the place in the text that the reply seems to be copying. It learns from every token, drafted or not."""

    def __init__(
        self, prompt: list[int], costs: Costs, ends: Collection[int], spell: Callable[[int], bytes], *, replays: bool
    ) -> None:
        """The tokens of `ends` are never guessed. With `replays`, a wrong guess costs a second step."""
        self._tokens, self._costs, self._ends, self._spell, self._replays = list(prompt), costs, ends, spell, replays
        self._index: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        for n in NGRAMS:
            self._index.update(zip(zip(*(prompt[start:] for start in range(n)), strict=False), count(n)))
        self._odds = [math.log(chance / (1 - chance)) for chance in PRIOR]
        self._copying = 0.0  # added to them all
        self._source: int | None = None  # the position of the token expected next
        self._length = 0  # of the match that ends there
        self._edit_start = self._edit_tokens = 0  # where the copy broke off in its source, and the tokens since

    def push(self, token: int) -> None:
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

    def draft(self, most: int, beside: int = 0) -> list[int]:
        """Up to `most` tokens: as many as give the most tokens a second, in a step that has `beside` others."""
        if self._source is None or not self._costs.known:
            return []
        tokens, cost = self._tokens, self._costs.of
        guesses: list[int] = []
        length, chance, expected, best, best_rate = (
            self._length,
            1.0,
            1.0 + beside,
            0,
            MARGIN * (1 + beside) / cost[1 + beside],
        )
        for position in range(self._source, self._source + min(most, LONGEST_DRAFT)):
            guess = tokens[position] if position < len(tokens) else guesses[position - len(tokens)]
            chance *= self._chance(length)
            if chance < LEAST_CHANCE or guess in self._ends:
                break
            guesses.append(guess)
            length, expected = _longer(length), expected + chance
            size = beside + len(guesses) + 1
            rate = expected / (cost[size] + self._replays * (1 - chance) * cost[len(guesses)])
            if rate > best_rate:
                best, best_rate = len(guesses), rate
        return guesses[:best]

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
