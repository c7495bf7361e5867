"""Drafts from a model on the target's device: a small one, a `nextn` layer or an assistant."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mobile_llm.device.clock import running_time
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.speculation.acceptance import Acceptance
from mobile_llm.engine.speculation.costs import Costs
from mobile_llm.engine.speculation.drafter import Draft, Drafter, Offer
from mobile_llm.engine.speculation.readers import LONGEST_READ, BorrowedCache, OwnCache, Reader, Rows
from mobile_llm.graph import Floats
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models.drafters import DraftModel
from mobile_llm.runtime.executable import Candidates, Executable, Outputs
from mobile_llm.runtime.kv_cache import CacheFull
from mobile_llm.runtime.relay import Relay

# A drafter has an account of the time that it has saved and spent, in the target's steps. It rests while that is
# overdrawn, so in all it can lose no more than its opening balance and its allowance.
OPENING_BALANCE, HIGHEST_BALANCE = 16.0, 64.0
ALLOWANCE = 0.01  # of the target's time
PROBE_TOKENS = 24  # after so many without a draft it guesses unchecked, if it can afford to, to see if it would pay now
GOOD_ACCEPTANCE = 1 / 3
SHORTEST_READ, READING_SHARE = 32, 1 / 4  # of a text that it lags behind: tokens, or what this much of its balance buys
RECENT_TOKENS, MOST_UNLIKELY = 48, 0.2  # with a greater share of these beyond the head's likely rows, it uses them all


class Guess(NamedTuple):
    token: int
    probability: float | None  # the drafter's own; unknown if the guess stayed on the device


@dataclass
class Notes:
    """On one reply."""

    start: int  # the position of the first guess
    guesses: list[Guess] = field(default_factory=list)  # the latest, until they have been learnt from
    hidden: dict[int, Floats] = field(default_factory=dict)  # the target's latest states, by position


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, executable: Executable, target: Executable, target_costs: Costs) -> None:
        self.name, self.model, self.balance = model.name, model, OPENING_BALANCE
        self.reader: Reader = BorrowedCache(model, executable) if model.borrows_cache else OwnCache(model, executable)
        self.relay = Relay.between(executable, target)
        self.acceptance, self.costs, self._target_costs = Acceptance(), Costs(), target_costs
        self._notes: dict[Generation, Notes] = {}
        self.untimed = 0.0  # of its own steps, which are under way with the target's

    @property
    def step_cost(self) -> float:
        """In the target's steps."""
        return self.costs.seconds / self._target_costs.seconds if self.costs.seconds else self.model.relative_bytes

    def promise(self, reply: Generation, offer: Offer) -> float:
        """The gain that it expects of a draft, net of the drafting."""
        notes = self._learn(reply)
        if self.balance <= 0 or (self.model.reads_hidden and len(reply.tokens) - 2 not in notes.hidden):
            return 0.0
        gain = self._plan(offer)[1]
        due = self.balance > OPENING_BALANCE and len(reply.tokens) - notes.start >= PROBE_TOKENS
        return gain or due * 1e-6

    def draft(self, reply: Generation, offer: Offer) -> Draft:
        notes = self._notes[reply]
        notes.start, recent = len(reply.tokens), reply.tokens[-RECENT_TOKENS:]
        likely = sum(token >= self.model.likely_rows for token in recent) <= MOST_UNLIKELY * RECENT_TOKENS
        if not self.costs.seconds:
            self.costs.record(1, self.step_cost * self._target_costs.seconds)
        token_cost = self.step_cost * self.costs.of[FEW_TOKENS] / FEW_TOKENS
        affordable = min(LONGEST_READ, max(SHORTEST_READ, int(self.balance * READING_SHARE / token_cost)))
        count, gain = self._plan(offer)
        try:
            unread = self.reader.unread(reply, notes.hidden, affordable)
            if self.relay and likely and count:
                return self._draft_on_device(self.relay, reply, unread, count, gain, offer.output)
            return self._draft_by_steps(reply, unread, offer, likely)
        except CacheFull:
            self.reader.forget(reply)
            return Draft([])

    def forget(self, reply: Generation) -> None:
        if reply in self._notes:
            self._learn(reply)
            del self._notes[reply]
        self.reader.forget(reply)

    def credit(self, steps: float) -> None:
        self.balance = min(self.balance + steps, HIGHEST_BALANCE)

    def wants_hidden(self, reply: Generation, end: int, prefill: bool) -> bool:
        """Whether it would use the target's states of tokens that go up to `end`."""
        if not (self.model.reads_hidden and self.balance > 0):
            return False
        pays = self.balance >= OPENING_BALANCE and self.acceptance.usual > GOOD_ACCEPTANCE
        return not prefill or (pays and not self.model.borrows_cache and end > reply.prefill_end - LONGEST_READ // 2)

    def take_hidden(self, reply: Generation, start: int, rows: Floats) -> None:
        """The states of tokens that are part of the reply, from position `start` on."""
        hidden = self._notes.setdefault(reply, Notes(len(reply.tokens))).hidden
        hidden.update(enumerate(rows, start))
        while len(hidden) > (FEW_TOKENS if self.model.borrows_cache else LONGEST_READ):
            del hidden[next(iter(hidden))]

    def told(self, reply: Generation, tokens: list[int]) -> None:
        """What its guesses on the device were."""
        self._notes[reply].guesses = [Guess(token, None) for token in tokens]
        self.reader.guessed(reply, tokens[:-1])

    def timed_with(self, size: int, seconds: float) -> bool:
        """If its steps ran as one with the target's, they are held to take all but the usual time of that."""
        untimed, self.untimed = self.untimed, 0.0
        if untimed:
            usual = self._target_costs.seconds
            self.costs.record(1, max(seconds - usual * self._target_costs.of[size], usual / 100) / untimed)
        return bool(untimed)

    def _plan(self, offer: Offer) -> tuple[int, float]:
        usual = self.acceptance.usual
        # A model that is any good also guesses what lookup does, and some of what that misses.
        chances = [chance + (1 - chance) * usual for chance in offer.rival] if usual > GOOD_ACCEPTANCE else []
        return offer.best(chances + [usual] * offer.most, 0, self.step_cost)

    def _learn(self, reply: Generation) -> Notes:
        notes = self._notes.setdefault(reply, Notes(len(reply.tokens)))
        for guess, token in zip(notes.guesses, reply.tokens[notes.start :], strict=False):
            self.acceptance.learn(guess.probability, guess.token == token)
            if guess.token != token:
                break
        notes.guesses = []
        return notes

    def _draft_by_steps(self, reply: Generation, unread: list[Rows], offer: Offer, likely: bool) -> Draft:
        """It stops where a further guess would not pay, as after one that it is unsure of."""
        guesses, chances = self._notes[reply].guesses, list[float]()
        for rows in unread[:-1]:
            self._timed_step(reply, rows, likely, outputs=0)
        rows = unread[-1]
        while True:
            outputs, (candidates,) = self._timed_step(reply, rows, likely, outputs=1)
            guess = _likeliest(candidates)
            if guess.token >= reply.sampler.vocabulary:
                break
            guesses.append(guess)
            if guess.token in reply.sampler.end_tokens:
                break
            chances.append(self.acceptance.chance(guess.probability or 0.0))
            hoped = chances + [self.acceptance.usual] * (offer.most - len(chances))
            if offer.best(hoped, len(chances), self.step_cost)[0] <= len(chances):
                break
            self.reader.guessed(reply, [guess.token])
            rows = Rows([guess.token], outputs["hidden"][-1:] if self.model.reads_hidden else None)
        count, gain = offer.best(chances)
        return Draft([guess.token for guess in guesses[:count]], gain)

    def _timed_step(
        self, reply: Generation, rows: Rows, likely: bool, outputs: int
    ) -> tuple[Outputs, list[Candidates]]:
        began = running_time()
        results = self.reader.run(reply, rows, outputs, likely=likely)
        found = results.candidates() if outputs else []
        results.wait()
        self.costs.record(len(rows.tokens), running_time() - began)
        self.credit(-self.step_cost * self.costs.of[len(rows.tokens)])
        return results, found

    def _draft_on_device(
        self, relay: Relay, reply: Generation, unread: list[Rows], count: int, gain: float, output: int
    ) -> Draft:
        """Each guess goes to the next step without the host's seeing it, so the length is settled beforehand."""
        for rows in unread:
            self.reader.run(reply, rows, int(rows is unread[-1]), copies=[])
        relay.keep_guess(output)
        for index in range(1, count):
            self.reader.guessed(reply, [])
            copies = relay.feed_back(len(unread[-1].tokens) - 1 if index == 1 else 0)
            self.reader.run(reply, Rows([0], self.reader.no_hidden), 1, copies=copies)
            relay.keep_guess(output + index)
        steps = sum(self.costs.of[len(rows.tokens)] for rows in unread) + count - 1
        self.untimed += steps
        self.credit(-self.step_cost * steps)
        if relay.reaches_target:
            return Draft([0] * count, gain, on_device=True)
        self.told(reply, tokens := relay.guesses(output, count))
        return Draft(tokens, gain)


def _likeliest(candidates: Candidates) -> Guess:
    best = int(candidates.logits.argmax())
    return Guess(int(candidates.tokens[best]), 1 / float(np.exp(candidates.logits - candidates.logits[best]).sum()))
