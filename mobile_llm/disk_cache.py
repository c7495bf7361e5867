"""The cache on disk. One that is missing, damaged, full or unwritable costs only the time to make an entry again."""

import contextlib
import dataclasses
import hashlib
import json
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mobile_llm import storage

FORMAT = 3  # part of every key; raise it when a value's fields or the way of finding it change
HOUR, DAY, WEEK = 3600, 24 * 3600, 7 * 24 * 3600
CHECKSUM = 4  # a file ends with the CRC-32 of the rest, where it does not disturb the loading of a shared library
BLOCK = 4096  # bytes that even the smallest file takes
ABANDONED_SECONDS = 600  # after which an unfinished file is taken for that of a killed process


@dataclasses.dataclass(frozen=True)
class Cache:
    """A folder of entries, each whole or absent. Past `limit` bytes, those used longest ago go."""

    folder: Path
    limit: int
    spare: int = 0  # bytes of the disk that are left for things that cannot be rebuilt

    def read(self, key: str) -> memoryview | None:
        """Mapped, so it takes no memory of its own. An entry is only ever replaced, never changed in place."""
        try:
            with (self.folder / key).open("rb") as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # an empty file cannot be mapped
            return None
        if zlib.crc32(whole[:-CHECKSUM], FORMAT).to_bytes(CHECKSUM, "little") != whole[-CHECKSUM:]:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        return whole[:-CHECKSUM]

    def write(self, key: str, parts: Sequence[bytes | memoryview], *, durable: bool = False) -> bool:
        """Whether the parts were stored, end to end. A `durable` entry outlives a reboot in the next moment."""
        try:
            if not self._make_room(key, sum(memoryview(part).nbytes for part in parts) + CHECKSUM):
                return False
            with storage.replacing(self.folder / key, durable=durable) as file:
                checksum = FORMAT
                for part in parts:
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
                file.write(checksum.to_bytes(CHECKSUM, "little"))
            if durable:
                _sync(self.folder)
        except OSError:
            return False
        return True

    def keys(self, pattern: str) -> list[str]:
        try:
            return [path.name for path in self.folder.glob(pattern)]
        except OSError:
            return []

    def forget(self, pattern: str) -> None:
        """A key, or many by a wildcard."""
        for key in self.keys(pattern):
            with contextlib.suppress(OSError):
                (self.folder / key).unlink()

    def _make_room(self, key: str, size: int) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        others = []  # the time of the last use, the size and the name
        for entry in list(os.scandir(self.folder)):
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                status = entry.stat()
                if not entry.name.endswith(storage.DRAFT_SUFFIX):
                    others += [(status.st_mtime_ns, max(BLOCK, status.st_size), entry.name)] * (entry.name != key)
                elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                    os.unlink(entry)
        used = sum(taken for _, taken, _ in others)
        room = min(self.limit, used + shutil.disk_usage(self.folder).free - self.spare)
        if size > room:
            return False
        for _, taken, name in sorted(others):
            if used + size > room:
                (self.folder / name).unlink(missing_ok=True)
                used -= taken
        return True


def key_of(kind: str, *parts: object) -> str:
    """A file name from all that an entry depends on: JSON's types, dataclasses, sets and paths."""
    return f"{kind}-{hashlib.sha256(json.dumps([FORMAT, *parts], default=_plain).encode()).hexdigest()[:32]}"


def programs() -> Cache:
    """What compilers have built."""
    return Cache(storage.cache_dir() / "programs", 256 << 20)


def tokenizers() -> Cache:
    """Tables made from vocabularies."""
    return Cache(storage.cache_dir() / "tokenizers", 32 << 20)


def results() -> Cache:
    """What earlier starts found out, as JSON. The functions below use it."""
    return Cache(_folder(), 8 << 20)


def load(key: str) -> Any:
    """None if there is nothing, or it has expired."""
    if (text := results().read(key)) is None:
        return None
    saved, lifetime, value = json.loads(bytes(text))
    return None if lifetime and abs(time.time() - saved) > lifetime else value


def save(key: str, value: object, lifetime: float | None = None, *, durable: bool = False) -> bool:
    return results().write(key, [json.dumps([time.time(), lifetime, value]).encode()], durable=durable)


def forget(pattern: str) -> None:
    results().forget(pattern)


def can_save() -> bool:
    return save("writable", True)


def _folder() -> Path:
    return storage.cache_dir() / "findings"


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
