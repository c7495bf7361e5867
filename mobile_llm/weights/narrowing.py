"""A matrix read as Q8_0, whatever its file holds, so that it can take the int8 products."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.weights.tensor import Tensor

BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("quants", "i1", BLOCK)])
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)


def narrowed(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """With zeros added to make that shape. `cols` is whole blocks. A quantised matrix of that shape stays as it is."""
    if matrix.type not in FLOAT_TYPES and matrix.shape == (rows, cols):
        return matrix
    row_bytes = cols // BLOCK * Q8_0.itemsize

    def read(start: int, count: int) -> NDArray[np.uint8]:
        first, blocks = start // row_bytes, np.zeros((count // row_bytes, cols // BLOCK), Q8_0)
        stored = min(len(blocks), matrix.rows - first)
        if stored > 0 and matrix.type == Type.Q8_0:
            blocks[:stored, : matrix.cols // BLOCK] = matrix.read(first, first + stored).view(Q8_0)
        elif stored > 0:
            values = np.zeros((stored, cols), np.float32)
            values[:, : matrix.cols] = matrix.floats(first, first + stored)
            _quantize(values.reshape(stored, -1, BLOCK), blocks[:stored])
        return blocks.reshape(-1).view(np.uint8)

    return Tensor(matrix.name, Type.Q8_0, (rows, cols), read)


def _quantize(values: NDArray[np.float32], blocks: np.ndarray) -> None:
    """Several times as fast as the gguf package's, as NumPy is slow to reduce along a short last axis."""
    scales = np.abs(values.reshape(-1, BLOCK).T, order="C").max(axis=0).reshape(blocks.shape) / 127
    values /= np.maximum(scales, 1e-30)[..., None]
    blocks["scale"], blocks["quants"] = scales, np.rint(values, out=values)
