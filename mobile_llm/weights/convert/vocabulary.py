"""A checkpoint's tokenizer and chat template as GGUF metadata."""

import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from mobile_llm.weights.convert.checkpoint import read_bytes, read_json, reading, unconvertible

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
# GGUF's name for all that tokenizer.json does to text before merging, as `_steps` describes it.
PRE_TOKENIZERS = {
    ("gpt-2 words", "bytes"): "gpt-2",
    ("digits", "gpt-2 words", "bytes"): "smollm",
    (LLAMA3, "bytes", "ignore merges"): "llama-bpe",
    (LLAMA3, "bytes"): "smaug-bpe",
    ("NFC", QWEN2, "bytes"): "qwen2",
    (TEKKEN, "bytes", "ignore merges"): "tekken",
}
SENTENCEPIECE_STEPS = {("space prefix", "mark spaces"), ("mark spaces",)}
SPACE_MARK = "▁"


@dataclass
class Vocabulary:
    tokens: list[str]
    types: list[int]
    scores: list[float] = field(default_factory=list)  # SentencePiece
    space_prefix: bool = False
    merges: list[str] = field(default_factory=list)  # byte-level BPE
    pre: str = "default"

    def put(self, id: int, text: str, type: int, score: float = -1000.0) -> None:
        if not 0 <= id < len(self.tokens):
            raise unconvertible(f"its tokenizer has token {id}, but its vocab_size is {len(self.tokens)}")
        text.encode()  # GGUF cannot hold what is not a string, or half a surrogate pair
        self.tokens[id], self.types[id], self.scores[id] = text, type, score


def add_tokenizer(writer: GGUFWriter, files: Mapping[str, Path], config: dict[str, Any]) -> None:
    size = config["vocab_size"]
    vocabulary = Vocabulary([f"[PAD{id}]" for id in range(size)], [int(TokenType.UNUSED)] * size, [-10000.0] * size)
    tokenizer, settings = read_json(files, "tokenizer.json"), read_json(files, "tokenizer_config.json")
    with reading("tokenizer.json"):
        if "tokenizer.model" in files and "bytes" not in _steps(tokenizer):
            _read_sentencepiece(vocabulary, read_bytes(files, "tokenizer.model"))
        elif tokenizer:
            _read_bpe(vocabulary, tokenizer)
        else:
            raise unconvertible("it has neither tokenizer.json nor tokenizer.model")
    with reading("The tokenizer's configuration"):
        _add_added_tokens(vocabulary, read_json(files, "added_tokens.json"), tokenizer, settings)
        writer.add_tokenizer_model("gpt2" if vocabulary.merges else "llama")
        writer.add_tokenizer_pre(vocabulary.pre)
        writer.add_token_list(vocabulary.tokens)
        writer.add_token_types([int(type) for type in vocabulary.types])
        if vocabulary.merges:
            writer.add_token_merges(vocabulary.merges)
        else:
            writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(vocabulary.space_prefix and settings.get("add_prefix_space") is not False)
        writer.add_add_bos_token(_adds_bos(vocabulary, tokenizer, settings))
        _add_special_ids(writer, vocabulary, settings, config, read_json(files, "generation_config.json"))
        template = settings.get("chat_template")
        if "chat_template.jinja" in files:
            template = read_bytes(files, "chat_template.jinja").decode("utf-8-sig")
        if template:
            writer.add_chat_template(template)


