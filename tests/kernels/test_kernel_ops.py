"""Attention, norms, gates and recurrent layers in shapes that the fixtures lack, against NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths
from support.op_checks import INPUT_ROWS, check_ops, exact_inputs, float_tensor, random_tensor

from mobile_llm.compiler import ops
from mobile_llm.weights.tensor import Tensor

TOKENS = list(range(70))  # more than a page of the cache
HALF = 4e-3  # a key or value may round to the neighbouring half
INT8 = 0.1  # of the worst value, after rounding to int8 blocks


def weights(size, rng):
    return rng.uniform(0.5, 1.5, size).astype(np.float32)


def rope(pairs, neox):
    return ops.Rope((10000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32), neox, 1.1)


def attention(rng, size, ratio, kv_heads=2, window=None, inputs=1.0, **options):
    widths = size * ratio * kv_heads, size * kv_heads, size * kv_heads
    q, k, v = exact_inputs(sum(widths), rng, inputs).split(*widths)
    options.setdefault("scale", size**-0.5)
    return ops.Attention(q, k, v, ops.Cache(kv_heads, size, window), eps=1e-6, **options)


def as_int8(op):
    """A product with the identity shows the int8 form that an operation's kernel writes."""
    blocks = np.zeros((op.width, op.width // 32, 34), np.uint8)
    blocks[..., :2] = np.float16([1]).view(np.uint8)
    blocks[..., 2:] = np.eye(op.width).reshape(op.width, -1, 32)
    return ops.Matmul(op, (Tensor.from_array("identity", Type.Q8_0, (op.width, op.width), blocks),))


@on_paths("native", slow=["native:avx2", "arm:dotprod"])
def test_attention_of_every_head_size_and_ratio(path):
    rng = np.random.default_rng(0)
    normed = {name: weights(512, rng) for name in ("q_norm", "k_norm", "v_norm")}
    cases = {
        "16 by 8": attention(rng, 16, 8, rope=rope(8, False)),
        "48 by 2, with a soft cap": attention(rng, 48, 2, 3, rope=rope(24, True), softcap=2.0),
        "64 by 7": attention(rng, 64, 7, rope=rope(32, True)),
        "80 by 1, partly turned": attention(rng, 80, 1, 3, rope=rope(10, True)),
        "96 by 4, with a temperature": attention(rng, 96, 4, temperature=0.3, temperature_period=16),
        "128 by 8, in a window": attention(rng, 128, 8, 1, 21, rope=rope(64, False)),
        "256 by 4": attention(rng, 256, 4, 1, rope=rope(32, True)),
        "512 by 8, normed": attention(rng, 512, 8, 1, rope=rope(256, True), **normed),
    }
    check_ops(path, {name: (op, HALF) for name, op in cases.items()}, TOKENS)


@on_paths("native")
def test_scores_far_beyond_the_range_of_a_half(path):
    """Scores are sums of 128 terms that reach 1e5, where a float's step is 2^-7, so each is off by about 0.03.

    In a near tie, two scores that differ by 0.1 too much move a weight by 0.025, between values that are 2 apart: 0.05.
    """
    rng = np.random.default_rng(1)
    values = rng.integers(290, 310, (INPUT_ROWS, 512)) * rng.choice([-1, 1], (INPUT_ROWS, 512))
    q, k, v = ops.Embed(float_tensor(values)).split(256, 128, 128)
    check_ops(path, {"300": (ops.Attention(q, k, v, ops.Cache(1, 128), 128**-0.5), 0.05)}, TOKENS)


@on_paths("native", slow=["native:avx2", "native:portable", "arm:dotprod"])
@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
def test_quantised_caches_round_as_the_gguf_package_does(path, kv):
    rng = np.random.default_rng(2)

    def on_random_floats(size, ratio):  # which, unlike int8 inputs, never lie halfway between two codes
        q, k, v = ops.Embed(float_tensor(rng.standard_normal((INPUT_ROWS, 2 * size * (ratio + 2))))).split(
            2 * size * ratio, 2 * size, 2 * size
        )
        return ops.Attention(q, k, v, ops.Cache(2, size), size**-0.5, rope(size // 2, True))

    tolerance = {"q8_0": 2e-2, "q4_0": HALF}[kv]  # among so many, one fine code may round the other way
    check_ops(path, {size: (on_random_floats(size, 3), tolerance) for size in (80, 128)}, TOKENS, kv=kv)


@on_paths("native")
def test_long_contexts_cross_spans_wrap_rings_and_grow_the_cache(path):
    rng = np.random.default_rng(3)
    full, narrow, wide = (attention(rng, 64, 7, 1, window, rope=rope(32, True)) for window in (None, 50, 300))
    reader = ops.Attention(narrow, None, None, narrow.cache, 0.2, narrow.rope)
    cases = {"full": full, "window 50": narrow, "window 300": wide, "another layer's cache": reader}
    tokens = rng.integers(0, INPUT_ROWS, 1100).tolist()
    runs = [[999], [37, 1, 8, 999, 3, 1, 1], [8, 7, 1]]
    backend = check_ops(path, {name: (op, HALF) for name, op in cases.items()}, tokens, runs=runs, context=1100)
    assert backend.earliest > 500


@on_paths("native", slow=["native:portable", "arm:dotprod"])
def test_widths_that_are_no_multiple_of_32(path):
    rng = np.random.default_rng(4)
    x, y = exact_inputs(203, rng).split(3, 100, 100)[1:]
    stream = ops.Add(x, ops.Norm(y, weights(100, rng), 1e-5), 0.3, 1.5)
    normed = ops.Norm(stream, weights(100, rng), 1e-5)
    gated = ops.GatedMatmul(normed, *(random_tensor(Type.F16, 77, 100, rng) for _ in range(2)), "gelu")
    cases = {
        "sum": stream,
        "norm": normed,
        "grouped norm": ops.Norm(x, weights(20, rng), 1e-5),
        "gate": ops.Gate(x, y, "sigmoid"),
        "gated product": gated,
        "product of that": ops.Matmul(gated, (random_tensor(Type.F32, 5, 77, rng),)),
        "product of a slice": ops.Matmul(y, (random_tensor(Type.F16, 33, 100, rng),)),
    }
    check_ops(path, {name: (op, 1e-4) for name, op in cases.items()}, TOKENS)


@on_paths("native", slow=["native:avx2", "arm:i8mm"])
def test_every_kernel_that_writes_int8(path):
    rng = np.random.default_rng(5)
    x, y = exact_inputs(96, rng), exact_inputs(96, rng, size=1e5)
    cases = {
        "norm of a huge sum": ops.Norm(ops.Add(x, y), weights(96, rng), 1e-5),
        "sum": ops.Add(y, x),
        "slice": exact_inputs(101, rng).split(5, 96)[1],
        "grouped norm": ops.Norm(x, weights(32, rng), 1e-5),
        "norm in groups that split blocks": ops.Norm(x, weights(48, rng), 1e-5),
        "gate": ops.Gate(y, x, "silu"),
        "gated product": ops.GatedMatmul(x, *(random_tensor(Type.Q8_0, 96, 96, rng) for _ in range(2)), "sigmoid"),
        "attention": attention(rng, 32, 3, 1),
    }
    check_ops(path, {name: (as_int8(op), INT8) for name, op in cases.items()}, TOKENS)


@on_paths("native", slow=["native:avx2", "arm:dotprod"])
def test_convolutions_and_delta_rules(path):
    rng = np.random.default_rng(6)

    def conv(width, taps, activation):
        return ops.Conv(exact_inputs(width, rng), rng.standard_normal((width, taps), np.float32), activation)

    def delta(key_size, value_size, key_heads, heads):
        widths = key_size * key_heads, key_size * key_heads, value_size * heads, heads, heads
        inputs = exact_inputs(sum(widths), rng, size=3).split(*widths)
        return ops.DeltaRule(*inputs, -weights(heads, rng) / 8, weights(heads, rng), key_heads, 1e-6)

    cases = {"3 taps": conv(300, 3, "none"), "4 taps": conv(37, 4, "silu")}
    cases |= {"128 by 128": delta(128, 128, 2, 4), "24 by 42": delta(24, 42, 1, 3)}
    check_ops(path, {name: (op, 2e-4) for name, op in cases.items()}, TOKENS)
