"""Cuts a document into passages at its own breaks, and a passage into sentences."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mobile_llm.apps.documents.formats import Block

PASSAGE_BYTES = 500
USUAL_SHARE = 0.5  # of that: passages are short, so that many places can be read for one question
PARAGRAPH, SENTENCE = r"\n[ \t]*\n", r"[.!?][\"')”]?\s|[。！？।]"
# Where a passage ends, the best first, and the share of its most bytes that it may then have.
BREAKS = [
    (re.compile(f"(?s).*({PARAGRAPH})"), USUAL_SHARE),
    (re.compile(f"(?s).*({SENTENCE})"), USUAL_SHARE),
    (re.compile(f"(?s).*?({PARAGRAPH}|{SENTENCE})"), 1),
    (re.compile(r"(?s).*\n"), USUAL_SHARE),
    (re.compile(r"(?s).*\s"), USUAL_SHARE),
]
SENTENCE_ENDS = re.compile(
    r"""(?<=[.!?])\s+(?![a-z]) | (?<=[.!?]["')”])\s+ | (?<=[。！？।])
    | \n(?=[ \t]*(?:\n|[-*•#|]|\d+[.)][ ]))  # before a blank line, an item, a heading or a row
    | (?<=[^\s,;])\n(?=[A-Z][a-z]*[ ][a-z])  # a line of notes may have no full stop
    """,
    re.VERBOSE,
)
LEAST_SENTENCE_BYTES = 20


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
    if start + length < len(text) or length > size * USUAL_SHARE:
        for pattern, share in BREAKS:
            if found := pattern.match(text, start + length // 6, start + int(length * share)):
                return found.end()
    return start + length


def sentences(text: str) -> list[str]:
    """A passage's sentences, list items and the like. One that is too short to mean much joins the next one."""
    found: list[str] = []
    for piece in SENTENCE_ENDS.split(text):
        if piece := " ".join(piece.split()):
            if found and len(found[-1].encode()) < LEAST_SENTENCE_BYTES:
                found[-1] += f" {piece}"
            else:
                found.append(piece)
    return found
