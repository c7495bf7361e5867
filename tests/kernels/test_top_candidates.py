"""The choice of the highest logits, and what becomes of values that are not finite."""

import numpy as np
import pytest
from support.backends import on_paths, open_path
from support.op_checks import float_tensor
from support.tiny_models import fixture_tensors, write_model

from mobile_llm import models
from mobile_llm.compiler import ops
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.abi import TOP_CANDIDATES
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.gguf_file import GGUFFile

pytestmark = on_paths("native")
WHOLE_OR_IN_PIECES = pytest.mark.parametrize("max_alloc", [1 << 30, 1 << 20], ids=["whole", "in_pieces"])


def open_with_logits(path, logits, max_alloc=1 << 30):
    """Token i gives row i of `logits`, which is [tokens, vocabulary]."""
    graph = ops.with_head(ops.Embed(float_tensor(np.eye(len(logits)))), float_tensor(logits.T))
    return open_path(graph, path, max_alloc=max_alloc)


@pytest.mark.parametrize(
    ("vocabulary", "max_alloc"),
    [(1, 1 << 30), (63, 1 << 30), (65, 1 << 30), (301, 1 << 30), (49155, 1 << 30), (49155, 1 << 20)],
)
def test_candidates_are_all_the_logits_above_a_bar(path, vocabulary, max_alloc):
    rng, index = np.random.default_rng(vocabulary), np.arange(vocabulary)
    noise = rng.standard_normal((4, vocabulary))
    rows = {
        "the winner last": np.where(index == vocabulary - 1, 9, noise[0]),
        "all far below zero": noise[1] - 1e4,
        "rising": index,
        "falling": -index,
        "all tied": 0 * index,
        "ties at the bar": np.round(noise[2] * 4),
        "the best in one bin": noise[3] + 20 * (index % 256 == 7),
        "ten above a tie": index % (vocabulary // 10 + 1) == 0,
    }
    logits = np.array(list(rows.values()), np.float32)
    backend = open_with_logits(path, logits, max_alloc)
    assert (len(backend.program.logits) > 1) == (max_alloc == 1 << 20)
    for tokens in ([*range(len(logits))] * 2, [0], [5], [1, 2, 3]):
        backend.submit(tokens, len(tokens))
        for token, found in zip(tokens, backend.candidates(), strict=True):
            assert len(found.tokens) >= min(vocabulary, TOP_CANDIDATES)
            np.testing.assert_array_equal(np.sort(found.tokens), np.flatnonzero(logits[token] >= found.logits.min()))
            np.testing.assert_array_equal(found.logits, logits[token, found.tokens])
            assert token > 1 or len(found.tokens) < 1000


def assert_not_finite(backend, tokens):
    backend.submit(tokens, 1)
    for read in (backend.candidates, lambda: backend.logits(0), lambda: list(backend.score(tokens))):
        with pytest.raises(DeviceError, match="not finite"):
            read()


@WHOLE_OR_IN_PIECES
@pytest.mark.parametrize(("token", "value"), [(0, np.nan), (49154, np.nan), (20000, np.inf), (49154, -np.inf)])
def test_one_logit_that_is_not_finite_is_an_error(path, max_alloc, token, value):
    logits = np.random.default_rng(0).standard_normal((FEW_TOKENS, 49155))
    logits[0, token] = value
    assert_not_finite(open_with_logits(path, logits, max_alloc), [0])


@pytest.mark.parametrize(("type", "kv"), [("F16", "f16"), ("Q4_0", "q8_0")])
def test_a_nan_inside_the_model_is_never_hidden_and_never_lingers(path, tmp_path, type, kv):
    tensors = fixture_tensors("llama")
    table = tensors["token_embd.weight"].copy()
    table[7] = np.nan
    changed = {"token_embd.weight": table, "output.weight": tensors["token_embd.weight"]}
    with np.errstate(invalid="ignore"):
        file = write_model(tmp_path / "m.gguf", tensors=changed, type=type)
    backend = open_path(models.load(GGUFFile(file)).graph, path, kv=kv)
    backend.submit([1, 2], 1)
    clean = backend.logits(0)
    for tokens in ([7], [1, 7, 2], [*range(20)]):
        backend.rewind(0)
        assert_not_finite(backend, tokens)
    backend.rewind(0)
    backend.submit([1, 2], 1)
    np.testing.assert_array_equal(backend.logits(0), clean)
