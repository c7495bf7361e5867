"""What Tab offers at the chat's prompt."""

from collections.abc import Iterable, Iterator

import click
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from mobile_llm.cli import model_menu
from mobile_llm.cli.slash_settings import SETTINGS

TAKE_PATHS = ("/file", "/save", "/model", "/summarise")


class SlashCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self.commands = [f"/{name}" for name in commands]

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *before, word = document.text_before_cursor.split(" ")
        if before or word:
            yield from (Completion(each, -len(word)) for each in self.words_after(before) if each.startswith(word))
        if before and before[0] in TAKE_PATHS and (word or before[0] != "/model"):
            rest = Document(document.text_before_cursor.partition(" ")[2])
            yield from PathCompleter(expanduser=True).get_completions(rest, complete_event)

    def words_after(self, before: list[str]) -> Iterable[str]:
        match before:
            case []:
                return self.commands
            case ["/model"]:
                return model_menu.names()
            case ["/set"]:
                return SETTINGS
            case ["/think"]:
                return "on", "off"
            case ["/set", name] if name in SETTINGS:
                kind = SETTINGS[name].type
                return ("on", "off") if kind is click.BOOL else getattr(kind, "choices", ())
        return ()
