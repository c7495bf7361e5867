"""Wraps styled text to the screen as it grows, and redraws only the rows that changed."""

import itertools
import os
import shutil
from collections.abc import Callable

Cell = tuple[str, str]  # a character, and its style as SGR parameters
Row = list[Cell]
BOLD, DIM, ITALIC, CYAN = "1", "2", "3", "36"


def screen_width() -> int:
    """One column is left free: terminals differ on what a full row does to the cursor."""
    return max(shutil.get_terminal_size().columns - 1, 10)


def cells(text: str, style: str = "") -> Row:
    return [(character, style) for character in text]


def styled(text: str, style: str) -> str:
    if os.environ.get("NO_COLOR"):
        style = ";".join(part for part in style.split(";") if part != CYAN)
    return f"\x1b[{style}m{text}\x1b[0m" if style and text else text


def painted(row: Row) -> str:
    runs = itertools.groupby(row, key=lambda cell: cell[1])
    return "".join(styled("".join(character for character, _ in run), style) for style, run in runs)


def cell_width(character: str) -> int:
    if character.isascii():
        return 1
    from wcwidth import wcwidth

    return 1 if character == "\ufe0f" else max(wcwidth(character), 0)  # U+FE0F widens a symbol to an emoji


def wrap(text: Row, width: int, continued: bool = False) -> list[Row]:
    """Break after spaces and beside wide characters, and inside a word only if it fills a row.

    Spaces at a break are dropped, as are those that start the text if it is `continued` from a row above.
    """
    rows: list[Row] = []
    start = gap = used = 0  # the row's first cell, the last place where it may end, its width so far
    for index, (character, _) in enumerate(text):
        size = cell_width(character)
        if size == 2:
            gap = index
        if character == " ":
            if index == start and (rows or continued):
                start = index + 1
                continue
            if used >= width:
                rows.append(text[start:index])
                start, used = index + 1, 0
                continue
            gap = index + 1
        elif used + size > width or index - start > 3 * width:  # endless accents fill a row too
            end = gap if gap > start else index
            rows.append(text[start:end])
            start, used = end, sum(cell_width(each) for each, _ in text[end:index])
        used += size
    return [*rows, text[start:]]


class Paragraph:
    """One line of source on the screen. Finished rows are forgotten, so the work per token is bounded."""

    def __init__(self, write: Callable[[str], None], marker: Row, margin: Row) -> None:
        self.write = write
        self.marker, self.margin = marker, margin  # what stands before the next row, and before those after it
        self.continued = False
        self.settled: Row = []  # final text, from the start of the unfinished row
        self.shown: list[Row] = [[]]  # the rows that may yet change; the cursor is at the end of the last

    def update(self, settled: Row, draft: Row) -> None:
        """Add text that is final, and after it show a draft that the next call replaces."""
        width = max(screen_width() - len(self.margin), 2)
        *finished, self.settled = wrap(self.settled + settled, width, self.continued)
        self.continued |= bool(finished)
        texts = finished + wrap(self.settled + draft, width, self.continued)
        rows = [(self.margin if index else self.marker) + text for index, text in enumerate(texts)]
        self.draw(rows)
        self.shown = rows[len(finished) :]
        if finished:
            self.marker = self.margin

    def draw(self, rows: list[Row]) -> None:
        last = len(self.shown) - 1
        same = 0
        while same < min(last, len(rows) - 1) and rows[same] == self.shown[same]:
            same += 1
        kept = len(self.shown[same])
        if same == last and rows[same][:kept] == self.shown[same]:
            move = ""
        else:
            move, kept = "\x1b[A" * (last - same) + "\r\x1b[J", 0
        self.write(move + "\n".join(painted(row) for row in [rows[same][kept:], *rows[same + 1 :]]))

    def end(self) -> None:
        if self.settled or not self.continued:
            self.write("\n")
        else:  # the text filled its last row exactly, and the cursor is on a new one already
            self.write("\r\x1b[J")
