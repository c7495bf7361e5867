"""Help that fits a phone's screen, and the names that a shell's Tab offers."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from mobile_llm.cli import terminal

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

NARROW = 60  # columns, under which each option's help goes below it


class Formatter(click.HelpFormatter):
    """Click's own is never narrower than 50 columns."""

    def __init__(self, width: int | None = None, max_width: int | None = None) -> None:
        super().__init__(width=width or min(terminal.columns(), 80) - 1)

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        if self.width >= NARROW:
            return super().write_dl(list(rows), col_max, col_spacing)
        for term, text in rows:
            term = term if len(term) < self.width - 2 else term.replace("|", " | ")
            self.write("".join(f"{line}\n" for line in terminal.wrapped([f"  {term}", f"    {text}"], self.width)))


class Context(click.Context):
    formatter_class = Formatter


class ModelName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        from mobile_llm.cli import model_menu

        names = [CompletionItem(name) for name in model_menu.names() if name.startswith(incomplete)]
        return names or [CompletionItem(incomplete, type="file")]
