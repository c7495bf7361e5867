"""The NumPy backend keeps the contract of a backend."""

import tracemalloc

import numpy as np
import pytest
from support.backends import check_rewinding, decoded_logits
from support.tiny_models import FIXTURES, fixture_logits, prompt_logits, relative_error, write_model

from mobile_llm import models
from mobile_llm.device import ram
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.kernels.library import TOP_CANDIDATES
from mobile_llm.models.shapes import RandomFile
from mobile_llm.runtime.base import Snapshot
from mobile_llm.runtime.numpy_backend import NumpyBackend
from mobile_llm.weights.gguf_file import GGUFFile

STATEFUL = ["llama", "gemma4", "lfm2", "qwen35"]  # full attention, windows, convolutions, the delta rule
OTHER_TOKENS = list(range(100, 160))


def open_fixture(name, kv="f32", context=256):
    """The chunk is small, so that windows wrap within the fixtures' 48 tokens."""
    return NumpyBackend(models.load(GGUFFile(FIXTURES / f"{name}.gguf")).graph, context, kv, chunk=12)


def assert_continues(backend, name):
    tokens, expected = fixture_logits(name)
    start = backend.position
    assert relative_error(prompt_logits(backend, tokens[start:]), expected[start:]) < 2e-5


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_decoding_is_right_past_the_window_and_a_few_tokens_give_the_same_bits(name):
    tokens, expected = fixture_logits(name)
    single = decoded_logits(open_fixture(name, "f16"), tokens)
    assert single.dtype == np.float32
    assert relative_error(single, expected) < 1e-3
    for step in (3, FEW_TOKENS):
        np.testing.assert_array_equal(decoded_logits(open_fixture(name, "f16"), tokens, step), single)


@pytest.mark.parametrize("name", STATEFUL)
def test_rewind_reaches_earliest_and_no_further(name):
    backend, (tokens, _) = open_fixture(name), fixture_logits(name)
    prompt_logits(backend, tokens[:45])
    earliest = backend.earliest
    assert earliest == {"llama": 0, "gemma4": 45 - 13, "lfm2": 45 - FEW_TOKENS, "qwen35": 45}[name]
    check_rewinding(backend, lambda: assert_continues(backend, name))


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("position", [0, 1, 10, 40])
def test_checkpoint_and_whole_snapshot(name, position):
    backend, (tokens, _) = open_fixture(name), fixture_logits(name)
    decoded_logits(backend, tokens[:position], FEW_TOKENS)
    checkpoint, whole = backend.snapshot(whole=False), backend.snapshot(whole=True)
    assert all(array.dtype == np.uint8 for array in whole.arrays)
    for _ in range(2):
        prompt_logits(backend, OTHER_TOKENS)
        backend.restore(checkpoint, whole=False)
        assert backend.earliest <= backend.position == position
        assert_continues(backend, name)
    other = open_fixture(name)
    prompt_logits(other, OTHER_TOKENS)
    other.restore(whole, whole=True)
    assert_continues(other, name)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_checkpoint_does_not_grow_with_the_context(name):
    backend, sizes = open_fixture(name), []
    for _ in range(2):
        prompt_logits(backend, OTHER_TOKENS)
        sizes.append(backend.snapshot(whole=False).nbytes)
    assert sizes[0] == sizes[1]
    assert (sizes[0] == 0) == (name == "llama")


def test_a_foreign_snapshot_is_refused_and_nothing_is_lost():
    backend, (tokens, _) = open_fixture("llama"), fixture_logits("llama")
    prompt_logits(backend, tokens[:20])
    arrays = backend.snapshot(whole=True).arrays
    for snapshot in (Snapshot(19, arrays), Snapshot(20, arrays[:1])):
        with pytest.raises(MobileLLMError, match="saved state"):
            backend.restore(snapshot, whole=True)
    assert_continues(backend, "llama")


def test_the_context_holds_exactly_its_size():
    backend = open_fixture("llama", context=48)
    assert_continues(backend, "llama")
    with pytest.raises(ValueError, match="cannot take"):
        backend.submit([1], 1)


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
    backend = NumpyBackend(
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
        logits.append(decoded_logits(NumpyBackend(graph, 8), [1, 2]))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 25e6 < 80e6 < peaks[1]
    np.testing.assert_array_equal(*logits)
