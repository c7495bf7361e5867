import json
import random

import pytest
from support.text_files import TOOLS, open_template
from support.vocabulary import IM_END, IM_START

from mobile_llm.text.stream import ReplyStream

CONTROL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|tool_call|>", "<|/tool_call|>"]
CONTROL += ["<|tool_call_start|>", "<|tool_call_end|>", "<|channel>", "<channel|>", '<|"|>']
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LIMA = '{"name": "weather", "arguments": {"city": "Lima", "days": 2}}'
BOTH = [{"city": "Oslo"}, {"city": "Lima", "days": 2}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return open_template(tmp_path_factory.mktemp("stream"), control=CONTROL)[1]


class Chunks:
    """A tokenizer whose tokens are the given pieces of one reply."""

    add_space_prefix = False

    def __init__(self, pieces, real):
        self.piece, self.decode, self.control = pieces.__getitem__, real.decode, {}


def collect(stream, ids):
    deltas = [*map(stream.push, ids), stream.finish()]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    arguments = [json.loads(call.arguments) for call in calls]
    return "".join(delta.text for delta in deltas), "".join(delta.thinking for delta in deltas), arguments


@pytest.fixture
def read(tokenizer):
    """(text, thinking, each call's arguments), which must not depend on where tokens begin and end."""

    def read(reply, prompt="", **options):
        options["chat_prompt"] = None if prompt is None else tokenizer.encode(prompt, special=True)
        result = collect(ReplyStream(tokenizer, **options), tokenizer.encode(reply, special=True))
        data, rng = reply.encode(), random.Random(0)
        for count in (0, 1, 3, 10, 30):
            cuts = [0, *sorted(rng.choices(range(len(data) + 1), k=count)), len(data)]
            pieces = [data[cuts[at] : cuts[at + 1]] for at in range(count + 1)]
            assert collect(ReplyStream(Chunks(pieces, tokenizer), **options), range(count + 1)) == result, pieces
        return result

    return read


def test_a_character_is_never_split(tokenizer):
    stream = ReplyStream(tokenizer)
    texts = [stream.push(byte).text for byte in "你好🙂é".encode()]
    assert texts == ["", "", "你", "", "", "好", "", "", "", "🙂", "", "é"]


def test_broken_bytes_are_replaced_and_control_tokens_hidden(tokenizer):
    assert collect(ReplyStream(tokenizer), [*b"a\xffb", IM_START, *"你".encode()[:2]])[0] == "a\ufffdb\ufffd"


def test_text_is_held_only_while_it_may_begin_a_stop_string(tokenizer):
    stream = ReplyStream(tokenizer, stop=["END"], chat_prompt=[])
    assert [stream.push(byte).text for byte in b"a ENxEEN"] == ["a", " ", "", "", "ENx", "", "E", ""]
    assert not stream.stopped
    assert stream.push(ord("D")).text == ""
    assert stream.stopped
    assert stream.finish().text == ""


def test_the_last_token_releases_what_was_held(tokenizer):
    assert ReplyStream(tokenizer, stop=["ab"]).push(ord("a"), last=True).text == "a"


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [("a你好b", ["好"], "a你"), ("aaab!", ["aab"], "a"), ("one EN", ["END"], "one EN"), ("x\n\ny", ["", "\n\n"], "x")],
)
def test_stop_strings(read, reply, stop, expected):
    assert read(reply, stop=stop)[0] == read(reply, stop=stop, tools=TOOLS)[0] == expected


