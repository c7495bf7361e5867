"""Chooses at each step which drafter to ask, and keeps the accounts of what drafts gain."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.pages import REVOCABLE
from mobile_llm.device.clock import running_time
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.session import Session
from mobile_llm.engine.speculation.costs import Costs
from mobile_llm.engine.speculation.drafter import Draft, Drafter, Offer
from mobile_llm.engine.speculation.loading import DraftSource
from mobile_llm.engine.speculation.lookup import PromptLookup
from mobile_llm.engine.speculation.model_drafter import ALLOWANCE, ModelDrafter
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.candidates import NotFinite
from mobile_llm.runtime.executable import Candidates, Executable, Outputs

RIVAL_SHARE = 0.5  # of the gain that lookup promises, what it makes good where a model is asked instead
MEMORY = 0.9  # of the running speed-up, from one step to the next


class Part(NamedTuple):
    """A reply's share of a batch."""

    generation: Generation
    extension: Extension
    draft: Draft


class Speculator:
    model: ModelDrafter | None
    _plain: float
    _spent: float

    def __init__(self, session: Session, graph: Graph, source: DraftSource) -> None:
        self._session, self._graph, self._source = session, graph, source
        self._target: Executable | None = None
        self._reset()

    @property
    def drafters(self) -> list[Drafter]:
        return [self.lookup, *filter(None, [self.model])]

    def follow_device(self) -> None:
        """Costs, and a draft model's executable, belong to the device that the model is on."""
        if self._target is not self._session.executable:
            self._reset()
            if loaded := self._source.load(self._session):
                self.model = ModelDrafter(*loaded, self._session.executable, self.costs)
            self._target = self._session.executable

    def draft(self, reply: Generation, size: int, own: int, output: int) -> Draft:
        """For a step of `size` tokens so far, of which the reply has `own`. `output` is its first in the batch."""
        longest = FEW_TOKENS if self._session.cache.rewinds else REVOCABLE
        most = min(FEW_TOKENS - size, longest - own, reply.limit - len(reply.tokens) - 1)
        if not (reply.speculates and most > 0 and self.costs.known and len(reply.tokens) > reply.prompt_tokens):
            return Draft([])
        cost, company = self.costs.of, size if size == own else self._company
        rate = max(1.0, self._plain / self._spent) * company / cost[company]
        offer = Offer([rate * (cost[size + count] - cost[size]) for count in range(most + 1)], rate, output)
        looked_up, model = self.lookup.draft(reply, offer), self.model
        offer = offer._replace(rival=looked_up.chances)
        if not (model and own == 1 and model.promise(reply, offer) > looked_up.gain):
            return looked_up
        draft = self._ask_model(model, reply, offer)
        goes_further = looked_up.gain > draft.gain and draft.tokens == looked_up.tokens[: len(draft.tokens)]
        if goes_further and not draft.on_device:
            return looked_up
        self._rivals[reply] = RIVAL_SHARE * looked_up.gain / rate
        return draft

    def begin(self, replies: int) -> None:
        """A decode step is about to be planned."""
        self._company, self._drafting_seconds, self._drafting_steps = max(1, replies), 0.0, 0.0
        self._rivals.clear()
        if self.model:
            self.model.untimed = 0.0

    def batch(self, parts: Sequence[Part], prefill: bool) -> Batch:
        extensions = [reply.pictures.shown(extension) for reply, extension, _ in parts]
        ends = [extension.sequence.length + len(extension.tokens) for extension in extensions]
        self._wanting = [
            bool(self.model and reply.speculates and self.model.wants_hidden(reply, end, prefill))
            for (reply, _, _), end in zip(parts, ends, strict=True)
        ]
        batch = Batch(extensions, prefill=prefill, whole=any(self._wanting))
        firsts = accumulate((extension.outputs for extension in extensions), initial=0)
        for part, rows, first in zip(parts, batch.rows, firsts, strict=False):
            if part.draft.on_device and self.model and self.model.relay:
                copies = self.model.relay.hand_over(first, rows[-len(part.draft.tokens) :])
                batch.copies = [*(batch.copies or ()), *copies]
        self._starts, self._rows, self._prefill = batch.starts, batch.rows, prefill  # the batch would keep its pages
        return batch

    def guesses(self, part: Part, found: Sequence[Candidates]) -> list[int]:
        """The tokens that were checked, given the candidates of the part's outputs."""
        if part.draft.on_device and self.model:
            part.draft.tokens = [each.guess for each in found[: len(part.draft.tokens)]]
            self.model.told(part.generation, part.draft.tokens)
        return part.draft.tokens

    def read_hidden(self, parts: Sequence[Part], outputs: Outputs) -> None:
        """After sampling, for a draft model that goes on from the target's states."""
        if self.model and any(self._wanting):
            hidden = outputs["hidden"]
            for (reply, _, _), start, rows in zip(parts, self._starts, self._rows, strict=True):
                if not reply.over:
                    self.model.take_hidden(reply, start, hidden[rows.start : rows.stop][: reply.held - start])

    def record(self, parts: Sequence[Part], made: Sequence[int], seconds: float, *, timed: bool) -> None:
        """A batch has made so many tokens for each part. If `timed`, it is a usual step, and may teach the costs."""
        costs, model, size = self.costs, self.model, self._rows[-1].stop
        if model and costs.seconds:
            model.credit(ALLOWANCE * seconds / costs.seconds)
        if self._prefill or not any(made):
            return
        if timed and not (model and model.timed_with(size, seconds)):
            costs.record(size, seconds - self._drafting_seconds)
        share, drafted = costs.of[len(parts)] / len(parts), sum(len(part.draft.tokens) for part in parts)
        guess_cost = (costs.of[size] - costs.of[size - drafted]) / max(drafted, 1)
        for (reply, _, draft), count in zip(parts, made, strict=True):
            accepted, checking = max(0, count - 1), guess_cost * len(draft.tokens)
            plain, spent = share * (1 + accepted), share + checking + self._drafting_steps / len(parts)
            reply.tally.drafted += len(draft.tokens)
            reply.tally.accepted += accepted
            reply.tally.plain_steps += plain
            reply.tally.steps += spent
            self._plain, self._spent = MEMORY * self._plain + plain, MEMORY * self._spent + spent
            if model and reply in self._rivals:
                model.credit(share * accepted - checking - self._rivals[reply])

    def forget(self, reply: Generation) -> None:
        self._rivals.pop(reply, None)
        for drafter in self.drafters:
            drafter.forget(reply)

    def _ask_model(self, model: ModelDrafter, reply: Generation, offer: Offer) -> Draft:
        began, balance = running_time(), model.balance
        try:
            return model.draft(reply, offer)
        except NotFinite:
            self.model = None
            self._source.give_up(self._session, "its results are not finite, so its file is probably damaged")
            return Draft([])
        finally:
            self._drafting_seconds += running_time() - began
            self._drafting_steps += balance - model.balance

    def _reset(self) -> None:
        self.costs, self.lookup = Costs(self._graph), PromptLookup()
        self.model = None
        self._plain = self._spent = 1 / (1 - MEMORY)  # the latest steps' time without drafts, and with them
        self._rivals: dict[Generation, float] = {}  # where the model drafts this step: the steps that lookup promised
        self.begin(1)
