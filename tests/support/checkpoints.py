"""A tiny random Llama as transformers would save it."""

import json
import struct

import numpy as np
from gguf.vocab import bytes_to_unicode

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 259,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def weights(seed=0):
    """Values that BF16 and F16 both hold exactly."""
    layer = {
        "input_layernorm": (64,),
        "post_attention_layernorm": (64,),
        "self_attn.q_proj": (128, 64),
        "self_attn.k_proj": (64, 64),
        "self_attn.v_proj": (64, 64),
        "self_attn.o_proj": (64, 128),
        "mlp.gate_proj": (96, 64),
        "mlp.up_proj": (96, 64),
        "mlp.down_proj": (64, 96),
    }
    shapes = {"model.embed_tokens": (272, 64), "model.norm": (64,), "lm_head": (272, 64)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": (random.integers(-127, 128, shape) / (128 if len(shape) == 1 else 512)).astype(np.float32)
        for name, shape in shapes.items()
    }


def safetensors(tensors, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = {"F16": values.astype(np.float16), "BF16": (values.view(np.uint32) >> 16).astype(np.uint16)}
        raw = stored.get(dtype, values).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def tokenizer(**changes):
    vocab = {text: id for id, text in enumerate([*bytes_to_unicode().values(), "he", "Ġt", "Ġthe"])}
    added = [{"id": 259, "content": "<end>", "special": True}, {"id": 260, "content": "<think>", "special": False}]
    model = {"type": "BPE", "vocab": vocab, "merges": [["h", "e"], ["Ġ", "t"], ["Ġt", "he"]]}
    return {"added_tokens": added, "normalizer": None, "pre_tokenizer": BYTE_LEVEL, "model": model} | changes


def checkpoint(changes=None, **config):
    """File name -> bytes. `changes` replaces files with bytes or JSON values, or removes them with None."""
    files = {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"eos_token": "<end>", "chat_template": "{{ messages[0].content }}"},
        "model.safetensors": safetensors(weights()),
    } | (changes or {})
    return {
        name: value if isinstance(value, bytes) else json.dumps(value).encode()
        for name, value in files.items()
        if value is not None
    }


def save(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder
