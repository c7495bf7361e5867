"""Finding markers in text that arrives in pieces, and the markers that frame a model's thinking."""

import re
from collections.abc import Iterable

CHANNEL, CHANNEL_END = "<|channel>thought", "<channel|>"  # Gemma 4 writes these anywhere, and never as prose
THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", CHANNEL: CHANNEL_END}  # opening: closing
THINKING_MARKERS = (*THINKING, *THINKING.values())


def open_thinking(prompt: str) -> str | None:
    """The closing marker, if the prompt ends by opening a thinking block."""
    return next((closing for opening, closing in THINKING.items() if prompt.rstrip().endswith(opening)), None)


def without_empty_thinking(prompt: str) -> str:
    """Drops a thinking block, open or closed, that has nothing in it and ends the prompt."""
    for opening, closing in THINKING.items():
        before, found, after = prompt.rpartition(opening)
        if found and after.strip() in ("", closing):
            return before
    return prompt


class Scanner:
    """Passes text through, holding back only an end that may be the beginning of a marker."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(filter(None, markers), key=len, reverse=True)
        self._whole = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")
        self._first_characters = {marker[0] for marker in self._markers}
        self.held = ""

    def would_find(self, text: str) -> bool:
        return self._whole.search(self.held + text) is not None

    def feed(self, text: str, last: bool = False) -> tuple[str, str | None, str]:
        """Returns (the text before a marker, the marker or None, the text after it)."""
        text, self.held = self.held + text, ""
        if match := self._whole.search(text):
            return text[: match.start()], match[0], text[match.end() :]
        if not last:
            for at, character in enumerate(text):
                if character in self._first_characters and any(
                    marker.startswith(text[at:]) for marker in self._markers
                ):
                    text, self.held = text[:at], text[at:]
                    break
        return text, None, ""
