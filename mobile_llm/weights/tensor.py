"""A tensor that is read only when asked for, a few rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from mobile_llm.weights.quants import dequantize

Reader = Callable[[int, int], NDArray[np.uint8]]  # (first byte, count) of a tensor's data


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order: the last axis is contiguous
    reader: Reader
    stored_rows: NDArray[np.intp] | None = None  # where each row is stored, if this is a selection

    @classmethod
    def from_array(cls, name: str, type: GGMLQuantizationType, shape: tuple[int, ...], data: np.ndarray) -> "Tensor":
        """A tensor over bytes in memory that are laid out as in a GGUF file."""
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return cls(name, type, shape, lambda start, count: raw[start : start + count])

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.cols // weights * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def take(self, rows: slice | range | NDArray[np.intp]) -> "Tensor":
        """Some of the rows, as a matrix of their own. Nothing is read."""
        chosen = (np.arange(self.rows) if self.stored_rows is None else self.stored_rows)[rows]
        return replace(self, shape=(len(chosen), self.cols), stored_rows=chosen)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The file's bytes for rows `start` to `stop`: [rows, row_bytes]."""
        size = self.row_bytes
        if self.stored_rows is None:
            return self.reader(start * size, (min(stop, self.rows) - start) * size).reshape(-1, size)
        chosen = self.stored_rows[start:stop]
        first, last = int(chosen.min()), int(chosen.max())
        return self.reader(first * size, (last + 1 - first) * size).reshape(-1, size)[chosen - first]

    def floats(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Rows `start` to `stop`, dequantised: [rows, cols]."""
        return dequantize(self.read(start, self.rows if stop is None else stop), self.type)

    def lookup(self, rows: list[int]) -> NDArray[np.float32]:
        """Scattered rows, dequantised: [len(rows), cols]."""
        return dequantize(np.concatenate([self.read(row, row + 1) for row in rows]), self.type)
