"""What a chat template can express, found by trying it, and the rewrites that make it show a whole chat.

Templates refuse some orders of roles, and silently skip others. So each chat is first rendered as an outline, with a
numbered label in place of every text, and is rewritten until all the labels come out.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from itertools import count
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text import rewrites
from mobile_llm.text.markers import THINKING
from mobile_llm.text.messages import PICTURE, Message, Tool, as_parts, paragraphs
from mobile_llm.text.sandbox import Refused, SandboxedTemplate
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.text.tool_calls import HERMES, ID_LENGTH, JSON_LIST, MISTRAL, PYTHONIC

Rewrite = Callable[[list[Message]], list[Message]]

_PROBE = "zqprobe"
_LABEL = re.compile(rf"{_PROBE}(\d+)q", re.IGNORECASE)
_USER = {"role": "user", "content": "Hi"}
# It has no sample call, because a small model copies a sample's names and values into its own call.
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    'To call one, write a JSON object with its "name" and its "arguments" between <tool_call> and </tool_call>.'
)


class TemplateCapabilities:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.thinking_opening = next((opening for opening in THINKING if opening in source), None)
        self._template = SandboxedTemplate(source)
        self._added = tokenizer.control | tokenizer.user_defined
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._variables = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}
        self._last_choice: tuple[object, Sequence[Rewrite]] = None, ()  # an outline with its settings, and its rewrites

    def render(self, messages: list[Message], tools: list[Tool], think: bool | None, generation_prompt: bool) -> str:
        variables = {"add_generation_prompt": generation_prompt}
        if think is not None:
            variables |= {"enable_thinking": think, "thinking": think}  # the second is Granite's
        outline, labels, ordered = _outline(messages)
        settings = outline, bool(tools), variables
        known, chosen = self._last_choice
        if known != settings:
            chosen = self._choose_rewrites(outline, labels, ordered, bool(tools), variables)
            self._last_choice = settings, chosen
        return self._render_rewritten(messages, tools, chosen, variables)

    def _choose_rewrites(
        self, outline: list[Message], labels: int, ordered: list[int], has_tools: bool, variables: dict[str, bool]
    ) -> Sequence[Rewrite]:
        """The mildest under which the template shows every label, and the `ordered` ones in order."""
        one_system = [rewrites.one_system_message]
        alternating = [*one_system, self._thinking_as_text, rewrites.alternating_roles]
        no_system = [rewrites.system_as_user, *alternating]
        ladder: list[list[Rewrite]] = [[], [*one_system], [*alternating], [*no_system]]
        if _has_tool_history(outline):
            ladder += [[*steps, rewrites.text_before_calls] for steps in (alternating, no_system)]
            ladder += [[self._calls_as_text, rewrites.results_as_text, *steps] for steps in (alternating, no_system)]
        first_turn = outline[rewrites.leading_systems(outline) :][:1]
        if has_tools and first_turn and first_turn[0]["role"] != "user":
            del ladder[:2]  # Llama 3 prints the first turn as the user's, whoever spoke it

        tools, labels = [_tool(_label(labels))] * has_tools, labels + has_tools
        refusal, in_order = None, set(ordered)
        for steps in ladder:
            try:
                text = self._render_rewritten(outline, tools, steps, variables)
            except Refused as error:
                refusal = refusal or error
                continue
            shown = dict.fromkeys(map(int, _LABEL.findall(text)))
            if len(shown) == labels and [label for label in shown if label in in_order] == ordered:
                return steps
        if refusal or not self._shows([{"role": "user", "content": _PROBE}]):
            return ()  # the template says itself what is wrong, or it makes no use of messages
        raise MobileLLMError("The model's chat template leaves out part of this chat.\nUse another file, or --raw.")

    def _render_rewritten(
        self, messages: list[Message], tools: list[Tool], steps: Sequence[Rewrite], variables: dict[str, bool]
    ) -> str:
        if _has_tool_history(messages):
            steps = [*self._history_rewrites, *steps]
        as_field = bool(tools) and not self._takes_tools and self._takes_tools_in_system
        if tools and not self._takes_tools and not as_field:
            system, turns = _split_system(messages)
            instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
            messages = [{**system, "content": paragraphs(system["content"], instructions)}, *turns]
        messages = reduce(lambda chat, rewrite: rewrite(chat), steps, messages)
        if as_field:
            system, turns = _split_system(messages)
            messages = [{**system, "tools": _json([tool["function"] for tool in tools])}, *turns]
        return self._render(messages, tools if tools and self._takes_tools else [], **variables)

    def _render(self, messages: list[Message], tools: list[Tool], **variables: Any) -> str:
        if tools and "xml_tools" in self.source:  # SmolLM3
            variables["xml_tools"] = tools
        messages = [
            {**each, "content": as_parts(each["content"])} if self._needs_parts or PICTURE in each["content"] else each
            for each in messages
        ]
        return self._template.render(
            messages=messages, tools=tools or None, documents=None, **self._variables, **variables
        )

    def _shows(self, messages: list[Message], tool: str = "") -> bool:
        try:
            return _PROBE in self._render(messages, [_tool(tool)] if tool else [], add_generation_prompt=True)
        except Refused:
            return not tool and self._shows(messages, "f")  # a template for tool use may need some

    def _shows_history(self, arguments: list[str], result: str) -> bool:
        calls = [
            {"id": f"{index:09}", "type": "function", "function": {"name": "f", "arguments": {"a": value}}}
            for index, value in enumerate(arguments)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "name": "f", "content": result} for call in calls]
        return self._shows([_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results], "f")

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's first template prints nothing of a content that is a string."""

        def shows(content: object) -> bool:
            with suppress(Refused):
                return _PROBE in self._template.render(messages=[{**_USER, "content": content}], **self._variables)
            return False

        return "image" in self.source and not shows(_PROBE) and shows(as_parts(_PROBE))

    @cached_property
    def _takes_tools(self) -> bool:
        return self._shows([_USER], _PROBE)

    @cached_property
    def _takes_tools_in_system(self) -> bool:  # Phi-4-mini
        return self._shows([{"role": "system", "content": "S", "tools": _PROBE}, _USER])

    @cached_property
    def _history_rewrites(self) -> list[Rewrite]:
        """Those that every chat with calls or results needs."""
        steps: list[Rewrite] = [rewrites.short_call_ids] if f"!= {ID_LENGTH}" in self.source else []
        if not self._shows_history([_PROBE], "R"):
            steps.append(self._calls_as_text)
        elif not self._shows_history(["A", _PROBE], "R"):
            steps.append(rewrites.one_call_a_turn)
        # Phi-4-mini prints any role as <|role|>, and <|tool|> is what opens its list of tools.
        if not self._shows_history(["A"], _PROBE) or self._takes_tools_in_system:
            steps.append(rewrites.results_as_text)
        return steps

    def _thinking_as_text(self, messages: list[Message]) -> list[Message]:
        """A turn that was stopped while thinking has no text, which Ministral refuses. Its thinking stands in."""
        if not self._keeps_past_thinking:
            return messages
        return [
            self._turn_of_thinking(message["thinking"])
            if "thinking" in message and not message["content"] and "tool_calls" not in message
            else message
            for message in messages
        ]

    def _turn_of_thinking(self, thinking: str) -> Message:
        assert self.thinking_opening
        return {"role": "assistant", "content": self.thinking_opening + thinking + THINKING[self.thinking_opening]}

    @cached_property
    def _keeps_past_thinking(self) -> bool:
        return bool(self.thinking_opening) and self._shows([_USER, self._turn_of_thinking(_PROBE), _USER])

    def _calls_as_text(self, messages: list[Message]) -> list[Message]:
        turns = []
        for message in messages:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append({**rest, "content": paragraphs(message["content"], self._spell(calls))} if calls else message)
        return turns

    def _spell(self, calls: list[dict[str, Any]]) -> str:
        """In the format whose markers the vocabulary has."""
        if PYTHONIC.opening in self._added:
            return f"{PYTHONIC.opening}[{', '.join(map(_python_call, calls))}]{PYTHONIC.closing}"
        if JSON_LIST.opening in self._added:
            return JSON_LIST.opening + _json(calls) + JSON_LIST.closing * (JSON_LIST.closing in self._added)
        if MISTRAL.opening in self._added and "[ARGS]" in self._added:
            return "".join(f"{MISTRAL.opening}{call['name']}[ARGS]{_json(call['arguments'])}" for call in calls)
        if MISTRAL.opening in self._added:
            return MISTRAL.opening + _json(calls)
        return "\n".join(f"{HERMES.opening}\n{_json(call)}\n{HERMES.closing}" for call in calls)