@pytest.mark.parametrize(
    ("prompt", "reply", "text", "thinking"),
    [
        ("", "<think>\nHm,\n\nso.\n</think>\n\nYes.\n", "Yes.\n", "Hm,\n\nso."),
        ("", "\n<think></think>Yes. No.", "Yes. No.", ""),
        ("assistant\n<think>\n", "Hm.</think>\nYes.", "Yes.", "Hm."),
        ("<think>\n\n</think>\n\n", "Yes.", "Yes.", ""),
        ("", "[THINK]Hm.[/THINK]Yes.", "Yes.", "Hm."),
        ("", "<|channel>thought\nHm.\n<channel|>Yes.", "Yes.", "Hm."),
        ("<|channel>thought\n", "Hm.<channel|>Yes.", "Yes.", "Hm."),
        ("", "<think>Cut at </thi", "", "Cut at </thi"),
        ("", "Write <think>so</think>.", "Write <think>so</think>.", ""),
        ("", "<channel|>Yes.", "Yes.", ""),
        ("", "Yes.<channel|> No.<channel|>", "Yes. No.", ""),
        ("", "<|channel>thought\nHm.<channel|><channel|>Yes.", "Yes.", "Hm."),
        ("", "Yes. <|channel>thought\nHm.<channel|>No.", "Yes. No.", "Hm."),
        ("<think>\n\n</think>\n\n", "</think>\n\nYes.", "Yes.", ""),
        ("", "  <thin", "  <thin", ""),
        ("", " \n", " \n", ""),
        (None, "<think>a</think>b", "<think>a</think>b", ""),
    ],
)
def test_thinking(read, prompt, reply, text, thinking):
    assert read(reply, prompt) == (text, thinking, [])


def test_stop_strings_and_calls_do_not_apply_to_thinking(read):
    thinking = f"END <tool_call>{OSLO}</tool_call>"
    assert read(f"<think>{thinking}</think>Yes END", stop=["END"], tools=TOOLS) == ("Yes ", thinking, [])


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [
        ("a<|im_start|>b", "<|im_start|>", ("a", "", [])),
        ("a<|im_start|>b\n<|im_start|>user c", "\n<|im_start|>user", ("ab", "", [])),
        ("<think>Hm.</think>Yes.", "</think>", ("", "Hm.", [])),
        (f"Wait.<tool_call>{OSLO}</tool_call>", "<tool_call>", ("Wait.", "", [])),
        (f"<tool_call>{OSLO}</tool_call><tool_call>{LIMA}", "</tool_call>", ("", "", BOTH[:1])),
    ],
)
def test_a_stop_string_may_spell_a_marker_or_a_control_token(tokenizer, reply, stop, expected):
    stream = ReplyStream(tokenizer, [stop], chat_prompt=[], tools=TOOLS)
    assert collect(stream, tokenizer.encode(reply, special=True)) == expected
    assert stream.stopped


def xml(**parameters):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


def gemma(body):
    return f"<|tool_call>call:weather{body}<tool_call|>".replace("'", '<|"|>')


@pytest.mark.parametrize(
    "reply",
    [
        f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{LIMA}\n</tool_call>\n",
        f"<tool_call>{OSLO}</tool_call><tool_call>{LIMA}",
        xml(city="Oslo") + "\n" + xml(city="Lima", days=2),
        f"<|python_tag|>{OSLO}; {LIMA}".replace("arguments", "parameters"),
        f" {OSLO}; {LIMA}",
        f"[{OSLO}, {LIMA}]",
        json.dumps([{"type": "function", **json.loads(OSLO)}, json.loads(LIMA)], indent=2),
        f"[TOOL_CALLS][{OSLO}, {LIMA}]",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Lima", "days": 2}',
        "<|tool_call_start|>[weather(city='Oslo'), weather(city=\"Lima\", days=2)]<|tool_call_end|>",
        gemma("{city:'Oslo'}") + gemma("{city:'Lima',days:2}"),
        f"<|tool_call|>[{OSLO}, {LIMA}]",
        f"{OSLO}; {LIMA}".replace('"name"', '"type": "function", "function"').replace("arguments", "parameters"),
        f'{{"function": {OSLO}}}\n{{"type": "function", "function": {LIMA}}}',
        '<function=weather>{"city": "Oslo"}</function><function=weather>{"city": "Lima", "days": "2"}</function>',
        f"<|tool_call_start|>[{OSLO}, {LIMA}]<|tool_call_end|>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
        + '<function name="weather"><param name="city"><![CDATA[Lima]]></param><param name="days">2</param></function>',
        f"<|tool_call|>[{OSLO}, {LIMA}]<|/tool_call|>",
    ],
)
def test_two_calls_in_each_format(read, reply):
    assert read(reply, tools=TOOLS) == ("", "", BOTH)
    assert read(f"<think>Hm.</think>\n\n{reply}", tools=TOOLS) == ("", "Hm.", BOTH)


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        (xml(city="42", days=42, exact="True", tags='["a"]'), {"city": "42", "days": 42, "exact": True, "tags": ["a"]}),
        (xml(city=" a\n\n</parameter>, </tool_call>b"), {"city": " a\n\n</parameter>, </tool_call>b"}),
        (xml(), {}),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "</tool_call>\n"}}</tool_call>',
            {"city": "</tool_call>\n"},
        ),
        ('<tool_call>{"name": "weather", "arguments": "{\\"days\\": 1}"}</tool_call>', {"days": 1}),
        (
            gemma("{a: {b: [1.5, true, null, 'x:{\"\n']}, 'c d': ''}"),
            {"a": {"b": [1.5, True, None, 'x:{"\n']}, "c d": ""},
        ),
        ("<|tool_call_start|>[weather(a=[-1, true], b='\\d\n')]<|tool_call_end|>", {"a": [-1, True], "b": "\\d\n"}),
    ],
)
def test_arguments_keep_their_values(read, reply, arguments):
    assert read(reply, tools=TOOLS) == ("", "", [arguments])


