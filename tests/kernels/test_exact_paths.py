"""A matrix that widening would hurt is multiplied exactly in prefill too."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import INPUT_ROWS, float_tensor, graph_with, kernel_values, rms_error
from support.tiny_models import fixture_tensors, reference_logits, relative_error, write_model

from mobile_llm import LLM
from mobile_llm.compiler import ops
from mobile_llm.selection import exact_paths
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

ROWS, COLS = 64, 768
TOKENS = list(range(40))
UNEVEN = np.repeat(np.resize([1, 1 / 30], COLS // 64), 64)  # as if every other head were loud


def quantised(name, values, type=Type.Q8_0):
    return Tensor.from_array(name, type, values.shape, gguf.quants.quantize(values.astype(np.float32), type))


def test_the_error_is_that_of_rounding_under_the_loudest_weight():
    """Uniform weights lose 1 / 254 of their size, and those that are 30 times quieter 30 times that."""
    weights = np.random.default_rng(0).uniform(-1, 1, (ROWS, COLS))
    assert exact_paths.widening_error(float_tensor(weights)) == pytest.approx(1 / 254, rel=0.1)
    assert exact_paths.widening_error(float_tensor(weights * UNEVEN)) == pytest.approx(30 / 254 / 2**0.5, rel=0.1)
    assert exact_paths.widening_error(float_tensor(weights * (UNEVEN == 1))) == pytest.approx(1 / 254, rel=0.1)


@on_paths("native", slow=["generic", "adreno", "mali", "arm:i8mm"])
def test_only_uneven_matrices_keep_the_exact_path(path):
    rng = np.random.default_rng(1)
    inputs = rng.standard_normal((INPUT_ROWS, COLS)) / UNEVEN
    x, floats = ops.Embed(float_tensor(inputs)), rng.standard_normal((3, ROWS, COLS))
    even, gate, up = (
        quantised("even", floats[0]),
        quantised("gate", floats[1] * UNEVEN),
        quantised("up", floats[2] * UNEVEN),
    )
    watched = [ops.Matmul(x, (even,)), ops.Matmul(x, (up, even)), ops.GatedMatmul(x, gate, up, "none")]
    plain = graph_with(watched)
    graph = exact_paths.with_exact_paths(plain, "uneven")
    assert graph.exact == {"gate", "up"}

    product = {each: inputs[TOKENS] @ each.floats().T for each in (even, gate, up)}
    backend = open_path(graph, path, share=False)
    actual = kernel_values(backend, watched, TOKENS, [999])
    assert rms_error(actual[watched[1]][:, :ROWS], product[up]) < 0.007
    assert rms_error(actual[watched[2]], product[gate] * product[up]) < 0.01
    assert not exact_paths.notice(plain, backend.config)
    if backend.config.widens(layout_of(Type.Q8_0), 64):
        assert "matrices need the exact kernels" in exact_paths.notice(graph, backend.config)
        widened = kernel_values(open_path(plain, path, share=False), watched, TOKENS, [999])
        assert rms_error(widened[watched[1]][:, :ROWS], product[up]) > 0.05
        np.testing.assert_array_equal(actual[watched[0]], widened[watched[0]])


@pytest.mark.parametrize("architecture", ["llama", pytest.param("granitemoe", marks=pytest.mark.slow)])
def test_a_model_with_uneven_columns_passes_its_check_and_is_as_right_as_any(tmp_path, architecture):
    """Each norm makes up for the matrices that read it, so the model computes what the plain one does."""
    tensors, tokens = fixture_tensors(architecture), list(range(3, 60))
    for name, values in tensors.items():
        sizes = np.repeat(np.resize([1, 1 / 60], -(-values.shape[-1] // 32)), 32)[: values.shape[-1]]
        if "_norm" in name and name.startswith("blk"):
            tensors[name] = values / sizes
        elif any(part in name for part in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")) and values.ndim > 1:
            tensors[name] = values * sizes
    errors = []
    for number, own in enumerate([None, tensors]):
        file = write_model(tmp_path / f"{number}.gguf", architecture, tensors=own, type="Q8_0")
        with LLM(file, device="cpu") as llm:
            assert llm.info.backend == "native" and bool(llm.executable.program.exact) == bool(own)
            errors.append(relative_error(llm.logits(tokens), reference_logits(file, tokens)))
    assert errors[1] < 1.5 * errors[0]
