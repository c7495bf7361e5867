"""Conversion against llama.cpp's converter, quantiser and loader, and against transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import CONFIG, LLAMA3_ROPE

from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights import catalogue, store
from mobile_llm.weights.gguf_file import GGUFFile

PEER = Path(os.environ.get("MOBILE_LLM_PEER", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif("MOBILE_LLM_PEER" not in os.environ, reason="needs llama.cpp")]

TEXT = "The licence  permits copying,\nand distribution é 日本."
# Saves a sharded BF16 Llama with a trained SentencePiece model, and the same with tokenizer.json alone.
MAKE_CHECKPOINTS = """
import json, os, shutil, sys, runpy, numpy, sentencepiece, torch, transformers
config, text, source = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3]
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, initializer_range=0.1)).bfloat16()
model.save_pretrained("proto", max_shard_size="100KB")
sentencepiece.SentencePieceTrainer.train(
    input=f"{source}/README.md", model_prefix="proto/tokenizer", model_type="bpe", vocab_size=600, byte_fallback=True,
    normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2)
ids = sentencepiece.SentencePieceProcessor("proto/tokenizer.model").encode(text)
shutil.copytree("proto", "json", ignore=shutil.ignore_patterns("tokenizer.*"))
transformers.LlamaTokenizer.from_pretrained("proto").backend_tokenizer.save("json/tokenizer.json")
model = transformers.LlamaForCausalLM.from_pretrained("proto", dtype=torch.float32)
numpy.savez("expected", ids=ids, logits=model(torch.tensor([[1, *ids]])).logits[0].detach())
sys.argv = ["", "proto", "--outtype", "f16", "--outfile", "theirs.gguf"]
sys.path[:0] = [source, f"{source}/gguf-py"]
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""
RUN_IN_LLAMA_CPP = """
import sys, llama_cpp, numpy
model = llama_cpp.Llama(sys.argv[1], n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
ids = model.tokenize(sys.argv[2].encode())
model.eval(ids)
numpy.savez(sys.argv[3], ids=ids, logits=model.scores[: len(ids)])
"""


def run_in_llama_cpp(path, text, folder):
    subprocess.run([PEER / "python", "-c", RUN_IN_LLAMA_CPP, path, text, folder / "ran.npz"], check=True)
    return dict(np.load(folder / "ran.npz"))


def assert_same_metadata(ours, theirs):
    descriptive = {"general.name", "general.finetune", "general.size_label", "tokenizer.ggml.clean_spaces"}
    for key in theirs.metadata.keys() - descriptive:
        assert np.array_equal(ours.metadata[key], theirs.metadata[key]), key
    layout = [{name: (each.type, each.shape) for name, each in file.tensors.items()} for file in (ours, theirs)]
    assert layout[0] == layout[1]


@pytest.mark.parametrize(("size", "type"), [("135M", "F16"), ("135M", "Q8_0"), ("360M", "Q4_0")])
def test_smollm2_is_what_llama_cpp_makes(tmp_path, size, type):
    ours = GGUFFile(store.resolve(f"{PEER / 'hf' / size}:{type}"))
    theirs = GGUFFile(PEER / "models" / f"smollm2-{size}-{type}.gguf")
    assert_same_metadata(ours, theirs)
    for name, tensor in ours.tensors.items():
        assert np.array_equal(tensor.read(0, tensor.rows), theirs.tensors[name].read(0, tensor.rows)), name
    logits = run_in_llama_cpp(ours.path, "One, two, three, four,", tmp_path)["logits"]
    assert ours.get("tokenizer.ggml.tokens", list)[logits[-1].argmax()] == "Ġfive"
    entry = catalogue.find(f"smollm2-{size}")
    assert type != entry.type or abs(entry.size - ours.path.stat().st_size) < 1000
    shutil.rmtree(ours.path.parent)


def test_a_sharded_sentencepiece_llama_3(tmp_path):
    config = CONFIG | {"vocab_size": 608, "eos_token_id": 2, "rope_scaling": LLAMA3_ROPE}
    arguments = [json.dumps(config), TEXT, PEER / "llama.cpp"]
    subprocess.run([PEER / "python", "-c", MAKE_CHECKPOINTS, *arguments], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("proto/*.safetensors"))) > 1
    expected, theirs = np.load(tmp_path / "expected.npz"), GGUFFile(tmp_path / "theirs.gguf")
    proto, from_json = (GGUFFile(store.resolve(f"{tmp_path / name}:F16")) for name in ("proto", "json"))
    assert_same_metadata(proto, theirs)
    for name, tensor in theirs.tensors.items():
        np.testing.assert_allclose(proto.tensors[name].floats(), tensor.floats(), rtol=1e-6)
    ran = run_in_llama_cpp(proto.path, TEXT, tmp_path)
    assert ran["ids"].tolist() == [1, *expected["ids"]]
    assert np.linalg.norm(ran["logits"] - expected["logits"]) < 5e-3 * np.linalg.norm(expected["logits"])
    prose = (PEER / "llama.cpp" / "CONTRIBUTING.md").read_text()
    assert Tokenizer(from_json).encode(prose) == Tokenizer(proto).encode(prose)
