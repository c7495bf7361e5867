"""GGUF's tensor types."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray


def is_supported(type: GGMLQuantizationType) -> bool:
    """Whether tensors of this type can be run, directly or by way of a wider type."""
    try:
        dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def dequantize(raw: NDArray[np.uint8], type: GGMLQuantizationType) -> NDArray[np.float32]:
    """[rows, row_bytes] of a file as [rows, cols] floats."""
    return gguf.quants.dequantize(raw, type)
