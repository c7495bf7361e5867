"""Attention in prefill, with floats and with int8 products: for encoders, for pictures, and far into a context."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import random_tensor

from mobile_llm.compiler import attention_launches, ops
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.graph import Graph
from mobile_llm.kernels import attention as kernels

CHUNK = 256
# Of a token's whole result, as a root mean square. With floats, a key or value may round to the neighbouring half.
# With int8, queries, keys, weights and values each lose up to 0.9% on normal inputs, which makes 1.8% together.
FLOATS, INT8 = 1e-3, 0.025
ALL_PATHS = on_paths(
    "native",
    slow=[
        "native:avx2",
        "native:avx-vnni",
        "native:portable",
        "arm:i8mm",
        "arm:dotprod",
        "arm:neon",
        "generic",
        "baseline",
    ],
)


def rope(pairs, neox=True, axes=None):
    return ops.Rope((10000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32), neox, 1.1, axes)


def qkv(size, heads, kv_heads):
    widths = size * heads, size * kv_heads, size * kv_heads
    return ops.Input("x", X_WIDTH).split(*widths)


def norms(size):
    rng = np.random.default_rng(size)
    return {name: rng.uniform(0.5, 1.5, size).astype(np.float32) for name in ("q_norm", "k_norm", "v_norm")}


def encoder(size, heads, kv_heads, **options):
    return ops.EncoderAttention(*qkv(size, heads, kv_heads), size, size**-0.5, eps=1e-6, **options)


def decoder(size, heads, kv_heads, window=None, **options):
    cache = ops.Cache(kv_heads, size, window)
    return ops.Attention(*qkv(size, heads, kv_heads), cache, size**-0.5, eps=1e-6, **options)


X_WIDTH = 1024


def inputs(tokens, seed=0):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 7, (tokens, 36))
    rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    return {"x": rng.standard_normal((tokens, X_WIDTH), np.float32), "rotation": rotation}


class Cases:
    """Operations in one graph, on a path and on NumPy. Those of `rounded` feed quantised weights, and so take int8."""

    def __init__(self, path, exact, rounded, kv="f16"):
        self.ops, rng = exact | rounded, np.random.default_rng(0)
        users = {
            f"after {name}": ops.Matmul(op, (random_tensor(Type.Q8_0, 32, -(-op.width // 32) * 32, rng),))
            for name, op in rounded.items()
        }
        graph = Graph(self.ops | users, (1, 16, CHUNK))
        self.backend, self.reference = (open_path(graph, each, 1024, kv) for each in (path, "numpy"))
        int8 = kernels.has_int8(self.backend.config)
        assert ("attention_pack" in {each.kernel.name for each in self.backend.program.launches}) == (
            int8 and bool(rounded)
        )
        self.bounds = {name: INT8 if int8 and name in rounded else FLOATS for name in self.ops}

    def run(self, backend, given, batches):
        """`batches` lists (sequence, rows, options of the Extension). Gives each operation's result for each row."""
        results = {name: np.zeros((len(given["x"]), op.width), np.float32) for name, op in self.ops.items()}
        sequences = {}
        for batch in batches:
            rows = np.concatenate([list(own) for _, own, *_ in batch])
            extensions = [
                Extension(sequences.setdefault(name, backend.cache.new_sequence()), [0] * len(own), **dict(*options))
                for name, own, *options in batch
            ]
            own = {name: values[rows] for name, values in given.items()}
            prefill = len(rows) > 16 or not extensions[0].sequence.length
            outputs = backend.executable.run(Batch(extensions, prefill=prefill, whole=True, inputs=own), backend.cache)
            for name, result in results.items():
                result[rows] = outputs[name]
        return results

    def check(self, given, batches, slack=0.0):
        actual, expected = (self.run(each, given, batches) for each in (self.backend, self.reference))
        errors = {
            name: float(np.max(np.linalg.norm(actual[name] - values, axis=1) / np.linalg.norm(values, axis=1)))
            for name, values in expected.items()
        }
        assert all(errors[name] <= bound + slack for name, bound in self.bounds.items()), errors
        return actual


def in_turn(*lengths, name=0, start=0):
    ends = start + np.cumsum(lengths)
    return [[(name, range(end - length, end))] for length, end in zip(lengths, ends, strict=True)]


def assert_same_bits(first, second):
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


@ALL_PATHS
def test_encoders_attend_within_each_packed_sequence(path):
    rotation = ops.Input("rotation", 72)
    shapes = {
        "32": encoder(32, 3, 3),
        "72, turned on two axes": encoder(72, 4, 4, rotation=rotation, rotation_axes=2, **norms(72)),
        "64 by 2, in a window": encoder(64, 4, 2, rope=rope(32), window=130),
    }
    causal = {"causal": encoder(128, 2, 1, rope=rope(20, False), causal=True)}
    cases = Cases(path, {"72": encoder(72, 2, 1, rotation=rotation, window=9)}, shapes | causal)
    lengths = [1, 67, 2, 131, 13, 42, 256]
    alone = [[(name, rows)] for name, [(_, rows)] in enumerate(in_turn(*lengths))]
    packed = [[each for [each] in alone[:-1]], alone[-1]]
    given = inputs(sum(lengths))
    assert_same_bits(cases.check(given, packed), cases.run(cases.backend, given, alone))


