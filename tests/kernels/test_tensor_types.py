"""Matrix products and embeddings of every tensor type, against the gguf package's dequantiser."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import (
    INPUT_ROWS,
    check_ops,
    exact_inputs,
    float_tensor,
    graph_with,
    kernel_values,
    random_tensor,
    worst_error,
)

from mobile_llm.compiler import ops
from mobile_llm.graph import Graph
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.quants.types import FLOATS, QUANTS
from mobile_llm.weights.tensor import Tensor

TYPES = [*FLOATS, *QUANTS]
SLOW = {"Q2_0", "MXFP4", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S"}
ROWS = (1, 63, 65, 129)
VOCABULARY = 49155
TIGHT = 3e-5  # float32 rounding alone
TOKENS = list(range(19))
OTHER_FORMS = ["native:avx-vnni", "native:avx2", "native:portable", "arm:neon", "arm:dotprod", "arm:i8mm"]


def widths_of(type):
    """Small, and two that are an odd number of larger blocks."""
    return {64: (64, 960, 1152), 128: (128, 896, 1152), 256: (256, 768, 1280)}.get(
        gguf.GGML_QUANT_SIZES[type][0], (32, 896, 1152)
    )


def products(type, x, rng, rows=ROWS):
    tensors = (random_tensor(type, count, x.width, rng) for count in rows)
    return {f"{type.name} {tensor.rows}x{x.width}": (ops.Matmul(x, (tensor,)), TIGHT) for tensor in tensors}


def check_as_head_and_embedding(path, type, rng, widths):
    head = random_tensor(type, VOCABULARY, widths_of(type)[0], rng)
    hidden = exact_inputs(head.cols, rng, vocabulary=VOCABULARY, bf16=type == Type.BF16)
    cases = {"embedding": (ops.Embed(head, 3.0), 1e-5)}
    for width in widths:
        cases |= products(type, exact_inputs(width, rng, vocabulary=VOCABULARY, bf16=type == Type.BF16), rng)
    graph = graph_with([op for op, _ in cases.values()], hidden, head)
    backend = check_ops(path, cases, [*TOKENS, 63, 64, 32767, 32768, VOCABULARY - 1], graph=graph)
    weights = head.floats()
    for tokens in ([5], [6, 7, 8]):
        backend.submit(tokens, len(tokens))
        logits = np.array([backend.logits(output) for output in range(len(tokens))])
        assert worst_error(logits, hidden.table.lookup(tokens) @ weights.T) < TIGHT


@on_paths("native")
@pytest.mark.parametrize(
    "type", [pytest.param(type, marks=[pytest.mark.slow] * (type.name in SLOW), id=type.name) for type in TYPES]
)
def test_every_shape_and_as_head_and_embedding(path, type):
    check_as_head_and_embedding(path, type, np.random.default_rng(type), widths_of(type))


@on_paths("native:portable", slow=["native:avx2", "arm:dotprod"])
@pytest.mark.parametrize("type", [Type.Q8_0, Type.Q6_K], ids=lambda type: type.name)
def test_the_usual_heads(path, type):
    check_as_head_and_embedding(path, type, np.random.default_rng(type), ())


@on_paths(slow=[*OTHER_FORMS, "native:avx512-vnni"])
def test_every_type_on_other_forms(path):
    """The types take turns at the widths. Activations near 1e5 would overflow any sum in half precision."""
    rng, cases = np.random.default_rng(0), {}
    for number, type in enumerate(TYPES):
        cases |= products(type, exact_inputs(widths_of(type)[number % 3], rng, 1e5, bf16=type == Type.BF16), rng)
    check_ops(path, cases, TOKENS)


@on_paths("native:avx512-bf16")
def test_inputs_of_bf16_weights_go_to_the_nearest_bf16_or_stay_whole(path):
    rng = np.random.default_rng(3)
    for width in (8, 40, 100):  # part of a run, of a block, and of a step
        inputs = rng.standard_normal((INPUT_ROWS, width), np.float32)
        weights = random_tensor(Type.BF16, 65, width, rng)
        product = ops.Matmul(ops.Embed(float_tensor(inputs)), (weights,))
        backend = open_path(graph_with([product]), path, share=False)
        if backend.config.takes_bf16((layout_of(Type.BF16),)):
            inputs = gguf.quants.dequantize(gguf.quants.quantize(inputs, Type.BF16), Type.BF16)
        actual = kernel_values(backend, [product], TOKENS, [11, 7, 1])[product]
        assert worst_error(actual, inputs[TOKENS] @ weights.floats().T) < TIGHT


@on_paths("native", slow=OTHER_FORMS)
def test_the_largest_quants_and_activations_overflow_no_narrow_sum(path):
    rng, cases = np.random.default_rng(0), {}
    signs = np.repeat(rng.choice([-1.0, 1.0], (INPUT_ROWS, 8)), 32, axis=1).astype(np.float32)
    x = ops.Embed(Tensor.from_array("x", Type.F32, signs.shape, signs))
    for type in (Type.Q5_0, Type.Q8_0, Type.Q6_K, Type.IQ4_NL):
        blocks = np.repeat(np.uint8([0, 0x7F, 0x80, 0xFF]), gguf.GGML_QUANT_SIZES[type][1]).reshape(4, -1)
        blocks[:, QUANTS[type].d :][:, :2] = np.float16([1e-6]).view(np.uint8)  # subnormal, as real scales can be
        rows = np.tile(blocks, 256 // gguf.GGML_QUANT_SIZES[type][0])
        cases[type.name] = ops.Matmul(x, (Tensor.from_array("w", type, (4, 256), rows),)), TIGHT
    check_ops(path, cases, TOKENS)


@on_paths("native", slow=["native:avx2", "arm:i8mm"])
def test_joined_tensors_may_differ_in_type(path):
    rng = np.random.default_rng(1)
    x = exact_inputs(256, rng)

    def tensors(*kinds):
        return tuple(random_tensor(Type[name], rows, 256, rng) for name, rows in kinds)

    four = tensors(("Q4_K", 65), ("Q4_K", 30), ("Q6_K", 33), ("F16", 7), ("Q8_0", 129))
    cases = {
        "side by side": (ops.Matmul(x, four, rng.standard_normal(264, np.float32), 0.5), TIGHT),
        "two quantised": (ops.GatedMatmul(x, *tensors(("Q2_K", 129), ("IQ4_XS", 129)), "silu"), 1e-4),
        "float and quantised": (ops.GatedMatmul(x, *tensors(("BF16", 63), ("Q5_0", 63)), "gelu"), 1e-4),
    }
    check_ops(path, cases, TOKENS)


@on_paths("native")
def test_other_types_run_as_a_wider_one(path):
    rng = np.random.default_rng(2)
    x, plain = exact_inputs(256, rng), random_tensor(Type.Q8_0, 5, 256, rng)
    grid = rng.integers(0, 256, (65, gguf.GGML_QUANT_SIZES[Type.IQ1_S][1]), np.uint8)
    grid[:, :2] = np.float16([0.001]).view(np.uint8)
    tensors = [Tensor.from_array("w", Type.IQ1_S, (65, 256), grid), random_tensor(Type.TQ2_0, 65, 256, rng)]
    check_ops(path, {tensor.type.name: (ops.Matmul(x, (tensor, plain)), 3e-2) for tensor in tensors}, TOKENS)


@on_paths("native", slow=["native:avx2", "arm:dotprod", "arm:i8mm"])
def test_a_step_of_any_size_has_a_single_token_s_bits(path):
    """With one scale a block or two, with and without minima, and with a last step that lacks a block."""
    rng, tokens = np.random.default_rng(4), list(range(16))
    kinds = {Type.Q4_0: 864, Type.Q5_1: 96, Type.Q8_0: 288, Type.Q2_K: 256, Type.Q4_K: 512, Type.Q6_K: 512}
    inputs = {type: ops.Embed(float_tensor(rng.standard_normal((INPUT_ROWS, cols)))) for type, cols in kinds.items()}
    watched = [ops.Matmul(x, (random_tensor(type, 43, x.width, rng),)) for type, x in inputs.items()]
    backend = open_path(graph_with(watched), path, share=False)
    alone = kernel_values(backend, watched, tokens, [1])
    for size in range(2, 17):
        together = kernel_values(backend, watched, tokens, [size])
        assert [op.weights[0].type.name for op in watched if not np.array_equal(together[op], alone[op])] == [], size


@on_paths(slow=["arm:i8mm"])
def test_a_row_s_missing_block_meets_nothing_that_another_product_left(path):
    """Each type lays the tokens out in its own way, in the same memory."""
    rng = np.random.default_rng(6)
    x = ops.Embed(float_tensor(np.where(np.arange(96) % 32, -1.0, 127) * np.ones((INPUT_ROWS, 1))))  # codes of 0xFF
    first, second = (ops.Matmul(x, (random_tensor(type, 96, 96, rng),)) for type in (Type.Q4_1, Type.Q4_0))
    backend = open_path(Graph({"second": second, "first": first}), path)
    for _ in range(2):
        backend.submit(TOKENS[:16], 0, whole=True)
        for name, op in (("first", first), ("second", second)):
            assert worst_error(backend.outputs[name], x.table.floats()[:16] @ op.weights[0].floats().T) < TIGHT
