"""The layout that the kernels read holds every bit of a file's blocks, in little more room."""

import ctypes

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.programs import need

from mobile_llm.compiler import packing
from mobile_llm.compiler.packer import packer_for
from mobile_llm.weights.quants import dequantize, is_supported, random_rows
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.quants.types import FLOATS, Q2_0, QUANTS
from mobile_llm.weights.tensor import Tensor

ALL_TYPES = [*FLOATS, *QUANTS]
each_type = pytest.mark.parametrize("type", ALL_TYPES, ids=lambda type: type.name)
RECODED = (
    {"MXFP4": 4.5} | dict.fromkeys(["IQ2_XXS", "IQ3_XXS", "IQ3_S"], 4.25) | dict.fromkeys(["IQ2_XS", "IQ2_S"], 4.5)
)
each_type_as_stored = pytest.mark.parametrize(
    "type", [type for type in ALL_TYPES if type.name not in RECODED], ids=lambda type: type.name
)


def test_the_tuned_types():
    names = "F32 F16 BF16 Q1_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
    names += " IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
    assert all(layout_of(Type[name]).type == Type[name] for name in names.split())
    assert is_supported(Type.IQ1_S) and not is_supported(Type.I32)


@each_type_as_stored
def test_each_bit_of_a_row_has_a_place_of_its_own(type):
    """Row i has only bit i set, and must differ from a row of zeros in one bit that no other row does."""
    weights, size = gguf.GGML_QUANT_SIZES[type]
    bits = 256 // weights * size * 8
    raw = np.packbits(np.eye(bits + 1, bits, dtype=np.uint8), axis=1)
    packed = layout_of(type).pack(raw, 8).transpose(0, 2, 1)
    rows = packed.reshape(len(packed) * 8, -1)
    changed = np.unpackbits(np.ascontiguousarray(rows[:bits] ^ rows[bits]).view(np.uint8), axis=1)
    assert (changed.sum(axis=1) == 1).all()
    assert changed.sum(axis=0).max() == 1


@each_type_as_stored
@pytest.mark.parametrize("cols", [288, 576, 864, 896, 1152, 2048, 11008])
def test_a_tensor_grows_by_at_most_5_percent(type, cols):
    unit = gguf.GGML_QUANT_SIZES[type][0]
    raw = random_rows(type, 64, -(-cols // unit) * unit, np.random.default_rng(0))
    assert raw.nbytes <= layout_of(type).pack(raw, 32).nbytes <= 1.05 * raw.nbytes


@pytest.mark.parametrize(("name", "bits"), RECODED.items())
def test_the_bits_a_weight_of_the_types_that_are_recoded(name, bits):
    assert layout_of(Type[name]).row_bytes(2048) * 8 / 2048 == bits


@each_type
def test_random_rows_have_the_size_of_real_weights(type):
    values = dequantize(random_rows(type, 64, 1024, np.random.default_rng(0)), type)
    assert abs(values.mean()) < 0.1 / 32 and 0.8 / 32 < values.std() < 1.2 / 32


@pytest.mark.slow
@pytest.mark.parametrize("type", [Type.Q1_0, Q2_0], ids=lambda type: type.name)
def test_the_types_that_the_gguf_package_lacks_are_dequantised_as_llama_cpp_does(peer, type):
    library = ctypes.CDLL(str(peer / "bin/libggml-base.so"))
    raw, expected = random_rows(type, 65, 1152, np.random.default_rng(0)), np.empty((65, 1152), np.float32)
    getattr(library, f"dequantize_row_{type.name.lower()}")(raw.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    np.testing.assert_array_equal(dequantize(raw, type), expected)


@pytest.mark.parametrize(
    "type",
    [pytest.param(type, marks=[pytest.mark.slow] * (type.name not in "Q4_0 Q6_K"), id=type.name) for type in ALL_TYPES],
)
def test_the_compiled_repacking_gives_numpys_words(type):
    need("clang")
    cols = 3 * max(32, gguf.GGML_QUANT_SIZES[type][0])
    raw, layout = random_rows(type, 96, cols, np.random.default_rng(0)), layout_of(type)
    packer, expected = packer_for(layout, cols, 32), layout.pack(raw, 32).reshape(-1).view(np.uint8)
    found = np.full(len(expected) + 64, 7, np.uint8)
    packer(raw, found)
    assert packer.__name__ == "compiled"
    np.testing.assert_array_equal(found, [*expected, *[7] * 64])


@pytest.mark.parametrize("type", [Type.Q4_0, Type.Q6_K, Type.IQ1_S], ids=lambda type: type.name)
def test_a_large_model_is_loaded_by_the_compiled_packer_to_the_same_bytes(type, monkeypatch):
    """Two tensors share a tile, and the last tile is not full."""
    monkeypatch.setattr(packing, "SLICE_BYTES", 1 << 13)
    weights, size = gguf.GGML_QUANT_SIZES[type]
    raw = np.random.default_rng(0).integers(64, size=(203, 512 // weights * size), dtype=np.uint8)
    tensors = tuple(Tensor.from_array("w", type, (len(part), 512), part) for part in (raw[:70], raw[70:]))
    found, expected = (list(packing.packed(tensors, 0, 203, 32, compiled=how)) for how in (True, False))
    assert [part.tobytes() for part in found] == [part.tobytes() for part in expected]
