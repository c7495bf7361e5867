"""Cuts a document into passages, at its own breaks where it can."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mobile_llm.apps.documents.formats import Block

# One vector is the mean of a passage, so in a longer one a single fact is lost.
PASSAGE_BYTES = 500
# The best first: a paragraph's end, a sentence's, a line's, a word's.
BREAKS = [re.compile(f"(?s).*({end})") for end in (r"\n[ \t]*\n", r"[.!?][\"')”]?\s|[。！？।]", r"\n", r"\s")]


class Passage(NamedTuple):
    first: int  # places, as in Block
    last: int
    text: str  # a document's passages together are its text


def passages(blocks: Iterable[Block], size: int = PASSAGE_BYTES) -> Iterator[Passage]:
    """Each has at most `size` bytes of UTF-8, which follow a text's tokens more closely than its characters do."""
    text, starts, places = "", list[int](), list[int]()  # what is left, and where each of its blocks begins

    def cut(leaving: int) -> Iterator[Passage]:
        nonlocal text, starts, places
        at = 0
        while len(text) - at > leaving:
            end = _end_of_passage(text, at, size)
            own = text[at:end]
            ends = (min(end - len(own.lstrip()), end - 1), max(at + len(own.rstrip()) - 1, at))
            first, last = sorted(places[bisect_right(starts, index) - 1] for index in ends)
            yield Passage(first, last, own)
            at = end
        kept = max(bisect_right(starts, at) - 1, 0)
        text, starts, places = text[at:], [start - at for start in starts[kept:]], places[kept:]

    for block in blocks:
        starts.append(len(text))
        places.append(block.place)
        text += block.text
        if len(text) > 8 * size:
            yield from cut(size)
    yield from cut(0)


def _end_of_passage(text: str, start: int, size: int) -> int:
    length = len(text[start : start + size].encode()[:size].decode(errors="ignore"))
    if start + length < len(text):
        for pattern in BREAKS:
            if found := pattern.match(text, start + length // 4, start + length):
                return found.end()
    return start + length
