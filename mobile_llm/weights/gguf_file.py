"""A model's GGUF file, or all the parts of a split one."""

import contextlib
import hashlib
import math
import mmap
import os
import stat
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.gguf_header import DOWNLOAD_AGAIN, Header, Metadata
from mobile_llm.weights.split import part_names
from mobile_llm.weights.tensor import Tensor

SECTOR = 4096  # bytes; a direct read's place, length and memory are multiples of this
READ_THREADS = 4  # a phone's flash is at its fastest with a few large reads under way
KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "a string",
    list: "an array of strings",
    np.ndarray: "an array of numbers",
}
# Files in GGUF's format that are not language models, by general.type or general.architecture.
NOT_MODELS = {
    "clip": "a vision projector (mmproj)",
    "mmproj": "a vision projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}


class OpenFile:
    """A file that any thread can read.

    It is never mapped: mapped pages would count as the process's memory beside the device's copy of the weights, a file
    that shrank would kill it with SIGBUS, and mapping Android's shared storage is very slow.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would block
        except FileNotFoundError:
            raise MobileLLMError(f"{path} does not exist. Check the path.") from None
        except OSError as error:
            raise self._unreadable(error) from None
        self._handles = [self._handle]
        self.close = weakref.finalize(self, _close_all, self._handles)
        status = os.fstat(self._handle)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise MobileLLMError(f"{path} is {kind}. Give the path of a .gguf file.")
        self.size, self.modified = status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> MobileLLMError:
        step = "Check the path and the storage that it is on."
        if isinstance(error, PermissionError):
            step = "Check its permissions; in Termux, shared storage needs `termux-setup-storage`."
        return MobileLLMError(f"Cannot read {self.path}: {error.strerror}. {step}")

    def read(self, start: int, count: int) -> bytes:
        self._require_open()
        pieces = []
        try:
            while count and (piece := os.pread(self._handle, count, start)):  # one call gives at most 2 GiB
                pieces.append(piece)
                start, count = start + len(piece), count - len(piece)
            self._require_unchanged(short=count > 0)
        except OSError as error:
            raise self._unreadable(error) from None
        return b"".join(pieces)

    def reader(self, offset: int) -> "FileReader":
        return FileReader(self, offset)

    def read_uncached(self, start: int, count: int, scratch: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Leaves nothing in the page cache. The result lies in `scratch`, which is aligned and two sectors longer."""
        self._require_open()
        skipped = start % SECTOR
        first, length = start - skipped, -(-(skipped + count) // SECTOR) * SECTOR
        try:
            done = os.preadv(self._handle if self.direct is None else self.direct, [scratch[:length].data], first)
            if self.direct is None and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._handle, first, length, os.POSIX_FADV_DONTNEED)
            self._require_unchanged(short=False)
        except OSError as error:
            raise self._unreadable(error) from None
        if done < skipped + count:  # a read may stop early without a cause
            return np.frombuffer(self.read(start, count), np.uint8)
        return scratch[skipped : skipped + count]

    @cached_property
    def direct(self) -> int | None:
        """A handle that reads from storage straight into our memory, if the file system allows that."""
        with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as trial:
            handle = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_DIRECT)
            trial.callback(os.close, handle)
            os.preadv(handle, [mmap.mmap(-1, SECTOR)], 0)
            if os.path.sameopenfile(handle, self._handle):
                self._handles.append(handle)
                trial.pop_all()
                return handle
        return None

    def _require_open(self) -> None:
        if not self.close.alive:
            raise MobileLLMError(f"{self.path} has been closed. Open the model again.")

    def _require_unchanged(self, *, short: bool) -> None:
        status = os.fstat(self._handle)
        if short or (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise MobileLLMError(f"{self.path} changed while it was in use. Open the model again once it is whole.")


def _close_all(handles: list[int]) -> None:
    for handle in handles:
        os.close(handle)


@dataclass(frozen=True)
class FileReader:
    """A tensor's reader, for data that begins at `offset`. The arrays are read-only."""

    file: OpenFile
    offset: int

    def __call__(self, start: int, count: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.file.read(self.offset + start, count), np.uint8)


class GGUFFile:
    """Metadata and tensors. A split file opens from any part, and `.path` is then its first."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.tensors: dict[str, Tensor] = {}
        self._files: list[OpenFile] = []
        try:
            self._open()
        except BaseException:
            self.close()
            raise
        stamps = [(str(file.path.resolve()), file.size, file.modified) for file in self._files]
        self.identity = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The value of `key`, or `default`. `kind` is bool, int, float, str, list, np.ndarray or a tuple of those."""
        if key not in self.metadata:
            if default is ...:
                raise MobileLLMError(f"{self.path} lacks the key {key}. Download another GGUF file of the model.")
            return default
        value, kinds = self.metadata[key], kind if isinstance(kind, tuple) else (kind,)
        if type(value) is int and int not in kinds:
            value = float(value)
        nested = type(value) is list and value and type(value[0]) is not str
        if type(value) not in kinds or nested or (type(value) is float and not math.isfinite(value)):
            expected = " or ".join(KINDS[each] for each in kinds)
            raise MobileLLMError(f"In {self.path}, {key} is not {expected}. Download another GGUF file of the model.")
        return value

    def close(self) -> None:
        for file in self._files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        self.metadata = self._add_part(self.path)
        if (count := self.get("split.count", int, 1)) > 1:
            self._open_split(count)
        self._check_is_model()

    def _check_is_model(self) -> None:
        for key in ("general.type", "general.architecture"):
            if what := NOT_MODELS.get(self.get(key, str, "")):
                raise MobileLLMError(f"{self.path} is {what}, not a language model. Give the model's main .gguf file.")

    def _open_split(self, count: int) -> None:
        paths = [self.path.with_name(name) for name in part_names(self.path.name)]
        if len(paths) != count:
            raise MobileLLMError(
                f"{self.path} is one of {count} parts, but is not named as one. "
                f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
            )
        self.close()
        self.path, self.tensors, self._files = paths[0], {}, []
        for index, path in enumerate(paths):
            if not path.exists():
                raise MobileLLMError(f"Part {index + 1} of {count} is missing: {path}. Download it into that folder.")
            metadata = self._add_part(path)
            if not np.array_equal(metadata.get("split.no", -1), index):
                raise MobileLLMError(f"{path} does not hold part {index + 1} of {count}. {DOWNLOAD_AGAIN}")
            if index == 0:
                self.metadata = metadata
        if (expected := self.get("split.tensors.count", int)) != len(self.tensors):
            raise MobileLLMError(
                f"The parts of {self.path} hold {len(self.tensors)} tensors, not {expected}. Download them all again."
            )

    def _add_part(self, path: Path) -> Metadata:
        file = OpenFile(path)
        self._files.append(file)
        header = Header(str(path), file.size, file.read)
        for info in header.tensors:
            if info.name in self.tensors:
                raise MobileLLMError(f"{path} repeats the tensor {info.name[:80]!r}. {DOWNLOAD_AGAIN}")
            reader = file.reader(header.data_start + info.offset)
            self.tensors[info.name] = Tensor(info.name, info.type, info.shape, reader)
        return header.metadata


class Preview(GGUFFile):
    """The metadata of a file of `size` bytes, from its first ones. EOFError if they are too few."""

    def __init__(self, name: str, size: int, beginning: bytes) -> None:
        def read(start: int, count: int) -> bytes:
            if start + count > len(beginning):
                raise EOFError
            return beginning[start : start + count]

        self.path, self.tensors, self._files = Path(name), {}, []
        self.metadata = Header(name, size, read).metadata
        self._check_is_model()
