"""Layout.pack as a compiled function, which is several times as fast as NumPy and lets other threads run."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray

from mobile_llm.device import toolchain
from mobile_llm.errors import DeviceError
from mobile_llm.weights.quants.layout import Layout
from mobile_llm.weights.quants.native import pack_source

Bytes = NDArray[np.uint8]
Packer = Callable[[Bytes, Bytes], None]  # [rows, row_bytes] of a file, and where their packed form goes

_building = threading.Lock()


def packer_for(layout: Layout, cols: int, tile: int) -> Packer:
    """Compiled, if there is a compiler and the result agrees with NumPy's. Any thread may ask."""
    with _building:
        return _packer(layout, cols, tile)


@cache
def _packer(layout: Layout, cols: int, tile: int) -> Packer:
    def with_numpy(raw: Bytes, destination: Bytes) -> None:
        packed = layout.pack(raw, tile).reshape(-1).view(np.uint8)
        destination[: len(packed)] = packed

    def compiled(raw: Bytes, destination: Bytes) -> None:
        if len(raw) % tile:
            with_numpy(raw, destination)
        else:
            raw = np.ascontiguousarray(raw)
            pack(raw.ctypes.data, destination.ctypes.data, len(raw), addresses)

    if clang := toolchain.find_clang():
        with contextlib.suppress(DeviceError):
            source, tables = pack_source(layout, cols, tile)  # the tables are cached, and so stay where they are
            pack = toolchain.load_library(clang, source, ["-x", "c", "-O2"]).pack
            pack.argtypes, pack.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p), None
            addresses = (ctypes.c_void_p * len(tables))(*(table.ctypes.data for table in tables))
            weights, size = gguf.GGML_QUANT_SIZES[layout.type]
            raw = np.random.default_rng(0).integers(256, size=(2 * tile, cols // weights * size), dtype=np.uint8)
            found, expected = np.zeros((2, len(raw) * layout.row_bytes(cols)), np.uint8)
            compiled(raw, found)
            with_numpy(raw, expected)
            if np.array_equal(found, expected):
                return compiled
    return with_numpy
