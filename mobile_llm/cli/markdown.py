"""Shows Markdown a token at a time on a narrow screen.

A parser of whole documents would read and redraw a block at each token. Here a line's kind is decided from its first
characters, and only an open `*` or backtick keeps a short stretch unsettled. What is not understood stays as written.
"""

import itertools
import re
from collections.abc import Callable

from mobile_llm.cli.rows import (
    BOLD,
    CYAN,
    DIM,
    ITALIC,
    Paragraph,
    Row,
    cell_width,
    cells,
    painted,
    screen_width,
    styled,
    wrap,
)
from mobile_llm.cli.terminal import clean

LOOKAHEAD = 160  # the most characters that wait for a line's kind, or for a span to close
UNDECIDED = re.compile(r"[\s\d#>*+_|:.)`~-]*|\s*(```|~~~).*")
FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^`]*)")
MAYBE_FENCE = re.compile(r"\s*(`+|~+)?\s*")
RULE = re.compile(r" {0,3}([-*_])( *\1){2,} *|(?=.*--)(?=.*\|)[ |:-]+")  # the second is under a table's head
TABLE_LOOKAHEAD = 4 * LOOKAHEAD  # a table's row is shown once it is whole
CELL = re.compile(r"((?:\\.|`[^`]*`|[^|])*+)\|")
NARROWEST_COLUMN, WIDEST_COLUMN = 5, 30
MARKER = re.compile(
    r"(?P<indent> *)(?:(?P<heading>#{1,6} +)|(?P<bullet>[-*+] +)|(?P<number>\d{1,4}[.)] )|(?P<quote>> ))?"
)
# Stars inside a word, as in 2*3*4 and 2**3**4, are arithmetic.
SPAN = re.compile(
    r"(?<!`)(?P<ticks>`+)(?!`)(?P<code>.+?)(?<!`)(?P=ticks)(?!`)"
    r"|(?<![\w*\\)])(?P<stars>\*{1,3})(?![\s*])(?P<text>.+?)(?<!\s)(?P=stars)(?![\w*])",
    re.ASCII,
)
OPENER = re.compile(r"`|(?<![\w*\\)])\*+(?![\s*])", re.ASCII)
CUT = re.compile(r".*[\s\u3000-\u9fff]")  # up to the last place where text can be parted without changing its spans
EMPHASIS = {"*": ITALIC, "**": BOLD, "***": f"{BOLD};{ITALIC}"}


def inline(text: str, style: str) -> Row:
    row: Row = []
    position = 0
    for span in SPAN.finditer(text):
        row += cells(text[position : span.start()], style)
        inner = f"{style};{EMPHASIS.get(span['stars'], CYAN)}".lstrip(";")
        row += cells(span["code"], inner) if span["code"] else inline(span["text"], inner)
        position = span.end()
    return row + cells(text[position:], style)


def settled_length(text: str) -> int:
    """How much of the start of a line's rest no later character can change."""
    position = 0
    while (opener := OPENER.search(text, position)) is not None:
        span = SPAN.match(text, opener.start())
        if span and span.end() < len(text):
            position = span.end()
        elif len(text) - opener.start() > LOOKAHEAD:
            position = opener.end()
        else:
            break
    end = opener.start() if opener else len(text)
    if cut := CUT.match(text, position, end):
        return cut.end()
    return end if end > LOOKAHEAD else 0


def table_rows(line: str, style: str) -> list[Row]:
    """A table's row, or nothing if it is none or cannot fit. Later rows are not known yet, so columns are equal."""
    line = line.strip()
    texts = CELL.findall(f"{line[1:].removesuffix('|')}|") if line.startswith("|") else []
    width = min((screen_width() + 1) // max(len(texts), 1) - 1, WIDEST_COLUMN)
    if len(texts) < 2 or width < NARROWEST_COLUMN:
        return []
    columns = [wrap(inline(text.strip().replace("\\|", "|"), style), width) for text in texts]
    rows = []
    for *parts, last in itertools.zip_longest(*columns, fillvalue=cells("")):
        row: Row = []
        for part in parts:
            row += part + cells(" " * (width - sum(cell_width(each) for each, _ in part))) + cells("│", DIM)
        rows.append(row + last)
    return rows


class MarkdownStream:
    def __init__(self, write: Callable[[str], None], style: str = "") -> None:
        self.write = write
        self.base_style = self.style = style
        self.pending = ""  # the end of the current line, not yet final on the screen
        self.paragraph: Paragraph | None = None  # the current line, once it is known to be prose
        self.fence: str | None = None  # what opened the current code block
        self.in_code_line = False
        self.started = self.gap = False  # blank lines count only between others

    def feed(self, text: str) -> None:
        for index, line in enumerate(clean(text).split("\n")):
            if index:
                self.show(ended=True)
            for start in range(0, len(line), LOOKAHEAD):
                self.pending += line[start : start + LOOKAHEAD]
                self.show(ended=False)

    def end_line(self) -> None:
        """Leave the cursor at the start of an empty row."""
        if self.pending or self.paragraph or self.in_code_line:
            self.show(ended=True)

    def show(self, ended: bool) -> None:
        if self.fence:
            self.show_code(self.fence, ended)
        elif self.paragraph or self.begin_line(ended):
            assert self.paragraph
            text = self.pending.replace("\t", "    ")
            length = len(text) if ended else settled_length(text)
            self.pending = text[length:]
            self.paragraph.update(inline(text[:length], self.style), inline(self.pending, self.style))
            if ended:
                self.paragraph.end()
                self.paragraph = None

    def begin_line(self, ended: bool) -> bool:
        """Decide what kind of line is pending, if that can be done yet. True if it is prose."""
        line = self.pending.expandtabs(4)
        if not ended and len(line) < LOOKAHEAD and UNDECIDED.fullmatch(line):
            return False
        if not ended and len(line) < TABLE_LOOKAHEAD and line.lstrip().startswith("|"):
            return False
        self.pending = ""
        if not line.strip():
            self.gap = self.gap or (ended and self.started)
            return False
        self.write("\n" * self.gap)
        self.started, self.gap = True, False
        if ended and (fence := FENCE.fullmatch(line)):
            self.fence = fence[1]
            self.rule(fence[2].strip())
            return False
        if ended and RULE.fullmatch(line):
            self.rule()
            return False
        if ended and (rows := table_rows(line, self.base_style)):
            self.write("".join(painted(row) + "\n" for row in rows))
            return False
        found = MARKER.match(line)
        assert found
        indent = found["indent"][: screen_width() // 3]
        marker = indent + ("• " if found["bullet"] else "│ " if found["quote"] else found["number"] or "")
        margin = marker if found["quote"] else " " * len(marker)
        self.style = f"{self.base_style};{BOLD}".lstrip(";") if found["heading"] else self.base_style
        self.paragraph = Paragraph(self.write, cells(marker, self.base_style), cells(margin, self.base_style))
        self.pending = line[found.end() :]
        return True

    def show_code(self, fence: str, ended: bool) -> None:
        """Code is left for the terminal to wrap, so that it can be copied as it was written."""
        line = self.pending
        if not self.in_code_line and len(line) < LOOKAHEAD and MAYBE_FENCE.fullmatch(line):
            if not ended:
                return
            if line.strip().startswith(fence):
                self.fence, self.pending = None, ""
                self.rule()
                return
        self.write(styled(line, self.base_style or CYAN) + "\n" * ended)
        self.pending, self.in_code_line = "", not ended

    def rule(self, label: str = "") -> None:
        self.write(styled((f"── {label} " if label else "").ljust(min(screen_width(), 60), "─"), DIM) + "\n")
