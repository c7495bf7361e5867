"""Prefill with planted outliers, whose size must not drown what the other weights and activations contribute."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import (
    INPUT_ROWS,
    WIDENED_NOISE,
    float_tensor,
    graph_with,
    kernel_values,
    random_tensor,
    rms_error,
)

from mobile_llm.compiler import ops
from mobile_llm.weights.tensor import Tensor

ROWS, COLS = 72, 1280
TOKENS = list(range(27))
PATHS = on_paths("native", slow=["native:avx-vnni", "arm:dotprod", "arm:i8mm"])


def products(path, cases):
    """For each (inputs, weights), what prefill gives."""
    watched = [ops.Matmul(ops.Embed(float_tensor(x)), (weights,)) for x, weights in cases]
    backend = open_path(graph_with(watched), path, share=False)
    if backend.config.in_groups:
        pytest.skip("test_gpu_prefill.py has those of a GPU, whose exact weights are halves")
    values = kernel_values(backend, watched, TOKENS, [999])
    return [values[op] for op in watched]


def worst_token(actual, x, weights, ordinary):
    """The error of a token's result, against the part that its `ordinary` activations contribute."""
    x, floats = x[TOKENS], weights.floats().astype(float).T
    errors = np.linalg.norm(actual - x @ floats, axis=1)
    return (errors / np.linalg.norm(np.where(ordinary, x, 0) @ floats, axis=1)).max()


@PATHS
def test_huge_activations_meet_the_exact_weights(path):
    """Up to a twentieth of a token's values, in other columns for each token."""
    rng, cases = np.random.default_rng(0), []
    for type in (Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.IQ4_XS):
        x = rng.standard_normal((INPUT_ROWS, COLS), np.float32)
        for token, row in enumerate(x):
            count = (1, 17, COLS // 20)[token % 3]
            row[rng.choice(COLS, count, replace=False)] = rng.choice([-1000, 1000], count)
        cases.append((x, random_tensor(type, ROWS, COLS, rng)))
    for (x, weights), actual in zip(cases, products(path, cases), strict=True):
        assert worst_token(actual, x, weights, np.abs(x[TOKENS]) < 1000) < 1.3 * WIDENED_NOISE, weights.type.name


@PATHS
def test_more_huge_activations_than_are_set_apart_cost_only_the_usual_noise(path):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((INPUT_ROWS, COLS), np.float32)
    for token, row in enumerate(x):
        row[rng.choice(COLS, COLS // (15, 8, 2)[token % 3], replace=False)] *= 1000
    weights = random_tensor(Type.Q4_0, ROWS, COLS, rng)
    assert worst_token(products(path, [(x, weights)])[0], x, weights, True) < 2 * WIDENED_NOISE


@PATHS
def test_after_a_norm_values_at_12_times_the_mean_are_set_apart_too(path):
    """One in each span, on a weight of zero: left among the rest, they would triple the noise of rounding them."""
    if not path.startswith(("native", "arm")):
        pytest.skip("on a GPU they would cost too much")
    rng = np.random.default_rng(4)
    x, floats = rng.standard_normal((INPUT_ROWS, COLS), np.float32), rng.standard_normal((ROWS, COLS), np.float32)
    x[:, ::256], floats[:, ::256] = 10, 0
    weights = Tensor.from_array("w", Type.Q8_0, floats.shape, gguf.quants.quantize(floats, Type.Q8_0))
    product = ops.Matmul(ops.Norm(ops.Embed(float_tensor(x)), np.ones(COLS, np.float32), 0.0), (weights,))
    actual = kernel_values(open_path(graph_with([product]), path, share=False), [product], TOKENS, [999])[product]
    normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True))
    assert rms_error(actual, normed[TOKENS] @ weights.floats().T) < 0.013


@PATHS
def test_weights_at_100_times_their_row_leave_the_other_blocks_their_bits(path):
    """First with zeros against the planted weights, so that only the others show. Spans have one to three."""
    rng, planted = np.random.default_rng(2), [5, 300, 400, 520, 600, 700, 1279]
    x, floats = rng.standard_normal((INPUT_ROWS, COLS), np.float32), rng.standard_normal((ROWS, COLS), np.float32)
    floats[::3, planted], floats[1::9, planted[2]] = 100, -10000
    whole = x.copy()
    for column in planted:  # the file itself has rounded their blocks coarsely
        x[:, column // 32 * 32 :][:, :32] = 0
    types = (Type.Q4_0, Type.Q5_1, Type.Q8_0)
    tensors = [Tensor.from_array("planted", type, floats.shape, gguf.quants.quantize(floats, type)) for type in types]
    cases = [(inputs, weights) for weights in tensors for inputs in (x, whole)]
    for (inputs, weights), actual in zip(cases, products(path, cases), strict=True):
        expected = inputs[TOKENS] @ weights.floats().T
        errors = np.linalg.norm(actual - expected, axis=0) / np.linalg.norm(expected, axis=0)  # of each row
        assert errors.max() < 1.3 * WIDENED_NOISE, weights.type.name


@PATHS
def test_zeros_stay_zeros_and_what_is_not_finite_shows(path):
    rng = np.random.default_rng(3)
    x = rng.standard_normal((INPUT_ROWS, COLS), np.float32)
    x[0], x[1, 700], x[2, 3], x[3] = 0, np.nan, np.inf, 1e-42
    blocks = random_tensor(Type.Q4_0, ROWS, COLS, rng).read(0, ROWS).copy().reshape(ROWS, -1, 18)
    blocks[4, :, :2], blocks[5, 9, :2] = 0, np.float16([np.nan]).view(np.uint8)
    actual = products(path, [(x, Tensor.from_array("w", Type.Q4_0, (ROWS, COLS), blocks))])[0]
    spoilt = np.zeros(actual.shape, bool)
    spoilt[1:3], spoilt[:, 5] = True, True
    np.testing.assert_array_equal(~np.isfinite(actual), spoilt)
    assert not actual[0, :5].any()
    assert not actual[3:, 4].any()
