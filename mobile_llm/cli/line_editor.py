"""The prompt on a terminal: editing, history, completion of slash commands and multi-line paste."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from mobile_llm.storage import data_dir


class PrivateHistory(FileHistory):
    def __init__(self) -> None:
        super().__init__(data_dir() / "history")

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a full disk must not eat the message
            data_dir().mkdir(parents=True, exist_ok=True, mode=0o700)
            os.close(os.open(self.filename, os.O_CREAT | os.O_WRONLY, 0o600))
            super().store_string(string)


class SlashCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self.commands = [f"/{name}" for name in commands]

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word and not space:
            yield from (Completion(name, -len(word)) for name in self.commands if name.startswith(word))
        elif word in ("/file", "/save", "/model"):
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)


class LineEditor:
    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("enter", filter=~is_searching)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):  # soft keyboards have no Alt
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            else:
                buffer.validate_and_handle()

        self.session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            history=PrivateHistory(),
            key_bindings=keys,
            multiline=True,
            prompt_continuation="  ",
            completer=SlashCompleter(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
        )

    def read(self, draft: str = "") -> str | None:
        """The next message; None at Ctrl-D."""
        try:
            return self.session.prompt(default=draft)
        except EOFError:
            return None
