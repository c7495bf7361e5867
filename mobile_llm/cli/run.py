"""`mobile-llm run`."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from mobile_llm.apps import batch
from mobile_llm.cli import inputs, options, terminal
from mobile_llm.cli.reply_view import ENDINGS, ReplyView
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.wake_lock import wake_lock

PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("model")
@click.argument("prompt", nargs=-1)
@click.option("--file", "-f", "files", type=PATH, multiple=True, help="Put a text file before the prompt. Repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--schema", type=PATH, help="Reply in JSON that fits this JSON Schema file.")
@options.json_option
@click.option("--batch", "prompts", type=PATH, help="Answer each line of a JSON Lines file.")
@click.option("--output", "-o", type=PATH, help="Where a batch's replies go, and where it resumes from.")
@click.option("--while-charging", is_flag=True, help="Pause a batch while the phone is unplugged.")
@options.wake_lock_option
@options.conversation_options
@options.sampling_options
@options.engine_options
@click.pass_context
def command(ctx: click.Context, model: str, prompt: tuple[str, ...], **flags: Any) -> int:
    """Answer PROMPT with MODEL: a short name, a .gguf file or owner/repo:QUANT.

    Files and piped input go before the prompt. The reply goes to stdout, and all else to stderr.
    """
    settings = options.sampling(flags) | {"raw": flags["raw"]}
    if not flags["raw"]:
        settings |= options.given(flags, options.CONVERSATION)
    elif any(options.on_command_line(ctx, name) for name in options.CONVERSATION):
        raise click.UsageError("--raw uses no chat template, so it takes neither --system nor --think.")
    if flags["schema"]:
        settings["schema"] = read_schema(flags["schema"])
        for name in ("stop", "ignore_eos", "think"):  # defaults that cannot go with a schema give way to it
            if not options.on_command_line(ctx, name):
                settings.pop(name, None)
    if not flags["prompts"]:
        if flags["output"] or flags["while_charging"]:
            raise click.UsageError("--output and --while-charging go with --batch.")
        return answer(model, gather(" ".join(prompt), flags["files"], flags["raw"]), settings, flags)
    if prompt or flags["files"] or not flags["output"]:
        raise click.UsageError("--batch needs --output, and takes no other prompt or file.")
    return answer_batch(model, settings, flags)


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(inputs.read_text(path))
    except (ValueError, RecursionError) as error:
        raise MobileLLMError(f"{path} is not JSON: {error}. Correct it.") from None
    if not isinstance(schema, dict):
        raise MobileLLMError(f'{path} is not a JSON Schema. It must hold an object, like {{"type": "array"}}.')
    return schema


def gather(prompt: str, files: tuple[Path, ...], raw: bool) -> str:
    """The material comes first, so that a small model has the question fresh."""
    prompt = inputs.decode(os.fsencode("" if prompt == "-" else prompt), "The prompt")
    if raw:
        text = "".join([*map(inputs.read_text, files), inputs.read_stdin(), prompt])
    else:
        text = "\n\n".join(filter(None, [*map(inputs.attachment, files), inputs.read_stdin().rstrip(), prompt]))
    if not text.strip():
        raise click.UsageError("There is no prompt. Give one, name a --file, or pipe text in.")
    return text


def answer(model: str, prompt: str, settings: Mapping[str, Any], flags: Mapping[str, Any]) -> int:
    view = ReplyView(markdown=not flags["raw"] and not flags["schema"])
    with wake_lock(flags["wake_lock"], terminal.notify), options.open_llm(model, flags, view.note) as llm:
        reply = batch.start_reply(llm, {"prompt": prompt}, **settings)
        if flags["as_json"]:
            reply.read()
            terminal.echo_json({"model": llm.name} | batch.outcome(reply))
        else:
            view.stream(reply)
    ending = ENDINGS.get(reply.finish_reason or "")
    if ending and flags["schema"]:
        raise MobileLLMError(f"The JSON is not complete. {ending}")
    asked_for = reply.finish_reason == "length" and options.on_command_line(click.get_current_context(), "max_tokens")
    if ending and not asked_for:
        view.note(ending)
    return int(reply.finish_reason == "battery")


def answer_batch(model: str, settings: Mapping[str, Any], flags: Mapping[str, Any]) -> int:
    from mobile_llm.engine import supported

    source, output = flags["prompts"], flags["output"]
    prompts = batch.parse_prompts(inputs.read_text(source, inputs.MAX_CORPUS_BYTES), str(source))
    if output.exists() and output.samefile(source):
        raise MobileLLMError(f"{output} is the file of prompts. Name another --output.")
    path = supported.fetch(model, terminal.progress)
    job = {**settings, "model": [path.name, path.stat().st_size]}
    with contextlib.closing(batch.ReplyFile(output, job)) as replies:
        if stale := len(replies.done - {prompt.key for prompt in prompts}):
            terminal.notify(f"{stale} of the replies in {output} are to prompts since changed or removed. They stay.")
        pending = [prompt for prompt in prompts if prompt.key not in replies.done]
        if pending:
            with wake_lock(flags["wake_lock"], terminal.notify), options.open_llm(model, flags) as llm:
                llm.progress = None
                batch.start_reply(llm, {"prompt": "?"}, **settings)  # a fault in the flags is told once, not each line
                for done, prompt in enumerate(pending, len(prompts) - len(pending)):
                    terminal.progress("Answering", done, len(prompts))
                    if not batch.answer(llm, prompt, replies, settings, flags["while_charging"]):
                        terminal.notify("The battery is low. Plug in, then run the same command to go on.")
                        break
        answered = sum(prompt.key in replies.done for prompt in prompts)
    terminal.notify(f"{answered} of {len(prompts)} prompts are answered in {output}.")
    if flags["as_json"]:
        terminal.echo_json({"prompts": len(prompts), "answered": answered})
    return int(answered < len(prompts))
