"""OpenAI's API, through its official client, over a scripted model."""

import json
import math

import openai
import pydantic
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from support.scripted import scripted_llm
from support.serving import HI, scripted, serving

from mobile_llm.errors import DeviceError

pytest_plugins = ["support.says"]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

WEATHER = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls)


def calls_of(completion):
    calls = completion.choices[0].message.tool_calls or []
    return [(each.function.name, json.loads(each.function.arguments)) for each in calls]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_a_whole_reply_and_its_usage(says):
    served = says("Hello 你好🙂")
    served.post()
    completion = ChatCompletion.model_validate(served.post().json())
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("Hello 你好🙂", "stop")
    prompt, generated = len(served.llm.prompt_tokens(HI)), len(served.llm.tokenizer.encode("Hello 你好🙂")) + 1
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, generated, prompt + generated)
    assert usage.prompt_tokens_details.cached_tokens >= prompt - 1


def test_a_stream_has_one_id_then_usage_then_done(says):
    response = says("<think>Hm.</think>A\n\n你🙂").post(stream=True, stream_options={"include_usage": True})
    *events, done, rest = response.content.decode().split("\n\n")
    assert (response.headers["content-type"], done, rest) == ("text/event-stream", "data: [DONE]", "")
    *chunks, last = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == "A\n\n你🙂"
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert {chunk.id for chunk in chunks} == {last.id}
    assert last.choices == []
    assert last.usage.completion_tokens > 5


@pytest.mark.parametrize(
    ("parameters", "content", "reason"),
    [
        ({"stop": "cd"}, "ab", "stop"),
        ({"stop": ["x", "e"]}, "abcd", "stop"),
        ({"max_tokens": 2}, "ab", "length"),
        ({"max_completion_tokens": 3, "max_tokens": 5}, "abc", "length"),
        ({"max_tokens": 3, "logit_bias": {str(ord("z")): 100}}, "zzz", "length"),
        ({"n": 1, "store": False, "user": "me", "stop": None, "tools": [], "tool_choice": "none"}, "abcdef", "stop"),
        ({"stop": "", "max_tokens": -1, "extra_body": {"repetition_penalty": 1.0}}, "abcdef", "stop"),
        ({"stop": ["", "c"], "service_tier": "auto", "extra_body": {"top_k": -1, "repeat_last_n": -1}}, "ab", "stop"),
        ({"max_completion_tokens": -1, "extra_body": {"n_predict": 4}}, "abcd", "length"),
    ],
)
def test_parameters_take_effect(says, parameters, content, reason):
    choice = says(list(b"abcdef")).chat(**parameters).choices[0]
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_sampling_matches_the_python_api(says):
    served = says("")
    options = {"temperature": 50, "top_p": 0.9, "presence_penalty": 2, "frequency_penalty": -2, "max_tokens": 30}
    extra = {"top_k": 12, "min_p": 0.01, "repeat_penalty": 1.3}
    texts = [served.chat(seed=seed, extra_body=extra, **options).choices[0].message.content for seed in (1, 2)]
    assert texts == [served.llm.chat(HI, seed=seed, **options, **extra).read() for seed in (1, 2)]
    assert texts[0] != texts[1]


NOISY = {"temperature": 1000, "max_tokens": 12, "logit_bias": dict.fromkeys(map(str, b"abcdefgh"), 100)}


def test_a_seed_of_minus_one_is_random(says):
    served = says("")
    assert len({served.chat(seed=-1, **NOISY).choices[0].message.content for _ in range(3)}) > 1


@pytest.mark.parametrize("seed, seeds", [(7, [7, 8, 9]), (-2, [-2, -3, -4])])
def test_each_of_n_choices_is_the_reply_of_its_own_seed(says, seed, seeds):
    served, options = says(""), NOISY | {"extra_body": {"ignore_eos": True}}
    alone = [served.chat(seed=each, **options).choices[0].message.content for each in seeds]
    whole = served.chat(seed=seed, n=3, **options)
    assert [(each.index, each.message.content) for each in whole.choices] == list(enumerate(alone))
    assert len(set(alone)) == 3 and whole.usage.completion_tokens == 36
    parts = [chunk.choices[0] for chunk in served.chat(seed=seed, n=3, stream=True, **options)]
    for index, text in enumerate(alone):
        own = [part for part in parts if part.index == index]
        assert "".join(part.delta.content or "" for part in own) == text and own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]