def test_text_around_a_call(read):
    assert read(f"Wait.\n\n<tool_call>{OSLO}</tool_call>\nDone.", tools=TOOLS) == ("Wait.\nDone.", "", BOTH[:1])


@pytest.mark.parametrize(
    "reply",
    [
        "See\n<tool_call>\nnot json\n</tool_call> and more\n",
        f"<tool_call>{OSLO[:-4]}",
        f"<tool_call>{OSLO} and words</tool_call>",
        f"<tool_call>{OSLO.replace('weather', 'other')}</tool_call>",
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": ["weather"]}</tool_call>',
        "<tool_call>" + "[" * 3000 + "</tool_call>",
        '<tool_call>"' + "</tool_call>" * 40,
        "<tool_call></tool_call>",
        xml(city="Oslo")[:50],
        xml(city="Oslo").replace("</parameter>", "") + xml(city="Lima"),
        gemma("{city:'Oslo}"),
        "[TOOL_CALLS]one[TOOL_CALLS]two",
        "<|tool_call_start|>[weather(city=open('x'))]<|tool_call_end|>",
        ' {"name": "weather", "temperature": 3}\n',
        '{"name": "weather"}',
        "[1] A note <tool_",
    ],
    ids=lambda reply: reply[:50],
)
def test_a_malformed_call_is_text_and_nothing_is_lost(read, reply):
    assert read(reply, tools=TOOLS) == (reply, "", [])


@pytest.mark.parametrize("start", ['{"city', '[{"name": "Ada', '{\n  "type": "c', "{a"])
def test_json_that_is_no_call_is_not_held_back(tokenizer, start):
    stream = ReplyStream(tokenizer, chat_prompt=[], tools=TOOLS)
    assert "".join(stream.push(token).text for token in tokenizer.encode(start)) == start


def test_calls_are_text_when_no_tools_were_offered(read):
    assert read(f"<tool_call>{OSLO}</tool_call>") == (f"<tool_call>{OSLO}</tool_call>", "", [])


def test_any_mixture_of_markup_is_read_alike_however_it_is_cut(read):
    atoms = [*CONTROL, "<think>", "</think>", "<tool_call>", "</tool_call>", OSLO, "weather", "{}", '"', " ", "\n", "é"]
    rng = random.Random(0)
    for _ in range(300):
        read("".join(rng.choices(atoms, k=rng.randrange(8))), tools=TOOLS, stop=["éé"])


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("<think>\n", "Hm.\n" + xml(city="Oslo") + "\n" + xml(city="Lima", days=2)),
        ("", "<|channel>thought\nHm." + gemma("{city:'Oslo'}") + gemma("{city:'Lima',days:2}")),
        ("", f"[THINK]Hm.[TOOL_CALLS][{OSLO}, {LIMA}]"),
    ],
)
def test_calls_in_thinking_that_is_never_closed_are_made(read, prompt, reply):
    assert read(reply, prompt, tools=TOOLS) == ("", "Hm.", BOTH)


