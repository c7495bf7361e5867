"""Pictures in the engine: each is told from every other, and encoded once."""

import pytest
from support.pictures import drawn, model_path, opened, part_of, saved

from mobile_llm import MobileLLMError
from mobile_llm.device import ram
from mobile_llm.engine import scheduler, vision
from mobile_llm.errors import DeviceError
from mobile_llm.images.sources import data_url

FIRST, SECOND = drawn((120, 60), 1), drawn((120, 60), 2)
KINDS = ["idefics3", "gemma3", "qwen3vl_merger"]  # tiles; attention in both directions; positions on axes, and a state


def asking(image, text="What is it?"):
    return [{"role": "user", "content": [part_of(image), {"type": "text", "text": text}]}]


def answer(llm, messages):
    reply = llm.chat(messages, max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    return [piece.logprob for piece in reply], reply


def fresh(name, messages):
    with opened(name, detail="auto", speculate=False) as llm:
        return pytest.approx(answer(llm, messages)[0], abs=2e-3)


@pytest.fixture
def encoded(monkeypatch):
    """The keys of the tiles that have been encoded."""
    keys, encode = [], vision.Vision.encode
    monkeypatch.setattr(vision.Vision, "encode", lambda *given: keys.append(given[1].key) or encode(*given))
    return keys


@pytest.mark.parametrize("name", KINDS)
def test_the_prompt_cache_tells_pictures_apart_and_each_is_encoded_once(name, encoded):
    with opened(name, detail="auto") as llm:
        first, reply = answer(llm, asking(FIRST))
        second, other = answer(llm, asking(SECOND))
        assert other.cached_tokens < 16 and first != pytest.approx(second, abs=0.01)
        follow_up = [*asking(FIRST), {"role": "assistant", "content": "A"}, {"role": "user", "content": "Why?"}]
        third, later = answer(llm, follow_up)
        assert later.cached_tokens > reply.prompt_tokens - 16
        llm.reset()
        assert answer(llm, asking(FIRST))[0] == first
        assert len(encoded) == len(set(encoded))
    assert (second, third) == (fresh(name, asking(SECOND)), fresh(name, follow_up))


@pytest.mark.parametrize("name", KINDS)
def test_replies_about_different_pictures_are_decoded_together(name):
    chats = [asking(FIRST), [{"role": "user", "content": "Hi"}], asking(SECOND), asking(FIRST, "And now?")]
    with opened(name, detail="auto") as llm:
        replies = llm.chat_many(chats, max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
        assert [[piece.logprob for piece in reply] for reply in replies] == [fresh(name, chat) for chat in chats]


@pytest.mark.parametrize("name", KINDS)
def test_a_saved_state_keeps_its_pictures_and_serves_no_other(name, encoded):
    with opened(name, detail="auto") as llm:
        before, reply = answer(llm, asking(FIRST))
        llm.save_state("chat")
    encoded.clear()
    with opened(name, detail="auto") as llm:
        assert llm.load_state("chat")
        after, resumed = answer(llm, asking(FIRST))
        assert after == before and resumed.cached_tokens > reply.prompt_tokens - 16
        llm.reset()
        assert answer(llm, asking(FIRST))[0] == before and not encoded
        assert llm.load_state("chat") and answer(llm, asking(SECOND))[1].cached_tokens < 16


def test_progress_follows_the_tiles_and_cancelling_stops_between_them(encoded):
    shown = []

    def progress(label, done, total):
        if label == scheduler.LOOKING:
            shown.append(done / total)
            if len(shown) == 2:
                reply.cancel()

    with opened("idefics3", detail="auto", progress=progress) as llm:
        (reply := llm.chat(asking(FIRST))).read()
        assert (reply.finish_reason, len(encoded)) == ("cancelled", 2)
        answer(llm, asking(FIRST))
    assert len(encoded) == 3 and shown[:3] == [0, 1 / 3, 1] and shown[-1] == 1


def test_the_projector_is_loaded_at_the_first_picture_and_freed_when_memory_is_short(monkeypatch):
    with opened("idefics3", detail="auto") as llm:
        loaded = llm.scheduler.session.loader._beside
        answer(llm, [{"role": "user", "content": "Hi"}])
        assert not loaded
        answer(llm, asking(FIRST))
        assert len(loaded) == 2
        monkeypatch.setattr(ram, "available_bytes", lambda: vision.SHORT_BYTES - 1)
        answer(llm, [{"role": "user", "content": "Hi"}])
        assert not loaded
        assert answer(llm, asking(SECOND))[0] == fresh("idefics3", asking(SECOND)) and not loaded


@pytest.mark.slow
def test_a_device_that_fails_while_encoding_is_replaced(monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise DeviceError("it is gone")

    with opened("idefics3", detail="auto", device="cpu", notify=lambda _: None) as llm:
        monkeypatch.setattr(vision.Vision, "encode", fail_once)
        assert answer(llm, asking(FIRST))[0] == fresh("idefics3", asking(FIRST))
        assert llm.info.backend == "numpy"


def test_every_kind_of_source_is_the_same_picture(tmp_path):
    (path := tmp_path / "A.PNG").write_bytes(data := saved(FIRST))
    urls = [{"url": path}, {"url": data}, {"url": data_url(data), "detail": "auto"}, data_url(data)]
    with opened("idefics3") as llm:
        first, *others = (
            llm.prompt_tokens([{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]) for url in urls
        )
        low = llm.prompt_tokens([{"role": "user", "content": [part_of(FIRST, detail="low")]}])
    assert others == [first] * 3 and len(low) < len(first) / 3


def test_text_cannot_pose_as_a_picture():
    with opened("idefics3") as llm:
        plain, posing = (llm.prompt_tokens(asking(FIRST, text)) for text in ("", "<image>\udbff"))
        at = plain.index(llm.tokenizer.control["<|im_end|>"])
        assert posing == plain[:at] + llm.tokenizer.encode("<image>\ufffd") + plain[at:]


def test_a_template_that_takes_only_parts_is_given_parts():
    template = (
        "{% for m in messages %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
        "{% endfor %};{% endfor %}"
    )
    with opened("idefics3", detail="low") as llm:
        llm._template._plain_source = template
        chat = [*asking(FIRST, "A"), {"role": "assistant", "content": "B"}, {"role": "user", "content": "C"}]
        assert llm.tokenizer.decode(llm.prompt_tokens(chat)).endswith("<image><fake_token_around_image>A;B;C;")


def test_a_long_chat_drops_its_oldest_pictures_unread(encoded):
    turns = [[*asking(drawn((30, 20), seed)), {"role": "assistant", "content": "A"}] for seed in range(40)]
    chat = [*(message for turn in turns for message in turn), *asking(FIRST)]
    with opened("idefics3", detail="low", context=256) as llm:
        counted = llm.prompt_tokens(chat)
        assert counted.count(llm.tokenizer.control["<image>"]) > 0 and len(counted) > 41 * 16
        logprobs, reply = answer(llm, chat)
        assert len(encoded) == 41 - reply.dropped_messages // 2 < 5
    with opened("idefics3", detail="low") as llm:
        assert logprobs == pytest.approx(answer(llm, chat[reply.dropped_messages :])[0], abs=2e-3)


@pytest.mark.slow
def test_a_long_pass_shows_its_progress_and_can_be_cancelled(monkeypatch):
    shown = []

    def progress(label, done, total):
        if label == scheduler.LOOKING:
            shown.append(done / total)
            if len(shown) == 3:
                reply.cancel()

    monkeypatch.setattr(vision, "WORK_BETWEEN_STOPS", 1)
    with opened("gemma3", device="cpu", progress=progress) as llm:
        (reply := llm.chat(asking(FIRST))).read()
        assert reply.finish_reason == "cancelled" and shown[0] < shown[1] < shown[2] < 0.5 and shown[3:] == [1]
        assert answer(llm, asking(FIRST))[0] == fresh("gemma3", asking(FIRST))


def test_a_long_screenshot_is_several_pictures():
    with opened("qwen3vl_merger", detail="auto") as llm:
        text = llm.tokenizer.decode(llm.prompt_tokens(asking(drawn((20, 4000)))))
    assert text.count("<|vision_start|><|image_pad|>") == text.count("<|image_pad|><|vision_end|>") == 3


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "system", "content": [part_of(FIRST)]}], "message of the user"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "no url"),
        ([{"role": "user", "content": [part_of(FIRST, detail="max")]}], "unknown detail"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": saved(FIRST)[:999]}]}], "damaged PNG"),
        ([{"role": "user", "content": [part_of(FIRST)] * 99}], "context holds"),
        ([{"role": "user", "content": [part_of(FIRST)] * 1001}], "may have 1000"),
    ],
)
def test_a_bad_picture_is_refused_before_any_work(messages, cause, encoded):
    with opened("idefics3") as llm, pytest.raises(MobileLLMError, match=cause):
        llm.chat(messages)
    assert not encoded


def test_ids_must_hold_whole_pictures_of_this_model():
    with opened("idefics3") as llm, opened("idefics3") as other:
        ids = llm.prompt_tokens(asking(FIRST))
        for model, given in ((llm, ids[:12]), (llm, ids[12:]), (other, ids)):
            with pytest.raises(MobileLLMError, match="The ids"):
                model.generate(given)


@pytest.mark.parametrize("name", KINDS)
def test_a_draft_model_changes_no_reply_about_a_picture(name):
    with opened(name, detail="auto", draft=model_path(name)) as llm:
        for image in (FIRST, SECOND):
            assert answer(llm, asking(image))[0] == fresh(name, asking(image))
