"""The operations that encoders add: LayerNorm, plain activations and learned positions."""

import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths
from support.op_checks import INPUT_ROWS, check_ops, exact_inputs, float_tensor, random_tensor, reference_values

from mobile_llm.compiler import ops
from mobile_llm.compiler.ops.activations import activate

TOKENS = list(range(40))


def layer_norm(x, rng, size=None):
    weight, bias = rng.uniform(0.5, 1.5, (2, size or x.width)).astype(np.float32)
    return ops.LayerNorm(x, weight, 1e-12, bias)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gelu_erf", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ("gelu_quick", lambda x: x / (1 + math.exp(-1.702 * x))),
    ],
)
def test_an_activation_follows_its_definition(activation, exact):
    x = np.linspace(-30, 30, 4001, dtype=np.float32)
    result = activate(x, activation)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, [exact(float(value)) for value in x], rtol=1e-6, atol=1e-6)


def test_layer_norm_and_positions_follow_their_definitions():
    rng = np.random.default_rng(0)
    x, table = rng.standard_normal((2, INPUT_ROWS, 48)).astype(np.float32) + 3
    op = layer_norm(ops.Add(ops.Embed(float_tensor(x)), ops.Positions(table)), rng)
    total = x[[9, 4, 9]].astype(float) + table[:3]
    expected = (total - total.mean(1, keepdims=True)) / total.std(1, keepdims=True) * op.weight + op.bias
    np.testing.assert_allclose(reference_values([op], [9, 4, 9], "f16")[op], expected, atol=1e-5)


@on_paths("native", slow=["generic", "arm:dotprod"])
def test_kernels_match_numpy(path):
    rng = np.random.default_rng(1)
    ragged, whole = exact_inputs(100, rng, size=3), exact_inputs(96, rng, size=3)
    positions = ops.Positions(rng.standard_normal((len(TOKENS), 96), np.float32) + 100)
    cases = {
        "ragged": (layer_norm(ragged, rng), 1e-4),
        "of a sum with a large mean": (layer_norm(ops.Add(whole, positions), rng), 1e-4),
        "as a branch": (ops.Add(whole, layer_norm(whole, rng)), 1e-4),
        "gelu_erf": (ops.Activate(ragged, "gelu_erf"), 1e-5),
        "gelu_quick": (ops.Activate(whole, "gelu_quick"), 1e-5),
    }
    for name, op in {"norm": layer_norm(whole, rng), "activation": ops.Activate(whole, "gelu_erf")}.items():
        cases[f"{name} as int8"] = (ops.Matmul(op, (random_tensor(Type.Q8_0, 40, 96, rng),)), 0.05)
    check_ops(path, cases, TOKENS)
