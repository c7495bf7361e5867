"""Reads a reply's options from a JSON object: a request, or a line of a batch. Each is honoured, or refused by name."""

import json
import re
import sys
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from mobile_llm.engine.options import RULES, SWITCH, Rule, check
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.embedder import Embedder
    from mobile_llm.engine.llm import LLM

MAX_STOPS, MAX_STOP_LENGTH = 32, 1000
# The options that the engine takes under the same name.
SAMPLING = ["max_tokens", "stop", "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"]
SAMPLING += ["top_k", "min_p", "repeat_penalty", "repeat_last_n", "ignore_eos"]
# What OpenAI, llama.cpp and transformers call them.
SYNONYMS = {
    "max_tokens": ["max_completion_tokens", "n_predict", "max_new_tokens"],
    "repeat_penalty": ["repetition_penalty"],
}
UNLIMITED = {"max_tokens": sys.maxsize, "top_k": 0, "repeat_last_n": sys.maxsize}  # what -1 means for each
NOT_WITH_SCHEMA = ("stop", "ignore_eos", "think")
# Parameters that we can honour only at the values that change nothing.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "verbosity": ["medium"],
    "cache_prompt": [True],
    "prompt_cache_retention": ["in_memory"],
    "logprobs": [False],
    "top_logprobs": [0],
    "typical_p": [1],
    "mirostat": [0],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "drop_old_turns": [False],
    "stream_options.include_obfuscation": [False],
}
# Apps send these when they cannot be told another name. They never mean a GGUF file, unlike gpt-oss or gpt2.
MODEL_ALIAS = re.compile(r"default|(?:chat)?gpt-\d.*|o\d(?:-.*)?", re.IGNORECASE)
THINK_OF_EFFORT = {"none": False, "medium": True}  # a template has a switch, and no levels
TEXT = Rule("a string", lambda value: isinstance(value, str))
OBJECT = Rule("an object", lambda value: isinstance(value, dict))
ANYTHING = Rule("anything", lambda value: True)


class ParameterError(MobileLLMError):
    def __init__(self, param: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class UnknownModelError(ParameterError):
    pass


class Parameters:
    """Each is taken once, so that whatever is left over can be refused. Null is the same as absent."""

    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self.left = {name: value for name, value in given.items() if value is not None}
        self.prefix = prefix

    def take(self, name: str, rule: Rule = ANYTHING, *, required: bool = False) -> Any:
        value, name = self.left.pop(name, None), self.prefix + name
        if required and value is None:
            raise ParameterError(name, f"{name} is missing. Add it.")
        try:
            check(name, value, rule, optional=True)
        except MobileLLMError as error:
            raise ParameterError(name, str(error)) from None
        return value

    def within(self, name: str) -> "Parameters":
        return Parameters(self.take(name, OBJECT) or {}, f"{self.prefix}{name}.")

    def finish(self) -> None:
        for key, value in self.left.items():
            name = self.prefix + key[:80]
            if name not in NEUTRAL:
                raise ParameterError(name, f"{name} is not supported. Leave it out.", "unsupported_parameter")
            if value not in NEUTRAL[name]:
                only = " or ".join(map(json.dumps, NEUTRAL[name]))
                raise ParameterError(name, f"{name} can only be {only} here. Leave it out.", "unsupported_value")


def model_names(model: "LLM | Embedder") -> list[str]:
    return [model.name, model.path.name, model.path.stem, str(model.path)]


def check_model(asked: str | None, names: Collection[str]) -> None:
    if asked and asked.lower() not in {name.lower() for name in names} and not MODEL_ALIAS.fullmatch(asked):
        message = f"mobile-llm runs {next(iter(names))!r}, not {asked[:80]!r}. Ask for that, or leave out model."
        raise UnknownModelError("model", message, "model_not_found")


def read_sampling(given: Parameters) -> dict[str, Any]:
    """The engine's options, less those that are not given."""
    if (stop := given.left.get("stop")) is not None and isinstance(stop, str | list):  # apps send "" for an empty field
        given.left["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
    options = {}
    for name in SAMPLING:
        values = []
        for spelling in filter(given.left.__contains__, (name, *SYNONYMS.get(name, ()))):
            if name in UNLIMITED and given.left[spelling] == -1:
                given.left[spelling] = UNLIMITED[name]
            values.append(given.take(spelling, RULES[name]))
            if name != "max_tokens" and values[-1] != values[0]:
                raise ParameterError(spelling, f"{spelling} and {name} disagree. Give one of them.")
        if values:
            options[name] = min(values)  # the lowest of several limits keeps them all
    stops = options.get("stop", ())
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        limits = f"{MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
        raise ParameterError("stop", f"stop is limited to {limits}. Give less.")
    if bias := given.take("logit_bias", RULES["logit_bias"]):
        if not all(token.isdecimal() and len(token) < 10 for token in bias):
            raise ParameterError("logit_bias", 'The keys of logit_bias are not token ids. Write {"123": -100}.')
        options["logit_bias"] = {int(token): value for token, value in bias.items()}
    return options


def read_thinking(given: Parameters) -> dict[str, bool]:
    """The engine's `think`, if it is given."""
    efforts = Rule('"none" or "medium": thinking is off or on', lambda value: value in list(THINK_OF_EFFORT))
    template = given.within("chat_template_kwargs")
    spellings = {
        "think": given.take("think", SWITCH),
        "reasoning_effort": THINK_OF_EFFORT.get(given.take("reasoning_effort", efforts)),
        "enable_thinking": template.take("enable_thinking", SWITCH),
    }
    template.finish()
    wishes = {name: wish for name, wish in spellings.items() if wish is not None}
    if len(set(wishes.values())) > 1:
        raise ParameterError(next(iter(wishes)), f"{' and '.join(wishes)} disagree. Give one of them.")
    return {"think": any(wishes.values())} if wishes else {}


def read_response_format(given: Parameters) -> dict[str, Any] | None:
    """The schema that it asks for."""
    form = given.within("response_format")
    kinds = Rule("text, json_object or json_schema", lambda value: value in ("text", "json_object", "json_schema"))
    kind, schema = form.take("type", kinds, required=bool(form.left)), None
    if kind == "json_object":  # llama.cpp lets it carry a schema
        schema = form.take("schema", OBJECT) or {"type": "object"}
    if kind == "json_schema":
        named = form.within("json_schema")
        schema = named.take("schema", OBJECT, required=True)
        named.take("name", TEXT)
        named.take("description", TEXT)
        named.take("strict", SWITCH)  # a schema is always enforced
        named.finish()
    form.finish()
    return schema


def with_system(messages: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
    """A default system message gives way to the chat's own."""
    if not system or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]
