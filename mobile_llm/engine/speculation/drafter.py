"""The interface of drafters, and the reckoning by which the length of a draft is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mobile_llm.engine.generation import Generation

LEAST_GAIN = 0.05  # tokens that a draft must promise


class Offer(NamedTuple):
    """The room that a step has for one reply's draft. Time is priced in the tokens that it would otherwise yield."""

    prices: list[float]  # of checking 0, 1, 2... guesses
    rate: float  # the price of the time of a one-token step
    output: int = 0  # the reply's first output in the batch
    rival: Sequence[float] = ()  # the chances of the guesses that prompt lookup has for nothing

    @property
    def most(self) -> int:
        return len(self.prices) - 1

    def best(self, chances: Sequence[float], made: int | None = None, making: float = 0.0) -> tuple[int, float]:
        """How many guesses gain the most tokens, and that gain. Each past the first `made` takes `making` steps."""
        best, best_gain, reached, expected = 0, 0.0, 1.0, 0.0
        for count, chance in enumerate(chances[: self.most], 1):
            reached *= chance
            expected += reached
            unmade = 0 if made is None else max(0, count - made)
            gain = expected - self.prices[count] - unmade * making * self.rate
            if gain > max(best_gain, LEAST_GAIN):
                best, best_gain = count, gain
        return best, best_gain


@dataclass
class Draft:
    tokens: list[int]
    gain: float = 0.0  # that checking them promises, in tokens
    chances: Sequence[float] = ()  # of each, if those before it are right
    on_device: bool = False  # the tokens are placeholders, and the step's outputs will tell what they were


class Drafter(ABC):
    """One serves all the replies of a model. It learns how good its guesses were from the tokens that follow."""

    name: str

    @abstractmethod
    def draft(self, reply: Generation, offer: Offer) -> Draft: ...

    @abstractmethod
    def forget(self, reply: Generation) -> None: ...
