"""Chooses each token: bias, penalties and the schema, then temperature, top-k, top-p and min-p, in that order.

A position takes one random number, and finds it in the cumulative distribution of the tokens ranked by logit, then by
id. So the choice is the same however many logits are at hand, and the device's few candidates serve whenever they
settle it whatever the other logits are.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mobile_llm.engine.options import RANDOM_SEED, Options
from mobile_llm.engine.thinking import ThinkingGate
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats
from mobile_llm.runtime.executable import Candidates

if TYPE_CHECKING:
    from mobile_llm.text.schema import Constraint

GREEDY_BELOW = 1e-6  # a temperature at which float32 logits leave no choice
FIRST_TESTED = 6  # candidates put to a schema before the rest are
CUTOFFS = (1e-3, 1e-6, 0.0)  # of the top probability: with all logits, only those above are ranked, if that is enough


class Sampler:
    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocabulary: int,
        *,
        banned: Collection[int] = (),
        constraint: "Constraint | None" = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        self.options, self.vocabulary, self.constraint, self.end_tokens = options, vocabulary, constraint, end_tokens
        greedy = options.temperature + options.dynatemp_range < GREEDY_BELOW
        self.temperature = 1.0 if greedy else float(options.temperature)
        self.top_k = 1 if greedy else min(options.top_k or vocabulary, vocabulary)
        # As a string, since an int loses its sign.
        self.random = random.Random(None if options.seed in (None, RANDOM_SEED) else str(options.seed))
        self.draw = self.random.random()

        self.counted = bool(options.presence_penalty or options.frequency_penalty)
        self.used: set[int] = set()
        self.offsets: Floats | None = None  # [vocabulary]: bias, and the penalties for the reply's own tokens
        if raised := [token for token in banned if options.logit_bias.get(token, 0) > 0]:
            raise MobileLLMError(f"logit_bias favours the token {raised[0]}, which this model bans. Leave it out.")
        if options.logit_bias or banned or self.counted:
            self.offsets = np.zeros(vocabulary, np.float32)
            self.offsets[list(options.logit_bias)] = list(options.logit_bias.values())
            self.offsets[list(banned)] = -np.inf
        self.largest_offset = np.float32(max([0, *options.logit_bias.values()]))

        self.gate: ThinkingGate | None = None
        self.lifted: dict[int, float] = {}  # the offsets that tokens get back once the reply has opened
        self.spell: Callable[[int], bytes] = lambda token: b""

        self.window: deque[int] = deque()
        self.repeats: NDArray[np.int32] | None = None  # [vocabulary]: how often each is in the window
        if options.repeat_penalty != 1 and options.repeat_last_n:
            self.repeats = np.zeros(vocabulary, np.int32)
            self.window.extend(prompt[-options.repeat_last_n :])
            np.add.at(self.repeats, list(self.window), 1)

    def ban_opening(self, tokens: Collection[int], spell: Callable[[int], bytes]) -> None:
        """Rule these out until the reply has more than white space."""
        if self.offsets is None:
            self.offsets = np.zeros(self.vocabulary, np.float32)
        self.lifted, self.spell = {token: float(self.offsets[token]) for token in tokens}, spell
        self.offsets[list(tokens)] = -np.inf

    def choose(self, candidates: Candidates, all_logits: Callable[[], Floats]) -> int:
        """Changes nothing, so it may be asked again after a device's failure."""

        def draw(constraint: "Constraint | None" = None) -> int:
            token = self._from_candidates(candidates, constraint)
            return self._from_all(all_logits(), constraint) if token is None else token

        if self.options.dynatemp_range and self.top_k > 1:
            self.temperature = self._dynamic_temperature(all_logits())
        if self.gate and (token := self.gate.choose(draw, self._is_in_schema)) is not None:
            return token
        if self.constraint and self.constraint.room >= 0:  # inside a string
            best = self._likeliest(candidates, all_logits)
            closing = self.constraint.closing_instead(best, best in self.end_tokens)
            if closing is not None and self.options.logit_bias.get(closing, 0) >= 0:
                return closing
        return draw(self.constraint)

    def accept(self, token: int) -> None:
        """Move on to the next position."""
        self.draw = self.random.random()
        if self.lifted and self.offsets is not None and self.spell(token).strip():
            self.offsets[list(self.lifted)] = list(self.lifted.values())
            self.lifted = {}
        if self.counted and self.offsets is not None:
            presence = 0.0 if token in self.used else self.options.presence_penalty
            self.offsets[token] -= presence + self.options.frequency_penalty
            self.used.add(token)
            self.largest_offset = max(self.largest_offset, self.offsets[token])
        if self.repeats is not None:
            self.window.append(token)
            self.repeats[token] += 1
            if len(self.window) > self.options.repeat_last_n:
                self.repeats[self.window.popleft()] -= 1
        before_answer = self.gate and self.gate.accept(token, self._is_in_schema)
        if self.constraint and token not in self.end_tokens and not before_answer:
            self.constraint.advance(token)

    def _is_in_schema(self, token: int) -> bool:
        return self.constraint is not None and self.constraint.allows(token)

    def _dynamic_temperature(self, logits: Floats) -> float:
        """From the bottom of its range to the top, as the entropy of the top-k goes from none to the most possible."""
        values = np.partition(self._adjusted(logits, slice(None)), -self.top_k)[-self.top_k :].astype(np.float64)
        shares = np.exp(values - values.max())
        shares = shares[shares > 0] / shares.sum()
        doubt = float(-(shares * np.log(shares)).sum()) / math.log(self.top_k)
        middle, spread = self.options.temperature, self.options.dynatemp_range
        lowest = max(0.0, middle - spread)
        return max(lowest + (middle + spread - lowest) * doubt, GREEDY_BELOW)

    def _likeliest(self, candidates: Candidates, all_logits: Callable[[], Floats]) -> int:
        """After bias and penalties, and whatever the schema allows."""
        values = self._adjusted(candidates.logits, candidates.tokens)
        if values.max() >= self._ceiling(candidates.logits.min()):
            return int(candidates.tokens[values == values.max()].min())
        return int(self._adjusted(all_logits(), slice(None)).argmax())

    def _adjusted(self, logits: Floats, tokens: NDArray[np.int32] | slice) -> Floats:
        if self.repeats is not None:
            repeated, logits = np.flatnonzero(self.repeats[tokens]), logits.copy()
            logits[repeated] = self._penalised(logits[repeated])
        return logits if self.offsets is None else logits + self.offsets[tokens]

    def _penalised(self, logits: Floats) -> Floats:
        penalty = np.float32(self.options.repeat_penalty)
        return np.where(logits > 0, logits / penalty, logits * penalty)

    def _ceiling(self, floor: np.float32) -> float:
        """Every token that is not a candidate ends up below this."""
        if self.options.repeat_penalty >= 1 and not self.largest_offset:
            return float(floor)
        raised = max(floor, self._penalised(np.array([floor]))[0]) + self.largest_offset
        return float(np.nextafter(raised, np.float32(np.inf)))

    def _from_candidates(self, candidates: Candidates, constraint: "Constraint | None") -> int | None:
        values = self._adjusted(candidates.logits, candidates.tokens)
        order = np.lexsort((candidates.tokens, -values))
        tokens, ranked = candidates.tokens[order], values[order]
        if self.offsets is None and self.repeats is None:
            ceiling = float(ranked[-1])
        else:
            ceiling = self._ceiling(candidates.logits.min())
            ranked = ranked[: np.count_nonzero(ranked >= ceiling)]
        if not constraint:
            rank = self._bounded_rank(ranked, ceiling, self.vocabulary - len(ranked))
            return None if rank is None else int(tokens[rank])
        allowed: list[int] = []
        ids = tokens.tolist()
        for start, stop in ((0, min(FIRST_TESTED, len(ranked))), (FIRST_TESTED, len(ranked))):
            allowed += [index for index in range(start, stop) if self._allows(constraint, ids[index])]
            untested = float(ranked[stop]) if stop < len(ranked) else ceiling
            rank = self._bounded_rank(ranked[allowed], untested, self.vocabulary - stop)
            if rank is not None:
                return int(tokens[allowed[rank]])
        return None

    def _allows(self, constraint: "Constraint", token: int) -> bool:
        return constraint.complete if token in self.end_tokens else constraint.allows(token)

    def _bounded_rank(self, ranked: Floats, ceiling: float, unseen: int) -> int | None:
        """The rank drawn, where `unseen` more tokens may follow the ranked ones, each at `ceiling` or below."""
        if not len(ranked):
            return None
        if self.top_k == 1:
            return 0
        ranked = ranked[: self.top_k]
        unseen = min(unseen, self.top_k - len(ranked))
        heaviest = math.exp((ceiling - float(ranked[0])) / self.temperature) * 1.001 if unseen else 0.0  # for rounding
        return self._rank(self._weights(ranked, ranked[0]), heaviest, 0.0, unseen * heaviest)

    def _from_all(self, logits: Floats, constraint: "Constraint | None") -> int:
        values = self._adjusted(logits, slice(None))
        tokens = None
        if constraint:
            allowed = constraint.mask(values, self.top_k).copy()
            allowed[[token for token in self.end_tokens if token < self.vocabulary]] = constraint.complete
            tokens = np.flatnonzero(allowed)
            values = values[tokens]
        top = values.max(initial=-np.inf)
        if top == -np.inf:
            raise MobileLLMError("No token is allowed here. Loosen logit_bias or the schema.")
        kept = np.partition(values, -self.top_k)[-self.top_k :] if self.top_k < len(values) else values
        weights = self._weights(kept, top)
        total = float(weights.sum(dtype=np.float64))
        for cutoff in CUTOFFS:
            ranked = np.sort(kept[np.flatnonzero(weights > cutoff)])[::-1].copy()
            head = self._weights(ranked, top)
            rest = max(0.0, total - float(head.sum(dtype=np.float64))) if cutoff else 0.0
            rank = self._rank(head, cutoff, rest, rest)
            if rank is not None:
                break
        assert rank is not None  # the last cutoff leaves nothing unranked
        index = np.flatnonzero(values == ranked[rank])[rank - np.count_nonzero(ranked > ranked[rank])]
        return int(index if tokens is None else tokens[index])

    def _weights(self, values: Floats, top: np.float32) -> Floats:
        """Probabilities, as shares of the highest."""
        return np.exp((values - top) / self.temperature)

    def _rank(self, weights: Floats, heaviest: float, least: float, most: float) -> int | None:
        """Where the draw falls among descending `weights`, or None if that depends on the tokens that follow them.

        Those weigh from `least` to `most` together, and none more than `heaviest`. The more they weigh, the more is
        kept, and the further down the draw falls: so it is enough that the two extremes agree.
        """
        top_p, min_p = self.options.top_p, self.options.min_p
        sums = weights.cumsum(dtype=np.float64)
        count = len(sums)
        last = int(np.count_nonzero(weights >= min_p)) - 1 if min_p else count - 1  # the last rank that min-p keeps
        closed = last < count - 1 or heaviest < min_p or not most  # nothing that follows is kept

        def drawn(rest: float, kept_of_rest: float) -> int:
            nucleus = int(sums.searchsorted(top_p * (sums[-1] + rest))) if top_p < 1 else count
            if closed or nucleus < count:
                return int(sums.searchsorted(self.draw * sums[min(nucleus, last)], "right"))
            return int(sums.searchsorted(self.draw * (sums[-1] + kept_of_rest), "right"))

        if not most:
            return drawn(0.0, 0.0)
        low = drawn(least, 0.0 if min_p else top_p * (sums[-1] + least) - sums[-1])
        return low if low == drawn(most, most) and low < count else None


def log_probabilities(logits: Floats, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The model's own, before any option: of `token`, and of the `count` likeliest."""
    top = logits.max()
    norm = float(top) + math.log(np.exp(logits - top).sum(dtype=np.float64))
    likeliest: list[int] = []
    if count := min(count, len(logits)):
        above = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        likeliest = above[np.argsort(-logits[above], kind="stable")[:count]].tolist()
    return float(logits[token]) - norm, [(each, float(logits[each]) - norm) for each in likeliest]
