"""A GPU's widened products, on weights and activations that one scale for a span would ruin."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import float_tensor, graph_with, kernel_values, random_tensor

from mobile_llm.compiler import ops
from mobile_llm.weights.tensor import Tensor

FAMILIES = on_paths("generic", slow=["adreno", "mali"])
TOKENS, ROWS, COLS = 101, 196, 2336  # the last span is one block


def quantised(values, type=Type.Q8_0):
    return Tensor.from_array("w", type, values.shape, gguf.quants.quantize(values.astype(np.float32), type))


def prefilled(path, x, weights, steps=(64,), max_alloc=1 << 30):
    product = ops.Matmul(ops.Embed(float_tensor(x)), (weights,))
    backend = open_path(graph_with([product]), path, max_alloc=max_alloc, share=False)
    if not backend.config.in_groups:
        pytest.skip("only for GPUs")
    return kernel_values(backend, [product], list(range(TOKENS)), steps)[product]


def worst_noise(path, x, weights):
    """Of any row or any token, against its own results."""
    expected = x.astype(np.float32).astype(float) @ weights.floats().T
    errors = prefilled(path, x, weights) - expected
    return max((np.linalg.norm(errors, axis=axis) / np.linalg.norm(expected, axis=axis)).max() for axis in (0, 1))


@FAMILIES
def test_huge_activations_meet_exact_weights(path):
    """Their columns' weights are faint, as in trained models, and would be lost as int8."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((TOKENS, COLS)), rng.standard_normal((ROWS, COLS))
    w[:, 64:128] *= 0.002
    for token in range(TOKENS):
        x[token, rng.choice(np.arange(64, 128), token % 40, replace=False)] = 300
    assert worst_noise(path, x, quantised(w)) < 0.025


@FAMILIES
@pytest.mark.parametrize("type", [Type.Q8_0, Type.Q4_1], ids=lambda type: type.name)
def test_a_loud_weight_leaves_its_span_precise(path, type):
    """Half of them meet zeros, so that only the harm to their neighbours shows; others meet outliers."""
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((TOKENS, COLS)), rng.standard_normal((ROWS, COLS))
    silent = np.arange(5, COLS, 259)
    x[:, silent], x[::3, 700] = 0, 40
    for row in range(0, ROWS, 5):
        w[row, silent if row % 2 else [700, COLS - 1]] = 100
    assert worst_noise(path, x, quantised(w, type)) < 0.025


@FAMILIES
def test_no_sum_overflows_when_scales_fall_steeply(path):
    """Every product is positive and as large as can be, and then the last spans are next to nothing."""
    sizes = np.where(np.arange(COLS) < 1792, 1, 1e-4)
    assert worst_noise(path, np.ones((TOKENS, 1)) * sizes, quantised(np.ones((ROWS, 1)) * sizes)) < 0.01


@FAMILIES
def test_bits_depend_on_neither_chunks_nor_slabs(path):
    rng = np.random.default_rng(2)
    x, weights = rng.standard_t(2, (TOKENS, 768)), random_tensor(Type.Q6_K, ROWS, 768, rng)
    whole = prefilled(path, x, weights)
    assert np.array_equal(prefilled(path, x, weights, (17, 50, 34), max_alloc=300_000), whole)
