"""Reads piped input."""

import contextlib
import io
import select
import sys
from collections.abc import Iterator

from mobile_llm.apps.plain_text import MAX_PROMPT_BYTES, decode
from mobile_llm.cli import terminal

PATIENCE_SECONDS = 3


def read_stdin() -> str:
    """All that is piped in; nothing from a terminal."""
    if sys.stdin.isatty():
        return ""
    with contextlib.suppress(io.UnsupportedOperation):  # it has no descriptor
        if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
            terminal.notify("Waiting for piped input. If there is none, add < /dev/null.")
    return decode(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1), "The input")


def stdin_lines() -> Iterator[str]:
    """Each line as soon as it comes."""
    while line := sys.stdin.buffer.readline(MAX_PROMPT_BYTES + 1):
        yield from decode(line, "The input").removesuffix("\n").split("\n")
