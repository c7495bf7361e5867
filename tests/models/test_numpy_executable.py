"""What is particular to the NumPy executable. tests/kernels/test_executables.py has the rest."""

import tracemalloc

import numpy as np
import pytest
from support.backends import decoded_logits
from support.one_sequence import open_numpy
from support.tiny_models import FIXTURES, fixture_logits, prompt_logits, relative_error, write_model

from mobile_llm import models
from mobile_llm.device import ram
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.abi import TOP_CANDIDATES
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models.shapes import RandomFile
from mobile_llm.weights.gguf_file import GGUFFile


def open_fixture(name, kv="f32", context=256):
    return open_numpy(models.load(GGUFFile(FIXTURES / f"{name}.gguf")).graph, context, kv, chunk=12)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_decoding_is_right_past_the_window_and_a_few_tokens_give_the_same_bits(name):
    tokens, expected = fixture_logits(name)
    single = decoded_logits(open_fixture(name, "f16"), tokens)
    assert single.dtype == np.float32
    assert relative_error(single, expected) < 1e-3
    for step in (3, FEW_TOKENS):
        np.testing.assert_array_equal(decoded_logits(open_fixture(name, "f16"), tokens, step), single)


@pytest.mark.parametrize(("kv", "least", "most"), [("q8_0", 1e-3, 3e-2), ("q4_0", 3e-2, 0.3)])
def test_quantised_caches(kv, least, most):
    tokens, expected = fixture_logits("llama")
    assert least < relative_error(prompt_logits(open_fixture("llama", kv), tokens), expected) < most


def test_candidates_are_the_highest_logits():
    backend, (tokens, expected) = open_fixture("llama"), fixture_logits("llama")
    backend.submit(tokens[:10], 2)
    for found, logits in zip(backend.candidates(), expected[8:10], strict=True):
        assert set(found.tokens) == set(np.argsort(logits)[-TOP_CANDIDATES:])
        np.testing.assert_allclose(found.logits, logits[found.tokens], atol=1e-4)
    backend.submit(tokens[10:12], 0)
    assert backend.candidates() == []


def test_a_nan_logit_is_an_error(tmp_path):
    head = np.ones((301, 128))
    head[300, 5] = np.nan
    backend = open_numpy(
        models.load(GGUFFile(write_model(tmp_path / "m.gguf", tensors={"output.weight": head}))).graph, 8
    )
    backend.submit([1], 1)
    for read in (backend.candidates, lambda: backend.logits(0), lambda: list(backend.score([2]))):
        with pytest.raises(DeviceError, match="not finite"):
            read()


def test_weights_are_kept_as_floats_only_where_memory_is_plentiful(monkeypatch):
    graph = models.load(RandomFile("360M", layers=2, vocabulary=2000)).graph  # 86 MB as floats
    peaks, logits = [], []
    for available in (16 << 20, 16 << 30):
        monkeypatch.setattr(ram, "available_bytes", lambda available=available: available)
        tracemalloc.start()
        logits.append(decoded_logits(open_numpy(graph, 8), [1, 2]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 25e6 < 80e6 < peaks[1]
    np.testing.assert_array_equal(*logits)
