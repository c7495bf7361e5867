"""The catalogue's models with their real keys, widths and mixes of types, but few layers and random weights.

llama.cpp loads each file too, so the tensor lists here are the ones that it demands.
"""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.backends import open_path
from support.tiny_models import VOCABULARY, prompt_logits, reference_logits, relative_error
from support.vocabulary import add_vocabulary

from mobile_llm import models
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.quants import random_rows

pytestmark = [pytest.mark.slow, pytest.mark.skipif("MOBILE_LLM_PEER" not in os.environ, reason="needs llama.cpp")]

TOKENS = list(range(5, 285, 7))
LLAMA_CPP_LOGITS = f"""
import sys, llama_cpp, numpy
llm = llama_cpp.Llama(sys.argv[1], n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
llm.eval({TOKENS})
numpy.save(sys.argv[2], llm.scores[:{len(TOKENS)}])
"""


def sizes(layers, width, hidden, heads, kv_heads, head, base, context):
    keys = {"block_count": layers, "embedding_length": width, "feed_forward_length": hidden, "context_length": context}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": base}
    keys |= {"attention.key_length": head, "attention.value_length": head} if head else {}
    return keys | {"attention.layer_norm_rms_epsilon": 1e-6}


def yarn(factor, original):
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }


def attention(width, q, kv, normed=0):
    tensors = {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
    return tensors | ({"attn_q_norm": (normed,), "attn_k_norm": (normed,)} if normed else {})


def rest(width, hidden, *norms):
    tensors = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    return tensors | dict.fromkeys(["attn_norm", *(norms or ["ffn_norm"])], (width,))


GEMMA_NORMS = ("ffn_norm", "post_attention_norm", "post_ffw_norm")
DELTA_NET = {"attn_qkv": (6144, 1024), "attn_gate": (2048, 1024), "ssm_out": (1024, 2048), "ssm_norm": (128,)}
DELTA_NET |= {"ssm_alpha": (16, 1024), "ssm_beta": (16, 1024), "ssm_conv1d": (6144, 4)}
DELTA_NET |= {"ssm_a": -np.linspace(0.1, 4, 16), "ssm_dt.bias": (16,)}
SHORT_CONV = {"shortconv.in_proj": (3072, 1024), "shortconv.out_proj": (1024, 1024), "shortconv.conv": (1024, 3)}


def gemma4_layer(head, hidden):
    own_input = {"inp_gate": (256, 1536), "proj": (1536, 256), "layer_output_scale": np.array([0.5])}
    return attention(1536, 8 * head, head, head) | rest(1536, hidden, *GEMMA_NORMS, "post_norm") | own_input


# name: (architecture, its keys, the usual type, the types of other tensors, tensors outside the layers, each layer's)
MODELS = {
    "gemma4-e2b": (
        "gemma4",
        sizes(4, 1536, [6144, 6144, 12288, 12288], 8, 1, 512, 1e6, 131072)
        | {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, False, True, False]}
        | {"attention.key_length_swa": 256, "attention.value_length_swa": 256, "attention.shared_kv_layers": 2}
        | {"rope.dimension_count": 512, "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4}
        | {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0},
        "Q4_0",
        {"token_embd": "Q4_K", "per_layer_token_embd": "Q5_K", "per_layer_model_proj": "BF16", "proj": "F32"},
        {"per_layer_token_embd": (VOCABULARY, 1024), "per_layer_model_proj": (1024, 1536)}
        | {"per_layer_proj_norm": (256,), "rope_freqs": np.repeat([1, 1e30], [64, 192])},
        [gemma4_layer(head, hidden) for hidden in (6144, 12288) for head in (256, 512)],
    ),
    "qwen3.5-0.8b": (
        "qwen35",
        sizes(4, 1024, 3584, 8, 2, 256, 1e7, 262144)
        | {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64, "full_attention_interval": 4}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16}
        | {"ssm.inner_size": 2048},
        "Q4_K",
        {"token_embd": "Q6_K", "attn_qkv": "Q5_K", "ssm_out": "Q5_K", "ssm_alpha": "Q8_0", "ssm_beta": "Q8_0"},
        {},
        [
            mix | rest(1024, 3584, "post_attention_norm")
            for mix in [*[DELTA_NET] * 3, attention(1024, 2048, 512, 256) | {"attn_q": (4096, 1024)}]
        ],
    ),
    "gemma3-1b": (
        "gemma3",
        sizes(6, 1152, 6912, 4, 1, 256, 1e6, 32768) | {"attention.sliding_window": 512},
        "Q5_0",
        {"token_embd": "Q8_0", "attn_v": "Q8_0", "attn_output": "Q4_K", "ffn_down": "Q6_K"},
        {},
        [attention(1152, 1024, 256, 256) | rest(1152, 6912, *GEMMA_NORMS)] * 6,
    ),
    "lfm2.5-350m": (
        "lfm2",
        sizes(2, 1024, 4608, 16, [0, 8], None, 1e6, 128000) | {"shortconv.l_cache": 3},
        "Q4_K",
        {"token_embd": "Q6_K", "attn_v": "Q6_K", "ffn_down": "Q6_K"},
        {"output_norm": None, "token_embd_norm": (1024,)},
        [SHORT_CONV | rest(1024, 4608), attention(1024, 1024, 512, 64) | rest(1024, 4608)],
    ),
    "bonsai-8b": (
        "qwen3",
        sizes(1, 4096, 12288, 32, 8, 128, 1e6, 65536) | yarn(4.0, 16384),
        "Q1_0",
        {},
        {"output": (VOCABULARY, 4096)},
        [attention(4096, 4096, 1024, 128) | rest(4096, 12288)],
    ),
    "ministral3-3b": (
        "mistral3",
        sizes(1, 3072, 9216, 32, 8, 128, 1e6, 262144)
        | yarn(16.0, 16384)
        | {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0, "rope.dimension_count": 128}
        | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
        "Q4_0",
        {"token_embd": "Q6_K", "ffn_down": "Q4_1"},
        {},
        [attention(3072, 4096, 1024) | rest(3072, 9216)],
    ),
    "phi4-mini": (
        "phi3",
        sizes(1, 3072, 8192, 24, 8, None, 1e4, 131072)
        | {"rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.190238}
        | {"rope.dimension_count": 96, "attention.sliding_window": 262144},
        "Q4_0",
        {"token_embd": "Q6_K", "ffn_down": "Q4_1"},
        {"rope_factors_long": np.linspace(1, 47, 48), "rope_factors_short": np.ones(48)},
        [
            rest(3072, 8192)
            | {"attn_qkv": (5120, 3072), "attn_output": (3072, 3072), "ffn_gate": None, "ffn_up": (16384, 3072)}
        ],
    ),
    "granite-4.0-micro": (  # a dense model from the hybrid's converter, which leaves its keys behind
        "granite",
        sizes(1, 2560, 8192, 40, [8], None, 1e7, 131072)
        | {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 8192}
        | {"attention.scale": 0.015625, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 10.0}
        | {"rope.dimension_count": 64, "rope.scaling.finetuned": True, "ssm.conv_kernel": 4, "ssm.state_size": 256},
        "Q4_K",
        {"token_embd": "Q6_K"},
        {},
        [attention(2560, 2560, 512) | rest(2560, 8192)],
    ),
}


def write(path, architecture, keys, usual, types, outer, layers):
    writer, rng, width = gguf.GGUFWriter(path, architecture), np.random.default_rng(0), keys["embedding_length"]
    add_vocabulary(writer, VOCABULARY)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    tensors = {"token_embd": (VOCABULARY, width), "output_norm": (width,)} | outer
    tensors |= {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
    for name, shape in tensors.items():
        stored = name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"
        if isinstance(shape, np.ndarray):
            writer.add_tensor(stored, shape.astype(np.float32))
        elif shape and (len(shape) == 1 or shape[1] < 32):
            mean = 0.1 if name.endswith("k_norm") and architecture == "gemma4" else 1  # its scores are not scaled
            writer.add_tensor(stored, (mean * rng.uniform(0.5, 1, shape)).astype(np.float32))
        elif shape:
            kind = gguf.GGMLQuantizationType[types.get(name.split(".", 2)[-1], usual)]
            writer.add_tensor(stored, random_rows(kind, *shape, rng), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", MODELS)
def test_loads_and_agrees_with_llama_cpp(name, tmp_path):
    path, logits = tmp_path / "model.gguf", tmp_path / "logits.npy"
    write(path, *MODELS[name])
    subprocess.run([Path(os.environ["MOBILE_LLM_PEER"], "python"), "-c", LLAMA_CPP_LOGITS, path, logits], check=True)
    exact = reference_logits(path, TOKENS)
    with GGUFFile(path) as file, closing(open_path(models.load(file).graph, "native")) as backend:
        ours, theirs = (relative_error(found, exact) for found in (prompt_logits(backend, TOKENS), np.load(logits)))
    path.unlink()
    assert theirs < 0.08  # all of it from rounding activations to 8 bits
    assert ours < 1.5 * theirs
