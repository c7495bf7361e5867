"""Reads a file of prompts, and answers many of them at a time."""

import collections
import difflib
import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobile_llm.apps import parameters
from mobile_llm.apps.batch_output import ReplyFile, fingerprint
from mobile_llm.apps.parameters import OBJECT, TEXT, Parameters
from mobile_llm.engine.batching import MOST_SEQUENCES
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.images import sources
from mobile_llm.text.messages import clean_messages, pictures_of

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM
    from mobile_llm.engine.reply import Reply

# The fields that ask something of the model, here or in other engines. Any other is the user's own, and is only copied.
OPTION_FIELDS = (
    *parameters.SAMPLING,
    *(synonym for synonyms in parameters.SYNONYMS.values() for synonym in synonyms),
    *("n", "best_of", "echo", "logprobs", "top_logprobs", "typical_p", "mirostat", "drop_old_turns"),
    *("model", "system", "schema", "response_format", "logit_bias", "tools", "tool_choice", "parallel_tool_calls"),
    *("think", "reasoning_effort", "chat_template_kwargs", "enable_thinking", "thinking_budget"),
    *("system_prompt", "min_tokens"),
    *("functions", "function_call", "grammar", "json_schema", "guided_json", "do_sample", "num_ctx"),
)
CUT_JSON: dict[str | None, str] = {
    "length": "Its JSON was cut off at the token limit. Give the line a higher max_tokens.",
    "context": "Its JSON was cut off by the end of the context. Run again with a larger --context.",
}
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
JSON_OBJECT = re.compile(r'\{.*"(?:prompt|messages)"\s*:')
SHORTEST_MISSPELT = 8  # characters: a shorter field that is near an option's name, like "speed", is a word of its own


@dataclass(frozen=True)
class Prompt:
    line: int
    key: str
    fields: dict[str, Any]  # the input's object
    request: dict[str, Any]  # the same, with its pictures found


@dataclass(frozen=True)
class Settings:
    """What holds for each prompt that does not say otherwise."""

    options: Mapping[str, Any]  # of sampling, and `system`, `think` and `schema`
    raw: bool = False
    firm: Collection[str] = ()  # those that are refused beside a schema that they cannot go with; the rest give way

    def under_schema(self) -> dict[str, Any]:
        dropped = set(parameters.NOT_WITH_SCHEMA) - set(self.firm)
        return {name: value for name, value in self.options.items() if name not in dropped}


def parse_prompts(text: str, name: str, folder: Path = Path(), instruction: str = "") -> list[Prompt]:
    """Every line is checked before any is answered. Equal lines are told apart by how many came before.

    The paths of pictures are relative to `folder`. The `instruction` goes before each prompt.
    """
    prompts, plain = [], not is_json_lines(text, name)
    seen: collections.Counter[str] = collections.Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            # NaN is a table's empty cell.
            fields = line.strip() if plain else json.loads(line, parse_constant=lambda _: None)
            fields = {"prompt": fields} if isinstance(fields, str) else fields
            content = fingerprint(fields)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            raise MobileLLMError(
                f'{name}, line {number}, is not JSON ({cause}).\nWrite one object a line, like {{"prompt": "Hi"}}.'
            ) from None
        if problem := fault_of(fields):
            raise MobileLLMError(f"{name}, line {number}: {problem}")
        try:
            asked = fields if plain else fields | options_in(line)
            request, digests = with_pictures_found(instructed(asked, instruction), folder)
        except MobileLLMError as error:
            raise MobileLLMError(f"{name}, line {number}: {error}") from None
        content = fingerprint([content, digests]) if digests else content
        seen[content] += 1
        prompts.append(Prompt(number, f"{content}-{seen[content]}", fields, request))
    if not prompts:
        raise MobileLLMError(f'{name} has no prompts. Write one a line, as text or like {{"prompt": "Hi"}}.')
    return prompts


