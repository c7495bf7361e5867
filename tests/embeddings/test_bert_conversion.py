"""BERT checkpoints through `pull`, against llama.cpp's conversion of the same weights."""

import gguf
import numpy as np
import pytest
from support.checkpoints import checkpoint, safetensors, save
from support.embedders import WORD_PIECES, expected_vectors
from support.tiny_models import fixture_tensors

from mobile_llm import Embedder, MobileLLMError

CONFIG = {"model_type": "bert", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 96}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}


def old_weights():
    """The fixture under BERT's first names, which the gguf package knows, with a pretraining head."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2).mapping
    own = ("embeddings.word_", "embeddings.position_", "embeddings.token_type", "embeddings.LayerNorm")
    parts = (".attention.self.", ".attention.output.", ".intermediate.dense", ".output.dense", ".output.LayerNorm")
    source = {}
    for name, (_, target) in names.items():
        if name.startswith(own) or (name.startswith("encoder.layer.") and any(part in name for part in parts)):
            source.setdefault(target, name)
    tensors = {"cls.predictions.bias": np.zeros(3, np.float32)}
    for name, values in fixture_tensors("embedders/bert").items():
        stem, _, kind = name.rpartition(".")
        kind = {"weight": "gamma", "bias": "beta"}[kind] if "norm" in stem else kind
        tensors[f"bert.{source[stem]}.{kind}"] = values
    return tensors


def folder(tmp_path, changes):
    files = {"config.json": CONFIG, "tokenizer.json": None, "tokenizer_config.json": {"do_lower_case": False}}
    files |= {"vocab.txt": "\r\n".join(WORD_PIECES).encode(), "model.safetensors": safetensors(old_weights(), "F32")}
    files |= {"1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}
    (tmp_path / "bert/1_Pooling").mkdir(parents=True)
    return f"{save(tmp_path / 'bert', checkpoint(files | changes))}:F16"


def test_weights_pooling_case_and_prompts_are_kept(tmp_path):
    texts, expected = expected_vectors("bert")
    prompts = {"config_sentence_transformers.json": {"prompts": {"query": "q: "}}}
    with Embedder(folder(tmp_path, prompts), device="numpy") as embedder:
        assert np.linalg.norm(embedder.embed(texts) - expected, axis=1).max() < 1e-3
        (ids,) = embedder.tokenize(["cating The"], kind="query")
    assert [WORD_PIECES[token] for token in ids] == ["[CLS]", "q", ":", "cat", "##ing", "[UNK]", "[SEP]"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config.json": CONFIG | {"hidden_act": "relu"}}, "hidden_act"),
        ({"config.json": CONFIG | {"architectures": ["BertForSequenceClassification"]}}, "reranker"),
        ({"config.json": CONFIG | {"num_hidden_layers": 1}}, "no part of a BERT"),
        ({"config.json": CONFIG | {"num_attention_heads": 0}}, "damaged"),
        ({"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "pooling"),
        ({"modules.json": [{"type": "models.Dense", "path": "2_Dense"}]}, "2_Dense"),
        ({"tokenizer.json": {"model": {"type": "Unigram"}}}, "WordPiece"),
    ],
)
def test_what_would_change_the_vectors_is_refused(tmp_path, changes, cause):
    with pytest.raises(MobileLLMError, match=cause):
        Embedder(folder(tmp_path, changes), device="numpy")
