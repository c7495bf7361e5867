"""The official client against the real server and a real model."""

import json
from typing import Literal

import pydantic
import pytest
from conftest import TEST_CACHE
from jsonschema import validate
from support.serving import serving

from mobile_llm import LLM

pytestmark = pytest.mark.slow

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WORD = {"type": "string", "maxLength": 16}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {
    "a person": record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    "three colours": {"type": "array", "items": WORD, "minItems": 3, "maxItems": 3},
    "a mood": record(mood={"enum": ["glad", "sad", "très calme", "🙂"]}, sure={"type": "boolean"}),
    "a probability": record(p={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "a place": record(at=record(lat={"type": "number", "minimum": -90, "maximum": 90}), note={"type": "null"}),
    "a pet": {"anyOf": [record(kind={"const": "dog"}, tricks={"type": "integer"}), record(kind={"const": "cat"})]},
    "a greeting in Chinese": {"type": "string", "minLength": 2, "maxLength": 6},
    "a book": {"type": "object", "properties": {"title": WORD, "year": {"type": ["integer", "null"]}}},
    "a pair": {"type": "array", "prefixItems": [WORD, {"type": "number"}], "minItems": 2, "items": False},
    "a route": {
        **record(start={"$ref": "#/$defs/stop"}, end={"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "null"}]}),
        "$defs": {"stop": record(town=WORD)},
    },
}


@pytest.fixture(scope="module")
def served():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(TEST_CACHE / "data"))
        patch.setenv("XDG_CACHE_HOME", str(TEST_CACHE))
        with serving(LLM("smollm2-135m", device="cpu", context=1024, power="fast")) as served:
            yield served


def test_plain_and_streamed_agree_and_the_prompt_is_read_once(served):
    whole = served.chat(CAPITAL, temperature=0, max_tokens=12).choices[0].message.content
    *chunks, last = served.chat(
        CAPITAL, temperature=0, max_tokens=12, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in whole
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert last.usage.prompt_tokens_details.cached_tokens >= last.usage.prompt_tokens - 1


@pytest.mark.filterwarnings("ignore:deprecated")
def test_plain_completion(served):
    completion = served.client.completions.create(model="smollm2-135m", prompt="1, 2, 3, 4,", temperature=0, stop="7")
    assert completion.choices[0].text == " 5, 6, "


def test_parse_with_a_nested_schema(served):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        size: Literal["small", "large"]

    class Answer(pydantic.BaseModel):
        capital: City
        others: list[City] = pydantic.Field(max_length=1)

    parse = served.client.chat.completions.parse
    completion = parse(model="smollm2-135m", messages=CAPITAL, response_format=Answer, temperature=0)
    assert "Paris" in completion.choices[0].message.parsed.capital.name


def test_a_required_call(served):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": record(city=WORD), "strict": True}}]
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    [call] = served.chat(messages, tools=tools, tool_choice="required", temperature=0).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


@pytest.mark.parametrize("subject", SCHEMAS)
def test_ten_seeded_replies_validate(served, subject):
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[subject]}}
    messages, replies = [{"role": "user", "content": f"Invent {subject}, as JSON."}], set()
    for seed in range(10):
        choice = served.chat(messages, response_format=form, seed=seed, temperature=1).choices[0]
        assert choice.finish_reason == "stop"
        validate(json.loads(choice.message.content), SCHEMAS[subject])
        replies.add(choice.message.content)
    assert len(replies) > 1
