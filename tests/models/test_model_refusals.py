"""A file that cannot be run rightly is refused, with its cause named."""

import random
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from support.one_sequence import open_numpy
from support.tiny_models import FIXTURES, write_model

from mobile_llm import models
from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.gguf_file import GGUFFile


def refusal(file):
    with pytest.raises(MobileLLMError) as caught:
        models.load(file)
    assert len(str(caught.value).splitlines()) <= 2
    return str(caught.value)


@pytest.mark.parametrize("name", ["bitnet", "gpt-oss", "", "__init__", "llama.build", "a\n\x1b[2J"])
def test_unknown_architecture(name):
    file = GGUFFile(FIXTURES / "llama.gguf")
    file.metadata = {"general.architecture": name}
    message = refusal(file)
    assert repr(name) in message
    assert "gemma4" in message


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.expert_count", 8, "mixture of experts"),
        ("llama.attention.clamp_kqv", 8.0, "llama.attention.clamp_kqv, which changes the arithmetic"),
        ("llama.attention.max_alibi_bias", 8.0, "changes the arithmetic"),
        ("llama.num_loops", 2, "changes the arithmetic"),
        ("llama.attention.rope_pattern", [True, False], "changes the arithmetic"),
        ("qwen3.final_logit_softcapping", 30.0, "changes the arithmetic"),
        ("llama.hidden_activation", "gelu", "the activation 'gelu'"),
        ("llama.attention.causal", False, "encoder"),
        ("llama.block_count", None, "llama.block_count"),
        ("llama.block_count", 0, "llama.block_count"),
        ("llama.block_count", 4_000_000_000, "llama.block_count"),
        ("llama.block_count", 3, "lacks the tensor blk.2."),
        ("llama.block_count", 1, "'blk.1."),
        ("llama.context_length", 0, "llama.context_length"),
        ("llama.embedding_length", 64, "token_embd.weight"),
        ("llama.embedding_length", "128", "llama.embedding_length"),
        ("llama.feed_forward_length", [160], "llama.feed_forward_length"),
        ("llama.feed_forward_length", [160.5, 160.5], "llama.feed_forward_length"),
        ("llama.attention.head_count", 0, "0 heads"),
        ("llama.attention.head_count", -4, "llama.attention.head_count"),
        ("llama.attention.head_count_kv", 3, "3 KV heads"),
        ("llama.attention.key_length", 1 << 30, "llama.attention.key_length"),
        ("llama.attention.value_length", 64, "llama.attention.value_length"),
        ("llama.attention.layer_norm_rms_epsilon", -1.0, "epsilon"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon"),
        ("llama.rope.dimension_count", 34, "llama.rope.dimension_count"),
        ("llama.rope.dimension_count", 31, "even"),
        ("llama.rope.freq_base", 0.0, "llama.rope.freq_base"),
        ("llama.rope.scaling.type", "dynamic", "'dynamic'"),
        ("qwen2.rope.scaling.type", "longrope", "rope_factors_short"),
        ("granite.logit_scale", 0.0, "granite.logit_scale"),
        ("gemma4.attention.shared_kv_layers", 3, "no earlier layer"),
        ("qwen35.ssm.group_count", 3, "qwen35.ssm.time_step_rank"),
        ("lfm2.shortconv.l_cache", 4, "shortconv.conv.weight"),
    ],
)
def test_bad_hyperparameter(tmp_path, key, value, cause):
    assert cause in refusal(GGUFFile(write_model(tmp_path / "m.gguf", key.split(".")[0], metadata={key: value})))


@pytest.mark.parametrize("key", ["version", "block_size"])
def test_rotated_weights(tmp_path, key):
    assert "Hadamard" in refusal(GGUFFile(write_model(tmp_path / "m.gguf", metadata={f"prism.hadamard.{key}": 1})))


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {"attention.clamp_kqv": 0.0, "num_loops": 1, "use_parallel_residual": False, "hidden_activation": "silu"}
    metadata = {f"llama.{key}": value for key, value in keys.items()}
    assert models.load(GGUFFile(write_model(tmp_path / "m.gguf", metadata=metadata))).architecture == "llama"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.1.attn_k.weight", None),
        ("blk.1.ffn_gate.weight", None),
        ("output_norm.weight", None),
        ("output.bias", np.ones(301)),
        ("blk.0.attn_q_norm.weight", np.ones(32)),
        ("blk.0.attn_q.scale", np.ones(1)),
        ("output.weight", np.ones((300, 128))),
        ("blk.0.attn_q.weight", np.ones((2, 64, 128))),
        ("blk.0.ffn_down.weight", np.ones((160, 128))),
        ("blk.0.attn_q.bias", np.ones(64)),
        ("blk.0.attn_norm.weight", np.full(128, np.inf)),
        ("rope_freqs.weight", np.zeros(16)),
    ],
)
def test_missing_unused_or_wrong_tensor(tmp_path, name, values):
    assert name in refusal(GGUFFile(write_model(tmp_path / "m.gguf", tensors={name: values})))


def test_unsupported_tensor_type():
    file = GGUFFile(FIXTURES / "llama.gguf")
    file.tensors["output.weight"] = replace(file.tensors["output.weight"], type=GGMLQuantizationType.I16)
    assert "output.weight in the type I16" in refusal(file)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_any_header_is_refused_or_runs(name):
    rng = random.Random(name)
    file = GGUFFile(FIXTURES / f"{name}.gguf")
    good = {key: file.metadata[key] for key in file.metadata if not key.startswith("tokenizer.")}
    keys = [key for key in good if key.startswith(f"{name}.")]
    values = [0, 1, 2, 3, 4, 64, -1, 2**31, 2**64 - 1, 0.0, 1e-40, 0.5, 1e38, True, "yarn", [], ["a"]]
    values += [np.array(array) for array in ([], [1], [0, 0], [1, 0, 1, 0], [0] * 5, [2**63] * 2, [np.nan] * 4)]
    for _ in range(150):
        file.metadata = good | {key: rng.choice(values) for key in rng.sample(keys, rng.choice([1, 1, 2]))}
        try:
            backend = open_numpy(models.load(file).graph, 8)
            backend.submit([1, 2], 1)
            assert backend.logits(0).shape == (301,)
        except MobileLLMError as error:
            assert str(file.path) in str(error) or "not finite" in str(error)
