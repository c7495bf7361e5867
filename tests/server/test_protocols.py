"""Responses, Messages and Ollama's protocol, each through its maker's client."""

import base64
import datetime
import json

import anthropic
import ollama
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.pictures import drawn, opened, saved
from support.serving import HI, KEY, serving

from mobile_llm.errors import DeviceError
from mobile_llm.images.sources import with_pictures

pytest_plugins = ["support.says"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
BUSY = f"<think>Hm, rain?</think>Looking 你.<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>"
TRIP = '<think>When?</think>{"day": "2027-03-01"} Or so.'
FUNCTION = {"name": "weather", "description": "Of a city", "parameters": CITY}
RESULTS = [{"role": "tool", "content": "Wet"}] * 2


class Trip(pydantic.BaseModel):
    day: datetime.date


def claude(served, key=KEY):
    return anthropic.Anthropic(base_url=served.url, api_key=key, max_retries=0, timeout=60)


def llama(served, key=KEY):
    return ollama.Client(served.url, headers={"Authorization": f"Bearer {key}"})


def assert_read_as_chat_completions_would(served):
    """The last prompt was of BUSY's whole round."""
    calls = [{"function": json.loads(CALL)}] * 2
    turn = {"role": "assistant", "content": "Looking 你.", "reasoning_content": "Hm, rain?", "tool_calls": calls}
    messages = [{"role": "system", "content": "Be brief."}, *HI, turn, *RESULTS]
    expected = served.llm.tokenizer.decode(served.llm.prompt_tokens(messages, tools=[FUNCTION]))
    assert served.llm.prompts[-1] == expected and expected.count("Wet") == 2


def test_responses_go_round_with_tools(says):
    served, common = says(BUSY, BUSY, "Rain."), {"model": "scripted", "instructions": "Be brief."}
    common["tools"] = [{"type": "function", **FUNCTION}]
    whole = Response.model_validate(served.request("POST", "/v1/responses", json={"input": "Hi"} | common).json())
    with served.client.responses.stream(input="Hi", **common) as stream:
        assert "".join(each.delta for each in stream if each.type == "response.output_text.delta") == "Looking 你."
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm, rain?", "Looking 你.")
        assert [(each.name, json.loads(each.arguments)) for each in calls] == [("weather", {"city": "Oslo"})] * 2
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Wet"} for each in whole.output[2:]]
    assert served.client.responses.create(input=[*HI, *whole.output, *results], **common).output_text == "Rain."
    assert_read_as_chat_completions_would(served)


def test_each_event_of_a_response_is_one_of_openais(says):
    body = {"input": "Hi", "stream": True, "tools": [{"type": "function", **FUNCTION}]}
    lines = says(BUSY).request("POST", "/v1/responses", json=body).text.splitlines()
    read = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[-1].response.output


def test_responses_think_then_keep_a_schema_or_say_that_they_were_cut(says):
    responses, common = says(TRIP).client.responses, {"model": "scripted", "input": "Hi"}
    response = responses.parse(text_format=Trip, reasoning={"effort": "high", "summary": "auto"}, **common)
    assert (response.output[0].content[0].text, response.output_parsed) == ("When?", Trip(day="2027-03-01"))
    cut = responses.create(max_output_tokens=3, store=True, **common)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(previous_response_id=cut.id, **common)


def test_messages_go_round_with_tools(says):
    served = says(BUSY, BUSY, "Rain.")
    messages, tool = claude(served).messages, {"name": "weather", "description": "Of a city", "input_schema": CITY}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    common = {"model": "scripted", "system": system, "tools": [tool]}
    whole = messages.create(messages=HI, max_tokens=999, **common)
    with messages.stream(messages=HI, max_tokens=999, **common) as stream:
        assert "".join(stream.text_stream) == "Looking 你."
        streamed = stream.get_final_message()
    tokens = messages.count_tokens(messages=HI, **common).input_tokens
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm, rain?", "Looking 你.", "tool_use")
        assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Oslo"})] * 2
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == tokens
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Wet"} for each in whole.content[2:]]
    chat = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    assert messages.create(messages=chat, max_tokens=99, **common).content[0].text == "Rain."
    assert_read_as_chat_completions_would(served)


def test_messages_think_then_keep_a_schema_and_say_why_they_stop(says):
    messages = claude(says(TRIP, f"<think>0123456789</think>{CALL}", "abc")).messages
    common = {"model": "claude-any", "messages": HI, "max_tokens": 200}
    parsed = messages.parse(output_format=Trip, thinking={"type": "adaptive"}, **common)
    assert (parsed.content[0].thinking, parsed.parsed_output) == ("When?", Trip(day="2027-03-01"))
    tools = [{"name": "weather", "input_schema": CITY | {"properties": {"city": {"const": "Rome"}}}}]
    thinking = {"type": "enabled", "budget_tokens": 3}
    thought, call = messages.create(tools=tools, tool_choice={"type": "any"}, thinking=thinking, **common).content
    assert (thought.thinking, call.input) == ("012", {"city": "Rome"})
    stopped = messages.create(stop_sequences=["x", "c"], **common)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("ab", "stop_sequence", "c")
    assert messages.create(**common | {"max_tokens": 1}).stop_reason == "max_tokens"


def test_ollama_goes_round_with_tools(says):
    served = says(BUSY, BUSY, "Rain.")
    chat, common = (
        llama(served).chat,
        {"model": "scripted:latest", "tools": [{"type": "function", "function": FUNCTION}]},
    )
    asked = [{"role": "system", "content": "Be brief."}, *HI]
    whole, parts = chat(messages=asked, **common), list(chat(messages=asked, stream=True, **common))
    for lines in ([whole], parts):
        assert "".join(each.message.thinking or "" for each in lines) == "Hm, rain?"
        assert "".join(each.message.content for each in lines) == "Looking 你."
        calls = [call.function for each in lines for call in each.message.tool_calls or ()]
        assert [(each.name, each.arguments) for each in calls] == [("weather", {"city": "Oslo"})] * 2
        assert [each.done for each in lines] == [False] * (len(lines) - 1) + [True]
    assert chat(messages=[*asked, whole.message, *RESULTS], **common).message.content == "Rain."
    assert all(text in served.llm.prompts[-1] for text in ("Be brief.", "Of a city", "Looking 你.", "Oslo", "Wet"))


def test_ollama_generates(says):
    served = says(TRIP, list(b"abc"))
    client = llama(served)
    trip = client.generate("scripted", "Hi", system="Be brief.", format=Trip.model_json_schema(), think="high")
    assert (trip.thinking, trip.response) == ("When?", '{"day": "2027-03-01"}') and "Be brief." in served.llm.prompts[0]
    raw = client.generate("scripted", "Hi", raw=True, options={"num_predict": 2, "num_ctx": 8192}, logprobs=True)
    assert (raw.response, raw.done_reason, raw.eval_count, served.llm.prompts[1]) == ("ab", "length", 2, "Hi")
    assert [each.token for each in raw.logprobs] == ["a", "b"]
    assert client.generate("scripted").done_reason == "load"


def test_errors_come_in_each_protocols_shape(says):
    def fail(prompt):
        raise DeviceError("The GPU is lost.")

    served = says(fail)
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude(served, "wrong").messages.create(model="scripted", messages=HI, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(ollama.ResponseError, match=r"^mirostat can only be 0"):
        llama(served).chat("scripted", HI, options={"mirostat": 2})
    with pytest.raises(ollama.ResponseError, match=r"^The device failed: The GPU is lost"):
        list(llama(served).chat("scripted", HI, stream=True))
    with pytest.raises(anthropic.APIError, match="GPU is lost"):
        list(claude(served).messages.create(model="scripted", messages=HI, max_tokens=9, stream=True))
    *_, last = served.client.responses.create(model="scripted", input="Hi", stream=True)
    assert last.type == "response.failed" and "GPU is lost" in last.response.error.message


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]}),
        ("/v1/responses", {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]}),
        ("/v1/messages", {"messages": HI, "tools": [{"name": "f", "input_schema": {}}], "system": "A"}),
        ("/api/chat", {"messages": [{"role": "user", "content": "Hi", "images": []}], "think": True, "format": ""}),
    ],
)
def test_nonsense_anywhere_in_a_body_is_the_clients_error(says, path, body):
    def spoilt(value):
        yield [[7]]
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for each in spoilt(value[key]):
                copy = value.copy()
                copy[key] = each
                yield copy

    served = says("")
    assert served.request("POST", path, json=body).status_code == 200
    assert {served.request("POST", path, json=each).status_code for each in spoilt(body)} == {400}


def test_every_protocol_shows_the_model_the_same_picture():
    picture = saved(drawn((90, 60), 1), "JPEG")
    data = base64.b64encode(picture).decode()
    with serving(opened("gemma3"), temperature=0, max_tokens=6) as served:
        ask = lambda content: [{"role": "user", "content": content}]  # noqa: E731
        expected = served.llm.chat(ask(with_pictures("Why?", [picture])), temperature=0, max_tokens=6)
        expected.read()
        parts = [{"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}"}]
        first = served.client.responses.create(
            model="local", input=ask([*parts, {"type": "input_text", "text": "Why?"}])
        )
        blocks = [{"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}]
        second = claude(served).messages.create(
            model="local", messages=ask([*blocks, {"type": "text", "text": "Why?"}]), max_tokens=6
        )
        third = llama(served).generate("local", "Why?", images=[picture])
    assert [first.output_text, "".join(each.text for each in second.content), third.response] == [expected.text] * 3
    assert first.usage.input_tokens == third.prompt_eval_count == expected.prompt_tokens
