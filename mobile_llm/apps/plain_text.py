"""Turns the text files that users hand us into text."""

import io
from pathlib import Path

from mobile_llm.errors import MobileLLMError

MAX_PROMPT_BYTES = 8_000_000  # far more than any context holds
MAX_CORPUS_BYTES = 128_000_000


def read_text(path: Path, limit: int = MAX_PROMPT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(limit + 1), str(path), limit)
    except OSError as error:
        raise MobileLLMError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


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
