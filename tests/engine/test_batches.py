"""Many replies at once: each is what it would be alone, whatever the room in the cache."""

import asyncio
import gc
import os

import numpy as np
import pytest
from support.scripted import scripted_llm
from watched_llm import KINDS, always_draft, assert_as_if_cold, tiny_opener, user

from mobile_llm import DeviceError, MobileLLMError
from mobile_llm.device import ram
from mobile_llm.engine.generation import AHEAD
from mobile_llm.models import ARCHITECTURES

open_tiny = pytest.fixture(tiny_opener)

# The kernels, for their bits. tests/kernels/test_on_phones.py runs these tests as phones too.
DEVICE = os.environ.get("MOBILE_LLM_TEST_DEVICE", "cpu")
SYSTEM = {"role": "system", "content": "You answer in a few letters, whatever you are asked. " * 2}
CHATS = [[SYSTEM, user(f"Question {'x' * (7 * index % 23)}{index}?")] for index in range(18)]
CHATS += [CHATS[0], [user("No system message.")]]
OPTIONS = {"seed": 3, "temperature": 1.5, "logprobs": 0, "ignore_eos": True}
LETTERS = {"seed": 1, "max_tokens": 12, "logit_bias": dict.fromkeys(b"bcdfg", 100)}  # its text encodes back


def exact(reply):
    return [(piece.token, piece.logprob) for piece in reply]


def alone(llm, chats, **options):
    replies = []
    for chat in chats:
        llm.reset()
        replies.append(exact(llm.chat(chat, **OPTIONS, **options)))
    llm.reset()
    return replies


@pytest.fixture
def drafting(monkeypatch):
    """Wrong guesses, and with few tokens to choose from some right ones, at every step that has room."""
    always_draft(monkeypatch, lambda reply: [98, 98, 99][: len(reply.tokens) % 4])
    return {"logit_bias": {98: 9, 99: 8}}


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[pytest.mark.slow] * (name not in KINDS)) for name in ARCHITECTURES]
)
def test_a_reply_has_the_same_bits_alone_and_in_company(open_tiny, architecture, drafting):
    llm = open_tiny(architecture, device=DEVICE, speculate=False)
    expected = alone(llm, CHATS, max_tokens=12, **drafting)
    for llm.speculate in (False, True):
        llm.calls.clear()
        assert [exact(reply) for reply in llm.chat_many(CHATS, max_tokens=12, **OPTIONS, **drafting)] == expected
        assert llm.calls["candidates"] < len(CHATS) * 12 / 4


@pytest.mark.parametrize("architecture", KINDS)
def test_with_room_for_one_context_replies_wait_or_are_read_again(open_tiny, architecture, drafting, monkeypatch):
    llm, chats = open_tiny(architecture, device=DEVICE, context=256), [[user(f"Q{'x' * 9 * n}")] for n in range(5)]
    monkeypatch.setattr(ram, "available_bytes", lambda: 0)
    expected = alone(llm, chats, max_tokens=110, **drafting)
    assert [exact(reply) for reply in llm.chat_many(chats, max_tokens=110, **OPTIONS, **drafting)] == expected
    assert llm.scheduler.session.cache.extra_bytes == 0


@pytest.mark.parametrize("architecture", KINDS)
def test_an_abandoned_reply_stops_gives_its_pages_up_and_can_still_be_read(open_tiny, architecture, monkeypatch):
    llm = open_tiny(architecture, device=DEVICE, context=256, speculate=False)
    monkeypatch.setattr(ram, "available_bytes", lambda: 0)
    chats = [[user("One" * 30)], [user("Two")]]
    expected = alone(llm, chats)
    left = llm.chat(chats[0], **OPTIONS)
    first = next(left)
    assert exact(llm.chat(chats[1], **OPTIONS)) == expected[1]
    assert len(llm.scheduler.generations[0].ready) == AHEAD + 1  # with the step that was under way
    assert [(first.token, first.logprob), *exact(left)] == expected[0]


@pytest.mark.parametrize("earlier_tokens", [1, 9])
def test_a_prompt_that_extends_another_does_not_take_its_decoded_token(open_tiny, earlier_tokens):
    llm, prompt = open_tiny(), [*range(120)]
    llm.generate(prompt[:100], max_tokens=earlier_tokens, **OPTIONS).read()
    reply = llm.generate(prompt, max_tokens=1, **OPTIONS)
    reply.read()
    assert reply.cached_tokens == 99


def test_a_reply_that_nobody_holds_ends():
    with scripted_llm("x" * 500, "y" * 50) as llm:
        next(llm.chat([user("One")]))
        gc.collect()
        llm.executable.submissions.clear()
        assert llm.chat([user("Two")]).read() == "y" * 50
        assert not llm.scheduler.generations
        assert sum(llm.executable.submissions) < 80


@pytest.mark.parametrize("architecture", KINDS)
def test_two_chats_that_take_turns_read_nothing_twice_and_share_their_system_message(open_tiny, architecture):
    llm, chats = open_tiny(architecture, speculate=False), [[SYSTEM], [SYSTEM]]
    system = len(llm.tokenizer.encode(SYSTEM["content"]))
    held = [0, system]
    for turn in range(3):
        for index, chat in enumerate(chats):
            chat.append(user(f"{index} asks, turn {turn}"))
            reply = llm.chat(chat, **LETTERS)
            reply.read()
            assert reply.cached_tokens >= held[index]
            held[index] = reply.prompt_tokens + reply.generated_tokens - 1
            chat.append(reply.message)
    session = llm.scheduler.session
    first, second = (entry.state for entry in sorted(session.prompts.entries, key=lambda e: len(e.tokens))[-2:])
    assert session.cache.nbytes([first, second]) < session.cache.nbytes([first]) + session.cache.nbytes([second])