@pytest.mark.parametrize(("last", "calls"), [(IM_END, 1), (ord("t"), 0)])
def test_a_call_in_thinking_that_a_limit_cuts_later_is_not_made(tokenizer, last, calls):
    stream = ReplyStream(tokenizer, chat_prompt=[], tools=TOOLS)
    for token in tokenizer.encode(f"<think>Maybe <tool_call>{OSLO}</tool_call>, bu"):
        stream.push(token)
    assert len(stream.push(last, last=True).tool_calls) == calls


def test_names_need_not_be_pythons(read):
    reply = '<|tool_call_start|>[get-weather(city="Oslo"), 2.mail(from="a", reply-to=\'b\', in=(1,))]<|tool_call_end|>'
    expected = [{"city": "Oslo"}, {"from": "a", "reply-to": "b", "in": [1]}]
    assert read(reply, tools=[{"name": "get-weather"}, {"name": "2.mail"}]) == ("", "", expected)


@pytest.mark.parametrize(
    ("schema", "spellings", "expected"),
    [
        ({"$ref": "#/$defs/level"}, ["2", '"2"'], "2"),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/level"}]}, {"type": "null"}]}, ["2"], "2"),
        ({"anyOf": [{"$ref": "#/$defs/level"}, {"type": "null"}]}, ["null", "None"], None),
        ({"type": "string"}, ["1.50"], "1.50"),
        ({"type": "string"}, ["007"], "007"),
        ({"const": "true"}, ["true"], "true"),
        ({"enum": [1, "a"]}, ["1"], 1),
        ({"type": "integer"}, ["7", "7.0", "007"], 7),
        ({"type": "number"}, ["0.5", ".5"], 0.5),
        ({"type": "boolean"}, ["true", "True", "TRUE"], True),
        ({"type": "array", "items": {"$ref": "#/$defs/level"}}, ["[2]", "['2']", "2"], ["2"]),
        ({"type": "object", "properties": {"n": {"type": "integer"}}}, ["{'n': '3'}"], {"n": 3}),
        ({"type": "integer"}, ["many"], "many"),
        ({"$ref": "#/properties/a"}, ["word"], "word"),
    ],
)
def test_values_take_the_schemas_type_however_they_are_spelt(read, schema, spellings, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"level": {"type": "string", "enum": ["1", "2"]}}}
    for value in spellings:
        for reply in (
            xml(a=value),
            f"<|tool_call>call:weather{{a:{value}}}<tool_call|>",
            f"<|tool_call_start|>[weather(a={value})]<|tool_call_end|>",
            f'<tool_call>{{"name": "weather", "arguments": {{"a": {value}}}}}</tool_call>',
            json.dumps({"name": "weather", "parameters": {"a": value}}),
        ):
            arguments = read(reply, tools=[{"name": "weather", "parameters": parameters}])[2]
            assert json.dumps(arguments) == json.dumps([{"a": expected}]), reply


@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("It is", " cold. END", (" cold. ", "", [])),
        ("END is ", "near", ("near", "", [])),
        ("[", "1, 2]", ("1, 2]", "", [])),
        ("a <", " b", (" b", "", [])),
        ("Write", " <think>so</think>", (" <think>so</think>", "", [])),
        ("<think>\nHm, ", "so.</think>Yes.", ("Yes.", "so.", [])),
        ("<think>\nHm\n</think>\n\nIt", " is.", (" is.", "", [])),
        (f"Wait. <tool_call>{OSLO[:-5]}", f"{OSLO[-5:]}</tool_call>", ("", "", BOTH[:1])),
        (OSLO[:12], OSLO[12:], ("", "", BOTH[:1])),
        ("<tool_call>", "no call", ("no call", "", [])),
    ],
)
def test_a_prefill_sets_the_state_and_is_not_repeated(read, prefill, reply, expected):
    assert read(reply, prefill, prefill=prefill, tools=TOOLS, stop=["END"]) == expected
