"""The cache of built programs. A damaged or unwritable one costs only the time to build again."""

import contextlib
import hashlib
import os
from pathlib import Path

from mobile_llm import storage

LIMIT = 256 << 20  # bytes; past it, the programs used longest ago go
DIGEST = 32  # a file ends with the SHA-256 of the rest, where it does not disturb the loading of a shared library


def path_for(*key: str) -> Path:
    """The key must hold all that the binary depends on: device, driver or compiler, options and source."""
    return storage.cache_dir() / "programs" / hashlib.sha256("\0".join(key).encode()).hexdigest()[:32]


def load(path: Path) -> bytes | None:
    try:
        whole = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    binary = whole[:-DIGEST]
    return binary if hashlib.sha256(binary).digest() == whole[-DIGEST:] else None


def save(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        with storage.replacing(path, durable=False) as file:
            file.write(binary + hashlib.sha256(binary).digest())
        entries = sorted(((entry.stat(), entry) for entry in os.scandir(path.parent)), key=lambda e: -e[0].st_mtime)
        total = 0
        for status, entry in entries:
            total += status.st_size
            if total > LIMIT:
                os.unlink(entry)
