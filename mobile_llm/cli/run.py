"""`mobile-llm run`."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.apps import plain_text
from mobile_llm.cli import options, terminal
from mobile_llm.cli.material import Material
from mobile_llm.cli.reply_view import ENDINGS, ReplyView
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.wake_lock import wake_lock

if TYPE_CHECKING:
    from mobile_llm.apps.batch import Settings

PATH = click.Path(path_type=Path, readable=False)
FILE_FLAGS = ("-f", "--file", "--schema", "--batch")
LIKE_A_MODEL = re.compile(r"(?=.*\d)(?=.*[a-z])[\w.]+[-:]\S+|[a-z]+\d[\d.]*", re.ASCII)  # qwen3-9b, llama3


class Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A shell turns `-f *.md` into `-f a.md b.md`, so the flag holds for each path that follows its own."""
        spelled: list[str] = []
        for index, word in enumerate(args):
            if word == "--":
                return super().parse_args(ctx, spelled + args[index:])
            follows_a_file = len(spelled) > 1 and spelled[-2] in FILE_FLAGS and not word.startswith("-")
            if follows_a_file and os.path.lexists(word) and not word.lower().endswith(".gguf"):
                spelled.append(spelled[-2])
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def one_path(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
    if len(paths) > 1:
        raise click.BadParameter(f"it takes one file, and got both {paths[0]} and {paths[1]}.")
    return paths[0] if paths else None


@click.command(cls=Run)
@click.argument("words", nargs=-1, metavar="[MODEL] [PROMPT]...")
@click.option(
    "--file", "-f", "files", type=PATH, multiple=True, help="Read files, folders or pictures before the prompt."
)
@click.option("--summarise", "--summarize", is_flag=True, help="Summarise the files and piped input, of any length.")
@options.embedder_option
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option(
    "--schema", type=PATH, multiple=True, callback=one_path, help="Reply in JSON that fits this JSON Schema file."
)
@options.json_option
@click.option(
    "--batch", "prompts", type=PATH, multiple=True, callback=one_path, help="Answer each line of a file: text or JSON."
)
@click.option("--output", "-o", type=PATH, help="Where a batch's replies go, and where it resumes from.")
@click.option("--while-charging", is_flag=True, help="Pause a batch while the phone is unplugged.")
@options.wake_lock_option
@options.conversation_options
@options.sampling_options
@options.engine_options
@click.pass_context
def command(ctx: click.Context, words: tuple[str, ...], **flags: Any) -> int:
    """Answer PROMPT with MODEL: a short name, a .gguf file or owner/repo:QUANT.

    MODEL may be left out where config.toml names one. Files and piped input go before the prompt. The reply goes to
    stdout, and all else to stderr. With --batch, PROMPT is an instruction that goes before each line.
    """
    from mobile_llm.apps.batch import Settings

    model, prompt = model_and_prompt(words)
    chosen = options.sampling(flags)
    if not flags["raw"]:
        chosen |= options.given(flags, options.CONVERSATION)
    elif any(options.on_command_line(ctx, name) for name in options.CONVERSATION):
        raise click.UsageError("--raw uses no chat template, so it takes neither --system nor --think.")
    settings = Settings(chosen, flags["raw"], [name for name in chosen if options.on_command_line(ctx, name)])
    if flags["schema"]:
        settings = replace(settings, options=settings.under_schema() | {"schema": read_schema(flags["schema"])})
    if not flags["prompts"]:
        if flags["output"] or flags["while_charging"]:
            raise click.UsageError("--output and --while-charging go with --batch.")
        return answer(model, Material(" ".join(prompt), flags), settings, flags)
    if flags["files"] or flags["summarise"] or not flags["output"]:
        raise click.UsageError("--batch needs --output, and takes no other file, nor --summarise.")
    return answer_batch(model, " ".join(prompt), settings, flags)


def model_and_prompt(words: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    configured = options.read_settings().get("model")
    if configured and not (words and is_model(words)):
        return configured, words
    if not words or (len(words) == 1 and not is_model(words) and " " in words[0]):
        raise click.UsageError("No model is named. Run `mobile-llm run MODEL PROMPT`, or set `model` in config.toml.")
    return words[0], words[1:]


def is_model(words: tuple[str, ...]) -> bool:
    """Whether the first is meant as a model. A misspelt name must be refused, and not become part of the prompt."""
    from mobile_llm.weights import names

    first = words[0]
    if len(first.split()) > 1:  # a quoted prompt, or a path with a space
        path = os.path.expanduser(first)
        is_file = len(words) > 1 and path.lower().endswith(".gguf")
        return is_file or os.path.exists(path) or (":" in path and os.path.isdir(path.rpartition(":")[0]))
    with contextlib.suppress(MobileLLMError):
        return bool(names.parse(first))
    before_a_quoted_prompt = len(words) == 2 and len(words[1].split()) > 1
    return before_a_quoted_prompt or bool(LIKE_A_MODEL.fullmatch(first.lower()))


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(plain_text.read_text(path))
    except (ValueError, RecursionError) as error:
        raise MobileLLMError(f"{path} is not JSON: {error}. Correct it.") from None
    if not isinstance(schema, dict):
        raise MobileLLMError(f'{path} is not a JSON Schema. It must hold an object, like {{"type": "array"}}.')
    return schema


def answer(model: str, material: Material, settings: "Settings", flags: Mapping[str, Any]) -> int:
    from mobile_llm.apps import batch

    view = ReplyView(markdown=not flags["raw"] and not flags["schema"])
    with wake_lock(flags["wake_lock"], terminal.notify), options.open_llm(model, flags, view.note) as llm:
        prompt, sources = material.prompt(llm, settings.options, view.note)
        reply, _ = batch.start_reply(llm, material.request(prompt), settings)
        if flags["as_json"]:
            reply.read()
            terminal.echo_json({"model": llm.name} | batch.outcome(reply) | ({"sources": sources} if sources else {}))
        else:
            view.stream(reply)
            view.list_sources(sources)
    ending = ENDINGS.get(reply.finish_reason or "")
    if ending and flags["schema"]:
        raise MobileLLMError(f"The JSON is not complete. {ending}")
    asked_for = reply.finish_reason == "length" and options.on_command_line(click.get_current_context(), "max_tokens")
    if ending and not asked_for and reply.finish_reason != "battery":  # the governor has told of that
        view.note(ending)
    return int(reply.finish_reason == "battery")


def answer_batch(model: str, instruction: str, settings: "Settings", flags: Mapping[str, Any]) -> int:
    from mobile_llm.apps import batch
    from mobile_llm.apps.batch_output import ReplyFile
    from mobile_llm.engine import supported

    source, output = flags["prompts"], flags["output"]
    text = plain_text.read_text(source, plain_text.MAX_CORPUS_BYTES)
    prompts = batch.parse_prompts(text, str(source), source.parent, instruction)
    if output.exists() and output.samefile(source):
        raise MobileLLMError(f"{output} is the file of prompts. Name another --output.")
    path = supported.fetch(model, terminal.progress)
    common = {**settings.options, "raw": settings.raw} | ({"instruction": instruction} if instruction else {})
    adapter = Path(flags["lora"]).expanduser() if flags["lora"] else None
    with contextlib.closing(ReplyFile(output, path, common, adapter)) as replies:
        if stale := len(replies.done - {prompt.key for prompt in prompts}):
            terminal.notify(f"{stale} of the replies in {output} are to prompts since changed or removed. They stay.")
        pending = [prompt for prompt in prompts if prompt.key not in replies.done]
        if pending:
            with wake_lock(flags["wake_lock"], terminal.notify), options.open_llm(model, flags) as llm:
                llm.progress = None
                batch.start_reply(llm, {"prompt": "?"}, settings)  # a fault in the flags is told once, not each line
                done = len(prompts) - len(pending)
                terminal.progress("Answering", done, len(prompts))
                for _ in batch.answer(llm, pending, replies, settings, flags["while_charging"]):
                    done += 1
                    terminal.progress("Answering", done, len(prompts))
            replies.sort()
            if done < len(prompts):
                terminal.notify("The battery is low. Plug in, then run the same command to go on.")
        answered = sum(prompt.key in replies.done for prompt in prompts)
    terminal.notify(f"{answered} of {len(prompts)} prompts are answered in {output}.")
    if flags["as_json"]:
        terminal.echo_json({"prompts": len(prompts), "answered": answered})
    return int(answered < len(prompts))
