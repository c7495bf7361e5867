import gc
import json
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from support.scripted import scripted_llm
from support.tiny_models import FIXTURES, fixture_logits, relative_error, write_model
from support.vocabulary import IM_END
from watched_llm import DEVICES, WatchedLLM, assistant, tiny_opener, tokens_of, user

from mobile_llm import LLM, MobileLLMError, PromptTooLongError
from mobile_llm.weights.gguf_file import GGUFFile

open_tiny = pytest.fixture(tiny_opener)

HI = [user("Hi")]


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, mobile_llm; mobile_llm.MobileLLMError; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("device", DEVICES)
def test_logits_and_greedy_tokens_are_the_model_s(device):
    tokens, expected = fixture_logits("llama")
    with LLM(GGUFFile(FIXTURES / "llama.gguf"), device=device) as llm:
        assert (llm.name, llm.context) == ("llama", 512)
        assert tokens_of(llm.generate(tokens[:30], max_tokens=1, temperature=0)) == [expected[29].argmax()]
        logits = llm.logits(np.array(tokens))
    assert logits.dtype == np.float32
    assert relative_error(logits, expected) < 5e-3


def test_a_dropped_model_is_freed_once_its_reply_is():
    gc.disable()
    try:
        llm = LLM(FIXTURES / "llama.gguf", device="numpy")
        reply, backend = llm.generate("a", max_tokens=3, ignore_eos=True), weakref.ref(llm.executable)
        del llm
        assert len(list(reply)) == 3
        del reply
        assert backend() is None
    finally:
        gc.enable()


def test_a_huge_prompt_is_refused_without_being_tokenized(open_tiny, monkeypatch):
    llm, huge = open_tiny(context=100), "x" * 640_000
    monkeypatch.setattr(llm.tokenizer, "encode_parts", pytest.fail)
    tools = [{"type": "function", "function": {"name": "f", "description": huge}}]
    for use in (lambda: llm.generate(huge), lambda: llm.chat([user(huge)]), lambda: llm.chat([user("a")], tools=tools)):
        with pytest.raises(MobileLLMError, match=r"at least 1000\d tokens, and the context holds 100,"):
            use()


def test_the_default_context_is_modest(open_tiny):
    assert open_tiny(file={"metadata": {"llama.context_length": 1_000_000}}).context == 4096


def test_the_file_s_sampling_settings_are_the_defaults(open_tiny):
    metadata = {"general.sampling.top_k": 1, "general.sampling.temp": 5.0, "general.sampling.top_p": 7.0}
    llm = open_tiny(file={"metadata": metadata})
    greedy = tokens_of(llm.generate([1, 2], max_tokens=12, temperature=0))
    assert tokens_of(llm.generate([1, 2], max_tokens=12)) == greedy
    assert tokens_of(llm.generate([1, 2], max_tokens=12, top_k=0, seed=0)) != greedy


def test_a_seed_repeats_the_reply(open_tiny):
    llm = open_tiny()
    first, other, again = (tokens_of(llm.chat(HI, max_tokens=20, seed=seed)) for seed in (1, -1, 1))
    assert first == again != other


def test_a_token_costs_one_wait_and_the_next_is_under_way_when_it_comes(open_tiny):
    llm = open_tiny(speculate=False)
    for count, _ in enumerate(llm.generate([1, 2, 3], max_tokens=10, ignore_eos=True, seed=0), 1):
        assert (llm.calls["candidates"], llm.calls["run"]) == (count, 1 + min(count + 1, 10))
    assert set(llm.calls) == {"run", "wait", "candidates"}


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<|eot_id|>"])
def test_every_end_of_turn_stops_the_reply_unseen(marker):
    with scripted_llm(f"Done.{marker}more", control=["<|end|>", "<|eot_id|>"], user_defined=["<end_of_turn>"]) as llm:
        reply = llm.chat(HI)
        assert (reply.read(), reply.finish_reason, reply.generated_tokens) == ("Done.", "stop", 6)
        assert llm.chat(HI, ignore_eos=True, max_tokens=10).read() == "Done.more"


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "你好🙂 STOP", "stop"),
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": 4}, "你\ufffd", "length"),
        ({"stop": "TO"}, "你好🙂 S", "stop"),
        ({"stop": ["STOP!"]}, "你好🙂 STOP", "stop"),
        ({"stop": ["STOP"], "max_tokens": 13}, "你好🙂 ST", "length"),
    ],
)
def test_endings(options, text, reason):
    with scripted_llm("你好🙂 STOP") as llm:
        reply = llm.chat(HI, **options)
        assert "".join(piece.text for piece in reply) == reply.text == text
        assert reply.finish_reason == reason
        assert llm.context_used >= reply.prompt_tokens


