"""The lines typed at the terminal's prompt, each with the id of its chat, so that it goes when the chat does.

An entry is a blank line, "# DATE TIME CHAT_ID", and its lines, each after a "+". The id may be absent.
Callers hold the lock of the chats' folder.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mobile_llm.storage import data_dir, replacing


class Entry(NamedTuple):
    text: str
    chat_id: str
    time: str

    def encode(self) -> bytes:
        lines = "".join(f"+{line}\n" for line in self.text.split("\n"))
        return f"\n# {self.time} {self.chat_id}\n{lines}".encode(errors="replace")


def path() -> Path:
    return data_dir() / "history"


def entries() -> list[Entry]:
    """The oldest first."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for block in path().read_bytes().decode(errors="replace").split("\n# ")[1:]:
            head, *lines = block.split("\n")
            words = head.split()
            text = "\n".join(line[1:] for line in lines if line.startswith("+"))
            found.append(Entry(text, "".join(words[2:]), " ".join(words[:2])))
    return found


def append(text: str, chat_id: str) -> None:
    with open(os.open(path(), os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600), "wb") as file:
        file.write(Entry(text, chat_id, time.strftime("%Y-%m-%d %H:%M:%S")).encode())


def remove(unwanted: Callable[[Entry], bool]) -> list[Entry]:
    """Returns the entries that are left."""
    before = entries()
    left = [entry for entry in before if not unwanted(entry)]
    if len(left) < len(before):
        with replacing(path()) as file:
            file.writelines(entry.encode() for entry in left)
    return left
