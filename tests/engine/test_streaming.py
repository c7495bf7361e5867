"""Experts that stream from storage give the bits of those that are resident, or a clear error."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
from support.backends import decoded_logits, on_paths, open_path
from support.tiny_models import fixture_logits, prompt_logits, write_model

from mobile_llm import LLM, MobileLLMError, models
from mobile_llm.device import ram
from mobile_llm.runtime.expert_cache import Slots
from mobile_llm.selection import budget
from mobile_llm.weights.gguf_file import GGUFFile, OpenFile

SEEDED = {"max_tokens": 20, "seed": 1, "ignore_eos": True}
MEMORY = 0.06  # MB; room for three of the six experts


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.gguf", "granitemoe", type="Q4_0")


def all_logits(backend):
    tokens, _ = fixture_logits("granitemoe")
    parts = [prompt_logits(backend, tokens), decoded_logits(backend, tokens), decoded_logits(backend, tokens, 5)]
    backend.close()
    return np.concatenate(parts)


@on_paths("native", slow=["adreno", "mali", "baseline"])
def test_the_bits_are_the_same_with_any_number_of_slots(path, model):
    graph = models.load(GGUFFile(model)).graph
    expected = all_logits(open_path(graph, path))
    for slots in (1, 2, 4, 6):
        backend = open_path(replace(graph, cached_experts=slots), path)
        np.testing.assert_array_equal(all_logits(backend), expected)
        traffic = backend.experts.traffic
        assert traffic.misses == 12 if slots == 6 else traffic.misses > 50
        assert traffic.bytes_read == traffic.misses * 3 * 32 * 64 * 18 // 32


@pytest.mark.slow
def test_without_direct_reads(model, monkeypatch):
    graph = models.load(GGUFFile(model)).graph
    monkeypatch.setattr(OpenFile, "direct", None)
    streamed = all_logits(open_path(replace(graph, cached_experts=2), "native"))
    np.testing.assert_array_equal(streamed, all_logits(open_path(graph, "native")))


def test_the_expert_that_is_seldom_chosen_gives_way():
    slots = Slots(4, 3)
    slots.holding |= dict(zip((0, 1, 2), slots.vacate(3, ()), strict=True))
    for chosen in (0, 0, 0, 2, 2, 1):
        slots.count({chosen: 1}, 1)
    assert slots.vacate(1, ()) == [1]
    assert slots.vacate(3, [2]) == [1, 0]


def test_memory_bounds_the_weights_and_leaves_the_text_alone(model):
    notices = []
    with LLM(model, device="cpu") as whole, LLM(model, device="cpu", memory=MEMORY, notify=notices.append) as part:
        assert part.generate("Hello", **SEEDED).read() == whole.generate("Hello", **SEEDED).read()
        assert whole.executable.experts is None
        weights = [buffer for buffer in part.executable.program.buffers if buffer.role == "weights"]
        assert 0.8 * MEMORY * 1e6 < sum(buffer.nbytes for buffer in weights) <= 1.2 * MEMORY * 1e6  # rows are padded
    assert len(notices) == 1 and "of each layer's 6 experts fit in memory" in notices[0]


@pytest.mark.slow
def test_a_first_start_passes_the_self_check(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with LLM(model, device="cpu", memory=MEMORY) as llm:
        assert (llm.info.backend, llm.info.reason) == ("native", "asked for")


def test_experts_stream_unasked_when_the_ram_is_short(model, monkeypatch):
    with LLM(model, device="cpu") as llm:
        expected, needed = llm.generate("Hello", **SEEDED).read(), budget.program_bytes(llm.executable.program)
    monkeypatch.setattr(ram, "obtainable_bytes", lambda: budget.HEADROOM + needed - 10_000)
    with LLM(model, device="cpu") as llm:
        assert llm.generate("Hello", **SEEDED).read() == expected
        assert llm.executable.experts.traffic.misses


@pytest.mark.parametrize(("architecture", "cause"), [("granitemoe", "cannot stream"), ("llama", "no experts")])
def test_too_little_memory_is_refused(tmp_path, architecture, cause):
    with pytest.raises(MobileLLMError, match=cause):
        LLM(write_model(tmp_path / "m.gguf", architecture), device="cpu", memory=0.01)


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_a_failed_read_is_reported_and_spoils_nothing(model, monkeypatch, failure):
    preadv, calls = os.preadv, iter(range(10**6))

    def failing(handle, buffers, offset):
        done = preadv(handle, buffers, offset)
        if next(calls) == 40:
            raise failure
        return done

    with LLM(model, device="cpu", memory=MEMORY) as llm:
        expected = llm.generate("Hello", **SEEDED).read()
        monkeypatch.setattr(os, "preadv", failing)
        with pytest.raises((MobileLLMError, KeyboardInterrupt), match=r"^$|Cannot read .*m.gguf: Input/output error"):
            llm.generate("Hello", **SEEDED).read()
        assert llm.generate("Hello", **SEEDED).read() == expected


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 50_000), lambda path: os.utime(path, (1, 1))])
def test_a_changed_file_is_an_error(model, change):
    with LLM(model, device="cpu", memory=MEMORY) as llm:
        llm.generate("Hello", **SEEDED).read()
        change(model)
        with pytest.raises(MobileLLMError, match="changed while it was in use"):
            llm.generate("Hello", **SEEDED).read()
