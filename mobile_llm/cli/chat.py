"""`mobile-llm chat`."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.apps import chats
from mobile_llm.cli import chat_settings, inputs, model_menu, options, slash, terminal
from mobile_llm.cli.conversation import Conversation
from mobile_llm.cli.signals import Termination
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.cli.line_editor import LineEditor


@click.command()
@click.argument("model", required=False)
@click.option("--resume", "-r", is_flag=True, help="Go on from the latest chat.")
@click.option("--id", "chat_id", metavar="ID", help="Go on from this chat.")
@click.option("--file", "-f", "files", metavar="PATH", multiple=True, help="Attach this, as /file does.")
@options.embedder_option
@options.conversation_options
@options.sampling_options
@options.engine_options
@click.pass_context
def command(ctx: click.Context, model: str | None, resume: bool, chat_id: str | None, **flags: Any) -> int:
    """Talk with MODEL: a short name, a .gguf file or owner/repo:QUANT.

    Each turn is saved. From a pipe, each line is a message or a slash command.
    """
    saved = chats.load(chat_id) if chat_id else latest_chat() if resume else None
    is_own_model = not model
    model = model or (saved.model if saved else options.read_settings().get("model") or model_menu.pick())
    settings, ending = chat_settings.from_flags(flags, saved), Termination()
    with ending.handled(), contextlib.ExitStack() as opened:
        editor = None
        if terminal.is_interactive():
            from mobile_llm.cli.line_editor import LineEditor

            editor = LineEditor(slash.COMMANDS)
            opened.enter_context(editor.holding_keys())
        try:
            talk = opened.enter_context(contextlib.closing(Conversation(model, flags, settings, ending)))
        except MobileLLMError as error:
            if saved and is_own_model:
                raise MobileLLMError(f"{error}\nOr name a model: mobile-llm chat MODEL --id {saved.id}") from None
            raise
        if editor:
            talk.view.note(f"{talk.llm.name} on {talk.llm.info.gpu or 'the CPU'} · /help")
        if saved:
            talk.resume(saved, settings)
            if options.on_command_line(ctx, "system"):
                talk.set_system(flags["system"])
        for path in flags["files"]:
            slash.attach(talk, Path(path))
        return at_terminal(talk, editor) if editor else from_pipe(talk)


def latest_chat() -> chats.Chat:
    for offset in itertools.count(step=5):
        if not (found := chats.recent(5, offset)):
            break
        for summary in found:
            if not summary.error:
                return chats.load(summary.id)
            terminal.notify(summary.error)
    raise MobileLLMError("There is no saved chat to resume. Start one with `mobile-llm chat`.")


def succeeds(talk: Conversation, action: Callable[..., None], *arguments: Any, **keywords: Any) -> bool:
    """A refusal is shown, and the chat goes on."""
    try:
        action(*arguments, **keywords)
        return True
    except BrokenPipeError:
        raise
    except (MobileLLMError, OSError) as error:
        talk.view.note(f"Error: {terminal.describe(error) if isinstance(error, OSError) else error}", style="")
        return False


def from_pipe(talk: Conversation) -> int:
    failed = False
    with contextlib.suppress(slash.Leave):
        for line in inputs.stdin_lines():
            if line.strip():
                failed |= not succeeds(talk, slash.handle, talk, line)
    return int(failed)


def at_terminal(talk: Conversation, editor: "LineEditor") -> int:
    talk.between_tokens = editor.collect_keys
    try:
        return read_and_answer(talk, editor)
    finally:
        if unread := editor.unread_text():
            talk.keep_draft(unread)


def read_and_answer(talk: Conversation, editor: "LineEditor") -> int:
    def keep_draft(text: str) -> None:
        talk.keep_draft("" if slash.COMMAND.fullmatch(text.strip()) or text.strip() in ("", "/") else text)

    warned = False
    while True:
        try:
            prefill, editing, talk.prefill, talk.editing = talk.prefill, talk.editing, "", False
            sys.stdout.write("\n")
            with talk.ending.deferred(editor.end):  # an exit raised inside the prompt's event loop can hang it
                line = editor.read(prefill, talk.chat.id, keep_draft)
            if line is None:
                raise slash.Leave
            if line.strip():
                succeeds(talk, slash.handle, talk, line, replace=editing)
                warned = False
        except KeyboardInterrupt:
            talk.view.note("Ctrl-D or /exit leaves.")
        except slash.Leave:
            if warned or succeeds(talk, talk.put_away):
                return 0
            talk.view.note("Or copy it to another disk with /save PATH. Leaving again drops the unsaved turns.")
            warned = True
