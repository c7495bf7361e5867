"""An adapter gives the logits of the model whose weights have had it added."""

import subprocess

import gguf
import numpy as np
import pytest
from support.backends import decoded_logits, on_paths, open_path
from support.tiny_models import (
    FIXTURES,
    fixture_logits,
    fixture_tensors,
    prompt_logits,
    reference_logits,
    relative_error,
    write_model,
)

from mobile_llm import LLM, MobileLLMError
from mobile_llm.models import lora
from mobile_llm.weights.gguf_file import GGUFFile

RANK, ALPHA = 4, 6.0
LLAMA_CPP_LOGITS = """
import sys, llama_cpp, numpy
llm = llama_cpp.Llama(sys.argv[1], lora_path=sys.argv[2], n_threads=1, logits_all=True, verbose=False)
llm.eval(list(range(3, 40)))
numpy.save(sys.argv[3], llm.scores[:37])
"""


def write_adapter(path, architecture, tensors, **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | metadata).items():
        writer.add_string(key, value)
    writer.add_float32("adapter.lora.alpha", ALPHA)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapt_everything(architecture):
    """An adapter's tensors for every matrix, and the weights that result."""
    rng, pairs, tuned = np.random.default_rng(0), {}, {}
    weights = fixture_tensors(architecture)
    tuned["output.weight"] = weights.get("output.weight", weights["token_embd.weight"])
    for name, weight in weights.items():
        if weight.ndim > 1 and "conv1d" not in name and ".conv." not in name and "shexp" not in name:
            a = rng.standard_normal((*weight.shape[:-2], RANK, weight.shape[-1])) * weight.std()
            b = rng.standard_normal((*weight.shape[:-1], RANK)) * 0.1
            tuned[name] = weight + ALPHA / RANK * b @ a
            first, second = (b, a.T) if name == "token_embd.weight" else (a, b)
            pairs |= {f"{name}.lora_a": first, f"{name}.lora_b": second}
    return pairs, tuned


@on_paths("numpy", slow=["native"])
@pytest.mark.parametrize("architecture", ["llama", "phi3", "qwen35", "granitemoe"])
def test_every_matrix_is_adapted(path, architecture, tmp_path):
    pairs, tuned = adapt_everything(architecture)
    pairs["output_norm.weight"] = tuned["output_norm.weight"] = (
        1.5 * fixture_tensors(architecture)["output_norm.weight"]
    )
    tokens, plain = fixture_logits(architecture)
    expected = reference_logits(write_model(tmp_path / "m.gguf", architecture, tensors=tuned, type="F32"), tokens)
    adapter = write_adapter(tmp_path / "a.gguf", architecture, pairs)
    backend = open_path(lora.load(GGUFFile(FIXTURES / f"{architecture}.gguf"), None, adapter).graph, path)
    assert relative_error(plain, expected) > 0.3
    assert relative_error(prompt_logits(backend, tokens), expected) < 5e-3
    backend.rewind(0)
    assert relative_error(decoded_logits(backend, tokens[:4]), expected[:4]) < 5e-3


@pytest.mark.slow
def test_it_is_applied_as_llama_cpp_does(peer, tmp_path):
    model = write_model(tmp_path / "m.gguf", tensors={"output.weight": fixture_tensors("llama")["token_embd.weight"]})
    pairs, _ = adapt_everything("llama")
    adapter = write_adapter(tmp_path / "a.gguf", "llama", pairs)
    subprocess.run([peer / "python", "-c", LLAMA_CPP_LOGITS, model, adapter, tmp_path / "out.npy"], check=True)
    backend = open_path(lora.load(GGUFFile(model), None, adapter).graph, "numpy")
    assert relative_error(prompt_logits(backend, list(range(3, 40))), np.load(tmp_path / "out.npy")) < 5e-3


def test_a_saved_state_is_not_restored_under_another_adapter(tmp_path):
    model = write_model(tmp_path / "m.gguf", type="Q8_0")
    adapter = write_adapter(tmp_path / "a.gguf", "llama", adapt_everything("llama")[0])
    with LLM(model, device="numpy") as plain, LLM(model, device="numpy", lora=adapter) as adapted:
        texts = [
            llm.generate("Hello", max_tokens=12, temperature=0, ignore_eos=True).read() for llm in (plain, adapted)
        ]
        assert texts[0] != texts[1]
        plain.save_state("chat")
        assert plain.load_state("chat")
        assert not adapted.load_state("chat")


Q = "blk.0.attn_q.weight"
PAIR = {f"{Q}.lora_a": np.ones((RANK, 128)), f"{Q}.lora_b": np.ones((128, RANK))}


@pytest.mark.parametrize(
    ("architecture", "tensors", "metadata", "cause"),
    [
        ("qwen3", PAIR, {}, "for the architecture 'qwen3'"),
        ("llama", PAIR, {"general.type": "model"}, "not a LoRA adapter"),
        ("llama", PAIR, {"adapter.alora.invocation_tokens": "1"}, "activated LoRA"),
        ("llama", {f"{Q}.lora_a": np.ones((RANK, 128))}, {}, f"lacks the tensor {Q}.lora_b"),
        ("llama", PAIR | {f"{Q}.lora_a": np.ones((RANK, 64))}, {}, "shapes"),
        ("llama", PAIR | {f"{Q}.lora_b": np.full((128, RANK), np.nan)}, {}, "not finite"),
        ("llama", PAIR | {"blk.9.attn_q.weight.lora_a": np.ones((1, 1))}, {}, "the model lacks"),
        ("llama", PAIR | {"blk.0.attn_q.bias": np.ones(128)}, {}, "not part of a LoRA pair"),
        ("llama", PAIR | {"output_norm.weight": np.ones(3)}, {}, "unlike the model's"),
    ],
)
def test_refusals(tmp_path, architecture, tensors, metadata, cause):
    adapter = write_adapter(tmp_path / "a.gguf", architecture, tensors, **metadata)
    with pytest.raises(MobileLLMError, match=cause):
        lora.load(GGUFFile(FIXTURES / "llama.gguf"), None, adapter)
