"""Thinking before a schema, within a budget, and not at all."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from support.scripted import scripted_llm

from mobile_llm import PromptTooLongError
from mobile_llm.engine.options import Options
from mobile_llm.engine.sampling import Sampler
from mobile_llm.runtime.executable import Candidates

HI = [{"role": "user", "content": "Hi"}]
PET = {"properties": {"pet": {"enum": ["cat", "<channel|>"]}}, "required": ["pet"], "additionalProperties": False}
FAMILIES = [
    ("<think>", "</think>", {"user_defined": ["<think>", "</think>"]}),
    ("<think>", "</think>", {}),
    ("[THINK]", "[/THINK]", {"control": ["[THINK]", "[/THINK]"]}),
    ("<|channel>thought", "<channel|>", {"control": ["<|channel>", "<channel|>"]}),
]


@pytest.fixture(scope="module", params=FAMILIES, ids=["qwen", "spelled", "mistral", "gemma"])
def family(request):
    opening, closing, vocabulary = request.param
    opened = f"{{% if messages[0].content == 'Open' and enable_thinking %}}{opening}{{% endif %}}"
    with scripted_llm(template="{{ messages[0].content }}:" + opened, **vocabulary) as llm:

        def answer(script, question="Hi", **options):
            llm.replies = [script.replace("(", opening).replace(")", closing)]
            reply = llm.chat([{"role": "user", "content": question}], max_tokens=200, seed=1, **options)
            reply.read()
            assert reply.finish_reason == "stop"
            return reply.thinking, reply.text

        yield answer


@pytest.mark.parametrize(
    ("question", "script", "thinking"),
    [
        ("Hi", '(\nNot {JSON}.\n)\n\n{"pet": "cat"} More.', "Not {JSON}."),
        ("Open", 'Hm.){"pet": "cat"}', "Hm."),
        ("Hi", '{"pet": "cat"}', ""),
        ("Hi", "(Hm.)No.", "Hm."),
        ("Hi", "(It ends its turn here.", "It ends its turn here."),
        ("Hi", "No.", ""),
        ("Hi", "(A.)(B.)", "A."),
    ],
)
def test_the_schema_holds_from_where_thinking_ends(family, question, script, thinking):
    thought, text = family(script, question, think=True, schema=PET)
    assert thought == thinking
    assert json.loads(text) in ([{"pet": "cat"}] if "cat" in script else [{"pet": "cat"}, {"pet": "<channel|>"}])


def test_an_answer_may_begin_like_a_marker_and_hold_one(family):
    assert family('["<"]', think=True, schema={"type": "array"}) == ("", '["<"]')
    assert family("(Hm.)", think=True, schema={"const": "a<channel|>b"}) == ("Hm.", '"a<channel|>b"')


def test_a_budget_closes_the_block(family):
    assert family("(0123456789)Yes", thinking_budget=4)[0] == "0123"
    assert family("(012)Yes", thinking_budget=40) == ("012", "Yes")
    assert family("(0123456789)", think=True, thinking_budget=4, schema={"const": 1}) == ("0123", "1")


@pytest.mark.parametrize("script", ["(Hm.)Yes", "\n(\nHm.)Yes"])
def test_a_model_that_is_told_not_to_think_does_not_however_its_marker_is_spelled(family, script):
    assert family(script)[0] == "Hm."
    assert family(script, think=False)[0] == ""


def test_gemma_does_not_think_in_the_middle_of_its_answer_either():
    with scripted_llm("Yes<|channel>thought Hm.<channel|>", control=["<|channel>", "<channel|>"]) as llm:
        free, told = llm.chat(HI), llm.chat(HI, think=False)
        assert (free.read(), free.thinking, told.read(), told.thinking) == ("Yes", "Hm.", "Yes", "")


@pytest.mark.parametrize(("stop", "text"), [("\n\n", "Sure."), (".\n", "Sure"), ("\n\n\n", None)])
def test_a_stop_string_in_the_white_space_before_a_call_counts(stop, text):
    with scripted_llm('<think>A</think>\n\nSure.\n\n<tool_call>{"name": "f", "arguments": {}}</tool_call>') as llm:
        reply = llm.chat(HI, tools=[{"name": "f"}], stop=stop)
        assert (reply.read(), len(reply.tool_calls), reply.stop_string) == (
            (text, 0, stop) if text else ("Sure.", 1, None)
        )


def test_a_megabyte_of_spaces_is_refused_unread():
    with scripted_llm() as llm:
        llm.tokenizer.encode_parts = llm.tokenizer.encode_prompt = None
        spaces = {"role": "user", "content": " " * 2**20}
        for ask in (lambda: llm.generate(" " * 2**20), lambda: llm.chat([spaces, *HI], drop_old_turns=False)):
            with pytest.raises(PromptTooLongError):
                ask()


def test_dynamic_temperature_follows_the_entropy():
    logits, tokens = np.log(np.float32([0.8, 0.2])), np.int32([0, 1])
    temperature = 2 * -(0.8 * math.log2(0.8) + 0.2 * math.log2(0.2))
    sampler, counts = Sampler(Options(temperature=1, dynatemp_range=1, seed=1), [0], 2), Counter()
    for _ in range(2000):
        sampler.accept(token := sampler.choose(Candidates(tokens, logits), lambda: logits))
        counts[token] += 1
    assert counts[1] / 2000 == pytest.approx(1 / (1 + 4 ** (1 / temperature)), abs=0.03)  # 0.28, and 0.2 without
