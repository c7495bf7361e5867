"""The models that fit this phone, for a user who has named none."""

from typing import NamedTuple

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError


class Choice(NamedTuple):
    name: str
    size: int
    stored: bool


def choices() -> list[Choice]:
    """Stored models first, then those to download."""
    from mobile_llm.device import ram
    from mobile_llm.weights import catalogue, store

    memory = ram.obtainable_bytes()
    stored = {model.name: model.size for model in store.stored()}
    return [Choice(name, size, True) for name, size in stored.items() if catalogue.fits(name, size, memory)] + [
        Choice(entry.name, entry.size, False) for entry in catalogue.fitting(memory) if entry.name not in stored
    ]


def show(offered: list[Choice], *, numbered: bool) -> None:
    width = max((len(choice.name) for choice in offered), default=0)
    for number, choice in enumerate(offered, 1):
        line = f"{choice.name:<{min(width, 22)}} {terminal.size(choice.size):>6}{' stored' * choice.stored}"
        terminal.notify(f"{number:>2} {line}" if numbered else line)


def pick() -> str:
    offered = choices()
    if not offered:
        raise MobileLLMError("No model fits the memory that is free. Close other apps, or name a model.")
    terminal.notify("These models fit the free memory:")
    show(offered, numbered=terminal.is_interactive())
    if not terminal.is_interactive():
        raise MobileLLMError(f"Name a model, as in `mobile-llm chat {offered[0].name}`.")
    names = {str(number): choice.name for number, choice in enumerate(offered, 1)}
    while True:
        try:
            answer = input("Number or name [1]: ").strip() or "1"
        except EOFError:
            raise KeyboardInterrupt from None
        if answer in names or not answer.isdecimal():
            return names.get(answer, answer)
