"""What earlier starts found out. A missing, damaged or unwritable cache costs only the time to find it out again."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from mobile_llm import storage

FORMAT = 2  # part of every key; raise it when a finding's fields or the way of finding it change
HOUR, DAY = 3600, 24 * 3600
MOST_FILES = 2000


def key_of(kind: str, *parts: object) -> str:
    """A file name from all that a finding depends on: JSON's types, dataclasses, sets and paths."""
    return f"{kind}-{_digest(json.dumps([FORMAT, *parts], default=_plain).encode())}"


def load(key: str) -> Any:
    """None if there is nothing, or it has expired."""
    try:
        digest, _, text = (_folder() / key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if digest.decode("latin-1") != _digest(text):
        return None
    saved, lifetime, value = json.loads(text)
    return None if lifetime and abs(time.time() - saved) > lifetime else value


def save(key: str, value: object, lifetime: float | None = None, *, durable: bool = False) -> None:
    text = json.dumps([time.time(), lifetime, value]).encode()
    with contextlib.suppress(OSError):
        with storage.replacing(_folder() / key, durable=durable) as file:
            file.write(_digest(text).encode() + b"\n" + text)
        if durable:
            _sync(_folder())
        if len(entries := list(os.scandir(_folder()))) > MOST_FILES:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[: MOST_FILES // 2]:
                os.unlink(entry)


def forget(pattern: str) -> None:
    """A key, or many by a wildcard."""
    with contextlib.suppress(OSError):
        for path in _folder().glob(pattern):
            path.unlink()


def can_save() -> bool:
    save(key := key_of("probe", os.getpid(), time.time()), True)
    saved = bool(load(key))
    forget(key)
    return saved


def _folder() -> Path:
    return storage.cache_dir() / "findings"


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, frozenset):
        return sorted(value)
    return value.name if isinstance(value, Path) else str(value)


def _sync(folder: Path) -> None:
    """A new name reaches the disk only with its folder."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
