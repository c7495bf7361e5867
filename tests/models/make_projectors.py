"""Run by a Python with transformers and torchvision: make_projectors.py LLAMA_CPP [PROJECTOR...].

Writes tests/fixtures/vision: a tiny random model and its projector by llama.cpp's converter, and what transformers'
processor and model make of the pictures of support/pictures.py.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

VOCABULARY = 352
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096, "pad_token_id": 0}
VISION = {"hidden_size": 32, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING_AND_FULL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.45, 0.55]}


def idefics3(t, tokenizer_with):
    places = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer = tokenizer_with(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places])
    images = t.Idefics3ImageProcessorPil(size={"longest_edge": 256}, max_image_size={"longest_edge": 64}, **HALVES)
    config = t.Idefics3Config(
        text_config=TEXT | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        vision_config=VISION | {"image_size": 64, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return config, t.Idefics3Processor(images, tokenizer, image_seq_len=16), "<image>"


def gemma3(t, tokenizer_with):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tokenizer_with(list(names.values()), **names)
    config = t.Gemma3Config(
        text_config=TEXT | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window": 100},
        vision_config=VISION | {"hidden_size": 24, "num_attention_heads": 1, "image_size": 280, "patch_size": 14},
        mm_tokens_per_image=100,
        image_token_index=tokenizer.image_token_id,
    )
    config.vision_config.vision_use_head = False
    images = t.Gemma3ImageProcessorPil(size={"height": 280, "width": 280}, image_seq_length=100, **HALVES)
    return config, t.Gemma3Processor(images, tokenizer, image_seq_length=100), "<start_of_image>"


def gemma4v(t, tokenizer_with):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokenizer = tokenizer_with([*names.values(), "<|video|>"], **names)
    tokenizer.pad_token = tokenizer.audio_token = tokenizer.boa_token = tokenizer.eoa_token = "<|endoftext|>"
    text = TEXT | SLIDING_AND_FULL | {"global_head_dim": 48, "use_bidirectional_attention": "vision"}
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 840}
    config = t.Gemma4Config(
        text_config=text | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
        vision_config=vision | {"use_clipped_linears": True, "standardize": True, "hidden_size": 16, "head_dim": 8},
        audio_config=None,
        image_token_id=tokenizer.image_token_id,
    )
    parts = (
        t.Gemma4AudioFeatureExtractor(),
        t.Gemma4ImageProcessorPil(patch_size=4),
        tokenizer,
        t.Gemma4VideoProcessor(),
    )
    return config, t.Gemma4Processor(*parts), "<|image|>"


def qwen3vl_merger(t, tokenizer_with):
    tokenizer = tokenizer_with(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"])
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1}
    vision = {"hidden_size": 32, "intermediate_size": 104, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
    config = t.Qwen3_5Config(
        text_config=text | {"linear_num_value_heads": 2},
        vision_config=vision | {"patch_size": 8, "num_position_embeddings": 144},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    size = {"shortest_edge": 64 * 16**2, "longest_edge": 1024 * 16**2}
    images = t.Qwen2VLImageProcessorPil(size=size, patch_size=8, **HALVES)
    processor = t.Qwen3VLProcessor(images, tokenizer, t.Qwen3VLVideoProcessor())
    return config, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def lfm2(t, tokenizer_with):
    places = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 10 // row + 1)]
    tokenizer = tokenizer_with(["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *places])
    text = TEXT | {"layer_types": ["conv", "full_attention"], "block_ff_dim": 32, "block_auto_adjust_ff_dim": False}
    vision = VISION | {"model_type": "siglip2_vision_model", "vision_use_head": False}
    config = t.Lfm2VlConfig(
        text_config=text | {"model_type": "lfm2", "head_dim": 16, "architectures": ["Lfm2ForCausalLM"]},
        vision_config=vision | {"hidden_size": 16, "num_hidden_layers": 3},  # the converter needs three
        projector_hidden_size=128,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, t.Lfm2VlProcessor(t.Lfm2VlImageProcessor(tile_size=128, **HALVES), tokenizer), "<image>"


def randomise(model, torch):
    for name, values in model.state_dict().items():
        noise = torch.randn_like(values)
        if name.endswith(("_min", "_max")):  # tight enough to bite
            values.copy_((1.5 + 0.2 * noise) * (-1 if name.endswith("_min") else 1))
        elif name.endswith(("std_bias", "std_scale")):
            values.copy_(1 + 0.2 * noise)
        elif values.ndim == 1:
            values.copy_(values + 0.2 * noise)
        else:
            values.copy_(noise * (0.5 if "pos" in name else values[0].numel() ** -0.5))
        values.copy_(values.half())


def make(name):
    import gguf
    import tokenizers
    import torch
    import transformers
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
    from PIL import Image
    from safetensors.torch import load_file, save_file
    from support import pictures, vocabulary

    control = []

    def tokenizer_with(special, **names):
        control.extend(special)
        tokens = vocabulary.byte_tokens() + [pair.replace(" ", "") for pair in vocabulary.MERGES]
        merges = [tuple(pair.split()) for pair in vocabulary.MERGES]
        core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special])
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=names)

    torch.manual_seed(len(name))
    config, processor, marker = globals()[name](transformers, tokenizer_with)
    processor.chat_template = template = TEMPLATE.replace("MARKER", marker)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise(model, torch)

    def process(messages, images):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=[text], images=[images], return_tensors="pt")

    part, results, given = {"type": "image"}, {}, []
    alone = [{"role": "user", "content": [part]}]
    text_model = model.model.text_model if name == "idefics3" else model.model.language_model
    text_model.register_forward_pre_hook(
        lambda _, __, keywords: given.append(keywords["inputs_embeds"]), with_kwargs=True
    )
    for index, size in enumerate(pictures.SIZES):
        inputs = process(alone, [pictures.drawn(size)])
        model(**inputs)
        results[f"embeddings{index}"] = pictures.spread(given[-1][inputs["input_ids"] == config.image_token_id])
    inputs = process(pictures.two_turns(part, part), [pictures.drawn(size) for size in pictures.SIZES[1:]])
    results["tokens"], results["logits"] = inputs["input_ids"][0], pictures.spread(model(**inputs).logits[0])
    layouts = [process(alone, [Image.new("RGB", size)])["input_ids"][0] for size in pictures.layout_sizes()]
    results["layouts"] = [(len(ids), zlib.crc32(str(ids.tolist()).encode())) for ids in layouts]
    np.savez_compressed(pictures.FOLDER / f"{name}.npz", **results)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(saved := Path(folder))
        processor.image_processor.save_pretrained(saved)
        if name in ("gemma3", "lfm2"):  # as the published checkpoints name them
            weights = load_file(saved / "model.safetensors").items()
            renamed = {
                key.replace("vision_tower.", "vision_tower.vision_model."): value.clone() for key, value in weights
            }
            save_file(renamed, saved / "model.safetensors")
        tokens = {"model": {"vocab": dict.fromkeys(range(VOCABULARY))}, "added_tokens": []}
        (saved / "tokenizer.json").write_text(json.dumps(tokens))  # Gemma's converter counts them
        for kind, path in ((ModelType.TEXT, pictures.model_path(name)), (ModelType.MMPROJ, pictures.mmproj_path(name))):
            architecture = get_model_architecture(ModelBase.load_hparams(saved, False), kind)
            converter = get_model_class(architecture, mmproj=kind == ModelType.MMPROJ)
            converter.no_mtp = True
            converter.set_vocab = lambda self: vocabulary.add_vocabulary(
                self.gguf_writer, VOCABULARY, template, control
            )
            converter(saved, gguf.LlamaFileType.MOSTLY_F16, path, model_name=name).write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py", str(Path(__file__).parent.parent)]
    import torch
    from support.pictures import PROJECTORS

    with torch.inference_mode():
        for projector in sys.argv[2:] or PROJECTORS:
            make(projector)