def is_json_lines(text: str, name: str) -> bool:
    """By its name, or by any line that is a request: so a damaged line is an error, and never a prompt."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    named = Path(name).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return named or all(map(JSON_STRING.fullmatch, lines)) or any(map(JSON_OBJECT.match, lines))


def options_in(line: str) -> dict[str, Any]:
    """Here an infinity is kept, to be used or refused. In the fields that are copied, JSON has no place for it."""
    fields = json.loads(line, parse_constant=lambda name: None if name == "NaN" else float(name))
    return {name: fields[name] for name in OPTION_FIELDS if name in fields} if isinstance(fields, dict) else {}


def instructed(fields: dict[str, Any], instruction: str) -> dict[str, Any]:
    if instruction and fields.get("messages") is not None:
        raise MobileLLMError('an instruction cannot go before "messages". Give it with --system.')
    return fields | {"prompt": f"{instruction}\n\n{fields['prompt']}"} if instruction else fields


def fault_of(fields: object) -> str | None:
    if not isinstance(fields, dict) or (fields.get("prompt") is None) == (fields.get("messages") is None):
        return 'each line must be an object with either "prompt" or "messages".'
    if fields.get("messages") is not None:
        try:
            clean_messages(fields["messages"])
        except MobileLLMError as error:
            return str(error)
    elif not (isinstance(fields["prompt"], str) and fields["prompt"].strip()):
        return '"prompt" must be text, and not empty.'
    return None


def with_pictures_found(fields: dict[str, Any], folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The line as messages if it has pictures, and their digests: one that has changed is a new prompt."""

    def found(source: object) -> sources.Source:
        if not isinstance(source, str) or "\0" in source:
            raise MobileLLMError('"image" must be a path or a data: URL, and "images" a list of those.')
        return source if "://" in source or source[:5].lower() == "data:" else folder / os.path.expanduser(source)

    def resolved(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image_url":
            return part
        given = part["image_url"] if isinstance(part["image_url"], dict) else {"url": part["image_url"]}
        return part | {"image_url": given | {"url": found(given["url"])}}

    values = (fields[key] for key in ("image", "images") if fields.get(key))
    named = [found(each) for value in values for each in (value if isinstance(value, list) else [value])]
    if fields.get("messages") is None:
        messages = [{"role": "user", "content": sources.with_pictures(fields["prompt"], named)}]
    elif named:
        raise MobileLLMError('"image" goes with "prompt". In "messages", write an image_url part.')
    else:
        messages = [
            each | {"content": list(map(resolved, each["content"]))} if isinstance(each.get("content"), list) else each
            for each in fields["messages"]
        ]
    digests = [hashlib.sha256(sources.read(source, name)).hexdigest() for source, _, name in pictures_of(messages)]
    return fields | {"messages": messages} if digests else fields, digests


@functools.lru_cache(1024)
def misspelt_option(field: str) -> str | None:
    packed = {name.replace("_", ""): name for name in OPTION_FIELDS if len(name) > 1}
    spelling = "".join(filter(str.isalnum, field[:100].lower()))
    close = difflib.get_close_matches(spelling, packed, 1, 0.87 if len(spelling) >= SHORTEST_MISSPELT else 1)
    return packed[close[0]] if close else None


def read_options(llm: "LLM", fields: Mapping[str, Any]) -> dict[str, Any]:
    """A line's own options."""
    for name in fields:
        if name not in OPTION_FIELDS and (meant := misspelt_option(name)):
            raise MobileLLMError(f"There is no option {name[:60]!r}. Write {meant}, or move the field into metadata.")
    asked = {name: fields[name] for name in OPTION_FIELDS if name in fields}
    # Tables export a count as 5.0.
    asked |= {name: int(value) for name, value in asked.items() if isinstance(value, float) and value.is_integer()}
    given = Parameters(asked)
    parameters.check_model(given.take("model", TEXT), parameters.model_names(llm))
    options = parameters.read_sampling(given) | parameters.read_thinking(given)
    schema, formatted = given.take("schema", OBJECT), parameters.read_response_format(given)
    if schema is not None and formatted not in (None, schema):
        raise MobileLLMError("schema and response_format disagree. Give one of them.")
    options |= {"system": given.take("system", TEXT), "tools": given.take("tools") or None}
    options["schema"] = formatted if schema is None else schema
    given.finish()
    return {name: value for name, value in options.items() if value is not None}


def start_reply(llm: "LLM", fields: Mapping[str, Any], settings: Settings) -> tuple["Reply", bool]:
    """The reply to a "prompt" or "messages", and whether it is under a schema."""
    own = read_options(llm, fields)
    is_json = "schema" in own or "schema" in settings.options
    options = {**(settings.under_schema() if is_json else settings.options), **own}
    if is_json and "tools" in options:
        raise MobileLLMError("A reply under a schema cannot call tools. Leave out one of them.")
    if settings.raw:
        if fields.get("messages") or options.keys() & {"system", "think", "tools"}:
            raise MobileLLMError(
                "--raw uses no chat template, so it takes no messages, pictures, system, think or tools."
            )
        return llm.generate(fields["prompt"], **options), is_json
    messages = fields.get("messages") or [{"role": "user", "content": fields["prompt"]}]
    system = options.pop("system", None)
    if own.get("system"):
        messages = [{"role": "system", "content": system}, *messages]
    return llm.chat(parameters.with_system(messages, system), drop_old_turns=False, **options), is_json


def outcome(reply: "Reply") -> dict[str, Any]:
    """A finished reply as JSON."""
    names = ("text", "thinking", "finish_reason", "prompt_tokens", "cached_tokens", "generated_tokens")
    calls = {"tool_calls": [call.to_openai() for call in reply.tool_calls]} if reply.tool_calls else {}
    seconds = {name: round(getattr(reply, name), 4) for name in ("prefill_seconds", "decode_seconds")}
    return {name: getattr(reply, name) for name in names} | calls | seconds


def answer(
    llm: "LLM", prompts: Iterable[Prompt], output: ReplyFile, settings: Settings, while_charging: bool
) -> Iterator[Prompt]:
    """Store each reply as it ends, or say why there is none, and yield its prompt. A low battery ends it early."""
    waiting = collections.deque(prompts)
    running: dict[Reply, tuple[Prompt, bool]] = {}
    if while_charging:
        llm.governor.wait_until_charging()
    while waiting or running:
        if while_charging and llm.governor.readings().plugged is False:
            llm.governor.wait_until_charging()
        if waiting and len(running) < MOST_SEQUENCES:
            prompt = waiting.popleft()
            try:
                reply, is_json = start_reply(llm, prompt.request, settings)
            except MobileLLMError as error:
                llm.notify(f"Line {prompt.line} is not answered: {error}")
                yield prompt
            else:
                running[reply.start()] = prompt, is_json
            continue
        for reply in llm.wait_any(list(running)):
            prompt, is_json = running[reply]
            try:
                if next(reply, None) is not None:
                    continue
                fault = CUT_JSON.get(reply.finish_reason) if is_json else None
            except DeviceError:
                raise
            except MobileLLMError as error:
                fault = str(error)
            del running[reply]
            if not while_charging and (llm.governor.low_battery or reply.finish_reason == "battery"):
                waiting.clear()
            if reply.finish_reason == "battery":  # a reply that it cut is not kept
                waiting.extendleft([prompt] if while_charging else [])
                continue
            if fault:
                llm.notify(f"Line {prompt.line} is not answered: {fault}")
            else:
                identity = {"id": prompt.fields["id"]} if "id" in prompt.fields else {}
                output.add(prompt.key, prompt.line, identity | outcome(reply) | {"input": prompt.fields})
            yield prompt