@pytest.mark.parametrize("architecture", KINDS)
def test_a_short_turn_goes_through_decode_steps_and_can_be_asked_again(open_tiny, architecture):
    """The chunk is 24 tokens, so a longer submission than 16 is prefill."""
    llm, cold = open_tiny(architecture, speculate=False), open_tiny(architecture)
    llm.executable.short_turn = 64
    chat = [user("A first turn.")]
    for question, steps in (("Short, though of three steps.", True), ("Longer. " * 9, False)):
        first = llm.chat(chat, **LETTERS)
        first.read()
        assert max(llm.submissions) > 16 or len(chat) > 1
        chat += [first.message, user(question)]
        llm.submissions.clear()
        reply = llm.chat(chat, **LETTERS, logprobs=3)
        prompt = reply._generation.tokens[:]
        assert_as_if_cold(reply, prompt, cold)
        assert (max(llm.submissions) == 16) == steps
        again = llm.chat(chat, **LETTERS)
        assert (again.read(), again.cached_tokens > reply.cached_tokens + 16) == (reply.text, True)


def test_a_prompt_that_takes_up_no_reply_is_prefilled_however_short(open_tiny):
    llm = open_tiny(speculate=False)
    llm.executable.short_turn = 64
    for length in (30, 60):
        llm.submissions.clear()
        llm.generate([*range(length)], max_tokens=1).read()
        assert llm.submissions[0] == 24


@pytest.mark.parametrize("architecture", KINDS)
def test_prompts_that_come_together_read_their_common_start_once(open_tiny, architecture):
    llm = open_tiny(architecture, speculate=False)
    replies = llm.chat_many(CHATS[:8], **LETTERS)
    for reply in replies:
        reply.read()
    assert all(reply.cached_tokens > len(llm.tokenizer.encode(SYSTEM["content"])) for reply in replies[1:])


def test_replies_on_several_threads_all_finish(open_tiny):
    llm = open_tiny(device=DEVICE)
    expected = alone(llm, CHATS[:6], max_tokens=60)

    async def read_all():
        replies = [llm.chat(chat, max_tokens=60, **OPTIONS) for chat in CHATS[:6]]
        scoring = asyncio.to_thread(llm.logits, list(range(200)))
        return await asyncio.gather(scoring, *(asyncio.to_thread(exact, reply) for reply in replies))

    logits, *replies = asyncio.run(read_all())
    assert replies == expected
    np.testing.assert_array_equal(logits, llm.logits(list(range(200))))


def test_a_long_prompt_does_not_hold_a_reply_up():
    with scripted_llm("a" * 100, "b", speculate=False) as llm:
        talking = llm.chat([user("Talk")])
        next(talking)
        reading = llm.generate([1] * 1280).start()
        for _ in range(10):
            next(talking)
        assert llm.executable.submissions.count(64) in range(9, 12)
        assert reading.read() == "b"


def test_wait_any_gives_the_replies_as_they_end():
    with scripted_llm("a" * 30, "b" * 3, "c" * 15) as llm:
        replies, ended = llm.chat_many([[user("1")], [user("2")], [user("3")]]), []
        while replies:
            for reply in llm.wait_any(replies):
                if next(reply, None) is None:
                    replies.remove(reply)
                    ended.append(reply.text[0])
        assert ended == ["b", "c", "a"]
        with scripted_llm() as other, pytest.raises(MobileLLMError, match="this model's replies"):
            other.wait_any([llm.chat([user("1")])])
        with pytest.raises(MobileLLMError, match="list of chats"):
            llm.chat_many([user("1")])


def test_one_reply_s_error_or_stop_is_its_own():
    with scripted_llm("one two three") as llm:
        chat = [user("Count")]
        broken = llm.chat(chat, logit_bias=dict.fromkeys(range(llm.vocabulary), -np.inf)).start()
        stopped, whole = llm.chat(chat, stop=" two").start(), llm.chat(chat).start()
        assert (whole.read(), stopped.read(), stopped.finish_reason) == ("one two three", "one", "stop")
        with pytest.raises(MobileLLMError, match="No token is allowed"):
            broken.read()
        assert broken.finish_reason == "error"


def test_a_lost_device_changes_no_reply_of_a_batch(open_tiny):
    llm, options = open_tiny("lfm2"), {"max_tokens": 6, "seed": 2}
    expected = [reply.read() for reply in llm.chat_many(CHATS[-3:], **options)]
    for count in range(0, llm.calls.total(), 4):
        llm.reset()
        llm.fail_at(count, DeviceError("lost"))
        assert [reply.read() for reply in llm.chat_many(CHATS[-3:], **options)] == expected


def test_a_callback_that_uses_the_model_is_refused_by_name():
    with scripted_llm("a", progress=lambda *_: llm.reset()) as llm, pytest.raises(MobileLLMError, match="callback"):
        llm.generate([1] * 200).read()
