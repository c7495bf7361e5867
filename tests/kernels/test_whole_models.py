"""Every architecture on the kernels, against the logits that transformers computes."""

import numpy as np
import pytest
from support.backends import decoded_logits, on_paths, open_path
from support.tiny_models import (
    FIXTURE_NAMES,
    FIXTURES,
    fixture_logits,
    prompt_logits,
    reference_logits,
    relative_error,
    write_model,
)

from mobile_llm import models
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.gguf_file import GGUFFile

CONTEXT = 256
SLOW = {"gemma4-experts", "lfm2moe", "qwen3moe", "qwen35moe", "nanbeige", "spark2_5", "lfm3"}


def open_file(file, path, kv="f16"):
    return open_path(models.load(GGUFFile(file)).graph, path, CONTEXT, kv)


def check_fixture(path, name):
    file, (tokens, expected) = FIXTURES / f"{name}.gguf", fixture_logits(name)
    backend = open_file(file, path)
    assert relative_error(prompt_logits(backend, tokens), expected) < 5e-3

    tokens += np.random.default_rng(0).integers(0, expected.shape[1], 152).tolist()  # so that windows' rings wrap
    backend.rewind(0)
    prefilled = prompt_logits(backend, tokens)
    assert relative_error(prefilled, reference_logits(file, tokens)) < 5e-3
    assert backend.earliest > 0 or not backend.cache.forgets
    backend.rewind(0)
    decoded = decoded_logits(backend, tokens)
    assert relative_error(decoded[: len(expected)], expected) < 5e-3
    assert relative_error(decoded, prefilled) < 5e-3
    for step in (3, FEW_TOKENS):
        backend.rewind(0)
        np.testing.assert_array_equal(decoded_logits(backend, tokens, step), decoded)


@on_paths("native")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FIXTURE_NAMES]
)
def test_fixture(path, name):
    check_fixture(path, name)


@on_paths(slow=["native:avx2", "native:portable", "arm:neon"])
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_the_richest_fixtures_on_other_forms(path, name):
    check_fixture(path, name)


@on_paths("native", slow=["arm:i8mm"])
def test_a_quantised_model_with_a_quantised_cache(path, tmp_path):
    file, (tokens, _) = write_model(tmp_path / "m.gguf", type="Q4_0"), fixture_logits("llama")
    backend, expected = open_file(file, path, "q8_0"), reference_logits(file, tokens)
    assert relative_error(prompt_logits(backend, tokens), expected) < 4e-2
    backend.rewind(0)
    decoded = decoded_logits(backend, tokens)
    assert relative_error(decoded, expected) < 4e-2
    backend.rewind(0)
    np.testing.assert_array_equal(decoded_logits(backend, tokens, 7), decoded)
