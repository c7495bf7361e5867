"""Decides what goes into the next batch: a chunk of the prompts, or a decode step, within the KV cache's room."""

from weakref import WeakSet

from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.prompt_cache import checkpoints_for, common_prefix
from mobile_llm.engine.session import Session
from mobile_llm.engine.speculation.drafter import Draft
from mobile_llm.engine.speculation.speculator import Part, Speculator
from mobile_llm.kernels.config import FEW_TOKENS

MOST_SEQUENCES = FEW_TOKENS
WORTH_SHARING = 16  # tokens, for which a prompt waits until another has read them


class Batcher:
    """Older replies come first. One that finds no room takes the pages of a paused or a younger one, or else waits."""

    def __init__(self, session: Session, speculator: Speculator, generations: list[Generation]) -> None:
        self._session, self._speculator, self._generations = session, speculator, generations
        self.spare: WeakSet[SequenceState] = WeakSet()  # other users' sequences, which are emptied when room is short
        self._prefilled_last = False

    def active(self) -> list[Generation]:
        wanting = [each for each in self._generations[:] if not (each.over or each.paused or each.done)]
        return ([each for each in wanting if not each.displaced] or wanting[:1])[:MOST_SEQUENCES]

    def next_batch(self, active: list[Generation]) -> tuple[Batch, list[Part]] | None:
        """Prompts and decode take turns, so that neither a long prompt nor a long reply holds the others up."""
        for generation in active:
            self._prepare(generation, active)
        for prefill in (not self._prefilled_last, self._prefilled_last):
            own = [each for each in active if each.state and each.prefilling == prefill]
            if parts := self._prefill(own) if prefill else self._decode([each for each in own if each.sampling]):
                self._prefilled_last = prefill
                return self._speculator.batch(parts, prefill), parts
        return None

    def reserve(self, state: SequenceState, tokens: int, owner: Generation | None = None) -> bool:
        """Without an owner, it goes before every reply."""
        while not self._session.reserve(state, tokens):
            generations = self._generations[:]
            younger = generations[generations.index(owner) + 1 :] if owner else generations
            paused = [each for each in generations if each.paused and each is not owner]
            if spare := next((each for each in self.spare if each.length and each is not state), None):
                self._session.cache.truncate(spare, 0)
            elif loser := next((each for each in (*paused, *reversed(younger)) if each.state), None):
                if lost := loser.state:
                    loser.release()
                    self._session.cache.truncate(lost, 0)
                loser.displaced = not loser.paused
            else:
                return False
        return True

    def _prepare(self, generation: Generation, active: list[Generation]) -> None:
        """Give it a state that holds a start of its tokens and nothing else."""
        cache, prompts = self._session.cache, self._session.prompts
        if generation.state:
            generation.rewind(cache, len(generation.tokens) - generation.sampling)
        if not generation.state:
            self._resume(generation, active[: active.index(generation)])
        if generation.state and generation.held in generation.checkpoints:
            generation.checkpoints.remove(generation.held)
            prompts.add(generation.entry(cache.fork(generation.state), generation.held))

    def _resume(self, generation: Generation, older: list[Generation]) -> None:
        cache, prompts, prompt = self._session.cache, self._session.prompts, generation.tokens[: generation.prefill_end]
        for other in older:
            if other.state and other.held < other.prefill_end:
                coming = min(common_prefix(other.tokens, prompt), other.prefill_end)
                if coming - other.held >= WORTH_SHARING or any(other.held < at <= coming for at in other.checkpoints):
                    return
        if generation.supersedes:
            prompts.drop_superseded(generation.supersedes, prompt)
        state = prompts.resume(prompt, (entry for each in self._generations[:] for entry in each.shareable()))
        if len(generation.tokens) == generation.prompt_tokens:
            generation.cached_tokens = state.length
        if cache.forgets:
            whole = generation.tokens[: generation.prompt_tokens]
            generation.checkpoints = checkpoints_for(whole, generation.sampler.end_tokens, state.length)
        # A prompt that takes up a reply has bits from the decode kernels anyway; any other must get those of prefill.
        short = generation.prompt_tokens - state.length <= self._session.executable.short_turn
        plain = generation.sampling and all(span.stop <= state.length for span in generation.pictures.spans)
        generation.short_turn = short and plain and prompts.ends_in_reply(prompt[: state.length])
        generation.state, generation.held, generation.displaced = state, state.length, False

    def _prefill(self, generations: list[Generation]) -> list[Part]:
        parts: list[Part] = []
        room = self._session.executable.chunk
        for generation in generations:
            start, state = generation.held, generation.state
            stop = generation.next_stop(min(start + room, generation.prefill_end))
            stop = generation.pictures.stop(start, stop)
            fits = stop - start <= room or not parts  # a picture that is read in one piece may exceed the chunk
            ready = room > 0 and fits and not generation.pictures.unencoded()
            if state and ready and self.reserve(state, stop - start, generation):
                parts.append(Part(generation, Extension(state, generation.tokens[start:stop]), Draft([])))
                room -= stop - start
        return parts

    def _decode(self, generations: list[Generation]) -> list[Part]:
        """Tokens that were lost to another reply are decoded again, so as to keep their bits."""
        parts, spare = [], FEW_TOKENS - len(generations)
        for generation in generations:
            state, start = generation.state, generation.held
            tokens = generation.tokens[start : generation.next_stop(start + 1 + spare)]
            if state and self.reserve(state, len(tokens), generation):
                last = start + len(tokens) == len(generation.tokens)
                parts.append(Part(generation, Extension(state, tokens, int(last)), Draft([])))
                spare -= len(tokens) - 1
        self._speculator.begin(len(parts))
        for index, (generation, extension, _) in enumerate(parts):
            size = sum(len(part.extension.tokens) for part in parts)
            output = sum(part.extension.outputs for part in parts[:index])
            if extension.outputs:
                draft = self._speculator.draft(generation, size, len(extension.tokens), output)
                tokens = [*extension.tokens, *draft.tokens]
                if draft.tokens and self._session.reserve(extension.sequence, len(tokens)):
                    parts[index] = Part(generation, Extension(extension.sequence, tokens, 1 + len(draft.tokens)), draft)
        return parts
