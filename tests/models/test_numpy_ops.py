"""The operations alone, against plain float64 formulas, in sizes that the fixtures do not reach."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from support.one_sequence import open_numpy
from support.tiny_models import relative_error

from mobile_llm.compiler import ops
from mobile_llm.compiler.ops.activations import activate
from mobile_llm.graph import Graph
from mobile_llm.weights.tensor import Tensor


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense_attention(q, k, v, scale, window):
    """[tokens, heads, size] each."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (q, k, v))
    seen = np.tri(q.shape[1], dtype=bool) & ~np.tri(q.shape[1], k=-(window or q.shape[1]), dtype=bool)
    scores = np.where(seen, q @ k.swapaxes(1, 2) * scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights / weights.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1)


def run_attention(q, k, v, window=None, kv="f32", chunk=100):
    tokens, kv_heads, size = k.shape
    inputs = {name: x.reshape(tokens, -1) for name, x in zip("qkv", (q, k, v), strict=True)}
    sources = [ops.Input(name, x.shape[1]) for name, x in inputs.items()]
    graph = Graph({"y": ops.Attention(*sources, ops.Cache(kv_heads, size, window), size**-0.5)})
    backend, parts = open_numpy(graph, tokens, kv, chunk=chunk), []
    for start in range(0, tokens, chunk):
        some = {name: x[start : start + chunk] for name, x in inputs.items()}
        backend.submit([0] * len(some["q"]), 0, inputs=some)
        parts.append(backend.outputs["y"])
    return np.concatenate(parts).reshape(q.shape), backend.cache


@pytest.mark.parametrize("window", [None, 1, 50, 600])
def test_attention_over_several_blocks_of_keys(window):
    q, k, v = 3 * normal(1103, 2, 16), normal(1103, 1, 16, seed=1), normal(1103, 1, 16, seed=2)
    result, cache = run_attention(q, k, v, window)
    assert relative_error(result, dense_attention(q, k, v, 0.25, window)) < 1e-5
    assert 64 * cache.pools.popitem()[1].pages <= (window + 256 if window else 1152)


@pytest.mark.parametrize("ratio", [1, 2, 4, 7, 8])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("chunk", [1, 20])
def test_grouped_queries(ratio, size, chunk):
    q, k, v = normal(20, 2 * ratio, size), normal(20, 2, size, seed=1), normal(20, 2, size, seed=2)
    assert relative_error(run_attention(q, k, v, chunk=chunk)[0], dense_attention(q, k, v, size**-0.5, None)) < 1e-5


def test_scores_beyond_half_precision():
    q, k, v = ((300 + 30 * normal(20, 2, 128, seed=seed)).round() for seed in range(3))
    assert relative_error(run_attention(q, k, v, kv="f16")[0], dense_attention(q, k, v, 128**-0.5, None)) < 1e-4


def test_a_half_cache_clamps():
    large = np.full((1, 1, 32), -1e6, np.float32)
    np.testing.assert_array_equal(run_attention(large, large, large, kv="f16")[0], -65504)


@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
def test_a_quantised_cache_holds_blocks_along_each_padded_head(kv):
    q, k, v = (normal(20, 2, 40, seed=seed) for seed in range(3))
    type = GGMLQuantizationType[kv.upper()]

    turn = np.eye(2, dtype=np.float32)  # for 4-bit keys: Walsh-Hadamard on each block
    for _ in range(5):
        turn = np.kron(turn, np.float32(np.array([[1, 1], [1, -1]]) / 2**0.5 if kv == "q4_0" else np.eye(2)))

    def rounded(x, turn):
        padded = np.concatenate([x, np.zeros((20, 2, 24), np.float32)], axis=2) @ turn
        return (gguf.quants.dequantize(gguf.quants.quantize(padded, type), type) @ turn)[..., :40]

    expected = dense_attention(q, rounded(k, turn), rounded(v, np.eye(64, dtype=np.float32)), 40**-0.5, None)
    assert relative_error(run_attention(q, k, v, kv=kv)[0], expected) < 1e-5


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_product_over_several_slices_with_huge_activations(tokens):
    weights, x = normal(49155, 32), normal(tokens, 32, seed=1)
    x[:, 3] = 1e5
    tensor = Tensor.from_array("w", GGMLQuantizationType.F32, weights.shape, weights)
    backend = open_numpy(Graph({"y": ops.Matmul(ops.Input("x", 32), (tensor,))}), 9)
    backend.submit([0] * tokens, 0, prefill=tokens > 1, inputs={"x": x})
    assert relative_error(backend.outputs["y"], x.astype(np.float64) @ weights.T) < 1e-6


@pytest.mark.parametrize(("activation", "high"), [("silu", 1e5), ("gelu", 1e5), ("sigmoid", 1)])
def test_activations_saturate(activation, high):
    with np.errstate(over="raise", invalid="raise"):
        result = activate(np.array([-1e5, 1e5], np.float32), activation)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, [0, high])
