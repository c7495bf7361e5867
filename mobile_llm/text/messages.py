"""Checks messages and tools in OpenAI's shape, and puts them in the shape that chat templates expect."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from mobile_llm.errors import MobileLLMError
from mobile_llm.images.sources import Source
from mobile_llm.images.tiles import DETAILS, Detail

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_DEPTH = 64
PICTURE = "\udbff"  # stands for one in a cleaned message. No text needs it: half a surrogate pair is no character
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class PicturePart(NamedTuple):
    source: Source
    detail: Detail | None  # None leaves it to the model's setting
    name: str


def clean_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which content is a string and the arguments of calls are objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MobileLLMError('There are no messages. Pass a list such as [{"role": "user", "content": "Hi"}].')
    return [_clean_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def pictures_of(messages: Sequence[Mapping[str, Any]]) -> list[PicturePart]:
    """One for each PICTURE of the cleaned messages, in order."""
    contents = (message.get("content") for message in messages)
    return [
        _picture(part, f"messages[{index}].content")
        for index, content in enumerate(contents)
        if isinstance(content, list | tuple)
        for part in content
        if part["type"] == "image_url"
    ]


def as_parts(content: str) -> list[dict[str, str]]:
    """A cleaned message's content, as the templates of models that see pictures take it."""
    first, *others = ([{"type": "text", "text": text}] * bool(text) for text in content.split(PICTURE))
    return first + [part for texts in others for part in ({"type": "image"}, *texts)] or [{"type": "text", "text": ""}]


def clean_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise MobileLLMError("tools is not a list. Pass a list of function declarations.")
    cleaned = []
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise MobileLLMError(f"The parameters of tools[{index}] are not an object. Pass a JSON schema.")
        declared = tool if "function" in tool else {"type": "function", "function": function}
        cleaned.append(_json_value(declared, f"tools[{index}]"))
    return cleaned


def split_prefill(messages: list[Message]) -> tuple[list[Message], str, str]:
    """The chat before the assistant's last messages, which the reply continues; and their thinking and their text.

    A message that ends in tool calls is complete, so it is not continued.
    """
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant" and "tool_calls" not in messages[end - 1]:
        end -= 1
    thinking, text = (paragraphs(*(each.get(key, "") for each in messages[end:])) for key in ("thinking", "content"))
    return messages[:end] or [{"role": "user", "content": ""}], thinking, text


def prefill_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """The text that a reply to these messages continues, if any."""
    return split_prefill(clean_messages(messages))[2]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _clean_message(message: Any, where: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise MobileLLMError(f"{where} has no known role. Give it a role among: {', '.join(_ROLES)}.")
    if message.get("content") is None and role != "assistant":
        raise MobileLLMError(f'{where} has no content. Give it a "content" string.')
    content = _text(message.get("content"), f"{where}.content", pictures=role in ("user", "tool"))
    cleaned: Message = {"role": _ROLES[role], "content": content}
    for key in ("name", "tool_call_id"):
        if message.get(key) is not None:
            cleaned[key] = _text(message[key], f"{where}.{key}")
    if role != "assistant":
        return cleaned
    if thinking := message.get("reasoning_content") or message.get("thinking"):  # templates read one or the other
        cleaned["reasoning_content"] = cleaned["thinking"] = _text(thinking, f"{where}.reasoning_content")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise MobileLLMError(f"{where}.tool_calls is not a list. Pass a list of calls.")
        cleaned["tool_calls"] = [_clean_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return cleaned


def _text(content: Any, where: str, *, pictures: bool = False) -> str:
    if content is None or isinstance(content, str):
        return _unmarked(content or "")
    if not isinstance(content, list | tuple):
        raise MobileLLMError(f"{where} is not text. Pass a string, or a list of text parts.")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind == "image_url" and pictures:
            _picture(part, where)
        elif kind == "image_url":
            raise MobileLLMError(f"{where} has a picture. Put it in a message of the user or of a tool.")
        elif kind != "text" or not isinstance(part.get("text"), str):
            raise MobileLLMError(
                f"{where} has a part of type {str(kind)[:40]!r}, and only text and image_url are supported.\n"
                'Pass parts such as {"type": "text", "text": "Hi"}.'
            )
    texts = (_unmarked(part["text"]) if part["type"] == "text" else PICTURE for part in content)
    return "".join(("" if marks else "\n").join(run) for marks, run in groupby(filter(None, texts), PICTURE.__eq__))


def _unmarked(text: str) -> str:
    return text.replace(PICTURE, "\ufffd")  # as the tokenizer reads it anyway


def _picture(part: Mapping[str, Any], where: str) -> PicturePart:
    given = part.get("image_url")
    fields = given if isinstance(given, Mapping) else {"url": given}
    source, detail = fields.get("url"), fields.get("detail")
    if not isinstance(source, str | bytes | os.PathLike):
        raise MobileLLMError(f'{where} has an image_url part with no url. Pass {{"url": "data:image/png;base64,..."}}.')
    if detail not in (None, "original", *DETAILS):
        raise MobileLLMError(f"{where} has a picture with an unknown detail. Use one of: {', '.join(DETAILS)}.")
    name = os.path.basename(source) if isinstance(source, os.PathLike) else f"The picture in {where}"
    return PicturePart(source, None if detail == "auto" else "high" if detail == "original" else detail, name)


def _clean_call(call: Any, where: str) -> dict[str, Any]:
    function = _function_of(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise MobileLLMError(f"The arguments of {where} are not a JSON object. Send the call back as it was received.")
    cleaned = {
        "type": "function",
        "function": {"name": _unmarked(function["name"]), "arguments": _json_value(arguments, where)},
    }
    return cleaned if call.get("id") is None else {"id": _text(call["id"], f"{where}.id"), **cleaned}


def _function_of(entry: Any, where: str) -> Mapping[str, Any]:
    is_function = isinstance(entry, Mapping) and entry.get("type", "function") == "function"
    function = entry.get("function", entry) if is_function else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise MobileLLMError(
            f'{where} is not a function with a name. Pass {{"type": "function", "function": {{"name": ...}}}}.'
        )
    return function


def _json_value(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone: a template can reach nothing else."""
    if depth > MAX_DEPTH:
        raise MobileLLMError(f"{where} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {_unmarked(str(key)): _json_value(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item, where, depth + 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return _unmarked(value) if isinstance(value, str) else value
    raise MobileLLMError(f"{where} holds a {type(value).__name__}, which is not JSON. Use only JSON's types.")
