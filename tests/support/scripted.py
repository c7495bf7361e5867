"""A real LLM over an executable that writes what a test tells it to."""

import tempfile
import time
from pathlib import Path

import numpy as np
from support.tiny_models import write_model
from support.vocabulary import IM_END

from mobile_llm import LLM, MobileLLMError
from mobile_llm.kernels.abi import TOP_CANDIDATES
from mobile_llm.runtime.executable import Candidates, Executable, Info, Outputs
from mobile_llm.runtime.kv_cache import KVCache

SCRIPTED_LOGIT = 40.0


class ScriptedOutputs(Outputs):
    """`likeliest` has, for each token of the batch, the one that is to follow it."""

    def __init__(self, vocabulary, likeliest, outputs):
        self.background, self.likeliest = np.linspace(0, -1, vocabulary, dtype=np.float32), likeliest
        self.head(outputs)

    def wait(self):
        pass

    def candidates(self):
        chosen = [np.flatnonzero(row >= self.background[TOP_CANDIDATES]).astype(np.int32) for row in self.rows]
        return [Candidates(tokens, row[tokens]) for tokens, row in zip(chosen, self.rows, strict=True)]

    def logits(self, output):
        return self.rows[output]

    def head(self, tokens):
        self.rows = np.tile(self.background, (len(tokens), 1))
        self.rows[range(len(tokens)), [self.likeliest[token] for token in tokens]] = SCRIPTED_LOGIT
        return self.rows

    def __getitem__(self, name):
        raise KeyError(name)


class ScriptedExecutable(Executable):
    """After `script[:n]`, by far the likeliest token is `script[n]`. Anywhere else it is the end of the turn."""

    info = Info("numpy", "Scripted", None, None, "a test's script")
    state_format = "scripted"

    def __init__(self, vocabulary, context, script_of, delay=0.0):
        self.vocabulary, self.context, self.chunk, self.delay = vocabulary, context, 64, delay
        self.largest_batch = self.chunk
        self.script_of = script_of  # from a sequence to its tokens so far and its script
        self.submissions = []  # the size of each

    def _start(self, batch):
        if self.delay:
            time.sleep(self.delay)
        self.submissions.append(len(batch.tokens))
        likeliest = []
        for extension, start in zip(batch.extensions, batch.starts, strict=True):
            before, script = self.script_of(extension.sequence)
            tokens = [*before[:start], *extension.tokens]
            for end in range(start + 1, len(tokens) + 1):
                likeliest.append(script[end] if end < len(script) and tokens[:end] == script[:end] else IM_END)
        return ScriptedOutputs(self.vocabulary, likeliest, batch.outputs)

    def new_cache(self):
        return KVCache([], None)

    def close(self):
        pass


class FakeLoader:
    """`load(failed)` gives the first executable, or the next after one that has failed."""

    def __init__(self, load):
        self.replace = load

    def load(self, *_):
        return self.replace(None)

    def select(self, *_):
        """It has no choice, and nothing better."""

    compile = has_better = finish_tuning = close = select


class ScriptedLLM(LLM):
    def __init__(self, path, replies, delay=0.0, **options):
        self.replies, self.delay = list(replies) or [""], delay
        self.prompts = []  # the text of each prompt that has been read
        super().__init__(path, **options)

    def _loader(self, request):
        refused = []

        def load(failed):
            """A device that has failed is back at the second try."""
            if failed and failed not in refused:
                refused.append(failed)
                raise MobileLLMError("Nothing can take over.")
            return ScriptedExecutable(request.graph.vocabulary, request.context, self._script_of, self.delay)

        loader = FakeLoader(load)
        loader.request = request
        return loader

    def _script_of(self, sequence):
        generation = next((each for each in self.scheduler.generations[:] if each.state is sequence), None)
        if generation is None:
            return [0] * sequence.length, []
        if not hasattr(generation, "script"):
            self.prompts.append(self.tokenizer.decode(generation.tokens))
            reply = self.replies[min(len(self.prompts), len(self.replies)) - 1]
            reply = reply(self.prompts[-1]) if callable(reply) else reply
            ids = self.tokenizer.encode(reply, special=True) if isinstance(reply, str) else list(reply)
            generation.script = generation.tokens + ids
        return generation.tokens, generation.script


def scripted_llm(*replies, delay=0.0, context=4096, power="fast", **options):
    """The replies come in turn, and the last one again and again. Each is followed by <|im_end|>.

    A reply is a text (control tokens may be spelled out), ids, or a function from the prompt's text to either. Each
    submission takes `delay` seconds. The other options are LLM's, and template, control and user_defined.
    """
    vocabulary = {name: options.pop(name) for name in ("template", "control", "user_defined") if name in options}
    with tempfile.TemporaryDirectory() as folder:  # the open file outlives its name
        path = write_model(Path(folder) / "scripted.gguf", metadata={"llama.context_length": 1 << 20}, **vocabulary)
        return ScriptedLLM(path, replies, delay, context=context, power=power, **options)
