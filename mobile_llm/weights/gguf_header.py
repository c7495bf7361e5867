"""The header of one GGUF file, read without trusting it.

"GGUF" | u32 version | u64 tensors | u64 keys | keys x (string, u32 type, value)
| tensors x (string, u32 dimensions, u64 size of each, u32 type, u64 offset) | padding | data

A string is a u64 length and UTF-8. An array is a u32 type, a u64 count and the items. All is little-endian.
"""

import contextlib
import functools
import hashlib
import math
import struct
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.quants import is_supported
from mobile_llm.weights.quants.types import TYPES_BY_NUMBER

MAX_HEADER_BYTES = 128 << 20  # Gemma's, with 262k tokens and 515k merges, is 16 MB
MAX_STRINGS = 4 << 20  # in all arrays together
MAX_ENTRIES = 1 << 16  # keys, tensors or inner arrays
MAX_NESTING = 4
MAX_DIMENSIONS = 4
READ_AHEAD = 1 << 20

LENGTH = struct.Struct("<Q")
NUMBERS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}

DOWNLOAD_AGAIN = "Delete it and download it again."
USE_PULL = "Fetch the model with `mobile-llm pull OWNER/REPO`."
# What people save as .gguf by mistake, by how it begins.
LOOKALIKES = {
    (b"version https://git-lfs",): f"is a Git LFS pointer, not the model that it points to. {USE_PULL}",
    (b"<",): f"is a web page (HTML), not a model. {USE_PULL}",
    (b"lmgg", b"fmgg", b"tjgg"): "is in the old GGML format. Download a GGUF file of the model.",
    (b"PK\x03\x04",): "is a zip archive or a PyTorch checkpoint. Unpack it, or download a GGUF file of the model.",
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it first.",
}


@dataclass(frozen=True)
class _PackedStrings:
    count: int
    data: bytes  # as in the file

    def decode(self) -> list[str]:
        data, length_at, strings, stop = self.data, LENGTH.unpack_from, [], 0
        for _ in range(self.count):
            start = stop + 8
            stop = start + length_at(data, stop)[0]
            strings.append(data[start:stop].decode("utf-8", "replace"))
        return strings


