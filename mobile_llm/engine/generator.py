"""The one token generator: it reads a prompt, then samples, drafts and verifies, at the governor's pace."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from mobile_llm.engine.machine import Machine
from mobile_llm.engine.sampling import Sampler, log_probabilities
from mobile_llm.engine.speculation import Costs, Drafter
from mobile_llm.engine.state import common_prefix
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.config import FEW_TOKENS

READING = "Reading the prompt"


class Sampled(NamedTuple):
    token: int
    finish_reason: str | None  # set on the last one
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


def turn_ends(prompt: list[int], end_tokens: Collection[int], start: int) -> list[int]:
    """Where to keep checkpoints while reading `prompt` from `start`.

    After the first message, for another chat; before the last, for an edit; and after the last, for a retry and for
    templates that write an old reply differently from a new one.
    """
    ends = [position + 1 for position, token in enumerate(prompt[:-1]) if token in end_tokens]
    if not ends or len(prompt) - ends[-1] > 4 * FEW_TOKENS:
        ends.append(len(prompt) - 1)
    # A cut costs a pass over the weights, which is more than reading a few tokens twice.
    return sorted({end if end > start + FEW_TOKENS // 2 else start for end in (ends[0], *ends[-2:]) if end >= start})


def next_cut(start: int, stop: int, chunk: int) -> int:
    """The end of the next submission. It leaves no rest so short that it would go to the decode kernels."""
    if stop - start <= chunk:
        return stop
    return min(start + chunk, stop - FEW_TOKENS - 1) if chunk > 2 * FEW_TOKENS else start + chunk


class Generator:
    def __init__(
        self, machine: Machine, prompt: list[int], sampler: Sampler, spell: Callable[[int], bytes], *, speculate: bool
    ) -> None:
        self.machine, self.state, self.sampler, self.spell = machine, machine.state, sampler, spell
        self.options, self.end_tokens, self.speculate = sampler.options, sampler.end_tokens, speculate
        self.tokens = list(prompt)  # and all that have been sampled
        self.prompt_tokens, self.cached_tokens, self.handed_out = len(prompt), 0, 0
        self.limit = self.state.backend.context
        if self.options.max_tokens is not None:
            self.limit = min(self.limit, len(prompt) + self.options.max_tokens)
        self.cancelled = threading.Event()
        self.ready: deque[Sampled] = deque()
        self.finished = self.limit == len(prompt)  # no more will be sampled
        self.drafter: Drafter | None = None
        self.draft: list[int] | None = None  # what follows the last token in the step under way; None if there is none
        self.submitted = (0.0, 0.0)  # when that step's submission began and ended

    def read_prompt(self) -> None:
        self.machine.governor.begin(self.cancelled)
        self._surviving(self._read)

    def next(self) -> Sampled | None:
        """None once cancelled, or if no token was asked for."""
        while not self.ready and not self.finished and not self.cancelled.is_set():
            self._surviving(self._step)
        if self.cancelled.is_set() or not self.ready:
            return None
        self.handed_out += 1
        return self.ready.popleft()

    def release(self) -> None:
        """Keep only what the reader has seen, so that the next prompt is read the same way whatever was drafted."""
        self.state.undo = None
        self.state.forget(self.prompt_tokens + self.handed_out)

    def _surviving(self, work: Callable[[], None]) -> None:
        """Do the work on the first path that lasts. When none is left, opening the next one raises."""
        while not self.cancelled.is_set():
            try:
                return work()
            except DeviceError as error:
                self.state.fail(error)
                self.draft, self.machine.costs, self.drafter = None, Costs(), None
                if self.ready:
                    return None
        return None

    def _read(self) -> None:
        """Bring the backend to the end of the tokens so far, with the logits of the last under way."""
        state, tokens, end = self.state, self.tokens, len(self.tokens)
        state.seek(min(common_prefix(state.tokens, tokens), end - 1))
        start = len(state.tokens)
        if end == self.prompt_tokens:
            self.cached_tokens = start
        checkpoints = turn_ends(tokens[: self.prompt_tokens], self.end_tokens, start) if state.forgets else []
        reported = False
        try:
            while (position := len(state.tokens)) < end and not self.cancelled.is_set():
                if position in checkpoints:
                    state.checkpoint()
                # The last token always goes through the decode kernels, so asking again gives the very same logits.
                last = end if end - position <= FEW_TOKENS else end - 1
                stop = min([last, *(each for each in checkpoints if each > position)])
                cut = next_cut(position, stop, state.backend.chunk)
                began = time.perf_counter()
                state.submit(tokens[position:cut], int(cut == end))
                if cut == end and not self.finished:
                    self.draft, self.submitted = [], (began, time.perf_counter())
                    break
                state.backend.wait()
                seconds = time.perf_counter() - began
                if end - cut > FEW_TOKENS:
                    self.machine.progress(READING, cut - start, end - start)
                    reported = True
                self.machine.governor.pace(0, seconds, self.cancelled)
        finally:
            if reported:
                self.machine.progress(READING, end - start, end - start)
        if self.speculate and self.drafter is None:
            self.drafter = Drafter(tokens, self.machine.costs, self.end_tokens, self.spell, replays=state.recurrent)

    def _step(self) -> None:
        """Sample from the step under way, and start the next one before anybody looks at the tokens."""
        if self.draft is None:
            return self._read()
        state, tokens, draft, first = self.state, self.tokens, self.draft, len(self.tokens)
        (began, submitted), returned = self.submitted, time.perf_counter()
        outputs = state.backend.candidates()
        waited = time.perf_counter() - returned
        # The device also worked while the reader had the last tokens, but for how long is known only if it still does.
        seconds = submitted - began + waited + min(waited, returned - submitted)

        for index, candidates in enumerate(outputs):
            logits = partial(state.backend.logits, index)
            if self.options.logprobs is None:
                self._accept(self.sampler.choose(candidates, logits))
            else:
                row = logits()
                token = self.sampler.choose(candidates, row.view)
                self._accept(token, *log_probabilities(row, token, self.options.logprobs))
            if self.finished or index == len(draft) or tokens[-1] != draft[index]:
                break

        decoded = first > self.prompt_tokens
        if decoded and self.drafter:
            self.machine.costs.record(len(outputs), seconds)
        self.machine.governor.pace(len(tokens) - first if decoded else 0, seconds, self.cancelled)
        if len(state.tokens) >= len(tokens):
            state.take_back(len(tokens) - 1)
        if not self.finished and not self.cancelled.is_set():
            began = time.perf_counter()
            room = min(self.limit - len(tokens), state.backend.chunk) - 1
            self.draft = self.drafter.draft(room) if self.drafter else []
            state.submit_draft([tokens[-1], *self.draft])
            self.submitted = began, time.perf_counter()
        return None

    def _accept(self, token: int, logprob: float | None = None, top: list[tuple[int, float]] | None = None) -> None:
        self.tokens.append(token)
        self.sampler.accept(token)
        if self.drafter:
            self.drafter.push(token)
        reason, constraint = None, self.sampler.constraint
        if (token in self.end_tokens and not self.options.ignore_eos) or (constraint and constraint.finished):
            reason = "stop"
        elif len(self.tokens) == self.limit:
            reason = "length" if len(self.tokens) - self.prompt_tokens == self.options.max_tokens else "context"
        self.finished = reason is not None
        self.ready.append(Sampled(token, reason, logprob, top))
