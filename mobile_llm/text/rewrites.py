"""Ways to say the same chat in fewer kinds of message, for templates that refuse or skip some."""

import hashlib
from itertools import groupby
from typing import Any

from mobile_llm.text.messages import Message, paragraphs
from mobile_llm.text.tool_calls import ID_LENGTH


def leading_systems(messages: list[Message]) -> int:
    """How many system messages the chat begins with."""
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def one_system_message(messages: list[Message]) -> list[Message]:
    """The leading system messages become one, and later ones become the user's."""
    count = leading_systems(messages)
    first = [_joined(messages[:count])] if count else []
    return first + system_as_user(messages[count:])


def system_as_user(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "user"} if message["role"] == "system" else message for message in messages]


def alternating_roles(messages: list[Message]) -> list[Message]:
    """The user speaks first, with no words if need be. Empty replies go, and neighbours of one role are joined."""
    count = leading_systems(messages)
    turns = [
        each for each in messages[count:] if each["content"] or each["role"] != "assistant" or "tool_calls" in each
    ]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": ""})
    joined = messages[:count]
    for role, run in groupby(turns, lambda turn: None if "tool_calls" in turn else turn["role"]):
        neighbours = list(run)
        joined += [_joined(neighbours)] if role in ("user", "assistant") else neighbours
    return joined


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Llama 3 prints either a turn's text or its call, so the text gets a turn of its own."""
    turns: list[Message] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            turns += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
        else:
            turns.append(message)
    return turns


def results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of tool results becomes one user's turn."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": paragraphs(*results)})
        else:
            turns += run
    return turns


def short_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates accept ids of one length only."""

    def short(call_id: str) -> str:
        digest = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        return call_id if len(call_id) == ID_LENGTH else digest[:ID_LENGTH]

    def shortened(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [{**call, "id": short(call.get("id", ""))} for call in calls]}
        if message["role"] == "tool":
            return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
        return message

    return list(map(shortened, messages))


def one_call_a_turn(messages: list[Message]) -> list[Message]:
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
            if not index and message["content"] and len(message["tool_calls"]) > 1:  # results may come in any order
                turns.append({"role": "assistant", "content": message["content"]})
                message = {**message, "content": ""}
            waiting[index if call.get("id") in waiting else call.get("id")] = {**message, "tool_calls": [call]}
    return [*turns, *waiting.values()]


def _joined(run: list[Message]) -> Message:
    return {**run[0], "content": paragraphs(*(message["content"] for message in run))}