def test_the_encoder_reference_is_softmax_attention():
    """One query at a time, in float64, with the rotation as a product of complex numbers."""
    op = encoder(72, 4, 2, rotation=ops.Input("rotation", 72), rotation_axes=2, window=20)
    backend, given = open_path(Graph({"y": op}, (CHUNK,)), "numpy", CHUNK, "f32"), inputs(70)
    backend.submit([0] * 70, 0, whole=True, inputs=given)
    q, k, v = np.split(given["x"][:, :576].astype(float).reshape(70, 8, 72), [4, 6], axis=1)
    turns = (given["rotation"][:, :36] + 1j * given["rotation"][:, 36:]).reshape(70, 1, 2, 18)
    q, k = ((x.reshape(70, -1, 2, 2, 18) * [[1], [1j]]).sum(axis=3) * turns for x in (q, k))
    for token, head in np.ndindex(70, 4):
        seen = slice(max(0, token - 20), token + 21)
        weights = np.exp((q[token, head] * k[seen, head // 2].conj()).real.sum(axis=(1, 2)) / 72**0.5)
        expected = weights @ v[seen, head // 2] / weights.sum()
        np.testing.assert_allclose(backend.outputs["y"][token, 72 * head :][:72], expected, atol=1e-5)


@ALL_PATHS
@pytest.mark.parametrize(
    "kv", ["f16", pytest.param("q8_0", marks=pytest.mark.slow), pytest.param("q4_0", marks=pytest.mark.slow)]
)
def test_int8_products_follow_numpy_whatever_the_chunks_and_the_company(path, kv):
    shapes = {
        "64 by 3": decoder(64, 6, 2, rope=rope(32)),
        "128 in a window, capped": decoder(128, 4, 2, 200, rope=rope(64, False), softcap=3.0),
    }
    cases, given = Cases(path, {}, shapes, kv), inputs(900)
    whole = [*in_turn(256, 256, 88), *in_turn(256, 44, name=1, start=600)]
    ours, theirs = in_turn(37, 2, 150, 100, 65, 190, 56), in_turn(100, 20, 80, 3, 30, 50, 17, name=1, start=600)
    mixed = [second + first for first, second in zip(ours, theirs, strict=True)]
    assert_same_bits(cases.check(given, whole), cases.run(cases.backend, given, mixed))


@ALL_PATHS
def test_scores_that_int8_would_spoil_are_made_with_floats(path):
    """Keys with a large bias, as Qwen2's have; some huge queries; and products far beyond the range of a half."""
    cases = Cases(path, {}, {"128": decoder(128, 2, 1), "encoder": encoder(128, 2, 1)})
    biased, loud_queries, beyond_half = inputs(256, 1), inputs(256, 2), inputs(256, 3)
    biased["x"][:, 256:260] += 900
    loud_queries["x"][::7, :256] *= 200
    beyond_half["x"] = np.sign(beyond_half["x"]) * np.random.default_rng(0).integers(290, 310, (256, X_WIDTH)).astype(
        "f4"
    )
    for given in (biased, loud_queries, beyond_half):
        cases.check(given, in_turn(256))


@ALL_PATHS
def test_pictures_see_themselves_and_turn_on_three_axes(path):
    both_ways = decoder(64, 2, 1, 150, rope=rope(32), bidirectional_pictures=True)
    on_axes = decoder(64, 2, 2, rope=rope(12, axes=(0, 1, 2) * 4))
    cases = Cases(
        path, {"both ways": both_ways, "on axes": on_axes}, {"int8": replace(both_ways, cache=ops.Cache(1, 64))}
    )
    grid = 150 + np.stack([np.zeros(100, int), *np.divmod(np.arange(100), 10)], axis=1)
    picture = (0, range(150, 250), {"bidirectional": True, "rope_positions": grid})
    after = (0, range(250, 251), {"rope_positions": np.full((1, 3), 160)})
    given = inputs(251)
    actual = cases.check(given, [*in_turn(150), [picture], [after]])
    given["x"][249] += 1
    changed = cases.run(cases.backend, given, [*in_turn(150), [picture]])
    assert (changed["both ways"][150] != actual["both ways"][150]).any()
    assert (changed["on axes"][150] == actual["on axes"][150]).all()


@on_paths("native", slow=["generic", "mali"])
def test_kv_heads_take_turns_at_a_bounded_int8_copy_that_is_not_saved(path, monkeypatch):
    monkeypatch.setattr(attention_launches, "PACKED_BYTES", 300_000)
    cases = Cases(path, {}, {"first": decoder(64, 6, 3), "second": decoder(64, 6, 3)})
    cases.check(inputs(300), in_turn(256, 44))
    copies = [state.buffer.nbytes for state in cases.backend.program.states if state.scratch]
    assert len(copies) == kernels.has_int8(cases.backend.config) and sum(copies) <= 300_000
    cases.backend.submit([0] * 64, 0, inputs=inputs(64))
    assert sum(pages.nbytes for pages in cases.backend.cache.snapshot([cases.backend.sequence]).pages) == 2 * 64 * 768


@on_paths("native", slow=["generic", "mali"])
def test_decode_goes_round_the_kv_splits_and_keeps_one_tokens_bits(path, monkeypatch):
    monkeypatch.setattr(attention_launches, "_splits", lambda *_: 2)
    shapes = {"64": decoder(64, 2, 2, rope=rope(32)), "32 by 5, in a window": decoder(32, 5, 1, 600)}
    cases, given = Cases(path, shapes, {}), inputs(780)
    prompt = in_turn(256, 256, 250)
    together = cases.check(given, [*prompt, *in_turn(11, 2, 5, start=762)])
    assert_same_bits(together, cases.run(cases.backend, given, [*prompt, *in_turn(*[1] * 18, start=762)]))
