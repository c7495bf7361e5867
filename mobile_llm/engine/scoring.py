"""The logits of every position of a text, for perplexity and for tests."""

from collections.abc import Iterator

from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.device.clock import running_time
from mobile_llm.engine.scheduler import Scheduler
from mobile_llm.graph import Floats
from mobile_llm.kernels.config import FEW_TOKENS

BLOCK_BYTES = 32 << 20  # of logits at a time


def score(scheduler: Scheduler, tokens: list[int], vocabulary: int) -> Iterator[Floats]:
    """Yields [rows, vocabulary], a few rows at a time, from an empty context.

    Replies may run between the rows. If one of them takes its pages, or the device fails, it reads the text again.
    """
    session, done = scheduler.session, 0
    state, cache, pictures = SequenceState(), None, scheduler.vision.in_prompt(tokens)
    while done < len(tokens):
        blocks: list[Floats] = []
        with scheduler.exclusive():
            session.recover()
        with scheduler.exclusive(), scheduler.surviving():
            if session.failure:  # in another thread's step, just now
                continue
            scheduler.interrupt.clear()
            if cache is not session.cache:
                session.governor.begin(scheduler.interrupt)
                state, cache = session.cache.new_sequence(), session.cache
                scheduler.batcher.spare.add(state)
            while pictures.unencoded():
                scheduler.look(pictures)
            size = min(session.executable.chunk, max(FEW_TOKENS, BLOCK_BYTES // (4 * vocabulary)))
            began, again = running_time(), state.length < done
            stop = pictures.stop(state.length, min(state.length + size, done if again else len(tokens)))
            chunk = tokens[state.length : stop]
            scheduler.batcher.reserve(state, len(chunk))
            batch = Batch([pictures.shown(Extension(state, chunk))], prefill=True, whole=not again)
            outputs = session.executable.run(batch, cache)
            rows = range(0 if again else len(chunk))
            blocks = [outputs.head(rows[start : start + FEW_TOKENS]) for start in rows[::FEW_TOKENS]]
            outputs.wait()
            session.governor.pace(0, running_time() - began, scheduler.interrupt)
        if not session.failure:
            done += sum(map(len, blocks))
            yield from blocks
