"""The store on disk.

models/FOLDER/           model.json, and a GGUF file or its parts
models/.partial/FOLDER/  the same while it is being made; it is locked, and renamed into place once whole
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mobile_llm.storage import data_dir, replacing
from mobile_llm.weights.names import Reference
from mobile_llm.weights.split import part_names

FORMAT = 1
MANIFEST = "model.json"
FIELDS = ("name", "source", "file", "stamp")
PARTIAL = ".partial"

Progress = Callable[[str, int, int], None]  # label, done, total


def models_dir() -> Path:
    return data_dir() / "models"


def safe_name(file: str) -> str:
    """A name from a repository, as one harmless component of a path. Its end, which tells parts apart, is kept."""
    return re.sub(r"^[.-]|[^\w.+-]", "_", PurePosixPath(file).name[-150:], flags=re.ASCII)


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    name: str
    source: str  # a Reference's key
    file: str  # its path in the source, or the name given to a converted file
    stamp: str  # the state of a local folder when it was converted

    @classmethod
    def new(cls, reference: Reference, file: str, stamp: str = "") -> "StoredModel":
        unique = hashlib.sha256(ascii((FORMAT, reference.key, file)).encode()).hexdigest()[:12]
        folder = models_dir() / f"{safe_name(reference.key)}-{unique}"
        return cls(folder, reference.name, reference.key, file, stamp)

    @property
    def path(self) -> Path:
        return self.folder / safe_name(self.file)

    @property
    def size(self) -> int:
        return folder_size(self.folder)

    @property
    def whole(self) -> bool:
        return all((self.folder / part).is_file() for part in part_names(self.path.name))

    def install(self, workspace: Path) -> None:
        """Move a finished workspace into place, less whatever else was needed to make it."""
        keep = {MANIFEST, *part_names(self.path.name)}
        for path in workspace.iterdir():
            if path.name not in keep:
                path.unlink()
        if self.folder.exists():
            shutil.rmtree(self.folder)
        workspace.rename(self.folder)

    @contextlib.contextmanager
    def workspace(self, waiting: Callable[[int], None]) -> Iterator[Path]:
        """Its folder under .partial, for one process at a time. It stays for a later try if it holds a download."""
        path = self.folder.parent / PARTIAL / self.folder.name
        with locked(path, waiting) as handle:
            try:
                with replacing(path / MANIFEST) as output:
                    fields = {field: getattr(self, field) for field in FIELDS}
                    output.write(json.dumps({"format": FORMAT, **fields}, indent=1).encode())
                yield path
            finally:
                if _is_at(handle, path) and not any(part.stat().st_size for part in path.glob("*.part")):
                    shutil.rmtree(path)


def scan(directory: Path) -> list[StoredModel]:
    """By name. A folder whose manifest is damaged, or from a later release, is passed over."""
    found = []
    for manifest in directory.glob(f"*/{MANIFEST}"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads(manifest.read_text("utf-8-sig"))
            if fields["format"] == FORMAT and all(isinstance(fields[field], str) for field in FIELDS):
                found.append(StoredModel(manifest.parent, *(fields[field] for field in FIELDS)))
    return sorted(found, key=lambda model: model.name)


def folder_size(folder: Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # another process has finished with it
        for path in folder.iterdir():
            total += path.stat().st_size if path.name != MANIFEST else 0
    return total


@contextlib.contextmanager
def locked(folder: Path, waiting: Callable[[int], None]) -> Iterator[int]:
    """The lock is on the folder itself, so it dies with its process and leaves nothing behind."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            handle = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:  # its holder has just renamed it
            continue
        try:
            if _try_lock(handle) and _is_at(handle, folder):
                yield handle
                return
        finally:
            os.close(handle)
        waiting(folder_size(folder))
        time.sleep(0.2)


def _try_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(handle: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(handle), path.stat())
    except FileNotFoundError:
        return False
