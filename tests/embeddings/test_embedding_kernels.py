"""Each embedding architecture on the kernels, against transformers."""

import numpy as np
import pytest
from support.backends import on_paths, open_path
from support.embedders import NAMES, expected_vectors, write_embedder

from mobile_llm import Embedder
from mobile_llm.selection.loader import Loader


def check(embedder, name):
    texts, expected = expected_vectors(name)
    vectors = embedder.embed(texts * 3)
    np.testing.assert_array_equal(vectors, np.concatenate([embedder.embed([text]) for text in texts] * 3))
    error = np.linalg.norm(vectors[: len(texts)] - expected, axis=1).max()
    print(f"{name} on {embedder.info.kernels}: {error:.1e}")
    assert error < 5e-3


def test_bert_passes_the_self_check_and_matches(tmp_path):
    with Embedder(write_embedder(tmp_path / "model.gguf"), device="cpu") as embedder:
        assert embedder.info.kernels == "cpu"
        check(embedder, "bert")


@on_paths(slow=["native", "generic", "adreno", "mali"])
@pytest.mark.parametrize("name", NAMES)
def test_packed_texts_match_transformers_and_the_same_texts_alone(tmp_path, monkeypatch, path, name):
    monkeypatch.setattr(Loader, "load_best", lambda self: open_path(self.request.graph, path).executable)
    with Embedder(write_embedder(tmp_path / "model.gguf", name), device="cpu") as embedder:
        check(embedder, name)
