"""Run by the peer's Python: make_drafters.py LLAMA_CPP FOLDER.

Writes a Gemma 4 with its assistant and a Qwen3.5 with its `nextn` layer, through llama.cpp's converter. Each .npz has
a text, and the logits that transformers gives for three guesses after it, each made from the likeliest before.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from make_fixtures import SMALL, VOCABULARY, WIDTH
from make_variants import FULL, GEMMA4, LINEAR, QWEN35, SLIDING, convert, random_model

TOKENS, DEPTH = 70, 3


def randomised(module):
    import torch

    for values in module.state_dict().values():
        noise = torch.randn_like(values)
        values.copy_((values + 0.2 * noise if values.ndim == 1 else noise / values.shape[-1] ** 0.5).half())
    return module.eval()


def gemma4(folder):
    import torch
    import transformers

    heads = GEMMA4 | {"head_dim": 32, "global_head_dim": 64}
    layers = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
    inputs = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
    target = random_model("gemma4_text", SMALL | heads | layers | inputs)
    own = {"hidden_size": 32, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 3}
    config = transformers.Gemma4AssistantConfig(text_config=SMALL | heads | own, backbone_hidden_size=WIDTH)
    assistant = randomised(transformers.Gemma4AssistantForCausalLM._from_config(config, attn_implementation="eager"))

    tokens, logits = torch.randint(VOCABULARY, (1, TOKENS)), []
    read = target.model(tokens[:, :-2], use_cache=True)
    read = target.model(tokens[:, -2:-1], past_key_values=read.past_key_values, return_shared_kv_states=True)
    token, hidden = tokens[:, -1:], read.last_hidden_state
    for _ in range(DEPTH):
        guessed = assistant(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), hidden], dim=-1),
            position_ids=torch.tensor([[TOKENS - 1]]),
            shared_kv_states=read.shared_kv_states,
        )
        token, hidden = guessed.logits.argmax(-1), guessed.last_hidden_state
        logits.append(guessed.logits[0, 0])
    np.savez(folder / "gemma4.npz", tokens=tokens[0], logits=torch.stack(logits))
    convert(target, folder / "gemma4.gguf", "MOSTLY_F16")
    convert(assistant, folder / "mtp-gemma4.gguf", "MOSTLY_F16")


def qwen35(folder):
    import gguf
    import torch
    from conversion import get_model_class
    from safetensors.torch import load_file, save_file
    from transformers.modeling_layers import MtpLayer

    layers = {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 4}
    target = random_model("qwen3_5_text", SMALL | QWEN35 | layers)
    text = target.model
    layer = randomised(MtpLayer(target.config, type(text.layers[1]), type(text.norm), layer_idx=1))

    tokens, logits = torch.randint(VOCABULARY, (1, TOKENS)), []
    hidden = torch.cat([torch.zeros(1, 1, WIDTH), text(tokens[:, :-1]).last_hidden_state], dim=1)  # as in llama.cpp
    drafted = tokens
    for length in range(TOKENS, TOKENS + DEPTH):
        turns = text.rotary_emb(hidden, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        last = layer(text.embed_tokens(drafted), hidden, turns, mask, None, None)[:, -1:]
        logits.append(target.lm_head(last)[0, 0])
        drafted, hidden = torch.cat([drafted, logits[-1].argmax().view(1, 1)], dim=1), torch.cat([hidden, last], dim=1)
    np.savez(folder / "qwen35.npz", tokens=tokens[0], logits=torch.stack(logits))

    published = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
    published |= {"mtp_block": "layers.0", "post_norm": "norm"}
    with tempfile.TemporaryDirectory() as saved:
        target.config.mtp_num_hidden_layers = 1
        target.save_pretrained(saved)
        tensors = load_file(f"{saved}/model.safetensors")
        for name, values in layer.state_dict().items():
            first, _, rest = name.partition(".")
            tensors[f"mtp.{published[first]}.{rest}"] = values
        save_file(tensors, f"{saved}/model.safetensors")
        Path(saved, "tokenizer.json").write_text(json.dumps({}))
        converter = get_model_class(target.__class__.__name__)
        converter.no_mtp, converter.set_vocab = False, lambda self: None
        converter(Path(saved), gguf.LlamaFileType.MOSTLY_F16, folder / "qwen35.gguf").write()


if __name__ == "__main__":
    import torch

    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for make in (gemma4, qwen35):
        torch.manual_seed(0)
        with torch.inference_mode():
            make(Path(sys.argv[2]))