def test_the_servers_defaults_give_way_to_the_request():
    def text(**body):
        return served.post(**body).json()["choices"][0]["message"]["content"]

    def plain(**body):
        return served.request("POST", "/v1/completions", json={"prompt": "Hi"} | body).json()["choices"][0]["text"]

    letters = "abcdefghijklmnopqrstuvwxyz"
    defaults = {"max_tokens": 20, "stop": ("e",), "system": "Be brief.", "think": True}
    with serving(scripted_llm(list(letters.encode())), **defaults) as served:
        assert [text(), text(stop=""), text(stop=[], max_tokens=-1)] == ["abcd", letters[:20], letters]
        assert [plain(), plain(stop=""), plain(stop="", max_tokens=-1)] == ["abcd", letters[:20], letters]
        assert text(response_format=json_schema({"const": "e"})) == '"e"'
        text(messages=[{"role": "developer", "content": "Own."}, *HI])
        assert ["Be brief." in prompt for prompt in served.llm.prompts] == [True] * 3 + [False] * 3 + [True, False]


def test_content_parts_and_a_tool_result_reach_the_prompt(says):
    served = says(tagged(call("time")), "Noon.")
    asked = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "When?"}]},
    ]
    message = served.chat(asked, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "12:00"}
    assert served.chat([*asked, message, result], tools=TOOLS).choices[0].message.content == "Noon."
    assert all(text in served.llm.prompts[1] for text in ("Be brief.", "When?", "12:00"))


def test_thinking_is_switched():
    template = "{{ messages[0].content }}{% if enable_thinking is defined %} {{ enable_thinking }}{% endif %}"
    with scripted("", template=template) as served:
        served.chat()
        served.chat(reasoning_effort="none")
        served.chat(reasoning_effort="medium")
        served.post(chat_template_kwargs={"enable_thinking": False})
        for effort in ("minimal", "low", "high"):
            served.chat(reasoning_effort=effort)
        served.post(enable_thinking=True)
        assert served.llm.prompts == ["Hi", "Hi False", "Hi True", "Hi False", "Hi False", *["Hi True"] * 3]


def test_logprobs_spell_the_reply(says):
    served = says(list("aé".encode()))
    whole = served.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    chunks = served.chat(logprobs=True, top_logprobs=2, stream=True)
    assert [entry for chunk in chunks if (own := chunk.choices[0].logprobs) for entry in own.content] == whole
    assert bytes(byte for entry in whole for byte in entry.bytes) == "aé".encode()
    assert [(math.exp(entry.logprob), entry.top_logprobs[1].logprob) for entry in whole] == [
        pytest.approx((1, -40))
    ] * 3


@pytest.mark.parametrize("prompt", ["Hi", ["Hi"], list(b"Hi"), [list(b"Hi")]])
def test_plain_completion(says, prompt):
    served = says(list(b"abcdefghijklmnopqrstuvwxyz"))
    completion = Completion.model_validate(served.request("POST", "/v1/completions", json={"prompt": prompt}).json())
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("abcdefghijklmnop", "length")
    assert served.llm.prompts == ["Hi"]


def test_plain_completion_streams_logprobs(says):
    served = says(list(b"abc"))
    chunks = list(served.client.completions.create(model=served.llm.name, prompt="Hi", stream=True, logprobs=2))
    scored = [chunk.choices[0].logprobs for chunk in chunks[:-1]]
    assert [(each.tokens, each.text_offset, len(each.top_logprobs[0])) for each in scored] == [
        ([letter], [offset], 2) for offset, letter in enumerate("abc")
    ]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_models(shared):
    assert [model.id for model in shared.client.models.list()] == ["scripted"]
    assert shared.client.models.retrieve("scripted").id == "scripted"
    for other in ("smollm2-360m", "gpt-oss-20b", "olmo"):
        with pytest.raises(openai.NotFoundError, match="runs 'scripted'"):
            shared.client.chat.completions.create(model=other, messages=HI)


