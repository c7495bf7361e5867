"""Saved chats: one readable JSON file each, shared by the terminal and the server's page.

docs/usage.md describes format 1. Keys that are not known here, of the chat or of a message, are kept, so a new optional
key needs no new format.
"""

import collections
import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mobile_llm.apps import chat_pictures, prompt_history
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import data_dir, replacing

Message = dict[str, Any]
FORMAT = 1
ID = re.compile(r"\w[\w-]{0,63}")
LEFTOVER = re.compile(r"\.\w{8}\.tmp")  # of a kill in the middle of a save
COMMAND = re.compile(r"/\w+\s+|/(?=/)")  # what stands before a message's text at the prompt
ROLES = ("system", "user", "assistant", "tool")
LONGEST_TITLE = 80
RESERVE_BYTES = 1 << 20  # of the disk are held back for chats, and given up when it fills


class DeletedError(MobileLLMError):
    """The chat was deleted elsewhere, and saving must not bring it back."""


def new_id() -> str:
    return time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()


@dataclass
class Chat:
    model: str
    messages: list[Message] = field(default_factory=list)
    id: str = field(default_factory=new_id)
    revision: str | None = None  # a digest of the file as it was last read or written here
    settings: dict[str, Any] = field(default_factory=dict)  # under their names in config.toml
    draft: str = ""  # typed at the terminal's prompt, and not sent
    other_keys: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The name that it was given, or else the start of the first question."""
        if isinstance(name := self.other_keys.get("title"), str):
            return name
        first = next((message["content"] for message in self.messages if message["role"] == "user"), self.draft)
        return as_title(first)

    @property
    def system(self) -> str | None:
        return next((each["content"] for each in self.messages[:1] if each["role"] == "system"), None)

    @property
    def is_deleted(self) -> bool:
        """From elsewhere, since it was read or written here."""
        return self.revision is not None and not path_of(self.id).exists()

    def set_system(self, system: str | None) -> None:
        rest = self.messages[self.system is not None :]
        self.messages = [{"role": "system", "content": system}, *rest] if system else rest

    def rename(self, name: str) -> None:
        """An empty name gives the title back to the first question."""
        if len(name) > LONGEST_TITLE:
            raise MobileLLMError(f"A chat's name has at most {LONGEST_TITLE} characters. Shorten it.")
        self.other_keys.pop("title", None)
        self.other_keys |= {"title": as_title(name)} if name.strip() else {}

    def has_words(self, words: str) -> bool:
        """Whether each is somewhere in its title or its messages, earlier answers included, in either case."""
        text = "\n".join([self.title, *(each["content"] for each in all_messages(self.messages))]).casefold()
        return all(word in text for word in words.casefold().split())


def as_title(text: str) -> str:
    return " ".join(text[: 5 * LONGEST_TITLE].split())[:LONGEST_TITLE]


@dataclass(frozen=True)
class Summary:
    id: str
    updated: float  # seconds since 1970
    title: str = ""
    model: str = ""
    turns: int = 0
    error: str | None = None  # why the file does not open


def folder() -> Path:
    return data_dir() / "chats"


def path_of(chat_id: str) -> Path:
    if not ID.fullmatch(chat_id):
        raise MobileLLMError(f"{chat_id[:70]!r} is not the id of a chat. Type /chats in a chat to list them.")
    return folder() / f"{chat_id}.json"


def encode(chat: Chat) -> bytes:
    optional = {key: value for key, value in (("settings", chat.settings), ("draft", chat.draft)) if value}
    record = {"format": FORMAT, "model": chat.model, **optional, **chat.other_keys, "messages": chat.messages}
    # Half a surrogate pair has no UTF-8 form; backslashreplace writes it as JSON's own escape.
    return (json.dumps(record, ensure_ascii=False, indent=1) + "\n").encode(errors="backslashreplace")


def save(chat: Chat) -> None:
    """Write the chat whole or not at all.

    If its file was changed from elsewhere since `chat.revision`, both versions are kept: this one gets a new `chat.id`.
    """
    if not well_formed(chat.model, chat.messages):
        raise MobileLLMError("A chat needs a model's name, and messages that each have a role and text.")
    data, chat_id = encode(chat), chat.id
    try:
        with locked() as directory:
            if chat.is_deleted:
                raise DeletedError("This chat was deleted elsewhere.")
            path = path_of(chat_id)
            if path.exists() and digest(path.read_bytes()) not in (chat.revision, digest(data)):
                chat_id = new_id()
            write_making_room(path_of(chat_id), data)
            chat.id, chat.revision = chat_id, digest(data)
            os.fsync(directory)  # the new name must outlive a flat battery too
    except OSError as error:
        raise MobileLLMError(f"The chat is not saved: {error.strerror}. Make room in {folder()}.") from None


def write_making_room(path: Path, data: bytes) -> None:
    """On a full disk the reserve goes, and the models' saved states, which can be rebuilt."""

    def write(target: Path, content: bytes) -> None:
        with replacing(target) as file:
            file.write(content)

    reserve = data_dir() / "reserve"
    try:
        write(path, data)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        from mobile_llm.engine import saved

        reserve.unlink(missing_ok=True)
        saved.remove_all()
        write(path, data)
    if not reserve.exists() and shutil.disk_usage(path.parent).free > 8 * RESERVE_BYTES:
        with contextlib.suppress(OSError):
            write(reserve, os.urandom(RESERVE_BYTES))  # zeros might be compressed away