def _flatten(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []:
            yield from _flatten(inner)
    elif step:
        yield step


def _steps(tokenizer: dict[str, Any]) -> tuple[str, ...]:
    """The normaliser and the pre-tokenizer, in words. Whatever is not known keeps its type's name."""
    steps = []
    for step in (*_flatten(tokenizer.get("normalizer")), *_flatten(tokenizer.get("pre_tokenizer"))):
        match step:
            case {"type": "ByteLevel"}:
                steps += ["space prefix"] * step.get("add_prefix_space", True)
                steps += ["gpt-2 words"] * step.get("use_regex", True) + ["bytes"]
            case {"type": "Digits", "individual_digits": True}:
                steps.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case {"type": "Prepend", "prepend": "▁"}:
                steps.append("space prefix")
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                steps.append("mark spaces")
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                steps += ["space prefix"] * (step.get("prepend_scheme") != "never") + ["mark spaces"]
            case _:
                steps.append(step["type"])
    return (*steps, *["ignore merges"] * bool(tokenizer.get("model", {}).get("ignore_merges")))


def _read_bpe(vocabulary: Vocabulary, tokenizer: dict[str, Any]) -> None:
    model, steps = tokenizer["model"], _steps(tokenizer)
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise unconvertible("its tokenizer is not a plain BPE")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if steps in PRE_TOKENIZERS and merges:
        vocabulary.pre, vocabulary.merges = PRE_TOKENIZERS[steps], merges
        for text, id in model["vocab"].items():
            vocabulary.put(id, text, TokenType.NORMAL)
    elif steps in SENTENCEPIECE_STEPS and model.get("byte_fallback"):
        # A SentencePiece model saved without its tokenizer.model. The merges are in the order of the scores.
        vocabulary.space_prefix = "space prefix" in steps
        ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
        for text, id in model["vocab"].items():
            type = TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
            vocabulary.put(id, text, type, -float(ranks.get(text, len(merges))))
    else:
        raise unconvertible(f"its pre-tokenizer is not a known one ({', '.join(step[:40] for step in steps[:6])!r})")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The (number, value) pairs of a protobuf message: an int for a varint, else bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (message[at] & 127) << shift, at + 1
            if message[at - 1] < 128:
                return value
        raise ValueError("a number never ends")

    while at < len(message):
        number, wire = divmod(varint(), 8)
        if wire == 0:
            yield number, varint()
            continue
        size = varint() if wire == 2 else {1: 8, 5: 4}.get(wire)
        if size is None or at + size > len(message):
            raise ValueError("it is not a SentencePiece model")
        at += size
        yield number, message[at - size : at]


def _read_sentencepiece(vocabulary: Vocabulary, data: bytes) -> None:
    """1: a piece (1: text, 2: score, 3: type); 2: the trainer (3: algorithm); 3: the normaliser (2: map, 3: prefix)."""
    with reading("tokenizer.model"):
        fields = list(_fields(data))
        trainer, normaliser = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
        if trainer.get(3) != 2:
            raise unconvertible("its SentencePiece model is not a BPE")
        if normaliser.get(2):
            raise unconvertible("its SentencePiece model normalises text by rules of its own")
        vocabulary.space_prefix = bool(normaliser.get(3, True))
        for id, piece in enumerate(dict(_fields(value)) for number, value in fields if number == 1):
            type = TokenType(piece.get(3, TokenType.NORMAL))  # GGUF took its numbers from SentencePiece
            text = piece[1].decode()
            text = text.replace(SPACE_MARK, " ") if type == TokenType.USER_DEFINED else text
            vocabulary.put(id, text, type, struct.unpack("<f", piece.get(2, bytes(4)))[0])


def _add_added_tokens(
    vocabulary: Vocabulary, plain: dict[str, Any], tokenizer: dict[str, Any], settings: dict[str, Any]
) -> None:
    added = {id: {"content": text} for text, id in plain.items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    added |= {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    for id, token in added.items():
        text = token["content"]
        if id >= len(vocabulary.tokens):  # fine-tunes often add a padding token that has no embedding
            continue
        if token.get("special") or re.fullmatch(r"<[|｜].*[|｜]>", text):
            vocabulary.put(id, text, TokenType.CONTROL)
        else:
            vocabulary.put(id, text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED)


def _adds_bos(vocabulary: Vocabulary, tokenizer: dict[str, Any], settings: dict[str, Any]) -> bool:
    for step in _flatten(tokenizer.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            return "SpecialToken" in step["single"][0]
    return bool(settings.get("add_bos_token", not vocabulary.merges))


def _add_special_ids(
    writer: GGUFWriter,
    vocabulary: Vocabulary,
    settings: dict[str, Any],
    config: dict[str, Any],
    generation: dict[str, Any],
) -> None:
    def ids(role: str) -> list[int]:
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        found: list[Any] = [vocabulary.tokens.index(text)] if text in vocabulary.tokens else []
        for value in (config.get(f"{role}_token_id"), generation.get(f"{role}_token_id")):
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(id for id in found if type(id) is int and 0 <= id < len(vocabulary.tokens)))

    # A checkpoint lists every token that ends a reply. GGUF has three keys for them, and all three stop.
    keys = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    for role, names in keys.items():
        for name, id in zip(names, ids(role), strict=False):
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", id)
