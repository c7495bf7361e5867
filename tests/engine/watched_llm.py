"""An LLM whose executable's calls are counted, and can be made to fail."""

from collections import Counter

import numpy as np
import pytest
from support.scripted import FakeLoader
from support.tiny_models import write_model

from mobile_llm import LLM
from mobile_llm.engine.speculation.costs import Costs
from mobile_llm.engine.speculation.drafter import Draft
from mobile_llm.engine.speculation.lookup import PromptLookup
from mobile_llm.runtime.numpy_executable import NumpyExecutable

DEVICES = ["numpy", pytest.param("cpu", marks=pytest.mark.slow)]
KINDS = ["llama", "gemma3", "lfm2", "qwen35"]  # full attention, windows, convolutions, a delta rule


class Watched:
    """`hook(name, "before" | "after")` runs around each call of a method of an executable or of its outputs."""

    def __init__(self, backend, llm):
        self.inner, self.llm = backend, llm

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        if not callable(value) or name == "new_cache":
            return value

        def call(*arguments, **keywords):
            self.llm.hook(name, "before")
            self.llm.calls[name] += 1
            result = value(*arguments, **keywords)
            if name == "run":
                self.llm.submissions.append(len(arguments[0].tokens))
                result = Watched(result, self.llm)
            self.llm.hook(name, "after")
            return result

        return call


class WatchedLLM(LLM):
    def __init__(self, path, *, device="numpy", **options):
        self.calls, self.submissions, self.notices, self.opened = Counter(), [], [], 0
        self.hook = lambda name, when: None
        super().__init__(path, device=device, **{"power": "fast", "notify": self.notices.append} | options)

    def _loader(self, request):
        real = super()._loader(request)

        def load(failed):
            self.opened += 1
            if request.device == "numpy":  # with a small chunk, so that prompts take several
                return Watched(NumpyExecutable(request.graph, request.context, request.kv, chunk=24), self)
            return Watched(real.replace(failed.inner) if failed else real.load_best(), self)

        loader = FakeLoader(load)
        loader.request = request
        return loader

    def fail_at(self, count, error, when="after"):
        """Raise once, at the backend's call of that number from now on."""
        left = iter(range(count, -1, -1))

        def hook(name, now):
            if now == when and name != "close" and next(left, None) == 0:
                raise error

        self.hook = hook


def tiny_opener(tmp_path):
    """A fixture that opens tiny chat models. Those of one architecture share a file."""
    opened = []

    def open_one(architecture="llama", *, file=None, **options):
        path = tmp_path / f"{architecture}.gguf"
        if file or not path.exists():
            write_model(path, architecture, **(file or {}))
        opened.append(WatchedLLM(path, **options))
        return opened[-1]

    yield open_one
    for llm in opened:
        llm.close()


def always_draft(monkeypatch, guesses):
    """Prompt lookup gives `guesses(generation)`, whatever they cost."""
    monkeypatch.setattr(Costs, "known", True)
    monkeypatch.setattr(PromptLookup, "draft", lambda self, reply, offer: Draft(guesses(reply)[: offer.most], 1.0))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def tokens_of(reply):
    return [piece.token for piece in reply]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def assert_as_if_cold(reply, prompt, cold):
    """Runs a reply made with `logprobs`, and compares its distributions with those from an empty context."""
    pieces = list(reply)
    ids = prompt + [piece.token for piece in pieces]
    expected = log_softmax(cold.logits(ids[:-1])[len(prompt) - 1 :])
    tolerance = 5e-3 if cold.info.backend == "numpy" else 0.15
    for piece, row in zip(pieces, expected, strict=True):
        tokens, values = zip(*piece.top_logprobs, strict=True)
        np.testing.assert_allclose(values, row[list(tokens)], atol=tolerance)