def test_thinking_and_tool_calls_reach_the_message():
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    with scripted_llm(f"<think>Hm.</think>{call}") as llm:
        reply = llm.chat(HI, tools=[{"type": "function", "function": {"name": "add"}}])
        assert (reply.read(), reply.finish_reason, reply.message["reasoning_content"]) == ("", "tool_calls", "Hm.")
    assert json.loads(reply.message["tool_calls"][0]["function"]["arguments"]) == {"a": 1}


def test_a_reply_under_a_schema_validates(open_tiny):
    llm = open_tiny()
    properties = {"ok": {"type": "boolean"}, "pet": {"enum": ["cat", "<think>"]}}
    schema = {"type": "object", "properties": properties, "required": ["ok", "pet"], "additionalProperties": False}
    replies = [json.loads(llm.chat(HI, schema=schema, seed=seed, temperature=3).read()) for seed in range(8)]
    assert {reply["pet"] for reply in replies} == {"cat", "<think>"}
    assert all(isinstance(reply["ok"], bool) for reply in replies)


def test_prompts_at_the_edge_of_the_context(open_tiny):
    llm = open_tiny(context=64)
    reply = llm.generate([1] * 63, ignore_eos=True)
    assert (len(list(reply)), reply.finish_reason) == (1, "context")
    assert llm.logits([1] * 64).shape == (64, 301)
    for count in (64, 65):
        with pytest.raises(PromptTooLongError, match=f"{count} tokens.*holds 64") as error:
            llm.generate([1] * count)
        assert (error.value.tokens, error.value.context) == (count, 64)
    with pytest.raises(PromptTooLongError, match=r"65 tokens.*holds 64"):
        llm.logits([1] * 65)


def test_old_turns_go_whole_and_seldom():
    notices, messages, cuts = [], [{"role": "system", "content": "Be brief."}], 0
    with scripted_llm("Yes.", context=600, notify=notices.append) as llm:
        for turn in range(40):
            messages.append(user(f"Q{turn}?"))
            told, reply = len(notices), llm.chat(messages)
            assert reply.read() == "Yes."
            kept = [messages[0], *messages[1 + reply.dropped_messages :]]
            assert kept[1]["role"] == "user"
            assert llm.prompts[-1] == llm.tokenizer.decode(llm.prompt_tokens(kept))
            if turn and reply.prompt_tokens - reply.cached_tokens > 30:
                assert f"the {reply.dropped_messages} oldest messages" in notices[told]
                cuts += 1
            messages.append(reply.message)
        assert 2 <= cuts == len(notices) <= 6
        with pytest.raises(PromptTooLongError):
            llm.chat([*messages, user("?")], drop_old_turns=False)
        with pytest.raises(PromptTooLongError, match=r"has 737 tokens.*holds 600"):
            llm.chat([*messages, user("x" * 700)])
        assert llm.chat([user("a"), assistant("b")] * 20 + HI).dropped_messages > 0
        assert llm.chat([user("a"), assistant("b"), *HI]).dropped_messages == 0
        assert llm.chat([user("a"), assistant("b"), user("x" * 480)]).dropped_messages == 0
        assert llm.chat([user("a"), assistant("b"), user("x" * 581)]).dropped_messages == 2


def test_a_low_battery_ends_the_reply_with_its_sentence():
    with scripted_llm("It is 3.5 km away. Then turn left.", "and on " * 50) as llm:
        for expected in ("It is 3.5 km away.", None):
            reply = llm.chat(HI)
            next(reply)
            llm.governor.low_battery = True
            reply.read()
            assert reply.finish_reason == "battery"
            assert reply.text == expected if expected else reply.generated_tokens == 61


def test_the_governor_hears_of_every_chunk_and_token():
    paced, steps = [], []
    with scripted_llm("abc " * 20, progress=lambda label, done, total: steps.append((done, total))) as llm:
        llm.governor.pace = lambda tokens, seconds, cancel: paced.append(tokens)
        reply = llm.generate([1] * 200)
        reply.read()
    assert paced[:5] == [0] * 5
    assert sum(paced) == reply.generated_tokens - 1
    assert steps == [(64, 200), (128, 200), (200, 200)]


