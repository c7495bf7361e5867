"""A BERT checkpoint with a WordPiece tokenizer as a GGUF file of the bert architecture, as llama.cpp writes them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type
from gguf import PoolingType, TokenType

from mobile_llm.weights.convert.checkpoint import POOLING, read_bytes, read_json, reading, unconvertible
from mobile_llm.weights.convert.conversion import Conversion, Weight, check_limits, positive, stored_type
from mobile_llm.weights.convert.vocabulary import SPACE_MARK
from mobile_llm.weights.tensor import Tensor

QUERY_KEY, DOCUMENT_KEY = "mobile_llm.prefix.query", "mobile_llm.prefix.document"  # GGUF has none of its own
POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
MODULES = ("Transformer", "Pooling", "Normalize")  # of sentence-transformers
# GGUF's role for each special token, and the setting and default that name it.
SPECIAL = {
    "bos": ("cls_token", "[CLS]"),
    "eos": ("sep_token", "[SEP]"),
    "seperator": ("sep_token", "[SEP]"),  # GGUF's own spelling
    "unknown": ("unk_token", "[UNK]"),
    "padding": ("pad_token", "[PAD]"),
    "mask": ("mask_token", "[MASK]"),
}
UNUSED_TENSORS = ("pooler.", "cls.")  # the heads that BERT was pretrained with


class Bert(Conversion):
    def __init__(self, files: Mapping[str, Path], name: str, type: str) -> None:
        super().__init__("bert", name, type)
        with reading("config.json"):
            config = _checked(read_json(files, "config.json"))
            self._add_dimensions(config)
            self._weights = list(_weights(config, Type[type]))
        with reading("The configuration of sentence-transformers"):
            self._writer.add_pooling_type(_pooling(files))
            prompts = read_json(files, "config_sentence_transformers.json").get("prompts") or {}
            for key, names in ((QUERY_KEY, ["query"]), (DOCUMENT_KEY, ["document", "passage"])):
                self._writer.add_string(key, next(filter(None, map(prompts.get, names)), ""))  # "" is left out
        with reading("The tokenizer"):
            self._add_tokenizer(files, config["vocab_size"])

    def _add_dimensions(self, config: dict[str, Any]) -> None:
        super()._add_dimensions(config)
        writer = self._writer
        writer.add_layer_norm_eps(positive(config.get("layer_norm_eps", 1e-12)))
        writer.add_causal_attention(False)
        writer.add_token_type_count(config["type_vocab_size"])

    def _add_tokenizer(self, files: Mapping[str, Path], size: int) -> None:
        writer, settings = self._writer, read_json(files, "tokenizer_config.json")
        tokenizer = read_json(files, "tokenizer.json")
        ids = _vocabulary(files, tokenizer, settings)
        if not all(0 <= id < size for id in ids.values()):
            raise unconvertible(f"its tokenizer has more tokens than its vocab_size, {size}")
        named = {role: settings.get(key) or default for role, (key, default) in SPECIAL.items()}
        special = {role: ids[text["content"] if isinstance(text, dict) else text] for role, text in named.items()}
        tokens, types = [f"[PAD{id}]" for id in range(size)], [TokenType.UNUSED] * size
        for text, id in ids.items():
            tokens[id], types[id] = text[2:] if text.startswith("##") else SPACE_MARK + text, TokenType.NORMAL
            if id in special.values():
                tokens[id], types[id] = text, TokenType.CONTROL
        for added in tokenizer.get("added_tokens", []):
            if added["id"] not in special.values():
                raise unconvertible(f"its tokenizer has the added token {added['content'][:40]!r}")
        normalizer = tokenizer.get("normalizer") or {}
        lowercase = bool(settings.get("do_lower_case", normalizer.get("lowercase", True)))
        strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
        if not lowercase and read_json(files, "sentence_bert_config.json").get("do_lower_case"):
            lowercase, strip_accents = True, bool(strip_accents)
        writer.add_tokenizer_model("bert")
        writer.add_token_list(tokens)
        writer.add_token_types([int(type) for type in types])
        for role, id in special.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id)
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
        writer.add_bool(
            "tokenizer.ggml.normalizer.strip_accents", bool(lowercase if strip_accents is None else strip_accents)
        )

    def _pair(self, tensors: dict[str, Tensor]) -> list[tuple[Weight, Tensor]]:
        tensors = {  # old checkpoints call a norm's weight and bias gamma and beta
            name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for name, tensor in tensors.items()
        }
        pairs = self._take_weights(tensors)
        for name in tensors:
            if not name.startswith(UNUSED_TENSORS):
                raise unconvertible(f"the tensor {name[:80]!r} is no part of a BERT that embeds")
        return pairs


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """With its defaults filled in."""
    for key, only in (("hidden_act", "gelu"), ("position_embedding_type", "absolute"), ("is_decoder", False)):
        if config.get(key, only) != only:
            raise unconvertible(f"its {key} is not {only}")
    if any(name.endswith(("Classification", "QuestionAnswering")) for name in config.get("architectures") or []):
        raise unconvertible("it is a reranker or a classifier, and gives no embeddings")
    heads = config["num_attention_heads"]
    config = {"type_vocab_size": 2, **config, "num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
    check_limits(config)
    if config["hidden_size"] % heads or config["type_vocab_size"] not in range(1, 1025):
        raise ValueError("its heads do not divide evenly, or its type_vocab_size is not from 1 to 1024")
    return config


def _pooling(files: Mapping[str, Path]) -> PoolingType:
    """The mean, as sentence-transformers takes it, unless the checkpoint says otherwise."""
    for module in json.loads(read_bytes(files, "modules.json")) if "modules.json" in files else []:
        kind = module["type"].rpartition(".")[2]
        if kind not in MODULES or (kind == "Pooling" and f"{module['path']}/config.json" not in files):
            raise unconvertible(f"its modules.json lists {module['path'][:40]!r}, which is missing or not supported")
    config = read_json(files, POOLING)
    flags = (key.removeprefix("pooling_mode_") for key, on in config.items() if on is True and key != "include_prompt")
    modes = [flag.removesuffix("_tokens").removesuffix("_token") for flag in flags] or [
        config.get("pooling_mode", "mean")
    ]
    if len(modes) > 1 or modes[0] not in POOLINGS or not config.get("include_prompt", True):
        raise unconvertible("its pooling is not the mean of all tokens, the first or the last")
    return POOLINGS[modes[0]]


def _vocabulary(files: Mapping[str, Path], tokenizer: dict[str, Any], settings: dict[str, Any]) -> dict[str, int]:
    if tokenizer:
        model = tokenizer["model"]
        steps = [(tokenizer.get(step) or {}).get("type") for step in ("normalizer", "pre_tokenizer")]
        is_berts = steps == ["BertNormalizer", "BertPreTokenizer"] and model.get("continuing_subword_prefix") == "##"
    else:
        is_berts = "vocab.txt" in files and settings.get("tokenizer_class", "BertTokenizer").startswith("BertTokenizer")
    if not is_berts or not settings.get("tokenize_chinese_chars", True):
        raise unconvertible("its tokenizer is not BERT's WordPiece")
    if tokenizer:
        return model["vocab"]
    lines = read_bytes(files, "vocab.txt").decode("utf-8-sig").removesuffix("\n").split("\n")
    return {line.removesuffix("\r"): id for id, line in enumerate(lines)}


def _weights(config: dict[str, Any], type: Type) -> Iterator[Weight]:
    def with_bias(name: str, source: str, *shape: int) -> Iterator[Weight]:
        yield Weight(f"{name}.weight", f"{source}.weight", shape, stored_type(shape, type))
        yield Weight(f"{name}.bias", f"{source}.bias", shape[:1], Type.F32)

    width, hidden = config["hidden_size"], config["intermediate_size"]
    for name, source, key, wanted in (
        ("token_embd", "word", "vocab_size", type),
        ("position_embd", "position", "max_position_embeddings", Type.F32),
        ("token_types", "token_type", "type_vocab_size", Type.F32),
    ):
        shape = (config[key], width)
        yield Weight(f"{name}.weight", f"embeddings.{source}_embeddings.weight", shape, stored_type(shape, wanted))
    yield from with_bias("token_embd_norm", "embeddings.LayerNorm", width)
    for index in range(config["num_hidden_layers"]):
        block, layer = f"blk.{index}", f"encoder.layer.{index}"
        for part in ("query", "key", "value"):
            yield from with_bias(f"{block}.attn_{part[0]}", f"{layer}.attention.self.{part}", width, width)
        yield from with_bias(f"{block}.attn_output", f"{layer}.attention.output.dense", width, width)
        yield from with_bias(f"{block}.attn_output_norm", f"{layer}.attention.output.LayerNorm", width)
        yield from with_bias(f"{block}.ffn_up", f"{layer}.intermediate.dense", hidden, width)
        yield from with_bias(f"{block}.ffn_down", f"{layer}.output.dense", width, hidden)
        yield from with_bias(f"{block}.layer_output_norm", f"{layer}.output.LayerNorm", width)
