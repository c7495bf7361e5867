"""A small model, Gemma 4's assistant and Qwen3.5's `nextn` layer as drafters."""

import os
import re
import shutil

import numpy as np
import pytest
from support.fake_hub import FakeHub
from support.tiny_models import FIXTURES, fixture_tensors, relative_error, write_model
from watched_llm import DEVICES, user

from mobile_llm import LLM, MobileLLMError
from mobile_llm.cli.options import open_llm
from mobile_llm.engine.speculation import model_drafter, readers
from mobile_llm.engine.speculation.costs import Costs
from mobile_llm.engine.speculation.drafter import Draft, Offer
from mobile_llm.engine.speculation.lookup import PromptLookup
from mobile_llm.runtime.kv_cache import KVCache
from mobile_llm.runtime.watch import Watch
from mobile_llm.selection import budget

pytest_plugins = ["support.commands"]
TRAINED = FIXTURES / "drafters"
DEVICE = os.environ.get("MOBILE_LLM_TEST_DEVICE")
on_devices = pytest.mark.parametrize(
    "device",
    [DEVICE] if DEVICE else DEVICES,
)
SAMPLING = {"seed": 2, "temperature": 0.3, "logprobs": 0, "ignore_eos": True}


@pytest.fixture
def eager(monkeypatch):
    """The draft model guesses three tokens at every step, whatever they cost."""
    monkeypatch.setattr(Costs, "known", True)
    monkeypatch.setattr(Costs, "seconds", property(lambda self: 1.0, lambda *_: None), raising=False)
    monkeypatch.setattr(PromptLookup, "draft", lambda *_: Draft([]))
    monkeypatch.setattr(Offer, "best", lambda self, chances, *_: (min(3, self.most, len(chances)), 1.0))
    monkeypatch.setattr(model_drafter, "OPENING_BALANCE", 1e9)
    monkeypatch.setattr(model_drafter.ModelDrafter, "credit", lambda *_: None)


def opened(model, device="numpy", **options):
    return LLM(model, device=device, power="fast", context=256, **{"notify": pytest.fail} | options)


def with_small_model(folder, architecture, device="numpy", **options):
    """The small model is the target with some noise, so that it is right often, but not always."""
    tensors, rng = fixture_tensors(architecture) | {"output.weight": None}, np.random.default_rng(0)
    noisy = {name: each * rng.normal(1, 0.03, each.shape) for name, each in tensors.items() if "ffn" in name}
    small = write_model(folder / "small.gguf", architecture, tensors=tensors | noisy)
    return opened(write_model(folder / "big.gguf", architecture, tensors=tensors), device, draft=small, **options)


def exact(reply):
    return [(piece.token, piece.logprob) for piece in reply]


@on_devices
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_a_trained_drafter_gives_the_logits_of_transformers(name, device, eager, monkeypatch):
    """Through the engine, which reads the text, is made to pick its last token, and drafts from there."""
    with np.load(TRAINED / f"{name}.npz") as saved:
        tokens, expected = saved["tokens"].tolist(), saved["logits"]
    run, rows = readers.Reader.run, []

    def watched(self, reply, step, outputs, **options):
        results = run(self, reply, step, outputs, **options | {"likely": False})
        rows.extend(results.logits(output) for output in range(outputs))
        return results

    monkeypatch.setattr(readers.Reader, "run", watched)
    monkeypatch.setattr(model_drafter, "MOST_UNLIKELY", -1)
    with opened(TRAINED / f"{name}.gguf", device) as llm:
        list(llm.generate(tokens[:-1], max_tokens=5, logit_bias={tokens[-1]: 100}))
    errors = [relative_error(*pair) for pair in zip(rows[:3], expected, strict=True)]
    assert max(errors) < 5e-3


