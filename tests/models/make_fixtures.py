"""Run by the peer's Python: make_fixtures.py LLAMA_CPP FOLDER.

Writes the fixtures of the mixtures and of LFM3 with transformers' logits, and with llama.cpp's those that it lacks.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from make_variants import COMMON, FULL, GEMMA4, GEMMA4_EXPERTS, LFM3, LINEAR, QWEN35, convert, random_model

TOKENS, VOCABULARY, WIDTH = 48, 301, 64
LEAST_MARGIN = 0.01  # of the scores' spread, between a chosen expert and the next: rounding must not change a route
SMALL = COMMON | {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"max_position_embeddings": 512, "tie_word_embeddings": True}
ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

IN_TRANSFORMERS = {
    "granitemoe": (
        "granitemoe",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "attention_multiplier": 0.2}
        | {"embedding_multiplier": 6.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "lfm2moe": (
        "lfm2_moe",
        ROUTED | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1},
    ),
    "qwen3moe": ("qwen3_moe", ROUTED | {"norm_topk_prob": True, "head_dim": 32}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        QWEN35
        | ROUTED
        | {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 4, "shared_expert_intermediate_size": 32},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4 | GEMMA4_EXPERTS | ROUTED | {"top_k_experts": 2, "head_dim": 32, "global_head_dim": 64},
    ),
    "lfm3": ("lfm3", LFM3),
}

SIZES = {"block_count": 2, "context_length": 512, "embedding_length": WIDTH, "feed_forward_length": 64}
SIZES |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
SIZES |= {"rope.freq_base": 3000.0, "vocab_size": VOCABULARY}
LAYER = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
LAYER |= dict.fromkeys(["attn_output", "ffn_gate", "ffn_up", "ffn_down"], (WIDTH, WIDTH))
IN_LLAMA_CPP = {
    "spark2_5": (
        {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False]}
        | {"rope.dimension_count": 8, "rope.dimension_count_swa": 32, "rope.freq_base_swa": 100.0},
        {"attn_qkv": (2 * WIDTH, WIDTH), "attn_gate": (2, WIDTH)},
    ),
    "nanbeige": (
        {"num_loops": 2, "skip_loop_final_norm": False},
        {"attn_q": (WIDTH, WIDTH), "attn_k": (32, WIDTH), "attn_v": (32, WIDTH)},
    ),
}


def from_transformers(name, folder):
    import torch

    class Margins(torch.overrides.TorchFunctionMode):
        least = np.inf

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (torch.topk, torch.Tensor.topk):
                ordered, used = args[0].sort(descending=True).values, result.values.shape[-1]
                self.least = min(self.least, ((ordered[..., used - 1] - ordered[..., used]) / ordered.std()).min())
            return result

    model_type, options = IN_TRANSFORMERS[name]
    torch.manual_seed(0)
    model = random_model(model_type, SMALL | options)
    while True:
        tokens = torch.randint(VOCABULARY, (1, TOKENS))
        with torch.inference_mode(), Margins() as margins:
            logits = model(tokens, use_cache=False).logits[0]
        if margins.least > LEAST_MARGIN:
            break
    np.savez(folder / f"{name}.npz", tokens=tokens[0], logits=logits)
    convert(model, folder / f"{name}.gguf", "MOSTLY_F16")


def from_llama_cpp(name, folder):
    """It is given the same weights in float32, since it would round the activations to the weights' type."""
    import gguf
    import llama_cpp

    keys, own = IN_LLAMA_CPP[name]
    rng = np.random.default_rng(0)
    shapes = {f"blk.{layer}.{part}": shape for layer in range(2) for part, shape in (LAYER | own).items()}
    shapes |= {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    tensors = {part: rng.normal(len(shape) == 1, WIDTH**-0.5, shape).astype("f2") for part, shape in shapes.items()}

    def write(path, dtype):
        writer = gguf.GGUFWriter(path, name)
        writer.add_tokenizer_model("none")
        for key, value in (SIZES | keys).items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{name}.{key}", value, kind)
        for part, values in tensors.items():
            writer.add_tensor(f"{part}.weight", values.astype(dtype if values.ndim == 2 else "f4"))
        for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
            step()
        writer.close()
        return str(path)

    write(folder / f"{name}.gguf", "f2")
    tokens = rng.integers(VOCABULARY, size=TOKENS)
    with tempfile.TemporaryDirectory() as scratch:
        llm = llama_cpp.Llama(write(f"{scratch}/m.gguf", "f4"), logits_all=True, type_k=0, type_v=0, n_threads=1)
        llm.eval(tokens.tolist())
        np.savez(folder / f"{name}.npz", tokens=tokens, logits=llm.scores[:TOKENS])


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for fixture in IN_TRANSFORMERS:
        from_transformers(fixture, Path(sys.argv[2]))
    for fixture in IN_LLAMA_CPP:
        from_llama_cpp(fixture, Path(sys.argv[2]))
