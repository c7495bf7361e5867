"""Guesses the next tokens from earlier text, and decides how many guesses are worth a place in the next step."""

from collections import deque
from collections.abc import Collection
from itertools import count
from statistics import median

from mobile_llm.backends.base import FEW_TOKENS

NGRAMS = (4, 2, 1)
# How often a match of each length goes on for one more token, until the reply has shown otherwise. The length 0 stands
# for a copy taken up again just after the place where it broke off.
PRIOR = (0.4, 0.1, 0.25, 0.4, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.9)
LONGEST = len(PRIOR) - 1
LEARNING_RATE = 0.12
EDIT_TOKENS = 6  # how far an edit may move the text
LEAST_CHANCE = 0.3  # a guess that is less likely than this is not worth its logits' way to the host
MARGIN = 1.1  # a draft must promise this gain
EXTRA_TOKEN_COST = 0.15  # in steps, until measured
AGEING_STEPS = 200  # one measurement of each cost is forgotten this often, so that a bad patch rules nothing out


class Costs:
    """The time of a step of each size, in steps of one token. Medians, since a phone is never quiet."""

    def __init__(self) -> None:
        self._prior = {size: 1 + EXTRA_TOKEN_COST * (size - 1) for size in range(2, FEW_TOKENS + 1)}
        self._ratios = {size: deque([cost] * 2, maxlen=5) for size, cost in self._prior.items()}
        self._single: deque[float] = deque(maxlen=5)  # seconds
        self._steps = 0
        self.of = {1: 1.0} | self._prior

    @property
    def known(self) -> bool:
        return len(self._single) >= 2

    def record(self, size: int, seconds: float) -> None:
        if size == 1:
            self._single.append(max(seconds, 1e-9))
        elif self._single:
            self._add(size, max(1.0, seconds / median(self._single)))
        self._steps += 1
        if self._steps % AGEING_STEPS == 0:
            for each, cost in self._prior.items():
                self._add(each, cost)

    def _add(self, size: int, ratio: float) -> None:
        self._ratios[size].append(ratio)
        self.of[size] = median(self._ratios[size])


class Drafter:
    """Follows the place in the text that the reply seems to be copying. It learns from every token, drafted or not."""

    def __init__(self, prompt: list[int], costs: Costs, end_tokens: Collection[int], *, replays: bool) -> None:
        """With `replays`, a wrong guess costs a second step."""
        self._tokens, self._costs, self._end_tokens, self._replays = list(prompt), costs, end_tokens, replays
        self._index: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its latest occurrence
        for n in NGRAMS:
            self._index.update(zip(zip(*(prompt[start:] for start in range(n)), strict=False), count(n)))
        self._chances = list(PRIOR)
        self._source: int | None = None  # the position of the token expected next
        self._length = 0  # of the match that ends there
        self._broken = (0, -EDIT_TOKENS)  # where the last long match broke off: in its source, and in the reply

    def push(self, token: int) -> None:
        tokens, source = self._tokens, self._source
        tokens.append(token)
        hit = source is not None and tokens[source] == token
        if source is not None:
            self._chances[self._length] += LEARNING_RATE * (hit - self._chances[self._length])
            if hit:
                self._source, self._length = source + 1, min(max(self._length + 1, 4 * (not self._length)), LONGEST)
            elif self._length >= NGRAMS[0]:
                self._broken = source, len(tokens)
        if not hit:
            self._source, self._length = None, 0
        end = len(tokens)
        for n in NGRAMS:
            ngram = tuple(tokens[-n:])
            found = self._index.get(ngram)
            self._index[ngram] = end
            if found is not None and found < end and n > self._length:
                self._source, self._length = found, self._match_length(found)
        if self._length < NGRAMS[0] - 1 and end - self._broken[1] < EDIT_TOKENS:
            self._take_up(token)

    def draft(self, most: int) -> list[int]:
        """Up to `most` tokens: as many as give the most tokens a second."""
        if self._source is None or not self._costs.known:
            return []
        tokens, cost = self._tokens, self._costs.of
        guesses: list[int] = []
        length, chance, expected, best, best_rate = self._length, 1.0, 1.0, 0, MARGIN
        for position in range(self._source, self._source + min(most, FEW_TOKENS - 1)):
            guess = tokens[position] if position < len(tokens) else guesses[position - len(tokens)]
            chance *= self._chances[length]
            if chance < LEAST_CHANCE or guess in self._end_tokens:
                break
            guesses.append(guess)
            length, expected = min(length + 1 if length else 4, LONGEST), expected + chance
            rate = expected / (cost[len(guesses) + 1] + self._replays * (1 - chance) * cost[len(guesses)])
            if rate > best_rate:
                best, best_rate = len(guesses), rate
        return guesses[:best]

    def _match_length(self, position: int) -> int:
        tokens, limit = self._tokens, min(position, LONGEST)
        return next((n for n in range(limit) if tokens[position - 1 - n] != tokens[-1 - n]), limit)

    def _take_up(self, token: int) -> None:
        """After a corrected word, the copy most likely goes on from where it left off."""
        start = self._broken[0]
        near = self._tokens[start : min(start + EDIT_TOKENS, len(self._tokens) - 1)]
        if token in near:
            self._source, self._length = start + near.index(token) + 1, 0