def load(chat_id: str) -> Chat:
    path = path_of(chat_id)
    try:
        data = path.read_bytes()
        record = json.loads(data.decode("utf-8-sig"))
    except FileNotFoundError:
        raise MobileLLMError(f"There is no saved chat {chat_id}. Type /chats in a chat to list them.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise MobileLLMError(f"{path} cannot be read: {error}. Repair or delete it.") from None
    version = record.get("format") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise MobileLLMError(f"{path} is from a newer release (format {version}). Upgrade mobile-llm.")
    if version == FORMAT:
        del record["format"]
        chat = Chat(record.pop("model", None), record.pop("messages", None), chat_id, digest(data))
        chat.settings, chat.draft, chat.other_keys = record.pop("settings", {}), record.pop("draft", ""), record
        if well_formed(chat.model, chat.messages) and isinstance(chat.settings, dict) and isinstance(chat.draft, str):
            return chat
    raise MobileLLMError(f"{path} is not a saved chat. Repair or delete it.")


def unsave(chat: Chat) -> None:
    """Remove the file of a chat that holds nothing any more, unless it was changed from elsewhere."""
    path = path_of(chat.id)
    with locked(), contextlib.suppress(FileNotFoundError):
        if digest(path.read_bytes()) == chat.revision:
            path.unlink()
    chat.revision = None


def delete(chat_id: str) -> None:
    """Remove a chat and every copy of its text: in the prompt's history, the model's state, attachments and drafts."""
    from mobile_llm.apps.documents import consultation
    from mobile_llm.engine import saved

    path, pictures = path_of(chat_id), set()
    typed = collections.defaultdict[str, set[str]](set)  # by their last lines
    with locked():
        with contextlib.suppress(MobileLLMError):
            chat = load(chat_id)
            for content in (each["content"] for each in all_messages(chat.messages) if each["role"] != "assistant"):
                typed[content.rpartition("\n")[2]].add(f"\n\n{content}")
            pictures = {name for each in all_messages(chat.messages) for name in each.get(chat_pictures.KEY, [])}
            consultation.remove_uploads(consultation.searched_in(chat))

        def ends_a_message(text: str) -> bool:
            return any(each.endswith(f"\n\n{text}") for each in typed.get(text.rpartition("\n")[2], ()))

        def is_ours(entry: prompt_history.Entry) -> bool:
            """An entry may have no id, or that of the chat that this is a copy of. Attachments precede its text."""
            text = entry.text[found.end() :] if (found := COMMAND.match(entry.text)) else entry.text
            return entry.chat_id == chat_id or ends_a_message(entry.text) or ends_a_message(text)

        path.unlink(missing_ok=True)
        saved.remove(chat_id)
        chat_pictures.remove_unlisted(pictures, folder())
        for directory in (data_dir(), folder(), chat_pictures.folder(), saved.path_of(chat_id).parent):
            for leftover in directory.glob(".*.tmp"):
                leftover.unlink(missing_ok=True)
        prompt_history.remove(is_ours)  # last, since it needs room on the disk


def all_messages(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        yield message
        for branch in message.get("alternatives", []):
            yield from all_messages(branch)


def remember_line(text: str, chat_id: str) -> None:
    with locked():
        prompt_history.append(text, chat_id)


def remembered_lines() -> list[str]:
    """The prompt's history, oldest first. What is left of chats whose files have been removed by hand goes now."""
    from mobile_llm.engine import saved

    with locked():
        gone = {entry.chat_id for entry in prompt_history.entries()} - {"", *(each.stem for each in folder().iterdir())}
        for chat_id in gone:
            saved.remove(chat_id)
        return [entry.text for entry in prompt_history.remove(lambda entry: entry.chat_id in gone)]


def recent(limit: int | None = 20, offset: int = 0, words: str = "") -> list[Summary]:
    """The newest chats first, of those that have all the `words`. One that does not open is listed with its error."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # deleted meanwhile
                if entry.name.endswith(".json") and ID.fullmatch(entry.name[:-5]):
                    found.append((entry.stat().st_mtime, entry.name[:-5], entry.path))
                elif LEFTOVER.fullmatch(entry.name) and time.time() - entry.stat().st_mtime > 3600:
                    os.unlink(entry.path)
    matching = (each for each in sorted(found, reverse=True) if not words.strip() or _has_words(*each[1:], words))
    chosen = itertools.islice(matching, offset, None if limit is None else offset + limit)
    return [summarise(chat_id, updated) for updated, chat_id, _ in chosen]


def _has_words(chat_id: str, path: str, words: str) -> bool:
    """Most files are ruled out by their own text, which is quicker than opening them as chats."""
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read().decode(errors="replace").casefold()
        unescaped = re.sub(r'["\\/]', " ", words.casefold()).split()  # JSON may put a backslash before these
        return ("\\u" in text or all(word in text for word in unescaped)) and load(chat_id).has_words(words)
    except (MobileLLMError, OSError):
        return False


def summarise(chat_id: str, updated: float) -> Summary:
    try:
        chat = load(chat_id)
    except MobileLLMError as error:
        return Summary(chat_id, updated, error=str(error))
    return Summary(chat_id, updated, chat.title, chat.model, sum(each["role"] == "user" for each in chat.messages))


def well_formed(model: object, messages: object) -> bool:
    return isinstance(model, str) and are_messages(messages)


def are_messages(messages: object) -> bool:
    return isinstance(messages, list) and all(
        isinstance(each, dict)
        and each.get("role") in ROLES
        and isinstance(each.get("content"), str)
        and isinstance(each.get("reasoning_content", ""), str)
        and chat_pictures.are_names(each.get(chat_pictures.KEY, []))
        and isinstance(branches := each.get("alternatives", []), list)
        and all(map(are_messages, branches))
        for each in messages
    )


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@contextlib.contextmanager
def locked() -> Iterator[int]:
    """The folder's descriptor, held against every other writer. The lock ends with the process."""
    folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    directory = os.open(folder(), os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield directory
    finally:
        os.close(directory)
