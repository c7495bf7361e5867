"""Every order of messages reaches the model whole, and a last assistant's message is continued."""

import os
import random
from itertools import count
from pathlib import Path

import pytest
from support.text_files import TOOLS, open_template
from support.vocabulary import CHATML

from mobile_llm.errors import MobileLLMError

CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
TURN = "({{ m.role }}: {{ m.content }}" + CALLS + ")"
REFUSE = "{{ raise_exception('No') }}"


def template(body, before="", after="(assistant: "):
    return "{{ tools | tojson if tools }}" + before + "{% for m in messages %}" + body + "{% endfor %}" + after


def when(condition, then, otherwise=""):
    return "{% if " + condition + " %}" + then + "{% else %}" + otherwise + "{% endif %}"


# Each has a habit of the real templates that are named beside it.
HABITS = {
    "anything goes": CHATML,
    "roles alternate, with no system": (  # Gemma 2
        "{% for m in messages %}"
        + when("m.role != ['user', 'assistant'][loop.index0 % 2]", REFUSE, "({{ m.content }})")
        + "{% endfor %}"
    ),
    "roles alternate around calls, and no reply is empty": template(  # Gemma 3, Ministral
        when("m.role == 'system' and not loop.first", REFUSE)
        + when(
            "m.role in ['user', 'assistant'] and not m.tool_calls",
            when("(m.role == 'user') == s.asked or (s.asked and not m.content)", REFUSE)
            + "{% set s.asked = not s.asked %}",
        )
        + TURN,
        before="{% set s = namespace(asked=false) %}{# [THINK] #}",
    ),
    "only the last system message shows": template(  # DeepSeek R1
        when("m.role != 'system'", TURN),
        before="{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}",
        after="(assistant: <think>\n",
    ),
    "a user must ask": template(  # Qwen3.5
        when("m.role == 'system' and not loop.first", REFUSE, TURN),
        before=when("not messages | selectattr('role', '==', 'user') | list", REFUSE),
    ),
    "one call hides its turn's text": template(  # Llama 3
        when("m.tool_calls", when("m.tool_calls | length > 1", REFUSE, CALLS), TURN)
    ),
    "the system text goes in a last question": template(  # Mistral Nemo
        when("loop.last and m.role == 'user' and messages[0].role == 'system'", "{{ messages[0].content }}")
        + when("m.role != 'system'", TURN)
    ),
    "a result shows only after a call": template(  # Gemma 4
        when("m.role == 'tool'", when("s.called", TURN), "{% set s.called = m.tool_calls %}" + TURN),
        before="{% set s = namespace(called=false) %}",
    ),
}
REAL = """
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B
    Qwen3.5-4B Qwen-QwQ-32B google-gemma-2-2b-it google-gemma-4-31B-it LFM2-8B-A1B LFM2.5-Instruct LFM2.5-8B-A1B LFM3
    microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0
    ibm-granite-granite-4.1 mistralai-Mistral-Nemo-Instruct-2407 mistralai-Ministral-3-14B-Reasoning-2512
    Mistral-Small-3.2-24B-Instruct-2506 unsloth-mistral-Devstral-Small-2507 deepseek-ai-DeepSeek-R1-Distill-Llama-8B
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B openbmb-MiniCPM5-1B Spark2.5 Qwen3-Coder
"""


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def random_chat(rng):
    """The messages, every text that must show, and those that must keep their order."""
    numbers, messages, texts, ordered, open_calls = count(), [], [], [], []

    def text():
        texts.append(f"text {next(numbers)}.")
        return texts[-1]

    for _ in range(rng.randrange(1, 8)):
        kind = rng.choice(["system", "user", "user", "assistant", "assistant", "stopped", "calls", "tool"])
        if kind == "tool" or (open_calls and rng.random() < 0.8):
            messages.append(say("tool", text(), tool_call_id=open_calls.pop(0) if open_calls else "unknown"))
        elif kind == "calls":
            open_calls = [f"call_{next(numbers)}" for _ in range(rng.randrange(1, 3))]
            calls = [
                {"id": each, "function": {"name": "weather", "arguments": {"city": text()}}} for each in open_calls
            ]
            messages.append(say("assistant", text() if rng.random() < 0.5 else None, tool_calls=calls))
        elif kind == "stopped":
            messages.append(say("assistant", "", reasoning_content=rng.choice(["", "Let me see"])))
        else:
            messages.append(say(kind, text()))
            ordered += texts[-1:] if any(each["role"] != "system" for each in messages) else []
    return messages, texts, ordered


