"""Run by the peer's Python: make_variants.py LLAMA_CPP FOLDER [NAME...].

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
ROUTED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GEMMA4_EXPERTS = {"enable_moe_block": True, "layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
LFM3 = {"layer_types": [SLIDING, "conv", FULL], "num_hidden_layers": 3, "head_dim": 32, "sliding_window": 9}

# name: (transformers' model type, configuration). "fused" in a name asks the converter to stack weights.
VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-fused-linear": ("llama", {"attention_bias": True, "head_dim": 40} | rope("linear", factor=3.0)),
    "llama-3-tied": ("llama", {"tie_word_embeddings": True} | LLAMA3),
    "llama-yarn": ("llama", yarn(beta_fast=4.0, beta_slow=0.5, truncate=False)),
    "llama-yarn-magnitude": ("llama", yarn(attention_factor=1.5)),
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
    "granitemoe-shared": (
        "granitemoeshared",
        {"num_local_experts": 5, "num_experts_per_tok": 5, "shared_intermediate_size": 48, "residual_multiplier": 0.5},
    ),
    "lfm2moe-one-used": (
        "lfm2_moe",
        ROUTED | {"num_experts_per_tok": 1, "layer_types": [FULL, "conv"], "num_dense_layers": 0},
    ),
    "qwen3moe-yarn": ("qwen3_moe", ROUTED | {"norm_topk_prob": True} | yarn()),
    "qwen35moe-fused": (
        "qwen3_5_moe_text",
        QWEN35
        | ROUTED
        | {"layer_types": [FULL, LINEAR], "linear_num_value_heads": 2, "shared_expert_intermediate_size": 24},
    ),
    "gemma4-experts-k-is-v": (
        "gemma4_text",
        GEMMA4 | GEMMA4_EXPERTS | ROUTED | {"top_k_experts": 3, "attention_k_eq_v": True},
    ),
    "lfm3-no-sandwich": ("lfm3", LFM3 | {"use_sandwich_norm": False, "head_dim": 24, "tie_word_embeddings": False}),
}


def random_model(model_type, options):
    """Its weights are exact in half precision."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for values in model.state_dict().values():
        noise = torch.randn_like(values)
        values.copy_((values + 0.2 * noise if values.ndim == 1 else noise / values.shape[-1] ** 0.5).half())
    return model


def convert(model, path, type):
    import gguf
    from conversion import get_model_class

    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        vocabulary = {
            "model": {"vocab": dict.fromkeys(range(model.config.get_text_config().vocab_size))},
            "added_tokens": [],
        }
        Path(saved, "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's converter counts its tokens
        converter = get_model_class(model.__class__.__name__)
        converter.no_mtp = True
        converter.set_vocab = lambda self: None
        fused = dict.fromkeys(["fuse_qkv", "fuse_gate_up_exps"], "fused" in path.name)
        converter(Path(saved), gguf.LlamaFileType[type], path, **fused).write()


def make(name, folder):
    import torch

    model_type, options = VARIANTS[name]
    torch.manual_seed(len(name))
    model = random_model(model_type, COMMON | options)
    with torch.inference_mode():
        tokens = torch.randint(COMMON["vocab_size"], (1, TOKENS))
        np.savez(folder / f"{name}.npz", tokens=tokens[0], logits=model(tokens, use_cache=False).logits[0])
        convert(model, folder / f"{name}.gguf", "ALL_F32")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for variant in sys.argv[3:] or VARIANTS:
        make(variant, Path(sys.argv[2]))
