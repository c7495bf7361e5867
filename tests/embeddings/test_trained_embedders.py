"""all-MiniLM-L6-v2 and e5-small-v2 against transformers, as llama.cpp converts them and as we do."""

import json
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from conftest import TEST_CACHE

from mobile_llm import Embedder
from mobile_llm.weights import catalogue

pytestmark = pytest.mark.slow

PROSE = (Path(__file__).parents[2] / "tools/benchmarks/prose.txt").read_text()
TEXTS = ["", "Hi", "Où est passée la crème brûlée de Åsa Müller?", "ΟΔΟΣ İstanbul Straße naïve e\u0301 Привет, мир"]
TEXTS += [
    "东京タワーは高いです。안녕하세요 你好，世界！",
    "I ❤️ pizza 🍕🍕 👩‍👩‍👧 flags🇫🇷ok",
    "def f(x_1): return x_1**2  # $5 ~ 3.14",
]
TEXTS += ["नमस्ते दुनिया مرحبا بالعالم", *PROSE.split(". ")[:16], PROSE[:1200], PROSE[:9000]]
LEAST_COSINE = {"F16": 0.9999, "Q8_0": 0.998}


@cache
def reference(peer, name):
    line = [peer / "python", Path(__file__).with_name("reference_vectors.py"), peer / "hf" / name]
    return json.loads(subprocess.check_output(line, input=json.dumps(TEXTS), text=True))


@pytest.mark.parametrize("type", LEAST_COSINE)
@pytest.mark.parametrize("name", ["minilm", "e5"])
@pytest.mark.parametrize("converter", ["llama.cpp", "ours"])
def test_ids_and_vectors_are_those_of_transformers(peer, converter, name, type):
    model = f"{peer}/hf/{name}:{type}" if converter == "ours" else peer / f"models/{name}-{type}.gguf"
    with Embedder(model, device="cpu") as embedder:
        assert embedder.tokenize(TEXTS, truncate=True) == reference(peer, name)["ids"]
        assert embedder.prefixes == (("query: ", "passage: ") if name == "e5" else ("", ""))
        cosines = np.sum(embedder.embed(TEXTS, truncate=True) * reference(peer, name)["vectors"], axis=1)
    print(f"{converter} {name} {type}: the least cosine is {cosines.min():.6f}")
    assert cosines.min() >= LEAST_COSINE[type]


def test_the_default_is_pulled_and_finds_by_meaning(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(TEST_CACHE / "data"))
    with Embedder("all-minilm", device="cpu") as embedder:
        notes = embedder.embed(["Oil the chain monthly.", "The spare key is in the shed."])
        assert list((embedder.embed(["Bicycle care", "I am locked out"]) @ notes.T).argmax(axis=1)) == [0, 1]
        assert embedder.path.stat().st_size == catalogue.find("all-minilm").size
