import json
import math
import os
import shutil
import struct

import numpy as np
import pytest
from support.checkpoints import BYTE_LEVEL, LLAMA3_ROPE, checkpoint, safetensors, save, tokenizer, weights
from support.tiny_models import reference_logits, relative_error

from mobile_llm import MobileLLMError, Tokenizer
from mobile_llm.weights import store
from mobile_llm.weights.convert import conversion
from mobile_llm.weights.gguf_file import GGUFFile


@pytest.fixture
def convert(tmp_path):
    def convert(files, type="F16"):
        shutil.rmtree(tmp_path / "tiny", ignore_errors=True)
        return GGUFFile(store.resolve(f"{save(tmp_path / 'tiny', files)}:{type}"))

    return convert


def transformers_logits(tensors, ids, frequencies):
    """The checkpoint's own arithmetic, in which RoPE pairs each head's first half with its second."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotate(x):
        angles = np.tile(np.outer(np.arange(len(ids)), frequencies), 2)
        return x * np.cos(angles) + np.concatenate([-x[..., 16:], x[..., :16]], -1) * np.sin(angles)

    x = tensors["model.embed_tokens.weight"][ids].astype(np.float64)
    for layer in ("model.layers.0", "model.layers.1"):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(normed, f"{layer}.self_attn.{n}_proj").reshape(len(ids), -1, 32).swapaxes(0, 1) for n in "qkv"
        )
        scores = np.tril(np.exp(rotate(q) @ rotate(k).repeat(2, 0).swapaxes(1, 2) / math.sqrt(32)))
        mixed = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(len(ids), -1), f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}_proj") for n in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def llama3_frequency(frequency):
    wavelength = 2 * math.pi / frequency
    if not 16 <= wavelength <= 64:
        return frequency if wavelength < 16 else frequency / 8
    smooth = (64 / wavelength - 1) / 3
    return (1 - smooth) * frequency / 8 + smooth * frequency


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, lambda frequency: frequency),
        ({"rope_scaling": LLAMA3_ROPE}, llama3_frequency),
        ({"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 1000}}, llama3_frequency),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, lambda frequency: frequency / 4),
    ],
)
def test_the_converted_model_computes_the_same_logits(convert, monkeypatch, config, scale):
    monkeypatch.setattr(conversion, "SLICE_WEIGHTS", 1)
    ids = list(range(3, 250, 7))
    expected = transformers_logits(weights(), ids, [scale(1000 ** (-index / 16)) for index in range(16)])
    assert relative_error(reference_logits(convert(checkpoint(**config)).path, ids), expected) < 1e-3


@pytest.mark.parametrize(("type", "head", "error"), [("F16", "F16", 0), ("Q8_0", "Q8_0", 0.01), ("Q4_0", "Q8_0", 0.1)])
@pytest.mark.parametrize("tied", [False, True])
def test_types(convert, type, head, error, tied):
    tensors = convert(checkpoint(tie_word_embeddings=tied), type).tensors
    assert ("output.weight" in tensors) != tied
    assert tensors["token_embd.weight" if tied else "output.weight"].type.name == head
    assert (tensors["blk.1.ffn_down.weight"].type.name, tensors["output_norm.weight"].type.name) == (type, "F32")
    expected = weights()["model.layers.1.mlp.down_proj.weight"]
    assert np.linalg.norm(tensors["blk.1.ffn_down.weight"].floats() - expected) <= error * np.linalg.norm(expected)


def test_shards_other_dtypes_and_a_bom_give_the_same_file(convert):
    expected = convert(checkpoint()).path.read_bytes()
    tensors = list(weights().items())
    shards = {"a.safetensors": dict(tensors[::2]), "b.safetensors": dict(tensors[1::2])}
    index = {"weight_map": {name: shard for shard, held in shards.items() for name in held}}
    changes = {shard: safetensors(shards[shard], dtype) for shard, dtype in zip(shards, ("F32", "F16"), strict=True)}
    files = checkpoint(changes | {"model.safetensors": None, "model.safetensors.index.json": index})
    files = {name: b"\xef\xbb\xbf" + data + b"\r\n" if name.endswith(".json") else data for name, data in files.items()}
    assert convert(files).path.read_bytes() == expected


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path):
    folder = save(tmp_path / "tiny", checkpoint())
    first = GGUFFile(store.resolve(folder))
    assert GGUFFile(store.resolve(folder)).identity == first.identity
    save(folder, {"model.safetensors": safetensors(weights(seed=1))})
    os.utime(folder / "model.safetensors", ns=(1, 1))
    second = GGUFFile(store.resolve(folder))
    assert not np.array_equal(*(file.tensors["output.weight"].floats() for file in (first, second)))
    save(folder, {"config.json": b"{"})
    with pytest.raises(MobileLLMError, match=r"config\.json is damaged"):
        store.resolve(folder)
    (folder / "model.safetensors").unlink()
    assert store.resolve(folder) == second.path
    shutil.rmtree(folder)
    assert [store.resolve(model.name) for model in store.stored()] == [second.path]


def test_byte_level_vocabulary_and_settings(convert):
    generation = {"eos_token_id": [7, 259, 9], "temperature": 0.5, "top_k": 20}
    file = convert(checkpoint({"generation_config.json": generation, "chat_template.jinja": b"newer"}))
    assert file.get("tokenizer.ggml.tokens", list)[258:262] == ["Ġthe", "<end>", "<think>", "[PAD261]"]
    assert file.get("tokenizer.ggml.token_type", np.ndarray)[258:262].tolist() == [1, 3, 4, 5]
    assert [file.get(f"tokenizer.ggml.{name}_token_id", int) for name in ("eos", "eot", "eom")] == [259, 7, 9]
    assert (file.get("tokenizer.ggml.pre", str), file.get("tokenizer.ggml.add_bos_token", bool)) == ("gpt-2", False)
    assert (file.get("general.sampling.temp", float), file.get("general.sampling.top_k", int)) == (0.5, 20)
    assert file.get("tokenizer.chat_template", str) == "newer"
    assert Tokenizer(file).encode("he the") == [256, 258]


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


LLAMA3_SPLIT = split_by(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(("ignore_merges", "pre"), [(True, "llama-bpe"), (False, "smaug-bpe")])
def test_llama_3_is_told_by_its_pattern(convert, ignore_merges, pre):
    template = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<end>"}}, {"Sequence": {"id": "A"}}]}
    saved = tokenizer(pre_tokenizer=LLAMA3_SPLIT, post_processor={"type": "Sequence", "processors": [template]})
    saved["model"]["ignore_merges"] = ignore_merges
    file = convert(checkpoint({"tokenizer.json": saved, "tokenizer.model": b"IQ== 0\n"}, bos_token_id=259))
    assert (file.get("tokenizer.ggml.pre", str), file.get("tokenizer.ggml.add_bos_token", bool)) == (pre, True)
    assert Tokenizer(file).encode("he the") == [256, 258]


PIECES = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((f"<0x{byte:02X}>", 6) for byte in range(256))]
PIECES += [(text, 1) for text in ("bc", "ab", "▁a", "▁", "a", "b", "c")]


def sentencepiece(algorithm=2, normaliser=b""):
    def message(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    pieces = (
        message(1, message(1, text.encode()) + b"\x15" + struct.pack("<f", -id) + bytes([0x18, type]) * (type != 1))
        for id, (text, type) in enumerate(PIECES)
    )
    return b"".join(pieces) + message(2, bytes([0x18, algorithm])) + message(3, normaliser)


def sentencepiece_as_json():
    vocab = {text: id for id, (text, _) in enumerate(PIECES)}
    return tokenizer(
        added_tokens=[{"id": id, "content": PIECES[id][0], "special": True} for id in range(3)],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        model={"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["b c", "a b", "▁ a"]},
    )


@pytest.mark.parametrize(
    "files", [{"tokenizer.json": None, "tokenizer.model": sentencepiece()}, {"tokenizer.json": sentencepiece_as_json()}]
)
def test_sentencepiece(convert, files):
    file = convert(checkpoint(files, bos_token_id=1, eos_token_id=2))
    assert (file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.add_bos_token", bool)) == ("llama", True)
    assert [PIECES[id][0] for id in Tokenizer(file).encode("abc é")] == ["▁a", "bc", "▁", "<0xC3>", "<0xA9>"]


def test_a_mistral_stays_within_its_window(convert):
    assert convert(checkpoint(model_type="mistral", sliding_window=64)).get("llama.context_length", int) == 64


def with_tensors(**changes):
    tensors = weights() | {name.replace("__", "."): value for name, value in changes.items()}
    return {"model.safetensors": safetensors({name: value for name, value in tensors.items() if value is not None})}


def with_header(entry):
    header = json.dumps({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    return {"model.safetensors": struct.pack("<Q", len(header)) + header + bytes(8)}


def sentencepiece_only(data):
    return {"tokenizer.json": None, "tokenizer.model": data}


ONES = np.ones(64, np.float32)
REFUSALS = [
    (checkpoint(model_type="qwen2"), "model_type is 'qwen2'"),
    (checkpoint(hidden_act="gelu"), "hidden_act"),
    (checkpoint(quantization_config={"bits": 4}), "quantization_config"),
    (checkpoint(attention_bias=True), "attention_bias"),
    (checkpoint(rope_scaling={"rope_type": "dynamic"}), "RoPE scaling 'dynamic'"),
    (checkpoint(rope_theta=-1), "positive number"),
    (checkpoint(hidden_size=None), "lacks 'hidden_size'"),
    (checkpoint(vocab_size=10**12), "vocab_size is not a whole number"),
    (checkpoint(vocab_size=100), "has token 100, but its vocab_size is 100"),
    (checkpoint(num_attention_heads=0), "config.json is damaged"),
    (checkpoint(intermediate_size=64), r"gate_proj.weight is \(96, 64\), but config.json makes it \(64, 64\)"),
    (checkpoint({"config.json": [1]}), "config.json is damaged"),
    (checkpoint({"tokenizer.json": None}), "neither tokenizer.json nor tokenizer.model"),
    (checkpoint({"tokenizer.json": b"[" * 100_000}), "tokenizer.json is damaged"),
    (checkpoint({"tokenizer.json": tokenizer(pre_tokenizer=split_by(r"\w+"))}), "pre-tokenizer is not a known one"),
    (checkpoint({"tokenizer.json": tokenizer(normalizer={"type": "Lowercase"})}), "known one .'Lowercase"),
    (checkpoint({"tokenizer.json": tokenizer(model={"type": "Unigram"})}), "not a plain BPE"),
    (checkpoint({"tokenizer_config.json": {"chat_template": "\ud800"}}), "configuration is damaged"),
    (checkpoint(sentencepiece_only(sentencepiece(algorithm=1))), "not a BPE"),
    (checkpoint(sentencepiece_only(sentencepiece(normaliser=b"\x12\x01x"))), "normalises text"),
    (checkpoint(sentencepiece_only(sentencepiece()[:999])), "tokenizer.model is damaged"),
    (checkpoint(with_tensors(lm_head__weight=None)), "lacks the tensor lm_head.weight"),
    (checkpoint(with_tensors(score__weight=ONES)), "'score.weight' is no part of a Llama"),
    (checkpoint(with_tensors(model__norm__weight=ONES * np.nan)), "model.norm.weight holds NaN"),
    (checkpoint(with_header({"dtype": "F8_E4M3"})), "is 'F8_E4M3'"),
    (checkpoint(with_header({"data_offsets": [-8, 0]})), "impossible shape or offset"),
    (checkpoint(with_header({"shape": [3]})), "not the size of its shape"),
    (checkpoint({"model.safetensors": safetensors(weights())[:-1]}), "truncated"),
    (checkpoint({"model.safetensors": b"\xff" * 100}), "whole safetensors header"),
    (checkpoint({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}), "git lfs pull"),
    (
        checkpoint({"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"t": "../outside"}}}),
        "shard '../outside' is missing",
    ),
]


@pytest.mark.parametrize(("files", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals_store_nothing(convert, files, message):
    with pytest.raises(MobileLLMError, match=message):
        convert(files)
    assert store.stored() == store.unfinished() == []
