"""Each embedding architecture on the kernels, against transformers."""

import numpy as np
import pytest
from support.embedders import NAMES, expected_vectors, write_embedder

from mobile_llm import Embedder

QUICK = [("cpu", "bert")]
CASES = [
    pytest.param(kernels, name, marks=() if (kernels, name) in QUICK else pytest.mark.slow)
    for kernels in ("cpu", "generic", "adreno", "mali")
    for name in NAMES
]


@pytest.mark.parametrize(("kernels", "name"), CASES)
def test_packed_texts_match_transformers_and_the_same_texts_alone(tmp_path, kernels, name):
    texts, expected = expected_vectors(name)
    device = "cpu" if kernels == "cpu" else "gpu"
    with Embedder(write_embedder(tmp_path / "model.gguf", name), device=device, kernels=kernels) as embedder:
        assert embedder.info.kernels == kernels
        vectors = embedder.embed(texts * 3)
        np.testing.assert_array_equal(vectors, np.concatenate([embedder.embed([text]) for text in texts] * 3))
    error = np.linalg.norm(vectors[: len(texts)] - expected, axis=1).max()
    print(f"{name} on {kernels}: {error:.1e}")
    assert error < 5e-3
