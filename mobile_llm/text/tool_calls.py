"""The forms in which models write tool calls."""

import ast
import json
import re
import secrets
import string
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Tools = Mapping[str, Mapping[str, Any]]  # a function's name: its declaration
Calls = Iterator[tuple[str, Any]]  # (name, arguments)

ID_LENGTH = 9  # Mistral's templates accept no other
_JSON = json.JSONDecoder(strict=False)  # models write real newlines inside strings
_PYTHON_STRING = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*+\1?""", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


@dataclass(frozen=True)
class ToolCall:
    index: int  # its place among the calls of one reply
    id: str
    name: str
    arguments: str  # a JSON object

    def to_openai(self) -> dict[str, Any]:
        """An entry for the "tool_calls" of an assistant's message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Unfinished(Exception):
    """The text ends inside a string, so what looked like the closing marker belongs to an argument."""


@dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str  # "" if the calls run to the end of the reply
    parse: Callable[[str, Tools], Calls]

    def read(self, body: str, tools: Tools, first_index: int) -> list[ToolCall]:
        """The calls between the markers. None, unless all are well formed and name a tool that was offered."""
        calls: list[ToolCall] = []
        try:
            for name, arguments in self.parse(body.strip(), tools):
                if name not in tools or not isinstance(arguments, dict):
                    return []
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text.encode()  # an escape may have spelled half a character
                call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
                calls.append(ToolCall(first_index + len(calls), call_id, name, text))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:  # the last two: deep nesting
            if str(error).lower().startswith("unterminated"):
                raise Unfinished from error
            return []
        return calls


def _json_calls(body: str, tools: Tools) -> Calls:
    """{"name": ..., "arguments": {...}}, a list of such, or several with semicolons between."""
    at, gap = 0, re.compile(r"[\s;,]*")
    while at < len(body):
        value, at = _JSON.raw_decode(body, at)
        at = _expect(gap, body, at).end()
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "id", "type"}:
                raise ValueError("not a call")
            arguments = call.get("arguments", call.get("parameters", {}))
            yield call.get("name", ""), _JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _bare_calls(body: str, tools: Tools) -> Calls:
    """With no marker, an object that has only a name may well be an answer."""
    if '"arguments"' in body or '"parameters"' in body:
        yield from _json_calls(body, tools)


def _tagged_calls(body: str, tools: Tools) -> Calls:
    """Hermes's JSON, or Qwen3.5's <function=NAME><parameter=KEY>VALUE</parameter></function>."""
    if not body.startswith("<function="):
        yield from _json_calls(body, tools)
        return
    function, parameter = re.compile(r"\s*<function=([^>\n]+)>"), re.compile(r"\s*<parameter=([^>\n]+)>\n?")
    value_end, function_end = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>|$))"), r"\s*</function>"
    at = 0
    while at < len(body):
        header = _expect(function, body, at)
        name, at, arguments = header[1], header.end(), {}
        while key := parameter.match(body, at):
            if not (end := value_end.search(body, key.end())):
                raise ValueError("unterminated parameter")
            value = body[key.end() : end.start()]
            if "\n<parameter=" in value:
                raise ValueError("a parameter was not closed before the next")
            arguments[key[1]] = _typed(value, tools.get(name, {}), key[1])
            at = end.end()
        at = _expect(re.compile(function_end), body, at).end()
        yield name, arguments


def _typed(text: str, function: Mapping[str, Any], key: str) -> Any:
    """The XML form does not quote strings, so only the tool's schema tells "42" from 42."""
    schema: Any = function
    for step in ("parameters", "properties", key):
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    types = _types(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return _CONSTANTS[text.strip()] if text.strip() in _CONSTANTS else _JSON.decode(text)
    except ValueError:
        return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, Mapping):
        return []
    kind = schema.get("type", [])
    types = list(kind) if isinstance(kind, list) else [kind]
    types += ["string" for value in schema.get("enum", ()) if isinstance(value, str)]
    return types + [kind for key in ("anyOf", "oneOf") for option in schema.get(key, ()) for kind in _types(option)]


def _mistral_calls(body: str, tools: Tools) -> Calls:
    """A JSON list, or NAME[ARGS]{...} with an optional [CALL_ID]."""
    if header := re.match(r"([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", body):
        yield header[1], _JSON.decode(body[header.end() :])
    else:
        yield from _json_calls(body, tools)


def _python_calls(body: str, tools: Tools) -> Calls:
    """LFM2's [name(key=value), ...], which is parsed and never run. It writes JSON when its prompt asks for that."""
    if re.match(r"\[?\s*\{", body):
        yield from _json_calls(body, tools)
        return
    body = _PYTHON_STRING.sub(lambda quoted: quoted[0].replace("\n", "\\n"), body)  # it writes real newlines there
    with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
        tree = ast.parse(body, mode="eval").body
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("not a call by keywords")
        name = ast.unparse(call.func)
        yield name, {keyword.arg: ast.literal_eval(_JsonNames().visit(keyword.value)) for keyword in call.keywords}


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _gemma_calls(body: str, tools: Tools) -> Calls:
    """call:NAME{key:value}: JSON with bare keys, and with a token in place of quotes and escapes."""
    header = _expect(re.compile(r"call:([^{\s]+)"), body, 0)
    parts = body[header.end() :].split(_GEMMA_QUOTE)  # structure and strings in turn
    if len(parts) % 2 == 0:
        raise ValueError("unterminated string")

    def quote(word: re.Match[str]) -> str:
        if word[2]:
            return f"{json.dumps(word[1].strip())}:"
        return "null" if word[0].strip() == "None" else word[0]

    words = re.compile(r'"(?:[^"\\]|\\.)*+"?|([^{}\[\],:"]++)(:)?', re.DOTALL)
    text = "".join(
        json.dumps(part) if index % 2 else words.sub(quote, part.strip()) for index, part in enumerate(parts)
    )
    yield header[1], _JSON.decode(text)


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise ValueError(f"expected {pattern.pattern}")


HERMES = CallFormat("<tool_call>", "</tool_call>", _tagged_calls)  # Qwen, SmolLM3, Granite 4
PYTHONIC = CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _python_calls)  # LFM2
JSON_LIST = CallFormat("<|tool_call|>", "<|/tool_call|>", _json_calls)  # Phi-4-mini; Granite 3 leaves it open
FORMATS = {
    form.opening: form
    for form in (
        HERMES,
        PYTHONIC,
        JSON_LIST,
        CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", _mistral_calls),
        CallFormat("<|tool_call>", "<tool_call|>", _gemma_calls),
        CallFormat("<|python_tag|>", "", _json_calls),  # Llama 3
    )
}
# Llama 3.2 and Phi-4-mini also answer with the JSON alone.
BARE = CallFormat("", "", _bare_calls)
CALL_MARKERS = (*FORMATS, *(form.closing for form in FORMATS.values()), "[ARGS]", "[CALL_ID]", _GEMMA_QUOTE)


def bare_openings(tools: Tools) -> list[str]:
    """How a call with no marker can begin, less any white space. Other JSON is an answer, and is not held back."""
    starts = ['"arguments":', '"parameters":', '"type":"function"', '"id":', *(f'"name":"{name}"' for name in tools)]
    return ["".join(f"{bracket}{start}".split()) for bracket in ("{", "[{") for start in starts] if tools else []
