"""Where a picture's bytes come from. A string is only ever a data: URL, so nothing sent as JSON can name a file."""

import base64
import binascii
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.images.formats import FORMATS, HEAD_BYTES, MOST_BYTES, Format, format_of

Source = str | bytes | os.PathLike[str]


def with_pictures(text: str, pictures: Sequence[Source]) -> str | list[dict[str, Any]]:
    """A message's content in OpenAI's shape. The pictures come first, as they did when models were trained."""
    parts = [{"type": "image_url", "image_url": {"url": source}} for source in pictures]
    return [*parts, {"type": "text", "text": text}] if parts else text


def is_picture(path: Path) -> bool:
    """A pipe is not looked into, since it can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return format_of(file.read(HEAD_BYTES)) is not None
    return False


def data_url(data: bytes) -> str:
    return f"data:{known_format(data, 'The picture').media_type};base64,{base64.b64encode(data).decode()}"


def known_format(data: bytes, name: str) -> Format:
    if len(data) > MOST_BYTES:
        raise MobileLLMError(f"{name} is larger than {MOST_BYTES >> 20} MB. Save a smaller copy.")
    if (format := format_of(data)) is None:
        names = ", ".join(each.name for each in FORMATS)
        raise MobileLLMError(f"{name} is {'not a picture' if data else 'empty'}. Use a file of one of these: {names}.")
    return format


def read(source: Source, name: str) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                return file.read(MOST_BYTES + 1)
        except OSError as error:
            raise MobileLLMError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    kind, _, payload = source.partition(",")
    if not (kind.lower().startswith("data:") and kind.lower().endswith(";base64")):
        raise MobileLLMError(
            f"{name} is not a base64 data: URL, and no address or path is ever opened.\n"
            'Send "data:image/jpeg;base64,...". In Python, a pathlib.Path or bytes will also do.'
        )
    try:
        return base64.urlsafe_b64decode(payload + "==")  # it takes both alphabets and line breaks; padding may lack
    except (binascii.Error, ValueError):
        raise MobileLLMError(f"{name} is not valid base64. Encode the whole file again.") from None
