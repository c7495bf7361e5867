"""Every architecture gives transformers' logits, however its file is laid out."""

import numpy as np
import pytest
from support.tiny_models import (
    FIXTURE_NAMES,
    FIXTURES,
    fixture_logits,
    fixture_tensors,
    reference_logits,
    relative_error,
    write_model,
)

from mobile_llm import models
from mobile_llm.compiler import ops
from mobile_llm.weights.gguf_file import GGUFFile

EXACT = 2e-5
ROUGH = {"spark2_5": 1e-3}  # llama.cpp, whose logits it has, looks GELU up in half precision


def error(path, architecture, **options):
    tokens, expected = fixture_logits(architecture)
    return relative_error(reference_logits(path, tokens, **options), expected)


def graph_of(path, context=None):
    return models.load(GGUFFile(path), context).graph


def attentions(graph):
    return [op for op in graph.ops if isinstance(op, ops.Attention)]


def test_each_architecture_has_a_fixture():
    assert set(models.ARCHITECTURES) == {name.partition("-")[0] for name in FIXTURE_NAMES}


@pytest.mark.parametrize("name", FIXTURE_NAMES)
@pytest.mark.parametrize(("kv", "limit"), [("f32", EXACT), ("f16", 1e-3)])
def test_fixture(name, kv, limit):
    assert error(FIXTURES / f"{name}.gguf", name, kv=kv) < max(limit, ROUGH.get(name, 0))


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_caches_are_written_once_before_they_are_read_and_ropes_are_shared(name):
    written = set()
    layers = attentions(graph_of(FIXTURES / f"{name}.gguf"))
    for op in layers:
        assert (op.cache in written) == (op.k is None)
        written.add(op.cache)
    ropes = {op.rope for op in layers if op.rope}
    assert len(ropes) == len({rope.frequencies.tobytes() for rope in ropes})


def test_a_tied_head_is_the_embedding_itself_and_other_tables_are_only_looked_up():
    graph = graph_of(FIXTURES / "gemma4.gguf")
    tables = {op.table.name: op.table for op in graph.ops if isinstance(op, ops.Embed)}
    assert tables.keys() == {"token_embd.weight", "per_layer_token_embd.weight"}
    assert graph.head.weight is tables["token_embd.weight"]


def test_stacked_qkv_with_separate_biases(tmp_path):
    old, changes = fixture_tensors("qwen2"), {}
    for layer in range(2):
        names = [f"blk.{layer}.attn_{part}.weight" for part in "qkv"]
        changes |= dict.fromkeys(names) | {
            f"blk.{layer}.attn_qkv.weight": np.concatenate([old[name] for name in names])
        }
    assert error(write_model(tmp_path / "m.gguf", "qwen2", tensors=changes), "qwen2") < EXACT


def test_only_a_feed_forward_bias_of_zero_leaves_the_logits_alone(tmp_path):
    for value, same in ((0.0, True), (1.0, False)):
        changes = {"blk.0.ffn_up.bias": np.full(160, value), "blk.1.ffn_gate.bias": np.zeros(160)}
        assert (error(write_model(tmp_path / "m.gguf", tensors=changes), "llama") < EXACT) == same


def test_qwen35_with_separate_weights_and_only_an_interval(tmp_path):
    old, changes = fixture_tensors("qwen35"), {}
    for layer in range(3):
        for fused, parts, cut in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 256),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 4),
        ):
            halves = np.split(old[f"blk.{layer}.{fused}.weight"], [cut])
            changes |= {f"blk.{layer}.{part}.weight": half for part, half in zip(parts, halves, strict=True)}
            changes[f"blk.{layer}.{fused}.weight"] = None
    metadata = {"qwen35.attention.recurrent_layers": None}
    assert error(write_model(tmp_path / "m.gguf", "qwen35", metadata=metadata, tensors=changes), "qwen35") < EXACT


def test_qwen35_leaves_out_its_multi_token_prediction_layer(tmp_path):
    metadata = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, True, True, False, False],
    }
    extra = {"blk.4.nextn.eh_proj.weight": np.ones((128, 256)), "blk.4.attn_norm.weight": np.ones(128)}
    assert error(write_model(tmp_path / "m.gguf", "qwen35", metadata=metadata, tensors=extra), "qwen35") < EXACT


def test_gemma4_may_carry_keys_and_values_for_layers_that_share_a_cache(tmp_path):
    extra = {f"blk.3.attn_{part}.weight": np.ones((64, 128)) for part in "kv"} | {
        "blk.3.attn_k_norm.weight": np.ones(32)
    }
    assert error(write_model(tmp_path / "m.gguf", "gemma4", tensors=extra), "gemma4") < EXACT


def test_smollm3_without_a_pattern(tmp_path):
    path = write_model(tmp_path / "m.gguf", "smollm3", metadata={"smollm3.attention.rope_pattern": None})
    assert error(path, "smollm3") < EXACT


def test_granite_without_positions(tmp_path):
    path = write_model(tmp_path / "m.gguf", "granite", metadata={"granite.rope.scaling.finetuned": False})
    assert [op.rope for op in attentions(graph_of(path))] == [None, None]


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({}, [16] * 5 + [None]),
        ({"sliding_window_pattern": 3}, [16, 16, None] * 2),
        ({"sliding_window_pattern": [False, True] * 3}, [None, 16] * 3),
        ({"sliding_window": None}, [None] * 6),
        ({"sliding_window": 512}, [None] * 6),
    ],
)
def test_window_patterns(tmp_path, changes, windows):
    metadata = {f"gemma3.attention.{key}": value for key, value in changes.items()}
    graph = graph_of(write_model(tmp_path / "m.gguf", "gemma3", metadata=metadata))
    assert [op.cache.window for op in attentions(graph)] == windows


@pytest.mark.parametrize(("context", "kind"), [(None, "short"), (256, "short"), (257, "long")])
def test_longrope_follows_the_context(context, kind):
    model = models.load(GGUFFile(FIXTURES / "phi3.gguf"), context)
    expected = 10000.0 ** (-np.arange(12) / 12) / fixture_tensors("phi3")[f"rope_factors_{kind}.weight"]
    np.testing.assert_allclose(attentions(model.graph)[0].rope.frequencies, expected, rtol=1e-6)
    assert (model.short_context, model.trained_context) == (256, 512)