@pytest.mark.parametrize("name", ["gpt-3.5-turbo", "gpt-4o", "o3-mini", "default", "local-model", "claude-opus-4"])
def test_a_name_that_apps_hard_code_is_answered_under_the_true_one(says, name):
    completion = says("Hello.").client.chat.completions.create(model=name, messages=HI)
    assert (completion.model, completion.choices[0].message.content) == ("scripted", "Hello.")


def test_the_stream_helper_gets_two_calls_with_their_indexes(says):
    served = says(tagged(call("weather", city="Zürich"), call("time")))
    with served.client.chat.completions.stream(model="scripted", messages=HI, tools=TOOLS) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        completion = stream.get_final_completion()
    assert [each.index for chunk in chunks for each in chunk.choices[0].delta.tool_calls or []] == [0, 1]
    assert calls_of(completion) == [("weather", {"city": "Zürich"}), ("time", {})]
    assert len({chunk.id for chunk in chunks}) == 1
    assert completion.choices[0].finish_reason == "tool_calls"


def test_one_call_at_most(says):
    completion = says(tagged(call("time"), call("time"))).chat(tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(completion), completion.choices[0].finish_reason) == ([("time", {})], "tool_calls")


def test_tool_choice_none_offers_nothing(says):
    served = says(tagged(call("time")))
    assert calls_of(served.chat(tools=TOOLS, tool_choice="none")) == []
    assert "weather" not in served.llm.prompts[0]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"time"}),
    ],
)
def test_a_model_that_would_rather_talk_is_made_to_call(says, choice, names):
    completion = says("No, thanks.").chat(tools=TOOLS, tool_choice=choice, seed=1)
    [(name, arguments)] = calls_of(completion)
    assert name in names
    assert list(arguments) == {"weather": ["city"], "time": []}[name]
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (None, "tool_calls")


def test_a_forced_call_goes_on_from_the_assistants_last_message(says):
    begun = {"role": "assistant", "content": '{"name": "weather", "arguments": {"city": "Os'}
    completion = says('lo"}}').chat([*HI, begun], tools=TOOLS, tool_choice="required")
    assert calls_of(completion) == [("weather", {"city": "Oslo"})]


def test_a_forced_call_that_is_cut_short_is_not_delivered(says):
    choice = says(call("time")).chat(tools=TOOLS, tool_choice="required", max_tokens=3).choices[0]
    assert (choice.message.tool_calls, choice.message.content, choice.finish_reason) == (None, "", "length")


def test_strict_calls_pass_if_valid_and_are_written_again_if_not(says):
    good, bad = call("weather", city="Oslo"), call("weather", town=3)
    served = says(tagged(good))
    assert calls_of(served.chat(tools=STRICT)) == [("weather", {"city": "Oslo"})]
    assert len(served.llm.prompts) == 1
    served = says(tagged(good, bad), f"[{good}, {call('weather', city='Rome')}]")
    assert calls_of(served.chat(tools=STRICT)) == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]


def test_max_tokens_bounds_a_call_that_is_written_again(says):
    served = says(bad := tagged(call("weather", town=3)), call("weather", city="Rome"))
    limit = len(served.llm.tokenizer.encode(bad, special=True)) + 4
    completion = served.chat(tools=STRICT, max_tokens=limit)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (limit, "length")


def test_tools_and_a_format_give_either(says):
    form = json_schema({"properties": {"name": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "string"}}})
    served = says(call("time"), '{"name": "time"}')
    assert calls_of(served.chat(tools=TOOLS, response_format=form)) == [("time", {})]
    assert served.chat(tools=TOOLS, response_format=form).choices[0].message.content == '{"name": "time"}'