class Metadata(UserDict[str, Any]):
    """A string array is decoded each time it is asked for: as a list, a vocabulary takes five times the memory."""

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        return value.decode() if isinstance(value, _PackedStrings) else value

    def digest(self, key: str) -> str:
        """Of a string array, without decoding it."""
        value = self.data.get(key)
        return hashlib.sha256(value.data if isinstance(value, _PackedStrings) else ascii(value).encode()).hexdigest()


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order
    offset: int  # from the start of the data

    @property
    def end(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.offset + math.prod(self.shape) // weights * size


class Header:
    """`.metadata`, `.tensors` and `.data_start` of a file of `size` bytes, given `read(start, count)`."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._name, self._size, self._read = name, size, read
        self._buffer = bytearray()  # the file from its first byte
        self._at = self._strings = self._inner_arrays = 0
        self._is_supported = functools.cache(is_supported)  # it tries the type out, which is slow for many tensors
        self._check_format()
        tensors, keys = self._count("tensors", MAX_ENTRIES), self._count("keys", MAX_ENTRIES)
        self.metadata = Metadata()
        for _ in range(keys):
            key = self._string()
            if key in self.metadata:
                raise self._damaged(f"the key {key[:80]!r} appears twice")
            self.metadata[key] = self._value(self._number("<I"))
        self.tensors = [self._tensor() for _ in range(tensors)]
        self.data_start = self._check_layout()

    def _damaged(self, cause: str) -> MobileLLMError:
        return MobileLLMError(f"{self._name} has a damaged header: {cause}. {DOWNLOAD_AGAIN}")

    def _check_format(self) -> None:
        start = self._read(0, min(self._size, 256))
        if not start:
            raise MobileLLMError(f"{self._name} is empty. {DOWNLOAD_AGAIN}")
        if not start.startswith(b"GGUF"):
            text = start.lstrip(b"\xef\xbb\xbf \t\r\n")
            cause = next((cause for marks, cause in LOOKALIKES.items() if text.startswith(marks)), None)
            if start[8:10] == b'{"' and start[4:8] == bytes(4):
                cause = "is a safetensors file. Convert the folder that holds it with `mobile-llm pull FOLDER`."
            raise MobileLLMError(f"{self._name} {cause or f'is not a GGUF file. {USE_PULL}'}")
        self._take(4)
        version = self._number("<I")
        if version and not version & 0xFFFF:
            raise MobileLLMError(f"{self._name} is a big-endian GGUF file. Download the ordinary, little-endian one.")
        if version not in (2, 3):
            step = "Download a newer file of the model." if version < 2 else "Upgrade mobile-llm."
            raise MobileLLMError(f"{self._name} is GGUF version {version}, and only 2 and 3 can be read. {step}")

    def _reach(self, stop: int) -> None:
        """Have the file's first `stop` bytes in the buffer."""
        if stop > MAX_HEADER_BYTES:
            raise self._damaged(f"it claims to be longer than {MAX_HEADER_BYTES >> 20} MiB")
        if stop > self._size:
            raise MobileLLMError(f"{self._name} is truncated: it ends inside its header. {DOWNLOAD_AGAIN}")
        if stop > (held := len(self._buffer)):
            self._buffer += self._read(held, min(stop + READ_AHEAD, self._size) - held)

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        self._reach(self._at)
        return bytes(memoryview(self._buffer)[start : self._at])

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("<Q")) > most:
            raise self._damaged(f"it claims an absurd number of {what} ({count})")
        return count

    def _string(self) -> str:
        return self._take(self._number("<Q")).decode("utf-8", "replace")

    def _value(self, type: Any) -> Any:
        if type == GGUFValueType.STRING:
            return self._string()
        return self._array(depth=1) if type == GGUFValueType.ARRAY else self._number(self._layout(type))

    def _layout(self, type: Any) -> str:
        if type not in NUMBERS:
            raise self._damaged(f"a value has the unknown type {type}")
        return NUMBERS[type]

    def _array(self, depth: int) -> Any:
        type = self._number("<I")
        if type == GGUFValueType.STRING:
            strings = self._packed_strings()
            return strings if depth == 1 else strings.decode()
        if type == GGUFValueType.ARRAY:
            if depth == MAX_NESTING:
                raise self._damaged(f"its arrays are nested more than {MAX_NESTING} deep")
            count = self._count("arrays", MAX_ENTRIES - self._inner_arrays)
            self._inner_arrays += count
            return [self._array(depth + 1) for _ in range(count)]
        dtype = np.dtype(self._layout(type))
        return np.frombuffer(self._take(self._count("array items", MAX_HEADER_BYTES) * dtype.itemsize), dtype)

    def _packed_strings(self) -> _PackedStrings:
        count = self._count("strings", MAX_STRINGS - self._strings)
        self._strings += count
        buffer, length_at, at, passed = self._buffer, LENGTH.unpack_from, self._at, 0
        while passed < count:
            self._reach(at + 8)
            # Nearly all the time of opening a file goes here, so the loop runs until it falls off the buffer.
            with contextlib.suppress(struct.error, OverflowError):
                while passed < count:
                    at += 8 + length_at(buffer, at)[0]
                    passed += 1
        return _PackedStrings(count, self._take(at - self._at))

    def _tensor(self) -> TensorInfo:
        name = self._string()
        label = f"the tensor {name[:80]!r}"
        if not 1 <= (dimensions := self._number("<I")) <= MAX_DIMENSIONS:
            raise self._damaged(f"{label} claims {dimensions} dimensions")
        shape = tuple(self._number("<Q") for _ in range(dimensions))[::-1]
        number, offset = self._number("<I"), self._number("<Q")
        type = TYPES_BY_NUMBER.get(number)
        if type is None or not self._is_supported(type):
            raise MobileLLMError(
                f"{self._name} holds {label} in the unknown tensor type {number if type is None else type.name}. "
                "Download another quantisation of the model, such as Q4_0 or Q4_K_M."
            )
        if not 0 < math.prod(shape) < 1 << 40 or shape[-1] % GGML_QUANT_SIZES[type][0]:
            raise self._damaged(f"{label} has the shape {shape}, which is impossible for {type.name}")
        return TensorInfo(name, type, shape, offset)

    def _check_layout(self) -> int:
        """Where the data starts."""
        alignment = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or not 0 < alignment < 1 << 32:
            raise self._damaged("general.alignment is not a positive number")
        data_start = self._at + -self._at % alignment
        in_order = sorted(self.tensors, key=lambda tensor: tensor.offset)
        for tensor in in_order:
            if tensor.offset % alignment or tensor.offset >= 1 << 42:
                raise self._damaged(f"the tensor {tensor.name[:80]!r} has an absurd offset ({tensor.offset})")
        for first, second in pairwise(in_order):
            if first.end > second.offset:
                raise self._damaged(f"the tensors {first.name[:80]!r} and {second.name[:80]!r} overlap")
        if in_order and (needed := data_start + in_order[-1].end) > self._size:
            raise MobileLLMError(
                f"{self._name} is truncated: it has {self._size:,} of {needed:,} bytes. {DOWNLOAD_AGAIN}"
            )
        return data_start