@on_devices
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_a_trained_drafter_leaves_the_reply_as_it_is(name, device, eager):
    prompts = [list(range(5, 75)), list(range(90, 99)), [7]]
    with opened(TRAINED / f"{name}.gguf", device) as llm:
        assert len(llm.drafters) == 2
        results = []
        for llm.speculate in (False, True):
            llm.reset()
            replies = [llm.generate(prompt, max_tokens=20, **SAMPLING).start() for prompt in prompts]
            results.append([exact(reply) for reply in replies])
        assert results[0] == results[1]
        assert all(reply.drafts.drafted > 20 for reply in replies)


@on_devices
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "qwen35"])
def test_a_small_model_leaves_the_reply_as_it_is(tmp_path, architecture, device, eager):
    def chats(llm):
        messages, replies = [user("First?")], []
        for options in ({}, {"schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}}):
            replies.append(llm.chat(messages, max_tokens=24, **SAMPLING | {"ignore_eos": False}, **options))
            yield exact(replies[-1])
            messages += [replies[-1].message, user("And then?")]
        replies += llm.chat_many([[user("One")], [user("Two, two")]], max_tokens=12, **SAMPLING)
        yield [exact(reply) for reply in replies[2:]]
        drafts.extend(reply.drafts for reply in replies)

    with with_small_model(tmp_path, architecture, device) as llm:
        drafts, results = [], []
        for llm.speculate in (False, True):
            llm.reset()
            results.append(list(chats(llm)))
    assert results[0] == results[1]
    assert 0 < sum(each.accepted for each in drafts) < sum(each.drafted for each in drafts)


@on_devices
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_model_drafting_for_itself_is_always_right(tmp_path, architecture, device, eager, monkeypatch):
    """So its cache follows the text. On a GPU each round takes one wait. The likely rows are the first 128."""
    table = fixture_tensors(architecture)["token_embd.weight"] * np.where(np.arange(301) < 128, 1, 0.01)[:, None]
    path = write_model(tmp_path / "m.gguf", architecture, tensors={"output.weight": None, "token_embd.weight": table})
    with opened(path, device, draft=path) as llm:
        llm.generate([6], max_tokens=9, temperature=0).read()  # so that the caches have their pages
        llm.reset()
        waits, call = [], Watch.call
        monkeypatch.setattr(Watch, "call", lambda self, work: waits.append(work) or call(self, work))
        reply = llm.generate([5], max_tokens=41, temperature=0, ignore_eos=True)
        list(reply)
        assert reply.drafts.accepted == reply.drafts.drafted == 30
        assert len(waits) == (11 if device == "gpu" else 0)


def test_a_rejected_draft_on_the_delta_rule_costs_no_copy_and_no_step(eager, monkeypatch):
    with opened(TRAINED / "qwen35.gguf") as llm:
        reply = llm.generate(list(range(9)), max_tokens=30, **SAMPLING)
        next(reply), next(reply)
        sizes, run = [], llm.executable.run
        monkeypatch.setattr(KVCache, "_copy", lambda *_: pytest.fail("a state was copied"))
        monkeypatch.setattr(llm.executable, "run", lambda batch, cache: sizes.append(batch) or run(batch, cache))
        list(reply)
    assert reply.drafts.drafted > reply.drafts.accepted + 40
    assert all(len(batch.tokens) == len(batch.outputs) for batch in sizes)


def test_a_drafter_that_never_pays_is_hardly_run(tmp_path, monkeypatch):
    """Its steps take a fifth of the model's, and a further token a third of a step, by the clock of this test."""
    record = Costs.record
    other = {name: values[::-1] for name, values in fixture_tensors("llama").items()}
    small = write_model(tmp_path / "small.gguf", tensors=other)
    with opened(write_model(tmp_path / "big.gguf"), draft=small) as llm:
        speculator, spent = llm.scheduler.speculator, []

        def by_size(self, size, seconds):
            spent.append((size + 2) / 3 / (1 if self is speculator.costs else 5))
            record(self, size, spent[-1])

        monkeypatch.setattr(Costs, "record", by_size)
        monkeypatch.setattr(PromptLookup, "draft", lambda *_: Draft([]))
        llm.generate(list(range(200)), max_tokens=1).read()
        assert not spent
        for seed in range(3):
            llm.generate([seed] * 50, max_tokens=200, seed=seed, ignore_eos=True).read()
    assert 597 < sum(spent) < 597 * 1.02


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"tensors": {"output_norm.weight": np.full(128, 3e38)}}, "damaged"),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "lacks the tensor"),
        ({"metadata": {"tokenizer.ggml.tokens": list("abc") * 100 + ["d"]}}, "its token"),
        ({"tensors": {"token_embd.weight": np.ones((400, 128)), "output.weight": None}}, "400 tokens, not 301"),
    ],
)
def test_a_given_drafter_that_does_not_fit_is_refused_by_name(tmp_path, fault, cause):
    with pytest.raises(MobileLLMError, match=rf"small\.gguf.*{cause}"):
        opened(write_model(tmp_path / "big.gguf"), draft=write_model(tmp_path / "small.gguf", **fault))


