"""The files that the chat page sends with a question."""

import base64
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mobile_llm.apps.documents import consultation
from mobile_llm.apps.documents.formats import UnreadableError
from mobile_llm.engine.options import Rule
from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import invalid

MAX_FILES = 100
MAX_REQUEST_BYTES = 45_000_000  # 32 MB of files, as base64
MAX_NAME_BYTES = 255


def _is_file(value: Any) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("name", "data"))):
        return False
    name = value["name"]
    is_valid = name == name.encode(errors="replace").decode() and len(name.encode()) <= MAX_NAME_BYTES
    return is_valid and name not in ("", ".", "..") and not {"/", "\0"} & set(name)


FILES = Rule(
    f'a list of up to {MAX_FILES} files, each with a plain "name" and its "data" in base64',
    lambda value: isinstance(value, list) and len(value) <= MAX_FILES and all(map(_is_file, value)),
)


@contextlib.contextmanager
def uploaded(files: list[dict[str, str]], kept: list[Path]) -> Iterator[list[Path]]:
    """The files on disk. Afterwards only those stay that have been put in `kept`."""
    paths: list[Path] = []
    try:
        for file in files:
            try:
                paths.append(consultation.store_upload(file["name"], base64.b64decode(file["data"], validate=True)))
            except ValueError:
                raise invalid("files", f"The data of {file['name']} is not base64. Attach it again.") from None
            except OSError as error:
                raise MobileLLMError(f"Cannot keep {file['name']}: {error.strerror}. Make room.") from None
        yield paths
    except UnreadableError as error:
        raise invalid("files", by_name(str(error), paths)) from None
    finally:
        consultation.remove_uploads(path for path in paths if path not in kept)


def by_name(message: str, paths: list[Path]) -> str:
    """The page knows a file by its name, and not by where it is kept."""
    for path in paths:
        message = message.replace(f"{path.parent}/", "")
    return message
