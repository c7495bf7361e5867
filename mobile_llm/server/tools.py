"""What a request asks of tool calls, and the schemas that hold a model to it.

A model that is free to choose writes calls in its family's own form. One that must call writes
`{"name": ..., "arguments": {...}}` under a schema.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import invalid
from mobile_llm.text.messages import clean_tools
from mobile_llm.text.schema import Schema, can_write
from mobile_llm.text.tool_calls import BARE, ToolCall

Json = dict[str, Any]
MAX_TOOLS = 128


class Tools:
    def __init__(self, declared: Any = None, choice: Any = None, parallel: bool | None = None) -> None:
        try:
            tools = clean_tools(declared)
        except MobileLLMError as error:
            raise invalid("tools", str(error)) from None
        by_name = {tool["function"]["name"]: tool for tool in tools}
        if len(by_name) < len(tools) or len(tools) > MAX_TOOLS:
            raise invalid("tools", f"tools repeats a name, or has more than {MAX_TOOLS}. Send fewer.")
        self.required, names = read_choice(choice, list(by_name))
        self.offered = [by_name[name] for name in names]
        self.functions: dict[str, Json] = {name: by_name[name]["function"] for name in names}
        self.strict = {name for name, function in self.functions.items() if function.get("strict")}
        self.parallel = parallel is not False
        for name in self.functions if self.required else self.strict:
            self.arguments_schema(name)

    def arguments_schema(self, name: str) -> Json:
        """A call that is written under a schema keeps all of it, so one that cannot be enforced is refused."""
        parameters = self.functions[name].get("parameters") or {"properties": {}}
        if parameters.get("type", "object") != "object":
            raise invalid("tools", f"The parameters of {name[:64]} are not an object. Set their type to object.")
        return enforceable(parameters | {"type": "object"}, "tools")

    def call_schema(self, name: str) -> Json:
        properties = {"name": {"const": name}, "arguments": embedded(self.arguments_schema(name))}
        return {"type": "object", "properties": properties, "required": list(properties)}

    def any_call_schema(self, or_answer: Json | None) -> Json:
        return {
            "anyOf": [*map(self.call_schema, self.functions), *([] if or_answer is None else [embedded(or_answer)])]
        }

    def same_calls_schema(self, calls: Sequence[ToolCall]) -> Json:
        items = [self.call_schema(call.name) for call in calls]
        return items[0] if len(items) == 1 else {"prefixItems": items, "minItems": len(items), "items": False}

    def keep_their_schemas(self, calls: Iterable[ToolCall]) -> bool:
        strict = [call for call in calls if call.name in self.strict]
        return all(can_write(Schema(self.arguments_schema(call.name)), call.arguments) for call in strict)

    def read_calls(self, text: str) -> list[ToolCall]:
        """From valid JSON. None, if it is an answer instead."""
        value = json.loads(text)
        calls = value if isinstance(value, list) else [value]
        if all(isinstance(call, dict) and list(call) == ["name", "arguments"] for call in calls):
            return BARE.read(text, {name: {} for name in self.functions}, 0)  # no schemas: the types are right already
        return []


def read_choice(choice: Any, names: list[str]) -> tuple[bool, list[str]]:
    """Whether a call is required, and the tools that may be called."""
    match choice:
        case None | "auto":
            return False, names
        case "none":
            return False, []
        case "required":
            required, chosen = True, names
        case {"type": "function", "function": {"name": str(name)}}:
            required, chosen = True, [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            required, chosen = mode == "required", [tool["function"]["name"] for tool in clean_tools(tools)]
        case _:
            raise invalid(
                "tool_choice", 'tool_choice is not understood. Send "auto", "none", "required" or a function.'
            )
    if (required and not chosen) or not set(chosen) <= set(names):
        raise invalid("tool_choice", "tool_choice asks for a tool that is not in tools. Declare it there.")
    return required, [name for name in names if name in chosen]


def enforceable(schema: Json, param: str) -> Json:
    try:
        Schema(schema)
    except MobileLLMError as error:
        raise invalid(param, str(error)) from None
    return schema


def embedded(schema: Json) -> Json:
    """With an $id, its own "#" references stay its own inside another schema."""
    return schema | {"$id": "part"}