def test_an_assistant_is_refused_for_other_models(tmp_path):
    for model, cause in ((TRAINED / "qwen35.gguf", "drafts for Gemma 4"), (FIXTURES / "gemma4.gguf", "width 64")):
        with pytest.raises(MobileLLMError, match=cause):
            opened(model, draft=TRAINED / "mtp-gemma4.gguf")
    with pytest.raises(MobileLLMError, match="draft"):
        opened(TRAINED / "gemma4.gguf", draft=True)


def test_a_drafter_that_was_found_is_skipped_with_a_notice(tmp_path, monkeypatch):
    model, notices = shutil.copy(TRAINED / "gemma4.gguf", tmp_path), []
    (tmp_path / "mtp-gemma4.gguf").write_bytes((TRAINED / "mtp-gemma4.gguf").read_bytes()[:-999])
    for options in ({}, {"draft": False}, {"speculate": False}):
        with opened(model, notify=notices.append, **options) as llm:
            assert "assistant" not in llm.drafters and len(list(llm.generate([1], max_tokens=3))) == 3
    assert len(notices) == 1 and "mtp-gemma4.gguf" in notices[0]


@pytest.mark.slow
def test_a_drafter_that_does_not_fit_in_memory(monkeypatch):
    notices, room = [], budget.room_on
    beside = lambda target, held=None: budget.Room(0, "{}") if held is None else room(target, held)  # noqa: E731
    monkeypatch.setattr("mobile_llm.selection.loader.budget.room_on", beside)
    with opened(TRAINED / "gemma4.gguf", "cpu", notify=notices.append) as llm:
        assert llm.drafters == ["prompt lookup"] and "does not fit" in notices[-1]
    with pytest.raises(MobileLLMError, match="does not fit"):
        opened(TRAINED / "gemma4.gguf", "cpu", draft=TRAINED / "mtp-gemma4.gguf")


def test_the_assistant_comes_with_its_model(command, monkeypatch):
    hub, files = FakeHub(), {"gem-F16.gguf": "gemma4.gguf", "MTP/mtp-gem-F16.gguf": "mtp-gemma4.gguf"}
    for repo in ("me/pulled", "me/opened"):
        hub.repos[repo] = {name: (TRAINED / fixture).read_bytes() for name, fixture in files.items()}
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "*")
    try:
        assert command("pull", "me/pulled").status == 0 and len(hub.downloads) == 2
        for repo in (*hub.repos, "me/opened"):
            with opened(repo) as llm:
                assert "assistant" in llm.drafters
        assert len(hub.downloads) == 4
    finally:
        hub.close()


def test_bench_shows_the_acceptance_and_the_gain(tmp_path, command, eager, monkeypatch):
    monkeypatch.setattr("mobile_llm.cli.options.open_llm", open_llm)
    path = write_model(tmp_path / "m.gguf")
    flags = ("--draft", path, "--device", "numpy", "-p", 8, "-n", 12, "-r", 1, "-c", 256)
    assert re.search(r"Drafts by m\n.*\nProse +[\d.]+ +[\d.]+× +\d+%\nCode ", command("bench", path, *flags).out)
