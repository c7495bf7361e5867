"""Run by the peer's Python: make_variants.py LLAMA_CPP FOLDER.

For options that the fixtures lack, writes NAME.gguf with llama.cpp's converter and NAME.npz with transformers' logits.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

TOKENS = 70
COMMON = {
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 3000.0, **parameters}}


def yarn(**parameters):
    return rope("yarn", factor=4.0, original_max_position_embeddings=32, **parameters)


def longrope(original, pairs, **parameters):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1, 9, pairs).tolist()}
    return {"original_max_position_embeddings": original} | rope(
        "longrope", original_max_position_embeddings=original, **factors, **parameters
    )


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 9}
GEMMA_27B = GEMMA | {"query_pre_attn_scalar": 96 // 6}
GEMMA4 = {"head_dim": 16, "global_head_dim": 48, "sliding_window": 9, "vocab_size_per_layer_input": 211}
QWEN35 = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
QWEN35 |= rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)

# name: (transformers' model type, configuration). "fused" in a name asks the converter to stack q, k and v.
VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-fused-linear": ("llama", {"attention_bias": True, "head_dim": 40} | rope("linear", factor=3.0)),
    "llama-3-tied": ("llama", {"tie_word_embeddings": True} | LLAMA3),
    "llama-yarn": ("llama", yarn(beta_fast=4.0, beta_slow=0.5, truncate=False)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32, "num_key_value_heads": 1}),
    "qwen2-yarn": ("qwen2", yarn()),
    "qwen3-fused-tied": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True} | yarn()),
    "phi3-window": ("phi3", {"sliding_window": 11, "original_max_position_embeddings": 128}),
    "phi3-long": ("phi3", {"tie_word_embeddings": True} | longrope(32, 6, partial_rotary_factor=0.75)),
    "phi3-short": ("phi3", longrope(TOKENS, 8)),
    "smollm3-pattern": ("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]} | yarn()),
    "granite-tied": (
        "granite",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "attention_multiplier": 0.2}
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0},
    ),
    "mistral3-tied": (
        "ministral3",
        {"head_dim": 32, "tie_word_embeddings": True}
        | yarn(mscale=1.0, mscale_all_dim=0.6, llama_4_scaling_beta=0.4, beta_fast=8.0, beta_slow=1.0),
    ),
    "gemma2-27b": ("gemma2", GEMMA_27B | {"num_hidden_layers": 46}),
    "gemma3-27b": ("gemma3_text", GEMMA_27B | {"num_hidden_layers": 62}),
    "gemma3-capped": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "final_logit_softcapping": 3.0, "tie_word_embeddings": False},
    ),
    "gemma4-k-is-v": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4-fused-shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 7, "layer_types": [SLIDING, FULL, FULL, SLIDING, SLIDING, SLIDING, FULL]}
        | {"hidden_size_per_layer_input": 24, "num_kv_shared_layers": 3, "tie_word_embeddings": False},
    ),
    "lfm2-taps": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": [FULL, "conv", FULL], "conv_L_cache": 5, "block_ff_dim": 64}
        | {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    ),
    "qwen35-tied": (
        "qwen3_5_text",
        QWEN35 | {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 2, "tie_word_embeddings": True},
    ),
    "qwen35-fused-biases": (
        "qwen3_5_text",
        QWEN35
        | {"layer_types": [FULL, LINEAR], "linear_num_value_heads": 6, "linear_value_head_dim": 24}
        | {"linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
}


def make(name, folder):
    import gguf
    import torch
    import transformers
    from conversion import get_model_class

    model_type, options = VARIANTS[name]
    torch.manual_seed(len(name))
    config = transformers.AutoConfig.for_model(model_type, **COMMON | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.inference_mode(), tempfile.TemporaryDirectory() as saved:
        for values in model.state_dict().values():
            noise = torch.randn_like(values)
            values.copy_(values + 0.2 * noise if values.ndim == 1 else noise / values.shape[-1] ** 0.5)
        tokens = torch.randint(COMMON["vocab_size"], (1, TOKENS))
        np.savez(folder / f"{name}.npz", tokens=tokens[0], logits=model(tokens, use_cache=False).logits[0])
        model.save_pretrained(saved)
        vocabulary = {"model": {"vocab": dict.fromkeys(range(COMMON["vocab_size"]))}, "added_tokens": []}
        Path(saved, "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its tokens
        converter = get_model_class(type(model).__name__)
        converter.no_mtp = True
        converter.set_vocab = lambda self: None
        converter(Path(saved), gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf", fuse_qkv="fused" in name).write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for variant in VARIANTS:
        make(variant, Path(sys.argv[2]))