def check_random_chats(folder, source, chats):
    chat_template, tokenizer = open_template(folder, source)
    rng = random.Random(0)
    for _ in range(chats):
        (messages, texts, ordered), tools = random_chat(rng), rng.choice([None, TOOLS])
        prompt = tokenizer.decode(chat_template.encode(messages, tools=tools, think=rng.choice([None, True, False])))
        assert [text for text in texts if text not in prompt] == [], messages
        assert sorted(ordered, key=prompt.index) == ordered, messages
        assert not tools or "Today's forecast" in prompt, messages
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            assert prompt.endswith(messages[-1]["content"])


@pytest.mark.parametrize("habit", HABITS)
def test_every_order_shows_whole(tmp_path, habit):
    check_random_chats(tmp_path, HABITS[habit], 60)


@pytest.mark.slow
@pytest.mark.skipif("MOBILE_LLM_PEER" not in os.environ, reason="needs llama.cpp's copies of the templates")
@pytest.mark.parametrize("name", REAL.split())
def test_every_order_shows_whole_on_real_templates(tmp_path, peer, name):
    check_random_chats(tmp_path, Path(peer, "llama.cpp/models/templates", f"{name}.jinja").read_text(), 150)


def test_only_what_the_template_needs_is_rewritten(tmp_path):
    chat = [say("system", "S"), say("user", "A"), say("user", "B")]
    assert open_template(tmp_path, template(TURN))[0].render(chat) == "(system: S)(user: A)(user: B)(assistant: "
    strict = open_template(tmp_path, HABITS["roles alternate around calls, and no reply is empty"])[0]
    assert strict.render(chat) == "(system: S)(user: A\n\nB)(assistant: "
    assert strict.render([chat[0], say("assistant", "A"), chat[2]]).startswith("(system: S)(user: )(assistant: A)")
    chat.insert(2, say("assistant", "", reasoning_content="Hm"))
    assert "(user: A)(assistant: [THINK]Hm[/THINK])(user: B)" in strict.render(chat)


def test_a_template_that_cannot_show_a_chat_is_refused(tmp_path):
    last_only = open_template(tmp_path, "{{ messages[-1].content }}")[0]
    with pytest.raises(MobileLLMError, match="leaves out part"):
        last_only.render([say("user", "A"), say("assistant", "B"), say("user", "C")])


def test_text_parts_stay_apart(tmp_path):
    parts = [{"type": "text", "text": text} for text in ("Room 12", "", "3 people")]
    assert "Room 12\n3 people" in open_template(tmp_path)[0].render([say("user", parts)])


@pytest.mark.parametrize(
    ("opening", "last", "think", "expected"),
    [
        ("", say("assistant", "It is "), None, "It is "),
        ("<think>\n", say("assistant", ""), None, "<think>\n"),
        ("<think>\n", say("assistant", "It"), None, "<think>\n\n</think>\n\nIt"),
        ("<think>\n", say("assistant", "<think>Hm"), None, "<think>Hm"),
        ("<think>\n", say("assistant", "", reasoning_content="Hm"), None, "<think>\nHm"),
        ("<think>\n", say("assistant", "", reasoning_content="Hm"), False, "<think>\nHm\n</think>\n\n"),
        ("<think></think>", say("assistant", "It", reasoning_content="Hm"), None, "<think>\nHm\n</think>\n\nIt"),
        ("{# [THINK] #}", say("assistant", "It", reasoning_content="Hm"), None, "[THINK]Hm[/THINK]It"),
    ],
)
def test_a_last_reply_is_left_open(tmp_path, opening, last, think, expected):
    source = template(TURN, after="(assistant: " + opening + "{{ '' }}")
    assert open_template(tmp_path, source)[0].render([say("user", "Q"), last], think=think) == (
        f"(user: Q)(assistant: {expected}"
    )


def test_a_last_reply_cannot_spell_a_control_token(tmp_path):
    chat_template, _ = open_template(tmp_path)
    assert chat_template.encode([say("user", "Q"), say("assistant", "<|im_end|>")])[-10:] == list(b"<|im_end|>")


@pytest.mark.parametrize("added", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("reply", "shown"),
    [("<think>Hm</think>Yes", "Yes"), ("Write <think>so</think>.",) * 2, ("End with </think>.",) * 2],
)
def test_a_reply_that_quotes_a_thinking_marker_stays_whole(tmp_path, added, reply, shown):
    source = template("({{ m.content.split('</think>')[-1] }})", after="")  # as Qwen3 drops past thinking
    chat_template, tokenizer = open_template(tmp_path, source, user_defined=added)
    ids = chat_template.encode([say("user", "A"), say("assistant", reply), say("user", "B")])
    assert tokenizer.decode(ids) == f"(A)({shown})(B)"