def _outline(messages: list[Message]) -> tuple[list[Message], int, list[int]]:
    """The chat with labels for its texts and arguments; how many there are; and those that must keep their order.

    Templates may rightly move the leading system messages, tool results, and the text beside a call.
    """
    numbers, systems = count(), rewrites.leading_systems(messages)
    outline, ordered = [dict(message) for message in messages], []
    for index, message in enumerate(outline):
        if message["content"].strip():
            message["content"] = _label(number := next(numbers))
            if index >= systems and not _has_tool_history([message]):
                ordered.append(number)
        if "thinking" in message:  # it has no label, since most templates leave past thinking out by design
            message["thinking"] = message["reasoning_content"] = "Hm."
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": {"a": _label(next(numbers))}}}
                for call in message["tool_calls"]
            ]
    return outline, next(numbers), ordered


def _label(number: int) -> str:
    return f"{_PROBE}{number}q"


def _tool(name: str) -> Tool:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "F", "parameters": parameters}}


def _has_tool_history(messages: list[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def _split_system(messages: list[Message]) -> tuple[Message, list[Message]]:
    """The first system message, or an empty one, and the rest."""
    if messages[0]["role"] == "system":
        return messages[0], messages[1:]
    return {"role": "system", "content": ""}, messages


def _python_call(call: dict[str, Any]) -> str:
    arguments = (
        f"{key}={_json(value) if isinstance(value, str) else value}" for key, value in call["arguments"].items()
    )
    return f"{call['name']}({', '.join(arguments)})"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
