"""The chat's slash commands."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from mobile_llm.apps import chat_pictures, chats, turn
from mobile_llm.apps.attachments import Attachments, free_tokens
from mobile_llm.apps.documents import consultation
from mobile_llm.cli import clipboard, model_menu, slash_chats, slash_settings, terminal
from mobile_llm.cli.conversation import Conversation, decode_rate, is_companion
from mobile_llm.errors import MobileLLMError
from mobile_llm.images import camera
from mobile_llm.images.picture import Picture
from mobile_llm.storage import replacing

COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)  # so "/etc/hosts is..." is a message
CODE_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,})[^\n]*\n(.*?)(?:\n[ \t]*\1[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


class Leave(Exception):
    """The user is done."""


def show_help(talk: Conversation, argument: str) -> None:
    for line in terminal.table([(f"/{name} {operand}", summary) for name, (operand, summary, _) in COMMANDS.items()]):
        terminal.notify(line)
    talk.view.note("End a line with \\ to go on below it. Ctrl-C stops a reply. Start with // to send a slash.")


def new(talk: Conversation, argument: str) -> None:
    talk.put_away()
    talk.begin(talk.system)
    talk.view.note("New chat.")


def last_question(talk: Conversation) -> str:
    if talk.refused:
        return talk.refused.question
    if (index := turn.last_question(talk.chat.messages)) == len(talk.chat.messages):
        raise MobileLLMError("There is no message yet. Type one first.")
    return talk.chat.messages[index]["content"]


def retry(talk: Conversation, argument: str) -> None:
    talk.ask(last_question(talk), replace=True)


def edit(talk: Conversation, argument: str) -> None:
    question = last_question(talk)
    if argument:
        talk.ask(argument, replace=True)
    elif terminal.is_interactive():
        talk.prefill, talk.editing = question, True
    else:
        raise MobileLLMError("Give the new message too: /edit TEXT")


def continue_reply(talk: Conversation, argument: str) -> None:
    talk.continue_reply()


def undo(talk: Conversation, argument: str) -> None:
    talk.prefill = talk.undo()
    talk.view.note("The last turn is removed.")


def copy(talk: Conversation, argument: str) -> None:
    if argument.lower() not in ("", "code"):
        raise MobileLLMError("/copy takes the last reply, and `/copy code` its last block of code.")
    text = next((each["content"] for each in reversed(talk.chat.messages) if each["role"] == "assistant"), "")
    if argument:
        text = next((code for _, code in reversed(CODE_BLOCK.findall(text))), "")
    if not text:
        raise MobileLLMError("The last reply has no block of code." if argument else "There is no reply to copy yet.")
    clipboard.copy(text)
    talk.view.note("Copied.")


def system(talk: Conversation, argument: str) -> None:
    if argument:
        talk.set_system(None if argument == "-" else argument)
    talk.view.note(f"System message: {talk.system}" if talk.system else "No system message.")


def path_in(argument: str) -> Path:
    return Path(os.path.expanduser(argument.strip("'\"")))


def file(talk: Conversation, argument: str) -> None:
    if not argument:
        raise MobileLLMError("Name a file or a folder: /file PATH")
    if argument == "-":
        return detach(talk)
    attach(talk, path_in(argument))


def attach(talk: Conversation, path: Path) -> None:
    attachments, room = talk.attachments, free_tokens(talk.llm, "", talk.system, talk.sampling.get("max_tokens"))
    if isinstance(document := attachments.add(path), Picture):
        return announce(talk, document)
    try:
        if (count := document.tokens(talk.llm, room)) <= room:
            note = f"{document.path.name} ({count} tokens) goes with your next message."
        elif document.searchable:
            count = talk.library.prepare([document.path], attachments.problems, terminal.progress)
            note = (
                f"{document.path.name} ({count:,} passages) does not fit the context, so each question will search it."
            )
        else:
            raise MobileLLMError(f"{path} has {count} tokens, and {room} are free. Save it as a file first.")
    except BaseException:
        attachments.documents.remove(document)
        raise
    attachments.problems.end_batch()
    talk.view.note(note)


def photo(talk: Conversation, argument: str) -> None:
    talk.llm.vision.open()
    announce(talk, talk.attachments.add_picture(camera.take_photo(), "The photo"))


def announce(talk: Conversation, picture: Picture) -> None:
    """It stays attached even if the model cannot see it: one from the share sheet could not be named again."""
    talk.view.note(f"{picture.name} ({picture.size[0]} x {picture.size[1]}) goes with your next message.")
    try:
        talk.llm.vision.open()
    except MobileLLMError as refusal:
        talk.view.note(f"{refusal}\n/model NAME switches, and `/file -` drops the picture.", style="")


def detach(talk: Conversation) -> None:
    searched, talk.attachments = consultation.searched_in(talk.chat), Attachments(talk.attachments.problems)
    if searched:
        consultation.search_in(talk.chat, [])
        talk.save()
        consultation.remove_uploads(searched)
    talk.view.note("Nothing is attached now.")


def summarise(talk: Conversation, argument: str) -> None:
    """The named path, or else what has just been attached, or else the documents that this chat searches."""
    pending, chosen = talk.attachments, Attachments(talk.attachments.problems)
    if argument or not pending.documents:
        chosen.add_all([path_in(argument)] if argument else consultation.searched_in(talk.chat))
    else:
        chosen = pending
    if not chosen.documents:
        raise MobileLLMError("Name a file or a folder: /summarise PATH")
    prompt = chosen.summary_prompt(talk.llm, "", talk.system, talk.sampling, terminal.progress)
    if chosen is pending:
        searched = chosen.compose(talk.llm, "").searched
        consultation.search_in(talk.chat, [*consultation.searched_in(talk.chat), *searched])
    talk.attachments = Attachments(pending.problems)
    talk.attachments.pictures = chosen.pictures
    try:
        talk.ask(prompt, search=False)
    finally:
        if chosen is not pending:
            talk.attachments = pending


def model(talk: Conversation, argument: str) -> None:
    if argument:
        kept = {name: value for name, value in talk.chat.settings.items() if not is_companion(name, value)}
        talk.switch_model(argument, kept)
    else:
        model_menu.show(model_menu.choices(), numbered=False)
    talk.view.note(f"Model: {talk.llm.name}")


def save(talk: Conversation, argument: str) -> None:
    if not talk.chat.title:
        raise MobileLLMError("There is nothing to save yet.")
    if not argument:
        talk.save()
        return talk.view.note(f"Saved in {chats.path_of(talk.chat.id)}")
    path = path_in(argument)
    if os.path.lexists(path):
        raise MobileLLMError(f"{path} exists. Choose another name.")
    text = "\n".join(f"## {each['role'].title()}\n\n{links(each)}{each['content']}\n" for each in talk.chat.messages)
    with replacing(path) as copy:
        copy.write(chats.encode(talk.chat) if path.suffix.lower() == ".json" else terminal.clean(text).encode())
    talk.view.note(f"Wrote {path}")


def links(message: chats.Message) -> str:
    return "".join(
        f"![]({(chat_pictures.folder() / name).as_uri()})\n\n" for name in message.get(chat_pictures.KEY, [])
    )


def stats(talk: Conversation, argument: str) -> None:
    llm, reply = talk.llm, talk.last
    lines = {
        "Model": llm.name,
        "Runs on": f"{llm.info.gpu or 'CPU'}, {llm.info.kernels or 'NumPy'} kernels",
        "Why": llm.info.reason,
        "Context": f"{llm.context_used} of {llm.context} tokens",
        "Chat": talk.chat.id,
        "Phone": llm.governor.readings().summary() or "no sensor answers",
    }
    if reply:
        read = reply.prompt_tokens - reply.cached_tokens
        lines["Read"] = f"{read} tokens in {reply.prefill_seconds:.2f} s, {reply.cached_tokens} reused"
        lines["Wrote"] = f"{reply.generated_tokens} tokens, {decode_rate(reply) or 0:.1f} tok/s"
        if llm.drafters:
            lines["Drafts"] = f"{reply.drafts} ({', '.join(llm.drafters)})"
    for label, value in lines.items():
        talk.view.note(f"{label}: {value}", style="")


def leave(talk: Conversation, argument: str) -> None:
    raise Leave


COMMANDS: dict[str, tuple[str, str, Callable[[Conversation, str], None]]] = {
    "help": ("", "this list", show_help),
    "new": ("", "start a new chat", new),
    "retry": ("", "answer again", retry),
    "continue": ("", "go on with a cut reply", continue_reply),
    "edit": ("[TEXT]", "change your message", edit),
    "undo": ("", "remove the last turn", undo),
    "copy": ("[code]", "copy the last reply", copy),
    "file": ("PATH", "attach; - detaches", file),
    "photo": ("", "attach a new photo", photo),
    "summarise": ("[PATH]", "summarise a document", summarise),
    "system": ("[TEXT]", "show, set or clear (-)", system),
    "think": ("[on|off]", "switch thinking", slash_settings.think),
    "set": ("[NAME VALUE]", "show or set options", slash_settings.set_setting),
    "model": ("[NAME]", "list or switch models", model),
    "chats": ("[N|WORDS]", "list, open or search", slash_chats.list_or_open),
    "rename": ("TEXT", "name this chat", slash_chats.rename),
    "delete": ("[N]", "delete a chat", slash_chats.delete),
    "save": ("[PATH]", "copy to .md or .json", save),
    "stats": ("", "device, speed, context", stats),
    "exit": ("", "leave, as Ctrl-D does", leave),
}
ALIASES = {"?": "help", "summarize": "summarise", "quit": "exit", "bye": "exit"}


def handle(talk: Conversation, line: str, *, replace: bool = False) -> None:
    """Carry out a command, or send a message."""
    found = COMMAND.fullmatch(line.strip())
    name = ALIASES.get(found[1].lower(), found[1].lower()) if found else None
    if name not in ("save", "copy", "exit"):  # what is still on the screen may be rescued
        talk.leave_if_deleted()
    if name not in ("chats", "delete"):
        talk.listed = []
    if name != "delete":
        talk.to_delete = None
    if not found:
        return talk.ask(line[1:] if re.match(r"//[A-Za-z?]", line) else line, replace=replace)
    if name not in COMMANDS:
        raise MobileLLMError(f"There is no command /{found[1]}. See /help, or start with // to send it.")
    operand, _, action = COMMANDS[name]
    if found[2] and not operand:
        raise MobileLLMError(f"/{name} takes nothing after it.")
    action(talk, found[2] or "")
