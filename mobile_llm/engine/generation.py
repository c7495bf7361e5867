"""One reply as the scheduler sees it: its tokens, how many of them the KV cache holds, and its pieces."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mobile_llm.compiler.batch import SequenceState
from mobile_llm.device.clock import running_time
from mobile_llm.engine.picture_tokens import PromptPictures
from mobile_llm.engine.pieces import Detokenizer, Piece, Sampled
from mobile_llm.engine.prompt_cache import Entry
from mobile_llm.engine.sampling import Sampler, log_probabilities
from mobile_llm.engine.speculation.tally import Tally
from mobile_llm.runtime.executable import Candidates, Outputs
from mobile_llm.runtime.kv_cache import KVCache

AHEAD = 32  # pieces by which other replies' steps may take one past its reader, who may have left it for good


class Ready(NamedTuple):
    piece: Piece | None  # None if the reply ends without one
    finish_reason: str | None
    time: float


class Generation:
    """Only the thread that is stepping changes it, apart from `cancelled`, and the reader's taking from `ready`.

    Ctrl-C can strike between any two lines, so `held` shrinks before the cache is changed, and grows after.
    """

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        detokenizer: Detokenizer,
        context: int,
        spell: Callable[[int], bytes],
        speculates: bool,
        pictures: PromptPictures,
    ) -> None:
        self.sampler, self.options, self.detokenizer = sampler, sampler.options, detokenizer
        self.tokens = list(prompt)  # and all that have been sampled
        self.pictures = pictures
        self.prompt_tokens, self.cached_tokens = len(prompt), 0
        wanted = self.options.max_tokens
        self.limit = context if wanted is None else min(context, len(prompt) + wanted)
        self.sampling = self.limit > len(prompt)  # more tokens are wanted
        # The prompt's last token goes through the decode kernels, so that asking again gives the very same logits.
        self.prefill_end = len(prompt) - self.sampling
        self.short_turn = False  # all that the cache lacks of its prompt goes through the decode kernels
        self.supersedes: list[int] | None = None  # the prompt that this would be, had its chat not been cut anew

        self.state: SequenceState | None = None  # None until its turn comes, and after it has had to give way
        self.held = 0  # how many of `tokens` the state begins with; a draft may follow them there
        self.checkpoints: list[int] = []  # the positions at which one is still to be kept
        self.displaced = False  # it gave its pages to an older reply, and waits for one to end
        self.spell, self.speculates, self.tally = spell, speculates, Tally()

        self.sampled: deque[Sampled] = deque()  # not yet turned into text
        self.ready: deque[Ready] = deque()
        self.made = self.taken = 0  # pieces
        self.unattended = False  # it runs to its end whether or not it is read
        self.cancelled = self.ended = False
        self.error: Exception | None = None  # for the reader, after the pieces
        self.reader = threading.Event()  # set when there may be something to read

    @property
    def over(self) -> bool:
        return self.ended or self.cancelled

    @property
    def done(self) -> bool:
        """It needs no further batch."""
        return not self.sampling and (self.held >= self.prefill_end or len(self.tokens) > self.prompt_tokens)

    @property
    def prefilling(self) -> bool:
        return self.held < self.prefill_end and not self.short_turn

    @property
    def readable(self) -> bool:
        return bool(self.ready) or self.over

    @property
    def paused(self) -> bool:
        return not self.unattended and len(self.ready) >= AHEAD

    @property
    def seen(self) -> list[int]:
        """The tokens held that its reader has been given, or will be."""
        return self.tokens[: min(self.held, self.prompt_tokens + (self.taken if self.cancelled else self.made))]

    def next_stop(self, end: int) -> int:
        """Where a batch that could read up to `end` must stop."""
        return min([end, *(at for at in self.checkpoints if at > self.held)])

    def entry(self, state: SequenceState, length: int) -> Entry:
        return Entry(self.tokens[:length], state, min(length, self.prefill_end))

    def shareable(self) -> list[Entry]:
        """What it has read of its prompt, for another reply to fork."""
        return [self.entry(self.state, min(self.held, self.prefill_end))] if self.state else []

    def rewind(self, cache: KVCache, length: int) -> None:
        """Leave the state with `length` of the tokens, or as many fewer as it takes, and with no draft."""
        self.held = min(self.held, length)
        if (state := self.state) is None:
            self.release()
            return
        kept = min(self.held, state.length)
        if kept < state.length or state.torn:
            if cache.earliest(state) > kept:
                self.release()
                return
            cache.truncate(state, kept)
        self.held = kept

    def release(self) -> None:
        self.held, self.state = 0, None

    def sample(self, outputs: Outputs, found: list[Candidates], first: int, draft: list[int]) -> None:
        """From its outputs of a step, which begin at `first`, for as long as the draft was right."""
        for index, guess in enumerate([*draft, None], first):
            if self.options.logprobs is None:
                self._accept(self.sampler.choose(found[index], partial(outputs.logits, index)))
            else:
                row = outputs.logits(index)
                token = self.sampler.choose(found[index], row.view)
                self._accept(token, *log_probabilities(row, token, self.options.logprobs))
            self.held = len(self.tokens) - 1
            if not self.sampling or self.tokens[-1] != guess:
                break

    def _accept(self, token: int, logprob: float | None = None, top: list[tuple[int, float]] | None = None) -> None:
        self.tokens.append(token)
        self.sampler.accept(token)
        reason, constraint = None, self.sampler.constraint
        if (token in self.sampler.end_tokens and not self.options.ignore_eos) or (constraint and constraint.finished):
            reason = "stop"
        elif len(self.tokens) == self.limit:
            reason = "length" if len(self.tokens) - self.prompt_tokens == self.options.max_tokens else "context"
        self.sampling = reason is None
        self.sampled.append(Sampled(token, reason, logprob, top))

    def make_pieces(self, low_battery: bool) -> None:
        while self.sampled and not self.over:
            piece, reason = self.detokenizer.push(self.sampled.popleft(), low_battery)
            self.made += 1
            self.ready.append(Ready(piece, reason, running_time()))
            self.ended = reason is not None

    def end(self, reason: str, error: Exception | None = None) -> None:
        """Without a further piece."""
        if not self.over:
            self.error = error
            self.ready.append(Ready(None, reason, running_time()))
            self.ended = True
