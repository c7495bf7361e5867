"""Shapes and options that the fixtures lack against transformers, and real files against llama.cpp."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from make_variants import TOKENS, VARIANTS
from support.tiny_models import reference_logits, relative_error

pytestmark = pytest.mark.slow

LLAMA_CPP_LOGITS = """
import sys, llama_cpp, numpy
llm = llama_cpp.Llama(sys.argv[1], n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
tokens = llm.tokenize(b"The river ran low that summer, and the mill stood still until the rain came back in October.")
llm.eval(tokens)
numpy.savez(sys.argv[2], tokens=tokens, logits=llm.scores[: len(tokens)])
"""


@pytest.fixture(scope="module")
def variants(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    subprocess.run(
        [peer / "python", Path(__file__).with_name("make_variants.py"), peer / "llama.cpp", folder], check=True
    )
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_transformers(variants, name):
    expected = np.load(variants / f"{name}.npz")
    logits = reference_logits(variants / f"{name}.gguf", expected["tokens"].tolist(), context=TOKENS)
    assert relative_error(logits, expected["logits"]) < 5e-5


def test_a_trained_model_matches_llama_cpp(peer, tmp_path):
    path = peer / "models/smollm2-135M-F16.gguf"
    subprocess.run([peer / "python", "-c", LLAMA_CPP_LOGITS, path, tmp_path / "out.npz"], check=True)
    expected = np.load(tmp_path / "out.npz")
    assert relative_error(reference_logits(path, expected["tokens"].tolist(), kv="f16"), expected["logits"]) < 5e-3
