"""A real LLM over a backend that writes what a test tells it to."""

import tempfile
import time
from pathlib import Path

import numpy as np
from support.tiny_models import write_model
from support.vocabulary import IM_END

from mobile_llm import LLM
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.kernels.library import TOP_CANDIDATES
from mobile_llm.runtime.base import Backend, Candidates, Info, Snapshot

SCRIPTED_LOGIT = 40.0


class ScriptedBackend(Backend):
    """After `script[:n]`, by far the likeliest token is `script[n]`. Anywhere else it is the end of the turn."""

    info = Info("numpy", "Scripted", None, None, "a test's script")
    state_format = "scripted"
    earliest = 0

    def __init__(self, vocabulary, context, delay=0.0):
        self.context, self.chunk, self.delay = context, 64, delay
        self.background = np.linspace(0, -1, vocabulary, dtype=np.float32)
        self.tokens, self.script, self.rows = [], [], []
        self.submissions = []  # the size of each

    @property
    def position(self):
        return len(self.tokens)

    def submit(self, tokens, outputs):
        assert 1 <= len(tokens) <= min(self.chunk, self.context - self.position)
        assert outputs <= min(len(tokens), FEW_TOKENS)
        if self.delay:
            time.sleep(self.delay)
        self.tokens += tokens
        self.submissions.append(len(tokens))
        self.rows = [self.row(self.position - back) for back in reversed(range(outputs))]

    def row(self, position):
        logits = self.background.copy()
        on_script = position < len(self.script) and self.tokens[:position] == self.script[:position]
        logits[self.script[position] if on_script else IM_END] = SCRIPTED_LOGIT
        return logits

    def wait(self):
        pass

    def candidates(self):
        chosen = [np.flatnonzero(row >= self.background[TOP_CANDIDATES]).astype(np.int32) for row in self.rows]
        return [Candidates(tokens, row[tokens]) for tokens, row in zip(chosen, self.rows, strict=True)]

    def logits(self, output):
        return self.rows[output]

    def score(self, tokens):
        for token in tokens:
            self.tokens.append(token)
            yield self.row(self.position)[None]

    def rewind(self, position):
        assert position <= self.position
        del self.tokens[position:]

    def snapshot(self, *, whole):
        return Snapshot(self.position, [np.array(self.tokens, np.int32).view(np.uint8)])

    def restore(self, snapshot, *, whole):
        self.tokens = snapshot.arrays[0].view(np.int32).tolist()

    def close(self):
        pass


class ScriptedLLM(LLM):
    def __init__(self, path, replies, delay=0.0, **options):
        self.replies, self.delay = list(replies) or [""], delay
        self.prompts = []  # the text of each prompt that has been read
        super().__init__(path, **options)

    def _opener(self, graph, **settings):
        return lambda failed: ScriptedBackend(self.vocabulary, self.context, self.delay)

    def _generator(self, *arguments):
        generator = super()._generator(*arguments)
        read_prompt = generator.read_prompt

        def scripted():
            self.prompts.append(self.tokenizer.decode(generator.tokens))
            reply = self.replies[min(len(self.prompts), len(self.replies)) - 1]
            reply = reply(self.prompts[-1]) if callable(reply) else reply
            ids = self.tokenizer.encode(reply, special=True) if isinstance(reply, str) else list(reply)
            self.backend.script = generator.tokens + ids
            read_prompt()

        generator.read_prompt = scripted
        return generator


def scripted_llm(*replies, delay=0.0, context=4096, power="fast", **options):
    """The replies come in turn, and the last one again and again. Each is followed by <|im_end|>.

    A reply is a text (control tokens may be spelled out), ids, or a function from the prompt's text to either. Each
    submission takes `delay` seconds. The other options are LLM's, and template, control and user_defined.
    """
    vocabulary = {name: options.pop(name) for name in ("template", "control", "user_defined") if name in options}
    with tempfile.TemporaryDirectory() as folder:  # the open file outlives its name
        path = write_model(Path(folder) / "scripted.gguf", metadata={"llama.context_length": 1 << 20}, **vocabulary)
        return ScriptedLLM(path, replies, delay, context=context, power=power, **options)
