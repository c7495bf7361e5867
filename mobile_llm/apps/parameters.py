"""Reads a reply's options from a JSON object: a request, or a line of a batch. Each is honoured, or refused by name."""

import json
import re
import sys
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from mobile_llm.engine.options import COUNT, RULES, SWITCH, Rule, check, one_of
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.embedder import Embedder
    from mobile_llm.engine.llm import LLM

MAX_STOPS, MAX_STOP_LENGTH = 32, 1000
# The options that the engine takes under the same name.
SAMPLING = ["max_tokens", "stop", "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"]
SAMPLING += ["top_k", "min_p", "repeat_penalty", "repeat_last_n", "ignore_eos", "dynatemp_range"]
# What other servers call them.
SYNONYMS = {
    "max_tokens": ["max_completion_tokens", "n_predict", "max_new_tokens", "max_output_tokens", "num_predict"],
    "stop": ["stop_sequences"],
    "repeat_penalty": ["repetition_penalty", "rep_pen"],
}
UNLIMITED = {"max_tokens": sys.maxsize, "top_k": 0, "repeat_last_n": sys.maxsize}  # what -1 means for each
NOT_WITH_SCHEMA = ("stop", "ignore_eos")
# Parameters that we can honour only at the values that change nothing.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False, True],
    "modalities": [["text"]],
    "service_tier": ["auto", "default", "flex", "priority", "standard_only"],
    "verbosity": ["medium"],
    "cache_prompt": [True, False],
    "prompt_cache_retention": ["in_memory", "in-memory", "24h"],
    "logprobs": [False],
    "top_logprobs": [0],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "drop_old_turns": [False],
    "stream_options.include_obfuscation": [False, True],
    "text.verbosity": ["medium"],
    "background": [False],
    "reasoning.exclude": [False],
    "include_reasoning": [True],
    "thinking.display": ["summarized"],
    "reasoning_format": ["auto", "deepseek"],
    "skip_special_tokens": [True, False],  # control tokens are never part of a reply's text
    "add_bos_token": [True],
    "do_sample": [True],
    "penalize_newline": [True],
    "shift": [False],
    "context": [[]],
    **{name: [""] for name in ("grammar", "grammar_string", "negative_prompt", "template")},
    **{name: [False] for name in ("ban_eos_token", "early_stopping", "dynamic_temperature", "use_beam_search")},
    **{name: [1] for name in ("typical_p", "typical", "tfs", "tfs_z", "num_beams", "length_penalty", "guidance_scale")},
    **{name: [1] for name in ("encoder_repetition_penalty", "dynatemp_exponent")},
    **{name: [0] for name in ("top_a", "mirostat", "mirostat_mode", "xtc_probability", "dry_multiplier", "n_probs")},
    **{name: [0] for name in ("smoothing_factor", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "skew")},
    **{name: [0] for name in ("no_repeat_ngram_size", "min_length", "min_tokens", "min_keep")},
    **{name: [0, -1] for name in ("top_n_sigma", "nsigma")},
}
# No value of these changes a reply: labels, the settings of samplers that must be off, and how to load a model.
INERT = {"user", "safety_identifier", "prompt_cache_key", "metadata", "cache_control", "timings_per_token"}
INERT |= {"mirostat_tau", "mirostat_eta", "xtc_threshold", "smoothing_curve", "dry_base", "dry_allowed_length"}
INERT |= {"dry_penalty_last_n", "dry_sequence_breakers", "reasoning.summary", "reasoning.generate_summary"}
INERT |= {"num_keep", "n_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "numa", "low_vram"}
INERT |= {"use_mmap", "use_mlock", "f16_kv"}
# Apps send these when they cannot be told another name. They never mean a GGUF file, unlike gpt-oss or gpt2.
PLACEHOLDER = re.compile(
    r"(?:chat)?gpt-\d.*|o\d(?:-.*)?|claude-.*|(?:(?:default|local|models?|auto|any|none|my|your|custom|loaded|current"
    r"|mobile|llm|name|not|needed|unused|dummy|placeholder|test|openai|ollama|llama[._-]?cpp|lm-?studio)[ ./_-]?)+",
    re.IGNORECASE,
)
# A template has a switch, and no levels.
THINK_OF_EFFORT = dict.fromkeys(("none", "minimal"), False) | dict.fromkeys(
    ("low", "medium", "high", "xhigh", "max"), True
)
EFFORT = one_of("auto", *THINK_OF_EFFORT)
LIST = Rule("a list", lambda value: isinstance(value, list))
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
            if name in INERT:
                continue
            if name not in NEUTRAL:
                raise ParameterError(name, f"{name} is not supported. Leave it out.", "unsupported_parameter")
            if value not in NEUTRAL[name]:
                only = " or ".join(map(json.dumps, NEUTRAL[name]))
                raise ParameterError(name, f"{name} can only be {only} here. Leave it out.", "unsupported_value")


def model_names(model: "LLM | Embedder") -> list[str]:
    return [model.name, model.path.name, model.path.stem, str(model.path)]


def is_placeholder(name: str) -> bool:
    return len(name) <= 80 and PLACEHOLDER.fullmatch(name) is not None


def check_model(asked: str | None, names: Collection[str]) -> None:
    if asked and asked.lower() not in {name.lower() for name in names} and not is_placeholder(asked):
        message = f"mobile-llm runs {next(iter(names))!r}, not {asked[:80]!r}. Ask for that, or leave out model."
        raise UnknownModelError("model", message, "model_not_found")


def read_sampling(given: Parameters) -> dict[str, Any]:
    """The engine's options, less those that are not given."""
    for name in ("stop", *SYNONYMS["stop"]):
        if isinstance(stop := given.left.get(name), str | list):  # apps send "" for an empty field
            given.left[name] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
    if (window := given.take("repetition_penalty_range", COUNT)) is not None:  # there, 0 is the whole context
        given.left.setdefault("repeat_last_n", window or -1)
    if "repeat_penalty" in given.left and given.left.get("repetition_penalty") == 1:  # apps send it by habit
        del given.left["repetition_penalty"]
    if given.left.get("logit_bias") == []:
        del given.left["logit_bias"]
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


def read_thinking(given: Parameters) -> dict[str, Any]:
    """The engine's `think` and `thinking_budget`, if they are given in any server's spelling."""
    template, reasoning, thinking = map(given.within, ("chat_template_kwargs", "reasoning", "thinking"))
    think = given.take(
        "think", Rule(f"true, false or {EFFORT.wanted}", lambda it: SWITCH.holds(it) or EFFORT.holds(it))
    )
    kind = thinking.take("type", one_of("enabled", "adaptive", "disabled"), required=bool(thinking.left))
    spellings = {
        "think": THINK_OF_EFFORT.get(think) if isinstance(think, str) else think,
        "reasoning_effort": THINK_OF_EFFORT.get(given.take("reasoning_effort", EFFORT)),
        "enable_thinking": given.take("enable_thinking", SWITCH),
        "chat_template_kwargs.enable_thinking": template.take("enable_thinking", SWITCH),
        "chat_template_kwargs.thinking": template.take("thinking", SWITCH),
        "reasoning.effort": THINK_OF_EFFORT.get(reasoning.take("effort", EFFORT)),
        "reasoning.enabled": reasoning.take("enabled", SWITCH),
        "thinking": kind and kind != "disabled",
    }
    limits = given.take("thinking_budget", COUNT), thinking.take("budget_tokens", COUNT)
    budgets = [each for each in (*limits, reasoning.take("max_tokens", COUNT) or None) if each is not None]
    for each in (template, reasoning, thinking):
        each.finish()
    wishes = {name: wish for name, wish in spellings.items() if wish is not None}
    if len(set(wishes.values())) > 1:
        raise ParameterError(next(iter(wishes)), f"{' and '.join(wishes)} disagree. Give one of them.")
    options: dict[str, Any] = {"think": any(wishes.values())} if wishes else {}
    return options | ({"thinking_budget": min(budgets)} if budgets else {})


def read_response_format(
    given: Parameters, name: str = "response_format", nested: bool = True
) -> dict[str, Any] | None:
    """The schema that it asks for. Unless it is `nested`, that stands beside the type."""
    form = given.within(name)
    kinds = Rule("text, json_object or json_schema", lambda value: value in ("text", "json_object", "json_schema"))
    kind, schema = form.take("type", kinds, required=bool(form.left)), None
    if kind == "json_object":  # llama.cpp lets it carry a schema
        schema = form.take("schema", OBJECT) or {"type": "object"}
    if kind == "json_schema":
        named = form.within("json_schema") if nested else form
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
