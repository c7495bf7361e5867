"""A batch's file of replies, which is its only record: a kill at any moment loses and repeats nothing.

Each row has a `key`, made from its prompt's content, so prompts may be added, moved or removed between runs. `settings`
and `weights` say what else decided the reply. Rows without `weights` are matched by the model's name and size alone.
"""

import contextlib
import errno
import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mobile_llm import disk_cache
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import cache_dir, replacing
from mobile_llm.weights.split import part_names

FORMAT = 1
OPENING = b'{"format": 1, "key": "'  # how each of our lines begins
DIGEST_LENGTH = 20


class Added(NamedTuple):
    line: int  # of the prompt
    offset: int  # of the row in the file
    size: int


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def weights_digest(model: Path, adapter: Path | None) -> str:
    """Of every byte, since fine-tunes of one model have the same size and may have the same header."""
    paths, digest = [*map(model.with_name, part_names(model.name)), *filter(None, [adapter])], hashlib.sha256()
    stamps = [
        (each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, paths)
    ]
    if known := disk_cache.load(key := disk_cache.key_of("weights", stamps)):
        return known
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    disk_cache.save(key, found := digest.hexdigest()[:DIGEST_LENGTH])
    return found


def spellings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """These, then any that ask for the same replies: under a schema, thinking is off unless it is switched on."""
    if "schema" not in settings or settings.get("think"):
        return [settings]
    unsaid = {name: value for name, value in settings.items() if name != "think"}
    return [unsaid, unsaid | {"think": False}]


class ReplyFile:
    """The output, locked against a second run. `settings` are the options that hold for every prompt."""

    def __init__(self, path: Path, model: Path, settings: Mapping[str, Any], adapter: Path | None = None) -> None:
        if path.exists() and not path.is_file():
            raise MobileLLMError(f"{path} is not a regular file, so a run could not resume from it. Name a file.")
        self.path = path
        self.settings = list(map(fingerprint, spellings({**settings, "model": [model.name, model.stat().st_size]})))
        self.weights = weights_digest(model, adapter)
        self.added: list[Added] = []
        with contextlib.ExitStack() as self.opened:
            self.file = self.opened.enter_context(io.FileIO(path, "a", opener=partial(os.open, mode=0o600)))
            self.lock()
            self.done = set(self.recover())
            self.close = self.opened.pop_all().close

    def lock(self) -> None:
        try:
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                    raise
                # A file system without locks, as shared storage can be: a file of ours is locked in its place.
                lock_file = cache_dir() / "locks" / fingerprint(os.path.realpath(self.path))
                lock_file.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(self.opened.enter_context(lock_file.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self.file.fileno()), self.path.stat()):
                raise BlockingIOError  # the other run has just put its sorted copy there
        except BlockingIOError:
            raise MobileLLMError(f"Another run is writing {self.path}. Let it finish, or stop it.") from None

    def recover(self) -> Iterator[str]:
        """The keys that are answered. A last line that a kill tore is cut off; anything else strange is refused."""
        whole, line = 0, b"\n"
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    # After a flat battery the end of a file can read as zeros.
                    if not line.endswith(b"\n") and OPENING.startswith(line.rstrip(b"\0")[: len(OPENING)]):
                        self.file.truncate(whole)
                        return
                    row = {}
                if line.strip():
                    yield self.key_of(row, number)
                whole += len(line)
        if not line.endswith(b"\n"):
            self.file.write(b"\n")

    def key_of(self, row: object, number: int) -> str:
        if not isinstance(row, dict) or row.get("format") != FORMAT or not isinstance(row.get("key"), str):
            raise MobileLLMError(
                f"{self.path}, line {number}, is not a reply from a batch. Remove the line, or name another --output."
            )
        if row.get("settings") not in self.settings or row.get("weights", self.weights) != self.weights:
            raise MobileLLMError(
                f"{self.path} has replies from another model, adapter, system message, schema or sampling flags.\n"
                "Run it again as it was begun, or name another --output."
            )
        return row["key"]

    def add(self, key: str, line: int, fields: Mapping[str, Any]) -> None:
        row = {"format": FORMAT, "key": key, "settings": self.settings[0], "weights": self.weights, "line": line}
        row |= fields
        data = (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        added = Added(line, self.file.seek(0, os.SEEK_END), len(data))
        try:
            while data:
                data = data[self.file.write(data) :]
            os.fsync(self.file.fileno())
        except OSError as error:
            raise MobileLLMError(
                f"Cannot write {self.path}: {error.strerror}. Make room, then run the same command to go on."
            ) from None
        self.done.add(key)
        self.added.append(added)

    def sort(self) -> None:
        """Last of all, put this run's rows in their prompts' order, in one rename. With no room for that they stay."""
        if self.added == sorted(self.added):
            return
        path = self.path.resolve()
        with contextlib.suppress(OSError), path.open("rb") as rows, replacing(path) as copy:
            while rows.tell() < self.added[0].offset:
                copy.write(rows.readline())
            for row in sorted(self.added):
                copy.write(os.pread(rows.fileno(), row.size, row.offset))
            with contextlib.suppress(OSError):  # shared storage has no modes
                os.fchmod(copy.fileno(), path.stat().st_mode)