def test_parse_with_a_nested_schema(says):
    class Pet(pydantic.BaseModel):
        name: str
        age: int | None = pydantic.Field(ge=0, le=30)

    class Home(pydantic.BaseModel):
        pets: list[Pet]

    served = says('{"pets": [{"name": "<think>Rex", "age": 3}]} Anything else?')
    completion = served.client.chat.completions.parse(model="scripted", messages=HI, response_format=Home)
    assert completion.choices[0].message.parsed == Home(pets=[Pet(name="<think>Rex", age=3)])


@pytest.mark.parametrize("rest", ["", '",'])
def test_a_model_that_is_done_with_a_string_does_not_run_on(rest):
    with scripted(user_defined=['",']) as served:
        served.llm.replies = ['{"city": "Oslo' + rest]
        content = served.chat(response_format=json_schema(WEATHER), seed=1).choices[0].message.content
    assert json.loads(content) == {"city": "Oslo"}


def test_bias_holds_against_the_closing_of_a_string():
    form = json_schema({"type": "string", "maxLength": 3})
    with scripted('"') as served:  # its end of turn would close the string, were it still the likeliest token
        content = served.chat(response_format=form, logit_bias={str(ord("z")): 60}, temperature=0)
    assert content.choices[0].message.content == '"zzz"'


def test_json_object(says):
    content = says('{"a": [1]} Done.').chat(response_format={"type": "json_object"}).choices[0].message.content
    assert content == '{"a": [1]}'


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 17}, "n cannot be 17"),
        ({"best_of": 2}, "best_of can only be 1"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
        ({"think": True, "reasoning_effort": "none"}, "disagree"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop": "a" * 1001}, "stop"),
        ({"top_a": 0.5}, "top_a can only be 0"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}, "stream": True}, "logit_bias"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"stream_options": {"other": True}}, "stream_options.other"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "function_call"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": json_schema({"contains": {}})}, "'contains'"),
        ({"response_format": json_schema(json.loads('{"items":' * 99 + "{}" + "}" * 99))}, "64 levels"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tools": TOOLS * 2}, "repeats"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"contains": {}}}]}, "'contains'"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    ],
)
def test_refusals_name_the_parameter(shared, body, named):
    response = shared.post(**body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "parameters"),
    [
        ("/v1/chat/completions", {"messages": HI}, chat_create_params.CompletionCreateParamsStreaming),
        ("/v1/completions", {"prompt": "Hi"}, completion_create_params.CompletionCreateParamsStreaming),
    ],
)
def test_no_parameter_of_the_client_is_ignored(says, path, body, parameters):
    served, labels = says(""), {"user", "safety_identifier", "prompt_cache_key", "metadata"}
    for name in parameters.__annotations__.keys() - labels:
        for nonsense in ([[{}], "?"], {"?": [None]}):
            assert served.request("POST", path, json=body | {name: nonsense}).status_code == 400, name


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_with_both_numbers(stream):
    with scripted("abc", context=64) as served:
        complete = served.client.completions.create
        assert complete(model="scripted", prompt=[65] * 63).choices[0].finish_reason == "length"
        for count in (64, 65):
            with pytest.raises(openai.BadRequestError, match=rf"{count} tokens.*64") as caught:
                complete(model="scripted", prompt=[65] * count, stream=stream)
            assert caught.value.code == "context_length_exceeded"
        long_chat = [{"role": "user", "content": "7" * 80}, {"role": "assistant", "content": "Yes"}, *HI]
        with pytest.raises(openai.BadRequestError, match="holds 64"):
            served.chat(long_chat, stream=stream)
        assert served.post(messages=long_chat, drop_old_turns=True).json()["dropped_messages"] == 2


@pytest.mark.parametrize("error", [DeviceError("The GPU is lost."), KeyError("a secret prompt")])
def test_a_failure_reaches_the_client_and_the_server_goes_on(says, error, caplog):
    def fail(prompt):
        raise error

    served = says(fail, fail, "Fine.")
    with pytest.raises(openai.InternalServerError):
        served.chat()
    with pytest.raises(openai.APIError, match=r"GPU is lost|KeyError"):
        list(served.chat(stream=True))
    assert served.chat().choices[0].message.content == "Fine."
    assert "secret" not in caplog.text
