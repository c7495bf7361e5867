"""The models that fit this phone, for a user who has named none."""

from typing import NamedTuple

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError


class Choice(NamedTuple):
    name: str
    size: int
    stored: bool
    use: str  # what it is good for
    streams: bool  # most of it stays in storage, so it is slow


def names() -> list[str]:
    """Every name that needs no path: the stored models', then the catalogue's."""
    from mobile_llm.weights import catalogue, store

    return list(
        dict.fromkeys([*(model.name for model in store.available()), *(each.name for each in catalogue.entries())])
    )


def choices() -> list[Choice]:
    """Stored models first, then those to download."""
    from mobile_llm.device import ram
    from mobile_llm.weights import catalogue, store

    def described(name: str, size: int, is_stored: bool) -> Choice:
        entry = catalogue.find(name.partition(":")[0])
        use, streams = (entry.description.partition(": ")[2], 2 * entry.unloaded > entry.size) if entry else ("", False)
        return Choice(name, size, is_stored, use, streams)

    memory = ram.obtainable_bytes()
    stored = {model.name: model.size for model in store.stored()}
    return [described(name, size, True) for name, size in stored.items() if catalogue.fits(name, size, memory)] + [
        described(entry.name, entry.size, False) for entry in catalogue.fitting(memory) if entry.name not in stored
    ]


def best(offered: list[Choice]) -> Choice:
    """The largest that runs from memory. A stored one counts as twice its size, since it needs no download."""
    return max(offered, key=lambda choice: (not choice.streams, choice.size * (1 + choice.stored)))


def show(offered: list[Choice], *, numbered: bool) -> None:
    rows = [
        (f"{number:>2} " * numbered + choice.name, terminal.size(choice.size) + " stored" * choice.stored, choice.use)
        for number, choice in enumerate(offered, 1)
    ]
    for line in terminal.table(rows):
        terminal.notify(line)


def pick() -> str:
    offered = choices()
    if not offered:
        raise MobileLLMError("No model fits the memory that is free. Close other apps, or name a model.")
    terminal.notify("These models fit the free memory:")
    show(offered, numbered=terminal.is_interactive())
    default = best(offered)
    if not terminal.is_interactive():
        raise MobileLLMError(f"Name a model, as in `mobile-llm chat {default.name}`.")
    terminal.notify(f"The best that fits is {default.name}. Smaller ones are faster.")
    by_number = {str(number): choice.name for number, choice in enumerate(offered, 1)}
    while True:
        try:
            answer = input(f"Number or name [{offered.index(default) + 1}]: ").strip() or default.name
        except EOFError:
            raise KeyboardInterrupt from None
        if answer in by_number or not answer.isdecimal():
            return by_number.get(answer, answer)
