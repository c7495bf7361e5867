"""How likely a model's guess is to be accepted, learnt from the guesses before it."""

import math

# The log-odds of acceptance follow those of the drafter's own probability. Fitted on SmolLM2-135M drafting for 1.7B.
PRIOR_BIAS, SLOPE = -0.2, 1.05
SUREST = 0.99  # a higher probability says no more
PRIOR_CHANCE = 0.7
# Both rates start high, so that a useless drafter is found out in a few guesses, and fall to these.
BIAS_RATE, CHANCE_RATE = 0.15, 0.04


class Acceptance:
    def __init__(self) -> None:
        self.usual = PRIOR_CHANCE  # of a guess that has yet to be made
        self._bias, self._seen = PRIOR_BIAS, 0

    def chance(self, probability: float) -> float:
        """Of a guess to which the drafter gives this probability."""
        probability = min(max(probability, 1 - SUREST), SUREST)
        return (1 + math.tanh((self._bias + SLOPE * math.log(probability / (1 - probability))) / 2)) / 2

    def learn(self, probability: float | None, accepted: bool) -> None:
        self._seen += 1
        self.usual += max(CHANCE_RATE, 1 / (self._seen + 6)) * (accepted - self.usual)
        if probability is not None:
            self._bias += max(BIAS_RATE, 4 / (self._seen + 6)) * (accepted - self.chance(probability))
