"""Where files are kept, and how they are written so that a kill or a full disk loses nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

APP = "mobile-llm"
DRAFT_SUFFIX = ".tmp"


def data_dir() -> Path:
    """Models and chats."""
    return platformdirs.user_data_path(APP)


def config_dir() -> Path:
    """Settings and the server's key."""
    return platformdirs.user_config_path(APP)


def cache_dir() -> Path:
    """Only what can be rebuilt."""
    return platformdirs.user_cache_path(APP)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` once it is whole. Caches need not be `durable`."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=DRAFT_SUFFIX)
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
