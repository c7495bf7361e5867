"""Printing that is safe for untrusted text, and the progress bar."""

import functools
import json
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

# Every escape sequence needs ESC or a C1 control. With those gone the rest is plain text, however it is split up.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
ERASE_LINE = "\r\x1b[K"


def clean(text: str) -> str:
    """The text without control characters, but for newlines and tabs."""
    return CONTROLS.sub("", text)


def is_screen(stream: TextIO) -> bool:
    """Whether styles and cursor movements work there."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def in_foreground() -> bool:
    """A background job that changes the terminal's settings is stopped for it."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def write(text: str, stream: TextIO | None = None) -> None:
    """Print text at once, to stdout by default, with no newline added."""
    stream = stream or sys.stdout
    progress.clear()
    stream.write(clean(text))
    stream.flush()


def echo(text: str = "") -> None:
    """Print a line to stdout."""
    write(text + "\n")


def echo_json(value: object) -> None:
    """Print a line of JSON to stdout. Control characters are kept, as escapes."""
    echo(CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False)))


def notify(text: str) -> None:
    """Print a line to stderr. On a screen it is broken between words."""
    write("\n".join(wrapped([text], columns()) if is_screen(sys.stderr) else [text]) + "\n", sys.stderr)


def columns() -> int:
    return shutil.get_terminal_size().columns


def wrapped(lines: Iterable[str], width: int) -> list[str]:
    """Broken only between words. The rest of an indented line is indented further."""
    wrap = functools.partial(textwrap.wrap, width=width, break_long_words=False, break_on_hyphens=False)
    return [
        part
        for line in "\n".join(lines).split("\n")
        for part in wrap(line, subsequent_indent="    " * line.startswith(" ")) or [""]
    ]


def shortened(text: str, width: int) -> str:
    """Cut after a word, unless the first is too long already."""
    short = textwrap.shorten(text, max(width, 2), placeholder="…")
    return short if short != "…" else text[: width - 1] + "…"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns. On a screen too narrow for them, each row's last goes on lines of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if not sys.stdout.isatty() or max(map(len, lines), default=0) <= columns():
        return lines
    split = ([" ".join(row[:-1]), *[f"    {row[-1]}"] * bool(row[-1])] for row in rows)
    return wrapped((line for both in split for line in both), columns())


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."


def size(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


class ProgressBar:
    """`progress(label, done, total)` draws one line on stderr, if that is a terminal and the job is not a quick one."""

    DELAY = 0.3
    INTERVAL = 0.1

    def __init__(self) -> None:
        self.label: str | None = None
        self.due = 0.0
        self.visible = False

    def __call__(self, label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if label != self.label:
            self.label, self.due = label, now + (self.DELAY if total else 0)  # with no total, no more calls may come
        if total and done >= total:
            self.label = None
            self.clear()
        elif now >= self.due and is_screen(sys.stderr):
            self.due, self.visible = now + self.INTERVAL, True
            sys.stderr.write(ERASE_LINE + bar(label, done, total, columns() - 1))
            sys.stderr.flush()

    def clear(self) -> None:
        if self.visible:
            self.visible = False
            sys.stderr.write(ERASE_LINE)
            sys.stderr.flush()


def bar(label: str, done: int, total: int | None, width: int) -> str:
    """At most `width` characters. Counts in the millions are bytes."""
    label = " ".join(clean(label).split())
    if not total:
        return (f"{label} {size(done) if done >= 1e6 else done}" if done else label)[:width]
    figure = f"{done * 100 // total}% of {size(total)}" if total >= 1e7 else f"{done}/{total}"
    label = label[: max(width - len(figure) - 7, 0)]
    cells = max(0, min(30, width - len(label) - len(figure) - 2))
    return f"{label} {('━' * (cells * done // total)).ljust(cells, '─')} {figure}"[:width]


progress = ProgressBar()
