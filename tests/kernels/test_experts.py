"""Mixtures of experts on the kernels: their values, their launches, and small allocations."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import config_and_runner, on_paths
from support.op_checks import check_ops, exact_inputs, graph_with, random_tensor

from mobile_llm.compiler import compile_graph, ops
from mobile_llm.compiler.program import SLACK

EXACT = 1e-4
ROUNDED = 0.2  # the worst of many values, where the hidden ones are rounded to int8; a wrong expert gives about 3
GPUS = ["generic", "adreno", "mali", "baseline"]


def experts(rng, types, count, used, width, hidden, *, joined=False, **fields):
    gate = random_tensor(types[0], count * hidden * (1 + joined), width, rng)
    up = gate if joined else random_tensor(types[1], count * hidden, width, rng)
    down = random_tensor(types[2], count * width, hidden, rng)
    scales = rng.uniform(0.8, 1.2, count).astype(np.float32)
    return ops.Experts(exact_inputs(width, rng), exact_inputs(count, rng), gate, up, down, used, scales, **fields)


@on_paths("native", slow=[*GPUS, "native:avx2", "arm:i8mm"])
def test_routes_and_products(path):
    """The logits lie on a grid, so that many of them tie."""
    rng, halves = np.random.default_rng(0), (Type.F16,) * 3
    bias = rng.uniform(-0.3, 0.3, 70).astype(np.float32)
    cases = {
        "ragged": (experts(rng, halves, 7, 3, 44, 20, joined=True, activation="gelu", normalised=False), EXACT),
        "sigmoid": (experts(rng, (Type.BF16,) * 3, 70, 4, 32, 32, gating="sigmoid", bias=bias), EXACT),
        "quantised": (experts(rng, (Type.Q4_K, Type.Q4_K, Type.Q5_0), 5, 2, 256, 96), ROUNDED),
    }
    check_ops(path, cases, [*range(70), *[3] * 30])


@on_paths(slow=["native", *GPUS])
def test_other_shapes(path):
    rng, halves = np.random.default_rng(1), (Type.F16,) * 3
    cases = {
        "many": (experts(rng, halves, 256, 8, 32, 16), EXACT),
        "all used": (experts(rng, halves, 3, 3, 32, 16, bias=np.zeros(3, np.float32)), EXACT),
        "unlike": (experts(rng, (Type.Q4_0, Type.Q8_0, Type.F16), 4, 1, 96, 40), ROUNDED),
        "wide": (experts(rng, (Type.IQ4_NL, Type.IQ4_NL, Type.Q6_K), 4, 2, 608, 256, joined=True), ROUNDED),
    }
    check_ops(path, cases, [*range(100), *[7] * 300], context=512)


@on_paths(slow=["native", *GPUS])
def test_experts_are_split_by_slots_and_by_rows(path):
    rng, limit = np.random.default_rng(2), 3 << 20
    cases = {
        "slots": (experts(rng, (Type.Q8_0,) * 3, 30, 1, 256, 512), ROUNDED),
        "rows": (experts(rng, (Type.F32,) * 3, 2, 1, 1024, 896), EXACT),
    }
    backend = check_ops(path, cases, list(range(40)), max_alloc=limit)
    assert max(buffer.nbytes for buffer in backend.program.buffers) + SLACK <= limit


@pytest.mark.parametrize("path", ["native", "generic"])
def test_launches_do_not_grow_with_the_experts(path):
    def launches(count):
        op = experts(np.random.default_rng(0), (Type.Q4_0,) * 3, count, count // 2, 64, 32)
        return len(compile_graph(graph_with([op]), config, 64, "f16", 1 << 30).launches)

    config, runner = config_and_runner(path)
    runner.close()
    assert launches(4) == launches(64)
