"""A last assistant's message is continued, through each interface."""

import json
from pathlib import Path

import pytest
from support.commands import command  # noqa: F401
from support.scripted import scripted_llm
from support.serving import serving
from support.text_files import TOOLS

from mobile_llm.errors import MobileLLMError

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def begun(text, **more):
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text, **more}]


def test_text_and_thinking():
    with scripted_llm(" cold.", ", so.</think>Yes.") as llm:
        assert llm.chat(begun("It is")).read() == " cold."
        reply = llm.chat(begun("", reasoning_content="Hm"))
        assert (reply.read(), reply.thinking) == ("Yes.", ", so.")
        assert [prompt.partition("assistant\n")[2] for prompt in llm.prompts] == ["It is", "<think>\nHm"]


def test_under_a_schema():
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    with scripted_llm("12}") as llm:
        assert llm.chat(begun('{"a": '), schema=schema).read() == "12}"
        with pytest.raises(MobileLLMError, match="no such start"):
            llm.chat(begun("Sure"), schema=schema)


def test_a_line_of_a_batch(command):  # noqa: F811
    Path("in.jsonl").write_text(json.dumps({"messages": begun("It is")}))
    assert command("run", "model.gguf", "--batch", "in.jsonl", "--output", "out.jsonl").status == 0
    assert command.llm.prompts[0].endswith("assistant\nIt is")


@pytest.mark.parametrize(("start", "end", "choice"), [("<tool_call>", "</tool_call>", "auto"), ("", "", "required")])
def test_a_call_through_the_server(start, end, choice):
    with serving(scripted_llm(CALL[20:] + end)) as served:
        [call] = served.chat(begun(start + CALL[:20]), tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


def test_a_forced_call_keeps_its_formats_or_is_refused():
    def forced(served, day):
        tool = {"name": "book", "parameters": {"properties": {"day": day}, "required": ["day"]}}
        return served.chat(tools=[{"type": "function", "function": tool}], tool_choice="required", temperature=0)

    with serving(scripted_llm('{"name": "book", "arguments": {"day": "2025-02-30"}}')) as served:
        [call] = forced(served, {"type": "string", "format": "date"}).choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["day"] in [f"2025-02-{day:02}" for day in range(1, 29)]
        with pytest.raises(Exception, match="'contains' is not supported"):
            forced(served, {"contains": {}})
