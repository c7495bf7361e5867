import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.tiny_models import reference_logits, write_model

from mobile_llm import Tokenizer
from mobile_llm.cli.main import execute

pytest_plugins = ["support.commands"]


def measure(capsys, *arguments):
    assert execute(["perplexity", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_second_half_of_each_chunk_is_scored(tmp_path, capsys, add_bos):
    metadata = {"tokenizer.ggml.add_bos_token": add_bos, "tokenizer.ggml.bos_token_id": 256}
    model = write_model(tmp_path / "tiny.gguf", metadata=metadata)
    text = "Sphinx of black quartz, judge my vow; and then some more of it."
    (tmp_path / "text").write_text(text + "\n")
    tokens = [256] * add_bos + Tokenizer.from_gguf(model).encode(text)
    losses = []
    for chunk in np.reshape(tokens[: len(tokens) // 16 * 16], (-1, 16)):
        logits = reference_logits(model, [256 if add_bos else chunk[0], *chunk[1:]]).astype(np.float64)
        losses += [np.log(np.exp(logits[i]).sum()) - logits[i, chunk[i + 1]] for i in range(8, 15)]
    report = measure(capsys, model, tmp_path / "text", "-c", 16, "--device", "numpy")
    assert report["tokens"] == len(losses) > 14
    assert report["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert report["error"] == pytest.approx(
        report["perplexity"] * np.std(losses, ddof=1) / len(losses) ** 0.5, rel=1e-2
    )


def test_only_the_start_of_a_large_text_is_tokenized(tmp_path, capsys, monkeypatch):
    model, text, sizes = write_model(tmp_path / "tiny.gguf"), tmp_path / "text", []
    flags = (model, text, "-c", 16, "--device", "numpy")
    text.write_text("Sphinx of black quartz, judge my vow.")
    expected, encode = measure(capsys, *flags), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, part, **_: sizes.append(len(part)) or encode(self, part))
    text.write_text(text.read_text() + " More." * 10_000)
    assert measure(capsys, *flags, "--chunks", expected["chunks"]) == expected
    assert 0 < sum(sizes) < 1000


def test_too_little_text(command):
    Path("text").write_text("abc")
    assert "has 3 tokens, and one chunk takes 512" in command("perplexity", "model.gguf", "text").err


@pytest.mark.slow
@pytest.mark.skipif("MOBILE_LLM_PEER" not in os.environ, reason="needs llama.cpp")
def test_it_agrees_with_llama_perplexity(capsys):
    peer = Path(os.environ["MOBILE_LLM_PEER"])
    model, text = peer / "models/smollm2-135M-F16.gguf", Path(__file__).parents[2] / "docs/usage.md"
    line = [peer / "bin/llama-perplexity", "-m", model, "-f", text, "-c", "256", "--chunks", "3"]
    printed = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    theirs = float(re.search(r"PPL = ([\d.]+)", printed)[1])
    assert measure(capsys, model, text, "-c", 256, "--chunks", 3)["perplexity"] == pytest.approx(theirs, rel=0.005)
