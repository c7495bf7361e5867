"""The forms in which models write tool calls."""

import json
import re
import secrets
import string
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mobile_llm.text.arguments import GEMMA_QUOTE, Reader, Unquoted, typed

Tools = Mapping[str, Mapping[str, Any]]  # a function's name: its declaration
Calls = Iterator[tuple[Any, Any]]  # (name, arguments)

ID_LENGTH = 9  # Mistral's templates accept no other
_NAME = re.compile(r"\s*([^\s()\[\]{}<>]+)")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class ToolCall:
    index: int  # its place among the calls of one reply
    id: str
    name: str
    arguments: str  # a JSON object

    def to_openai(self) -> dict[str, Any]:
        """An entry for the "tool_calls" of an assistant's message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str  # "" if the calls run to the end of the reply
    parse: Callable[[Reader], Calls]

    def read(self, body: str, tools: Tools, first_index: int) -> list[ToolCall]:
        """The calls between the markers. None, unless all are well formed and name a tool that was offered."""
        calls: list[ToolCall] = []
        reader = Reader(body.strip())
        try:
            for name, arguments in self.parse(reader):
                if name not in tools:
                    return []
                parameters = tools[name].get("parameters")
                arguments = typed(arguments, {"type": "object", "allOf": [parameters]}, parameters)
                if not isinstance(arguments, dict):
                    return []
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # an escape may have spelled half a character
                call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
                calls.append(ToolCall(first_index + len(calls), call_id, str(name), text))
        except (ValueError, TypeError, RecursionError):
            return []
        return calls if reader.at_end() else []


def _json_call(call: Any, needs_arguments: bool) -> tuple[Any, Any]:
    """Llama 3 may write "parameters" for "arguments" and "function" for "name", or put both inside "function"."""
    if not isinstance(call, dict):
        raise ValueError("not a call")
    function = call.pop("function", {})
    call |= function if isinstance(function, dict) else {"name": function}
    arguments = [call.pop(key) for key in _ARGUMENT_KEYS if key in call]
    if call.keys() - {"name", "id", "type"} or len(arguments) > 1 or (needs_arguments and not arguments):
        raise ValueError("not a call")
    return call.get("name"), next(filter(None, arguments), {})


def _json_calls(reader: Reader, needs_arguments: bool = False) -> Calls:
    """{"name": ..., "arguments": {...}}, a list of such, or several with semicolons between."""
    while not reader.at_end():
        value = reader.value()
        reader.match(re.compile(r"[\s;,]*"))
        for call in value if isinstance(value, list) else [value]:
            yield _json_call(call, needs_arguments)


def _bare_calls(reader: Reader) -> Calls:
    """With no marker, an object that has only a name may well be an answer."""
    return _json_calls(reader, needs_arguments=True)


def _tagged_calls(reader: Reader) -> Calls:
    """What stands in <tool_call>: JSON, <function> elements, or NAME<arg_key>KEY</arg_key><arg_value>VALUE..."""
    if reader.comes("{", "["):
        yield from _json_calls(reader)
    elif reader.comes("<function="):
        while reader.take("<function="):
            yield from _function_element(reader)
            reader.match(re.compile(r"\s*</function>"))
    else:
        name, arguments = reader.match(_NAME)[1], {}
        while reader.take("<arg_key>"):
            key = reader.match(re.compile(r"([^<]*)</arg_key>\s*<arg_value>"))[1]
            arguments[key] = Unquoted(reader.until(re.compile("</arg_value>")))
        yield name, arguments


def _function_element(reader: Reader) -> Calls:
    """After <function=: NAME>, then Qwen3.5's <parameter=KEY>VALUE</parameter> elements or Llama 3.1's JSON."""
    tag_end = re.compile(r"([^>\n]+)>\n?")
    name = reader.match(tag_end)[1]
    arguments = reader.members("}") if reader.take("{") else {}
    while reader.take("<parameter="):
        key = reader.match(tag_end)[1]
        value = reader.until(re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>|$))"))
        if "\n<parameter=" in value:
            raise ValueError("a parameter was not closed before the next")
        arguments[key] = Unquoted(value)
    yield name, arguments


def _minicpm_calls(reader: Reader) -> Calls:
    """After <function name=": NAME">, then <param name="KEY">VALUE</param> elements. A value may be in CDATA."""
    tag_end = re.compile(r'([^"]+)">')
    name, arguments = reader.match(tag_end)[1], {}
    while reader.take('<param name="'):
        key = reader.match(tag_end)[1]
        is_cdata = reader.match(re.compile(r"(<!\[CDATA\[)?"))[1]
        arguments[key] = Unquoted(reader.until(re.compile(r"\]\]></param>" if is_cdata else "</param>")))
    yield name, arguments


def _mistral_calls(reader: Reader) -> Calls:
    """A JSON list, or NAME[ARGS]{...} with an optional [CALL_ID]."""
    if reader.comes("{", "["):
        yield from _json_calls(reader)
    else:
        yield reader.match(re.compile(r"([^\[{\s]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"))[1], reader.value()


def _python_calls(reader: Reader) -> Calls:
    """LFM2's [name(key=value), ...], where names need not be Python's. It writes JSON when its prompt asks for that."""
    in_list = reader.take("[")
    for _ in reader.entries("]") if in_list else [None]:
        if reader.comes("{"):
            yield _json_call(reader.value(), needs_arguments=False)
        else:
            name = reader.match(_NAME)[1]
            reader.match(re.compile(r"\s*\("))
            yield name, reader.members(")")


def _gemma_calls(reader: Reader) -> Calls:
    """call:NAME{key:value}: JSON with bare keys, and with a token in place of quotes and escapes."""
    yield reader.match(re.compile(r"call:([^{\s]+)"))[1], reader.value()


HERMES = CallFormat("<tool_call>", "</tool_call>", _tagged_calls)  # Qwen, SmolLM3, Granite 4
PYTHONIC = CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _python_calls)  # LFM2
JSON_LIST = CallFormat("<|tool_call|>", "<|/tool_call|>", _json_calls)  # Phi-4-mini; Granite 3 leaves it open
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", _mistral_calls)
FORMATS = {
    form.opening: form
    for form in (
        HERMES,
        PYTHONIC,
        JSON_LIST,
        MISTRAL,
        CallFormat("<function=", "</function>", _function_element),
        CallFormat('<function name="', "</function>", _minicpm_calls),
        CallFormat("<|tool_call>", "<tool_call|>", _gemma_calls),
        CallFormat("<|python_tag|>", "", _json_calls),  # Llama 3
    )
}
# Llama 3.2 and Phi-4-mini also answer with the JSON alone.
BARE = CallFormat("", "", _bare_calls)
_INNER_MARKERS = (GEMMA_QUOTE, "[ARGS]", "[CALL_ID]", "<param></param>", "<arg_key></arg_key><arg_value></arg_value>")
CALL_MARKERS = (*FORMATS, *(form.closing for form in FORMATS.values()), *_INNER_MARKERS)


def bare_openings(tools: Tools) -> list[str]:
    """How a call with no marker can begin, less any white space. Other JSON is an answer, and is not held back."""
    starts = ['"arguments":', '"parameters":', '"type":"function"', '"id":', '"function":{']
    starts += [f'"{key}":"{name}"' for key in ("name", "function") for name in tools]
    return ["".join(f"{bracket}{start}".split()) for bracket in ("{", "[{") for start in starts] if tools else []
