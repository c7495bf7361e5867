"""Reads the text files that users hand us."""

import contextlib
import io
import select
import sys
from collections.abc import Iterator
from pathlib import Path

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError

MAX_PROMPT_BYTES = 8_000_000  # far more than any context holds
MAX_CORPUS_BYTES = 128_000_000
PATIENCE_SECONDS = 3


def read_text(path: Path, limit: int = MAX_PROMPT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(limit + 1), str(path), limit)
    except OSError as error:
        raise MobileLLMError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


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


def decode(data: bytes, name: str, limit: int = MAX_PROMPT_BYTES) -> str:
    if len(data) > limit:
        raise MobileLLMError(f"{name} is larger than {limit // 1_000_000} MB. Split it into smaller parts.")
    refusal = MobileLLMError(f"{name} is not UTF-8 text. Save it as plain text in UTF-8.")
    if b"\0" in data:
        raise refusal
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise refusal from None


def attachment(path: Path) -> str:
    """A file as a model is shown it: its name, then its text."""
    return f"{path.name}:\n{read_text(path).rstrip()}"
