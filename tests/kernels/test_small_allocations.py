"""Whatever a model holds is split to fit the largest allocation that a device allows."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from support.backends import decoded_logits, on_paths, open_path
from support.op_checks import check_ops, exact_inputs, random_tensor
from support.tiny_models import fixture_tensors, prompt_logits, reference_logits, relative_error, write_model

from mobile_llm import models
from mobile_llm.compiler import ops
from mobile_llm.compiler.program import SLACK
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.gguf_file import GGUFFile

MIB = 1 << 20


def assert_fits(backend, limit):
    assert max(buffer.nbytes for buffer in backend.program.buffers) + SLACK <= limit


@on_paths("native")
def test_a_head_of_3_mib_is_split_to_fit_1_mib(path, tmp_path):
    table = np.random.default_rng(0).standard_normal((12301, 128)) * fixture_tensors("llama")["token_embd.weight"].std()
    file = write_model(tmp_path / "m.gguf", tensors={"token_embd.weight": table, "output.weight": None})
    tokens, graph = [*range(0, 12301, 300), 4063, 4064, 4065], models.load(GGUFFile(file)).graph
    backend, expected = open_path(graph, path, max_alloc=MIB), reference_logits(file, tokens)
    assert_fits(backend, MIB)
    assert relative_error(prompt_logits(backend, tokens), expected) < 5e-3
    backend.rewind(0)
    assert relative_error(decoded_logits(backend, tokens), expected) < 5e-3
    logits = sum(place.buffer.nbytes for place, _ in backend.program.logits)
    assert logits < 1.1 * 4 * FEW_TOKENS * graph.vocabulary  # never a prompt's worth


@on_paths("native")
def test_matrices_caches_and_states_are_split(path):
    rng = np.random.default_rng(1)
    x = exact_inputs(1024, rng)
    tall = tuple(random_tensor(Type.Q8_0, rows, 1024, rng) for rows in (1001, 70, 2100))
    q, k, v, alpha, beta = exact_inputs(2 * 128 + 20 * 130, rng).split(128, 128, 20 * 128, 20, 20)
    ones = np.ones(20, np.float32)
    cases = {
        "product": ops.Matmul(x, tall, rng.standard_normal(3171, np.float32)),
        "gated": ops.GatedMatmul(x, random_tensor(Type.Q4_0, 2100, 1024, rng), tall[2], "silu"),
        "attention": ops.Attention(*exact_inputs(1280, rng).split(640, 320, 320), ops.Cache(5, 64), 0.1),
        "delta rule": ops.DeltaRule(q, k, v, alpha, beta, -ones / 8, ones, 1, 1e-6),
    }
    cases = {name: (op, 4e-3) for name, op in cases.items()}
    backend = check_ops(path, cases, list(range(70)), context=1500, max_alloc=MIB)
    assert_fits(backend, MIB)
    assert len(backend.program.states) >= 5
