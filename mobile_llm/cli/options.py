"""The flags that commands share, their defaults from config.toml, and the opening of a model.

A command takes `**flags`, and passes them on: `open_llm(model, flags)`, `llm.chat(messages, **sampling(flags))`.
A flag that is given neither on the command line nor in the file is None, and the engine's default holds.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.apps.lazy_embedder import LazyEmbedder
    from mobile_llm.engine.llm import LLM
    from mobile_llm.weights.gguf_file import GGUFFile

Function = TypeVar("Function", bound=Callable[..., Any])


class Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class Integer(click.IntRange):
    name = "integer"


@dataclass(frozen=True)
class Flag:
    """Its name in Python and in config.toml is its key in the tables below."""

    spelling: str
    type: click.ParamType
    help: str
    multiple: bool = False


DEVICE = {
    "device": Flag("--device", click.Choice(["auto", "gpu", "cpu", "numpy"]), "Where to run. Default: the fastest."),
    "kernels": Flag(
        "--kernels", click.Choice(["adreno", "mali", "generic", "baseline", "cpu"]), "Force a kernel family."
    ),
    "context": Flag("--context -c", Integer(min=1), "The most tokens to hold."),
    "kv": Flag("--kv", click.Choice(["f16", "q8_0", "q4_0"]), "How the KV cache is stored. Default: f16."),
    "memory": Flag("--memory", Number(0, 1e9, min_open=True), "MB for weights; experts beyond it stream from storage."),
    "ignore_memory": Flag("--ignore-memory", click.BOOL, "Load a model that seems not to fit."),
}
SPECULATION = {
    "speculate": Flag("--speculate/--no-speculate", click.BOOL, "Check guessed tokens, for speed. Default: on."),
    "draft": Flag("--draft", click.STRING, "A small model to guess them, or none. Default: the model's own drafter."),
}
ADAPTER = {"lora": Flag("--lora", click.STRING, "A LoRA adapter's GGUF file.")}
VISION = {
    "mmproj": Flag("--mmproj", click.STRING, "The vision projector's file. Default: the model's own."),
    "detail": Flag("--detail", click.Choice(["low", "auto", "high"]), "Pictures' detail against time. Default: auto."),
}
POWER = {
    "power": Flag("--power", click.Choice(["fast", "balanced", "cool"]), "Speed against heat. Default: balanced."),
    "max_temp": Flag("--max-temp", Number(20, 60), "Pause at this battery temperature, in Celsius. Default: 45."),
    "min_battery": Flag("--min-battery", Number(0, 100), "Stop at this percentage when unplugged."),
    "max_rate": Flag("--max-rate", Number(min=0, min_open=True), "The most tokens a second."),
}
SAMPLING = {
    "max_tokens": Flag("--max-tokens -n", Integer(min=1), "The longest reply."),
    "temperature": Flag("--temperature", Number(0, 1000), "0 always takes the likeliest token."),
    "top_k": Flag("--top-k", Integer(min=0), "Sample from this many tokens; 0 for all."),
    "top_p": Flag("--top-p", Number(0, 1), "Sample from this much of the probability."),
    "min_p": Flag("--min-p", Number(0, 1), "Drop tokens below this share of the likeliest."),
    "repeat_penalty": Flag("--repeat-penalty", Number(0.01, 100), "Discourage recent tokens; 1 is off."),
    "repeat_last_n": Flag("--repeat-last-n", Integer(min=0), "How many tokens are recent. Default: 64."),
    "presence_penalty": Flag("--presence-penalty", Number(-2, 2), "Discourage tokens already used."),
    "frequency_penalty": Flag("--frequency-penalty", Number(-2, 2), "Discourage tokens by how often they are used."),
    "seed": Flag("--seed", Integer(min=-1), "Make sampling repeatable; -1 is random."),
    "stop": Flag("--stop", click.STRING, "End the reply before this text. Repeatable.", multiple=True),
    "ignore_eos": Flag("--ignore-eos", click.BOOL, "Go on past the model's end of turn."),
}
CONVERSATION = {
    "system": Flag("--system", click.STRING, "The system message."),
    "think": Flag("--think/--no-think", click.BOOL, "Switch a reasoning model's thinking on or off."),
}
WAKE_LOCK = {"wake_lock": Flag("--wake-lock", click.BOOL, "Keep the phone awake until the work ends.")}
EMBEDDER = {
    "embedder": Flag("--embedder", click.STRING, "The embedding model, or none. Default: all-minilm, if stored.")
}
ADDRESS = {
    "host": Flag("--host", click.STRING, "The server's address. Default: 127.0.0.1, this device only."),
    "port": Flag("--port", Integer(0, 65535), "The server's port. Default: 8080."),
}
IDLE = {"idle_minutes": Flag("--idle-minutes", Number(min=0), "Free a model that is unused so long. Default: 5.")}
ENGINE = DEVICE | ADAPTER | VISION | SPECULATION | POWER
EMBEDDER_ENGINE = {
    name: ENGINE[name] for name in ("device", "kernels", "ignore_memory", "power", "max_temp", "min_battery")
}


def with_flags(flags: Mapping[str, Flag]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for name, flag in reversed(list(flags.items())):
            kind: dict[str, Any] = {"is_flag": True} if flag.type is click.BOOL else {"type": flag.type}
            function = click.option(
                *flag.spelling.split(), name, help=flag.help, multiple=flag.multiple, callback=or_setting, **kind
            )(function)
        return function

    return decorate


device_options = with_flags(DEVICE)
engine_options = with_flags(ENGINE)  # the device, pictures, speculation and power
sampling_options = with_flags(SAMPLING)
conversation_options = with_flags(CONVERSATION)
embedder_option = with_flags(EMBEDDER)
wake_lock_option = with_flags(WAKE_LOCK)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def on_command_line(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE


def or_setting(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    """The value from the command line, or else from config.toml, or else None."""
    assert param.name
    if on_command_line(ctx, param.name):
        return value
    if "settings" not in ctx.meta:
        ctx.meta["settings"] = read_settings()
    return ctx.meta["settings"].get(param.name)


def read_settings() -> dict[str, Any]:
    import tomllib

    from mobile_llm.storage import config_dir

    path = config_dir() / "config.toml"
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        if twice := next((key for key in table if "-" in key and key.replace("-", "_") in table), None):
            raise ValueError(f"{twice} is set twice, once as {twice.replace('-', '_')}")
        return dict(checked_setting(key, value) for key, value in table.items())
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError:
        raise MobileLLMError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise MobileLLMError(f"{path}: {str(error).rstrip('.')}.\nCorrect the file, or delete it.") from None


def checked_setting(key: str, value: object) -> tuple[str, Any]:
    known = ENGINE | SAMPLING | CONVERSATION | WAKE_LOCK | EMBEDDER | ADDRESS | IDLE
    known |= {"model": Flag("", click.STRING, "")}
    name = key.replace("-", "_")
    if name not in known:
        import difflib

        if isinstance(value, dict):
            raise ValueError(f"settings stand at the top of the file, not under [{key}]")
        close = difflib.get_close_matches(name.lower(), known, n=1)
        raise ValueError(f"unknown setting {key!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))
    flag = known[name]
    kinds: dict[str, tuple[str, list[type]]] = {
        "boolean": ("true or false", [bool]),
        "integer": ("a whole number", [int]),
        "number": ("a number", [int, float]),
    }
    wanted, types = kinds.get(flag.type.name, ("text in quotes", [str]))
    items = value if flag.multiple and isinstance(value, list) else [value]
    if any(type(item) not in types for item in items):
        raise ValueError(f"{key} must be {wanted}, not {value!r}")
    try:
        items = [flag.type.convert(item, None, None) for item in items]
    except click.BadParameter as error:
        raise ValueError(f"{key}: {error.message}") from None
    return name, tuple(filter(None, items)) if flag.multiple else items[0]


def given(flags: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags.get(name) is not None}


def sampling(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for `llm.chat` and `llm.generate`."""
    return given(flags, SAMPLING)


def open_llm(
    model: "str | GGUFFile", flags: Mapping[str, Any], notify: Callable[[str], None] = terminal.notify
) -> "LLM":
    """Load a model, with notices and progress on stderr. Flags that are not the engine's are passed over."""
    from mobile_llm.engine.llm import LLM

    settings: dict[str, Any] = given(flags, ENGINE) | ({"draft": False} if flags.get("draft") == "none" else {})
    return LLM(model, **settings, notify=notify, progress=terminal.progress)


def lazy_embedder(flags: Mapping[str, Any], notify: Callable[[str], None] = terminal.notify) -> "LazyEmbedder":
    """The model of --embedder, on the device and under the power settings of the language model."""
    from mobile_llm.apps.lazy_embedder import LazyEmbedder

    settings = given(flags, EMBEDDER_ENGINE)
    return LazyEmbedder(flags.get("embedder"), **settings, notify=notify, progress=terminal.progress)
