"""A model's state on disk, so that a chat goes on after a restart without being read again. It is only a cache.

A file is a 32-byte key, then parts, each an 8-byte length and that many bytes, then a CRC-32 of it all. The first part
is JSON that describes the others, which are the arrays of the snapshots.
"""

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import time
import zlib
from collections import deque
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mobile_llm.runtime.base import Snapshot
from mobile_llm.storage import cache_dir, replacing

VERSION = 1
TOTAL_BYTES = 1 << 30  # for all saved states; the least recently used go first
SPARE_BYTES = 512 << 20  # of the disk are left for things that cannot be rebuilt
ABANDONED_SECONDS = 600  # after which an unfinished file is taken for that of a killed process

_writer = futures.ThreadPoolExecutor(1, "save-state")  # one thread keeps the order; Python waits for it at exit
_latest: deque[futures.Future[None]] = deque(maxlen=1)


class Saved(NamedTuple):
    tokens: list[int]
    snapshots: list[Snapshot]  # the whole state, then checkpoints
    cut: tuple[int, int]


def key_of(*settings: object) -> bytes:
    return hashlib.sha256(ascii((VERSION, *settings)).encode()).digest()


def path_of(name: str) -> Path:
    return cache_dir() / "states" / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}.state"


def write(name: str, key: bytes, saved: Saved) -> None:
    """Returns at once: the checksum and the disk are left to another thread."""
    try:
        _latest.append(_writer.submit(_write, path_of(name), key, saved))
    except RuntimeError:  # Python is exiting
        _write(path_of(name), key, saved)


def wait() -> None:
    """Return once every write is done."""
    futures.wait(list(_latest))


def read(name: str, key: bytes) -> Saved | None:
    """None if it is absent, damaged or of another model or settings."""
    wait()
    path = path_of(name)
    try:
        with path.open("rb") as file:
            if file.read(len(key)) != key:
                return None
            # Mapped, so that it takes no memory of its own. A state is only ever replaced, never changed in place.
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)[len(key) :]
    except OSError:
        return None
    if len(data) < 12 or zlib.crc32(data[:-4].data) != int.from_bytes(data[-4:].tobytes(), "little"):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    parts, start = [], 0
    while start < len(data) - 4:
        size = int.from_bytes(data[start : start + 8].tobytes(), "little")
        parts.append(data[start + 8 : start + 8 + size])
        start += 8 + size
    header, arrays = json.loads(parts[0].tobytes()), iter(parts[1:])
    snapshots = [Snapshot(at, [next(arrays).reshape(shape) for shape in shapes]) for at, shapes in header["snapshots"]]
    # Checkpoints outlive the restore, and must not keep the file mapped.
    snapshots[1:] = [Snapshot(each.position, [array.copy() for array in each.arrays]) for each in snapshots[1:]]
    return Saved(header["tokens"], snapshots, tuple(header["cut"]))


def remove(name: str) -> None:
    wait()
    with contextlib.suppress(OSError):
        path_of(name).unlink()


def remove_all() -> None:
    wait()
    shutil.rmtree(path_of("").parent, ignore_errors=True)


def _write(path: Path, key: bytes, saved: Saved) -> None:
    shapes = [(each.position, [array.shape for array in each.arrays]) for each in saved.snapshots]
    header = json.dumps({"tokens": saved.tokens, "cut": saved.cut, "snapshots": shapes}).encode()
    parts = [np.frombuffer(header + b" " * (-len(header) % 8), np.uint8)]  # so that the arrays are aligned
    parts += [np.ascontiguousarray(array).reshape(-1) for each in saved.snapshots for array in each.arrays]
    with contextlib.suppress(OSError):
        if not _make_room(path, len(key) + sum(8 + len(part) for part in parts) + 4):
            return
        with replacing(path, durable=False) as file:
            file.write(key)
            checksum = 0
            for part in parts:
                for data in (len(part).to_bytes(8, "little"), part.data):
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
            file.write(checksum.to_bytes(4, "little"))


def _make_room(path: Path, size: int) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    others = {}
    for other in path.parent.iterdir():
        status = other.stat()
        if other.suffix == ".tmp" and time.time() - status.st_mtime > ABANDONED_SECONDS:
            other.unlink(missing_ok=True)
        elif other.suffix == ".state" and other != path:
            others[other] = status
    used = sum(status.st_size for status in others.values())
    budget = min(TOTAL_BYTES, used + shutil.disk_usage(path.parent).free - SPARE_BYTES)
    if size > budget:
        return False
    for other in sorted(others, key=lambda each: others[each].st_mtime_ns):
        if used + size > budget:
            other.unlink(missing_ok=True)
            used -= others[other].st_size
    return True
