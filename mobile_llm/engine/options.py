"""The options of a reply: their defaults, and the checks that refuse a bad one by name."""

import difflib
import math
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from mobile_llm.errors import MobileLLMError

MAX_LOGPROBS = 20
RANDOM_SEED = -1  # as in llama.cpp, and so in the apps that are written for it


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0.7
    dynatemp_range: float = 0.0  # by which the temperature falls where the model is sure, and rises where it is not
    top_k: int = 40  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # the last tokens, of the prompt too, that repeat_penalty looks at
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report for each token
    schema: Mapping[str, Any] | None = None


class Rule(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


def whole(low: float = -math.inf, high: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high


def number(low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices)


def _are_stops(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else value
    return isinstance(stops, list | tuple) and all(isinstance(stop, str) and stop for stop in stops)


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(bias == -math.inf or number(-100, 100)(bias) for bias in value.values())


SWITCH = Rule("True or False", lambda value: isinstance(value, bool))
COUNT = Rule("a whole number, 0 or more", whole(0))
SHARE = Rule("a number from 0 to 1", number(0, 1))
PENALTY = Rule("a number from -2 to 2", number(-2, 2))
RULES = {
    "max_tokens": COUNT,
    "temperature": Rule("a number from 0 to 1000", number(0, 1000)),
    "dynatemp_range": Rule("a number from 0 to 1000", number(0, 1000)),
    "top_k": COUNT,
    "top_p": SHARE,
    "min_p": SHARE,
    "repeat_penalty": Rule("a number from 0.01 to 100", number(0.01, 100)),
    "repeat_last_n": COUNT,
    "presence_penalty": PENALTY,
    "frequency_penalty": PENALTY,
    "logit_bias": Rule("a dict from token ids to numbers from -100 to 100, or to -inf", _is_bias),
    "seed": Rule("a whole number", whole()),
    "stop": Rule("a string or a list of strings, none of them empty", _are_stops),
    "ignore_eos": SWITCH,
    "logprobs": Rule(f"a whole number from 0 to {MAX_LOGPROBS}", whole(0, MAX_LOGPROBS)),
    "schema": Rule("a JSON schema, as a dict", lambda value: isinstance(value, Mapping)),
}
RECOMMENDED = {  # the names under general.sampling
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def check(name: str, value: Any, rule: Rule, *, optional: bool = False) -> None:
    if not (optional and value is None) and not rule.holds(value):
        raise MobileLLMError(f"{name} cannot be {reprlib.repr(value)}. It must be {rule.wanted}.")


def recommended(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling settings that a model's file asks for, less any that make no sense."""
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in RECOMMENDED.items()}
    for name, unlimited in (("top_k", 0), ("repeat_last_n", sys.maxsize)):
        if whole(high=-1)(found[name]):
            found[name] = unlimited
    return {name: value for name, value in found.items() if RULES[name].holds(value)}


def read_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> Options:
    """An option that is None takes its default."""
    for name, value in given.items():
        if name not in RULES:
            close = difflib.get_close_matches(name, RULES, n=1)
            step = f"Did you mean {close[0]}?" if close else f"Use these: {', '.join(RULES)}."
            raise MobileLLMError(f"There is no option {name[:60]!r} here. {step}")
        check(name, value, RULES[name], optional=True)
    options = Options(**{**defaults, **{name: value for name, value in given.items() if value is not None}})
    check_ids(options.logit_bias, vocabulary, "logit_bias")
    if options.schema is not None and (options.stop or options.ignore_eos):
        name = "stop" if options.stop else "ignore_eos"
        raise MobileLLMError(f"With {name}, a reply might not match its schema. Leave one of them out.")
    return options


def check_ids(ids: Collection[Any], vocabulary: int, where: str) -> None:
    valid = whole(0, vocabulary - 1)
    for token in ids:
        if not (type(token) is int and 0 <= token < vocabulary) and not valid(token):
            raise MobileLLMError(f"{reprlib.repr(token)} in {where} is not a token id. Use 0 to {vocabulary - 1}.")


def read_ids(ids: Any, vocabulary: int) -> list[int]:
    values = ids.tolist() if isinstance(ids, np.ndarray) else ids
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise MobileLLMError(f"The prompt is of the type {type(values).__name__}. Pass a list of token ids.")
    tokens = list(values)
    if not tokens:
        raise MobileLLMError("The prompt is empty. Give at least one token.")
    check_ids(tokens, vocabulary, "the prompt")
    return [token if isinstance(token, int) else int(token) for token in tokens]  # a PictureToken must stay one
