import itertools
import sys

import numpy as np
import pytest
from watched_llm import DEVICES, KINDS, always_draft, assert_as_if_cold, tiny_opener, tokens_of, user

from mobile_llm import LLM, DeviceError, MobileLLMError

open_tiny = pytest.fixture(tiny_opener)

TRACED = ("scheduler.py", "batching.py", "generation.py", "prompt_cache.py", "kv_cache.py", "executable.py")
CHAT = [user("Say something, and then say it once more.")]
OPTIONS = {"max_tokens": 8, "seed": 5, "temperature": 1.5, "top_k": 0, "repeat_penalty": 1.2}


@pytest.fixture(autouse=True)
def wrong_drafts(monkeypatch):
    always_draft(monkeypatch, lambda reply: [1, 2])


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_lost_device_does_not_change_the_reply(open_tiny, architecture):
    llm = open_tiny(architecture)
    expected = tokens_of(llm.chat(CHAT, **OPTIONS))
    for count in range(0, llm.calls.total(), 1 if architecture == "llama" else 3):
        llm.reset()
        opened = llm.opened
        llm.fail_at(count, DeviceError("lost"))
        assert tokens_of(llm.chat(CHAT, **OPTIONS)) == expected
        assert tokens_of(llm.chat(CHAT, **OPTIONS | {"max_tokens": 1})) == expected[:1]
        assert llm.opened == opened + 1


def test_with_no_path_left_the_error_has_the_device_s_own_words(open_tiny, monkeypatch):
    def lost(*_):
        raise DeviceError("clFinish failed: OUT_OF_RESOURCES")

    with LLM(open_tiny().path, device="numpy") as llm:
        monkeypatch.setattr(llm.executable, "run", lost)
        with pytest.raises(MobileLLMError, match="OUT_OF_RESOURCES"):
            llm.generate([1]).read()


def test_a_lost_device_does_not_change_the_logits(open_tiny):
    llm, ids = open_tiny(), list(range(70))
    expected = llm.logits(ids)
    for count in range(llm.calls.total()):
        llm.fail_at(count, DeviceError("lost"))
        np.testing.assert_array_equal(llm.logits(ids), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_never_finite_are_an_error(open_tiny, device):
    path = open_tiny(file={"tensors": {"output_norm.weight": np.full(128, 3e38)}}).path
    with LLM(path, device=device) as llm:
        for use in (llm.generate([1]).read, lambda: llm.logits([1]), llm.generate([1]).read):
            with pytest.raises(MobileLLMError, match="finite"):
                use()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", KINDS)
def test_ctrl_c_at_any_line_leaves_a_true_record(open_tiny, architecture, device):
    llm, cold = (open_tiny(architecture, device=device) for _ in range(2))

    def interrupted(line):
        """Runs a reply until that line of the engine or the backend. Returns how many lines ran."""
        lines = itertools.count()

        def trace(frame, event, _):
            name = frame.f_code.co_filename
            if not name.endswith(TRACED):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        llm.reset()
        reply, previous = llm.chat(CHAT, **OPTIONS), sys.gettrace()
        sys.settrace(trace)
        try:
            reply.read()
        except KeyboardInterrupt:
            reply.close()
        finally:
            sys.settrace(previous)
        return next(lines)

    for line in np.random.default_rng(0).integers(interrupted(None), size=16):
        interrupted(line)
        prompt = [*llm.scheduler.latest(), 7, 8]
        assert_as_if_cold(llm.generate(prompt, max_tokens=1, logprobs=5), prompt, cold)


@pytest.mark.parametrize("architecture", KINDS)
def test_an_abandoned_reply_keeps_what_was_seen(open_tiny, architecture):
    llm, cold = open_tiny(architecture), open_tiny(architecture)
    seen = llm.prompt_tokens(CHAT) + tokens_of(itertools.islice(llm.chat(CHAT, **OPTIONS), 3))
    reply = llm.generate([*seen, 1, 2, 3], max_tokens=2, logprobs=5)
    assert_as_if_cold(reply, [*seen, 1, 2, 3], cold)
    assert len(seen) - 20 < reply.cached_tokens <= len(seen)
