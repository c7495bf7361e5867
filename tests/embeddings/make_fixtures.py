"""Run by the peer's Python: make_fixtures.py LLAMA_CPP FOLDER.

Writes a random-weight model of each embedding architecture as NAME.gguf, by llama.cpp's converter, and as NAME.npz
some texts' tokens and the vectors that transformers gives them.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

LENGTHS = (1, 5, 70, 33, 128)
WIDTH, VOCABULARY = 64, 301
COMMON = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
COMMON |= {"num_attention_heads": 2, "max_position_embeddings": 128}
GROUPED = {"num_key_value_heads": 1, "head_dim": 48}
GEMMA = {"use_bidirectional_attention": True, "sliding_window": 18, "query_pre_attn_scalar": 48, "num_hidden_layers": 6}
# The keys of nomic-embed-text's own config.json, which the converter reads.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_base": 1000}
NOMIC |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
# name: (transformers' model type, configuration, the class that the converter knows it by, pooling)
MODELS = {
    "bert": ("bert", {}, "BertModel", "cls_token"),
    "nomic-bert": ("nomic_bert", NOMIC, "NomicBertModel", "mean_tokens"),
    "gemma-embedding": ("gemma3_text", GROUPED | GEMMA, "Gemma3TextModel", "mean_tokens"),
    "qwen3": ("qwen3", GROUPED, "Qwen3ForCausalLM", "lasttoken"),
}


def save(model, pooling, dense, folder):
    """As sentence-transformers would."""
    model.save_pretrained(folder)
    configs = {"1_Pooling": {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}}
    for number, matrix in enumerate(dense, 2):
        configs[f"{number}_Dense"] = {"out_features": matrix.shape[0], "in_features": matrix.shape[1]}
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    for number, matrix in enumerate(dense, 2):
        save_file({"linear.weight": matrix}, folder / f"{number}_Dense" / "model.safetensors")
    modules = [{"path": name, "type": f"sentence_transformers.models.{name[2:]}"} for name in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
    vocabulary = {"model": {"type": "WordPiece", "vocab": dict.fromkeys(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


@torch.no_grad()
def make(name, folder):
    import gguf
    from conversion import get_model_class

    model_type, options, known_as, pooling = MODELS[name]
    torch.manual_seed(len(name))
    config = transformers.AutoConfig.for_model(model_type, **COMMON | options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for values in model.state_dict().values():
        noise = torch.randn_like(values)
        values.copy_((values + 0.2 * noise if values.ndim == 1 else noise / values.shape[-1] ** 0.5).half())
    dense = [(torch.randn(shape) / 8).half().float() for shape in ((96, WIDTH), (WIDTH, 96)) if "gemma" in name]
    texts, vectors = [torch.randint(VOCABULARY, (length,)) for length in LENGTHS], []
    for tokens in texts:
        hidden = model(tokens[None]).last_hidden_state[0]
        vector = {"cls_token": hidden[0], "mean_tokens": hidden.mean(0), "lasttoken": hidden[-1]}[pooling]
        for matrix in dense:
            vector = matrix @ vector
        vectors.append(vector / vector.norm())
    np.savez(folder / f"{name}.npz", tokens=torch.cat(texts), lengths=LENGTHS, vectors=torch.stack(vectors))
    with tempfile.TemporaryDirectory() as saved:
        save(model, pooling, dense, Path(saved))
        converter = get_model_class(known_as)
        converter.set_vocab = lambda self: None
        settings = {"sentence_transformers_dense_modules": bool(dense), "model_name": name}
        converter(Path(saved), gguf.LlamaFileType.MOSTLY_F16, folder / f"{name}.gguf", **settings).write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for architecture in MODELS:
        make(architecture, Path(sys.argv[2]))
