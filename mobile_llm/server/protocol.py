"""A request's parameters, read into an order for the model. Each is honoured, or refused by name."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mobile_llm.engine.options import RULES, SWITCH, Rule, check
from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.tools import Tools, enforceable
from mobile_llm.text.messages import clean_messages

MAX_STOPS, MAX_STOP_LENGTH = 32, 1000
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# Those that the engine takes under the same name.
SAMPLING = ["max_tokens", "stop", "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"]
SAMPLING += ["top_k", "min_p", "repeat_penalty", "ignore_eos"]
LABELS = ("user", "safety_identifier", "prompt_cache_key", "metadata")  # they ask for nothing
BLANK = {"stop": "", "max_tokens": -1}  # what apps send for an empty field
# Parameters that we can honour only at the values that change nothing.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "service_bucket": ["auto", "default"],
    "verbosity": ["medium"],
    "repetition_penalty": [1],
    "cache_prompt": [True],
    "prompt_cache_retention": ["in_memory"],
    "stream_options.include_obfuscation": [False],
}
# Apps send these when they cannot be told another name. They never mean a GGUF file, unlike gpt-oss or gpt2.
STAND_IN = re.compile(r"default|(?:chat)?gpt-\d.*|o\d(?:-.*)?", re.IGNORECASE)
THINK_OF_EFFORT = {"none": False, "medium": True}  # a template has a switch, and no levels
TEXT = Rule("a string", lambda value: isinstance(value, str))
OBJECT = Rule("an object", lambda value: isinstance(value, dict))
ANYTHING = Rule("anything", lambda value: True)


@dataclass
class Order:
    options: dict[str, Any]  # for LLM.chat or LLM.generate
    stream: bool
    include_usage: bool
    prompt: str | list[int] = ""
    messages: list[dict[str, Any]] | None = None  # None for a plain completion
    schema: dict[str, Any] | None = None
    tools: Tools = field(default_factory=Tools)


class Parameters:
    """Each is taken once, so that whatever is left over can be refused. Null is the same as absent."""

    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self.left = {name: value for name, value in given.items() if value is not None}
        self.prefix = prefix

    def take(self, name: str, rule: Rule = ANYTHING, *, required: bool = False) -> Any:
        value, name = self.left.pop(name, None), self.prefix + name
        if required and value is None:
            raise invalid(name, f"{name} is missing. Add it to the request.")
        try:
            check(name, value, rule, optional=True)
        except MobileLLMError as error:
            raise invalid(name, str(error)) from None
        return value

    def within(self, name: str) -> "Parameters":
        return Parameters(self.take(name, OBJECT) or {}, f"{self.prefix}{name}.")

    def finish(self) -> None:
        for key, value in self.left.items():
            name = self.prefix + key[:80]
            if name not in NEUTRAL:
                raise Failure(400, f"{name} is not supported. Leave it out.", "unsupported_parameter", name)
            if value not in NEUTRAL[name]:
                only = " or ".join(map(json.dumps, NEUTRAL[name]))
                raise Failure(400, f"{name} can only be {only} here. Leave it out.", "unsupported_value", name)


def check_model(asked: str, names: Collection[str]) -> None:
    if asked.lower() not in {name.lower() for name in names} and not STAND_IN.fullmatch(asked):
        message = f"This server runs {next(iter(names))!r}, not {asked[:80]!r}. Ask for that, or leave out model."
        raise Failure(404, message, "model_not_found", "model")


def chat_order(body: Mapping[str, Any], names: Collection[str]) -> Order:
    given = Parameters(body)
    order = common(given, names)
    messages = given.take("messages", required=True)
    try:
        clean_messages(messages)
    except MobileLLMError as error:
        raise invalid("messages", str(error)) from None
    for message in messages:
        for key in ("audio", "function_call"):
            if message.get(key) is not None:
                raise invalid("messages", f"A message's {key} is not supported. Send text and tool_calls.")
    order.messages = messages

    limits = [order.options["max_tokens"], given.take("max_completion_tokens", RULES["max_tokens"])]
    order.options["max_tokens"] = min((limit for limit in limits if limit is not None), default=None)
    alternatives = given.take("top_logprobs", RULES["logprobs"])
    if given.take("logprobs", SWITCH):
        order.options["logprobs"] = alternatives or 0
    elif alternatives:
        raise invalid("top_logprobs", "top_logprobs needs logprobs. Set logprobs to true.")
    order.options["think"] = thinking(given)
    order.options["drop_old_turns"] = bool(given.take("drop_old_turns", SWITCH))
    order.schema = reply_schema(given.within("response_format"))
    order.tools = Tools(given.take("tools"), given.take("tool_choice"), given.take("parallel_tool_calls", SWITCH))
    given.finish()
    return order


def completion_order(body: Mapping[str, Any], names: Collection[str]) -> Order:
    given = Parameters(body)
    order = common(given, names)
    prompt = given.take("prompt", Rule("text or ids", lambda value: isinstance(value, str | list)), required=True)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise invalid("prompt", f"prompt is a batch of {len(prompt)}. Send one prompt in each request.")
        prompt = prompt[0]
    order.prompt = prompt
    order.options["logprobs"] = given.take("logprobs", RULES["logprobs"])
    if order.options["max_tokens"] is None:
        order.options["max_tokens"] = COMPLETION_TOKENS
    given.finish()
    return order


def common(given: Parameters, names: Collection[str]) -> Order:
    if model := given.take("model", TEXT):
        check_model(model, names)
    for label in LABELS:
        given.take(label)
    for name, nothing in BLANK.items():
        if given.left.get(name) == nothing:
            given.take(name)
    options = {name: given.take(name, RULES[name]) for name in SAMPLING}
    stops = [options["stop"]] if isinstance(options["stop"], str) else options["stop"] or []
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise invalid("stop", f"stop is limited to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters. Send less.")
    bias = given.take("logit_bias", RULES["logit_bias"]) or {}
    if not all(token.isdecimal() and len(token) < 10 for token in bias):
        raise invalid("logit_bias", 'The keys of logit_bias are not token ids. Send it like {"123": -100}.')
    options["logit_bias"] = {int(token): value for token, value in bias.items()}
    streaming = given.within("stream_options")
    order = Order(options, bool(given.take("stream", SWITCH)), bool(streaming.take("include_usage", SWITCH)))
    streaming.finish()
    return order


def thinking(given: Parameters) -> bool | None:
    efforts = Rule('"none" or "medium": thinking is off or on', lambda value: value in list(THINK_OF_EFFORT))
    template = given.within("chat_template_kwargs")
    wishes = {THINK_OF_EFFORT.get(given.take("reasoning_effort", efforts)), template.take("enable_thinking", SWITCH)}
    template.finish()
    if wishes == {True, False}:
        raise invalid("reasoning_effort", "reasoning_effort and enable_thinking disagree. Send one of them.")
    return next(iter(wishes - {None}), None)


def reply_schema(form: Parameters) -> dict[str, Any] | None:
    kinds = Rule("text, json_object or json_schema", lambda value: value in ("text", "json_object", "json_schema"))
    kind = form.take("type", kinds, required=bool(form.left))
    schema = {"type": "object"} if kind == "json_object" else None
    if kind == "json_schema":
        named = form.within("json_schema")
        schema = enforceable(named.take("schema", OBJECT, required=True), "response_format")
        named.take("name", TEXT)
        named.take("description", TEXT)
        named.take("strict", SWITCH)  # a schema is always enforced
        named.finish()
    form.finish()
    return schema