def test_another_thread_cancels_a_prefill():
    def cancel(*_):
        thread = threading.Thread(target=reply.cancel)
        thread.start()
        thread.join()

    with scripted_llm("Yes.", progress=cancel) as llm:
        reply = llm.generate([1] * 1000)
        assert (list(reply), reply.finish_reason, llm.context_used) == ([], "cancelled", 64)
        llm.progress = None
        again = llm.generate([1] * 1000)
        assert (again.read(), again.cached_tokens) == ("Yes.", 64)


def test_a_pause_ends_with_its_reply_and_comes_back_for_the_next():
    paused, begun = threading.Event(), []
    with scripted_llm("one", "two") as llm:
        llm.governor.pace = lambda tokens, seconds, cancel: paused.is_set() or paused.set() or cancel.wait(60)
        llm.governor.begin = begun.append
        first, second = llm.chat(HI), llm.chat([user("Next")])
        thread = threading.Thread(target=first.read)
        thread.start()
        assert paused.wait(60)
        second.start()
        first.cancel()
        assert second.read() == "two"
        thread.join()
    assert (first.text, first.finish_reason, len(begun)) == ("", "cancelled", 2)


def test_replies_and_scores_take_turns_and_close_ends_all():
    with scripted_llm("one", "two") as llm:
        first, second, unstarted = llm.chat(HI), llm.chat(HI), llm.chat(HI)
        assert next(first).text == "o"
        assert tokens_of(second) == [*b"two", IM_END]
        assert (first.read(), first.finish_reason) == ("one", "stop")
        rows = llm.score([1] * 100)
        done = len(next(rows))
        last = llm.chat(HI)
        next(last)
        assert done + sum(map(len, rows)) == 100
    assert last.finish_reason == "cancelled"
    llm.close()
    for use in (unstarted.read, llm.reset, lambda: llm.chat(HI), lambda: llm.logits([1]), lambda: llm.save_state("a")):
        with pytest.raises(MobileLLMError, match="closed"):
            use()


@pytest.mark.parametrize(
    "option",
    [
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": True},
        {"top_p": 1.5},
        {"repeat_penalty": 0},
        {"logit_bias": {301: 1}},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {5: float("inf")}},
        {"stop": [""]},
        {"stop": "x", "schema": {}},
        {"thinking_budget": -1},
        {"think": "no"},
        {"logprobs": 21},
        {"temprature": 1},
    ],
)
def test_a_bad_option_is_refused_by_name(option):
    with scripted_llm() as llm, pytest.raises(MobileLLMError, match=next(iter(option))):
        llm.chat(HI, **option)


@pytest.mark.parametrize("option", [{"device": "npu"}, {"kernels": 1}, {"context": 0}, {"kv": "q5"}, {"power": "max"}])
def test_a_bad_setting_is_refused_by_name(option):
    with pytest.raises(MobileLLMError, match=next(iter(option))):
        LLM(FIXTURES / "llama.gguf", **option)


@pytest.mark.parametrize("ids", [[], [301], [-1], [1.0], [[1]], [True], b"ab", None, np.array(3)])
def test_bad_ids_are_refused(ids):
    with scripted_llm() as llm:
        for use in (llm.generate, llm.logits):
            with pytest.raises(MobileLLMError, match="prompt"):
                use(ids)


@pytest.mark.parametrize("key", ["model", "tokens", "merges"])
def test_ids_need_no_tokenizer(open_tiny, key):
    expected = tokens_of(open_tiny().generate([1, 2], max_tokens=5, temperature=0))
    llm = open_tiny(file={"metadata": {f"tokenizer.ggml.{key}": None}})
    assert tokens_of(llm.generate([1, 2], max_tokens=5, temperature=0)) == expected
    assert llm.logits([1, 2])[-1].argmax() == expected[0]
    with pytest.raises(MobileLLMError, match=key):
        llm.chat(HI)


@pytest.mark.parametrize("template", [None, "{% broken"])
def test_plain_text_needs_no_template(template):
    with scripted_llm("fine", template=template) as llm:
        assert llm.generate("All is").read() == "fine"
        with pytest.raises(MobileLLMError, match="template"):
            llm.chat(HI)


def test_an_unknown_pre_tokenizer_is_refused_before_a_backend_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(WatchedLLM, "_loader", None)
    with pytest.raises(MobileLLMError, match="klingon"):
        WatchedLLM(write_model(tmp_path / "a.gguf", pre="klingon"))
