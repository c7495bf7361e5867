"""Trained and quantised models, against float32 arithmetic on the same dequantised weights."""

import subprocess

import pytest
from conftest import TEST_CACHE
from support.backends import decoded_logits, on_paths, open_path
from support.tiny_models import prompt_logits, reference_logits

from mobile_llm import Tokenizer, models
from mobile_llm.models import shapes
from mobile_llm.weights import store
from mobile_llm.weights.gguf_file import GGUFFile
from tools.benchmarks.accuracy import PROSE, float32_logits, llama_cpp_logits, mean_kl

pytestmark = pytest.mark.slow
TYPES = [
    "BF16",
    "Q1_0",
    "Q2_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K_M",
    "Q4_K_M",
    "Q5_K_M",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "IQ3_S",
]


@on_paths("native")
def test_a_trained_model_keeps_its_distribution(path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(TEST_CACHE / "data"))
    with GGUFFile(store.resolve("smollm2-135m")) as file:
        tokens = Tokenizer(file).encode_prompt(PROSE.read_text(encoding="utf-8"))[:320]
        expected, backend = float32_logits(file, tokens), open_path(models.load(file).graph, path, len(tokens))
        assert mean_kl(expected, prompt_logits(backend, tokens)) < 0.005
        backend.rewind(256)
        assert mean_kl(expected[256:], decoded_logits(backend, tokens[256:])) < 0.005


@on_paths("native")
@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
def test_a_quantised_cache_is_at_most_twice_as_far_off_as_in_llama_cpp(path, kv, peer):
    with GGUFFile(peer / "models/smollm2-135M-Q4_0.gguf") as file:
        tokens = Tokenizer(file).encode_prompt(PROSE.read_text(encoding="utf-8"))[:320]
        expected, backend = float32_logits(file, tokens), open_path(models.load(file).graph, path, len(tokens), kv)
        theirs = mean_kl(expected, llama_cpp_logits(file.path, tokens, kv))
        assert mean_kl(expected, prompt_logits(backend, tokens)) < 2 * theirs


@on_paths("native")
@pytest.mark.parametrize("type", TYPES)
def test_a_quantised_model_is_at_most_twice_as_far_off_as_in_llama_cpp(path, type, peer, tmp_path, monkeypatch):
    """Its widths are multiples of 256, or llama-quantize would fall back from the K types."""
    monkeypatch.setitem(shapes.SHAPES, "TINY", shapes.Shape(2, 256, 768, 4, 2, 512, False, 256, 1e4))
    source, model, tokens = tmp_path / "F16.gguf", tmp_path / f"{type}.gguf", list(range(300, 400))
    shapes.RandomFile("TINY", "F16").write(source)
    subprocess.run([peer / "bin/llama-quantize", source, model, type, "1"], check=True, capture_output=True)
    expected, backend = reference_logits(model, tokens), open_path(models.load(GGUFFile(model)).graph, path)
    ours, theirs = (
        mean_kl(expected, logits) for logits in (prompt_logits(backend, tokens), llama_cpp_logits(model, tokens))
    )
    print(f"{type}: KL {ours:.1e}, in llama.cpp {theirs:.1e}")
    assert ours <= 2 * theirs
