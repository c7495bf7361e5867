"""What a chat template can express, found by trying it, and how the rest is said in words that it does take."""

import hashlib
import json
from functools import cached_property
from typing import Any

from mobile_llm.text.messages import Message, Tool
from mobile_llm.text.sandbox import Refused, SandboxedTemplate
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import HERMES, ID_LENGTH, JSON_LIST, PYTHONIC

_PROBE = "zqprobe"
_USER = {"role": "user", "content": "Hi"}
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, write its name and arguments as JSON between tags:\n"
    '<tool_call>\n{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}\n</tool_call>'
)


class Dialect:
    """Many templates silently skip a role or a field that they do not know, so `render` rewords those."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._template = SandboxedTemplate(source)
        self._added = tokenizer.control | tokenizer.user_defined
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._variables = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}

    def render(self, messages: list[Message], tools: list[Tool], think: bool | None, generation_prompt: bool) -> str:
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._with_history(messages)
        if tools and not self._takes_tools:
            messages = self._with_tools(messages, tools)
            tools = []
        if any(message["role"] == "system" for message in messages[1:]) and not self._takes_late_system:
            late = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[1:]]
            messages = _joined_turns([messages[0], *late])
        if messages[0]["role"] == "system" and (not self._takes_system or self._forgets_system(messages)):
            messages = _joined_turns([{**messages[0], "role": "user"}, *messages[1:]])
        switches = {} if think is None else {"enable_thinking": think, "thinking": think}  # the second is Granite's
        return self._render(messages, tools, add_generation_prompt=generation_prompt, **switches)

    def _render(self, messages: list[Message], tools: list[Tool], **variables: Any) -> str:
        if tools and "xml_tools" in self.source:  # SmolLM3
            variables["xml_tools"] = tools
        return self._template.render(
            messages=messages, tools=tools or None, documents=None, **self._variables, **variables
        )

    def _shows(self, messages: list[Message], tool: str = "") -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
        tools = [{"type": "function", "function": {"name": tool, "description": "F", "parameters": parameters}}]
        try:
            return _PROBE in self._render(messages, tools if tool else [], add_generation_prompt=True)
        except Refused:
            return not tool and self._shows(messages, "f")  # a template for tool use may need some

    def _shows_history(self, arguments: list[str], result: str, system: str = "") -> bool:
        calls = [
            {"id": f"{index:09}", "type": "function", "function": {"name": "f", "arguments": {"a": value}}}
            for index, value in enumerate(arguments)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "name": "f", "content": result} for call in calls]
        messages: list[Message] = [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        return self._shows([{"role": "system", "content": system}, *messages] if system else messages, "f")

    def _forgets_system(self, messages: list[Message]) -> bool:
        """Mistral Nemo prints the system text only inside a last message that is the user's."""
        return messages[-1]["role"] == "tool" and not self._shows_history(["A"], "R", system=_PROBE)

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows([{"role": "system", "content": _PROBE}, _USER])

    @cached_property
    def _takes_late_system(self) -> bool:
        return self._shows([_USER, {"role": "assistant", "content": "A"}, {"role": "system", "content": _PROBE}, _USER])

    @cached_property
    def _takes_tools(self) -> bool:
        return self._shows([_USER], _PROBE)

    @cached_property
    def _takes_tools_in_system(self) -> bool:  # Phi-4-mini
        return self._shows([{"role": "system", "content": "S", "tools": _PROBE}, _USER])

    @cached_property
    def _takes_calls(self) -> bool:
        return self._shows_history([_PROBE], "R")

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        return self._shows_history(["A", _PROBE], "R")

    @cached_property
    def _takes_results(self) -> bool:
        # Phi-4-mini prints any role as <|role|>, and <|tool|> is what opens its list of tools.
        return self._shows_history(["A"], _PROBE) and not self._takes_tools_in_system

    def _with_tools(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        has_system = messages[0]["role"] == "system"
        system = dict(messages[0]) if has_system else {"role": "system", "content": ""}
        if self._takes_tools_in_system:
            system["tools"] = _json([tool["function"] for tool in tools])
        else:
            instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
            system["content"] = _paragraphs(system["content"], instructions)
        return [system, *messages[has_system:]]

    def _with_history(self, messages: list[Message]) -> list[Message]:
        if f"!= {ID_LENGTH}" in self.source:  # Mistral
            messages = [_with_short_ids(message) for message in messages]
        if not self._takes_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        elif not self._takes_parallel_calls:
            messages = _one_call_a_turn(messages)
        if not self._takes_results:
            messages = _joined_turns([_with_result_as_text(message) for message in messages])
        return messages

    def _with_calls_as_text(self, message: Message) -> Message:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if not calls:
            return message
        if PYTHONIC.opening in self._added:
            text = f"{PYTHONIC.opening}[{', '.join(map(_python_call, calls))}]{PYTHONIC.closing}"
        elif JSON_LIST.opening in self._added:
            text = JSON_LIST.opening + _json(calls) + JSON_LIST.closing * (JSON_LIST.closing in self._added)
        else:
            text = "\n".join(f"{HERMES.opening}\n{_json(call)}\n{HERMES.closing}" for call in calls)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": _paragraphs(message["content"], text)}


def _python_call(call: dict[str, Any]) -> str:
    arguments = (
        f"{key}={_json(value) if isinstance(value, str) else value}" for key, value in call["arguments"].items()
    )
    return f"{call['name']}({', '.join(arguments)})"


def _with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        digest = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        return call_id if len(call_id) == ID_LENGTH else digest[:ID_LENGTH]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call.get("id", ""))} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For Llama 3: each call becomes a turn, just before its result."""
    turns: list[Message] = []
    waiting: dict[Any, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            turns += waiting.values()
            waiting = {}
        elif waiting:
            call_id = message.get("tool_call_id")
            turns.append(waiting.pop(call_id if call_id in waiting else next(iter(waiting))))
        if "tool_calls" not in message:
            turns.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            turn = {**message, "content": "" if index else message["content"], "tool_calls": [call]}
            waiting[index if call.get("id") in waiting else call.get("id")] = turn
    return [*turns, *waiting.values()]


def _joined_turns(messages: list[Message]) -> list[Message]:
    """Joins neighbouring user turns, since the templates that need rewording also want roles to alternate."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] == runs[-1][0]["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [{**run[0], "content": _paragraphs(*(message["content"] for message in run))} for run in runs]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
