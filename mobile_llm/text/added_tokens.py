"""Finds the tokens that are matched by their spelling before any merging."""

import re
from collections.abc import Iterator


class AddedTokens:
    """Leftmost, then longest. A vocabulary may have thousands, so a pattern finds only their first two characters."""

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = {text: token for text, token in ids.items() if text}
        lengths: dict[str, set[int]] = {}
        for text in self.ids:
            lengths.setdefault(text[0], set()).add(len(text))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._start = re.compile("|".join(map(re.escape, sorted({text[:2] for text in self.ids}))) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The ids found, and the text between them."""
        done = at = 0
        while match := self._start.search(text, at):
            start = match.start()
            at = start + 1
            for length in self._lengths[text[start]]:
                if (token := self.ids.get(text[start : start + length])) is not None:
                    if start > done:
                        yield text[done:start]
                    yield token
                    done = at = start + length
                    break
        if done < len(text):
            yield text[done:]
