"""A Llama or Mistral checkpoint as a GGUF file of the llama architecture."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.weights.convert.checkpoint import read_json, reading, unconvertible
from mobile_llm.weights.convert.conversion import Conversion, Weight, check_limits, positive, stored_type
from mobile_llm.weights.convert.vocabulary import add_tokenizer
from mobile_llm.weights.tensor import Tensor


class Llama(Conversion):
    def __init__(self, files: Mapping[str, Path], name: str, type: str) -> None:
        super().__init__("llama", name, type)
        with reading("config.json"):
            self._config = _checked(read_json(files, "config.json"))
            self._add_dimensions(self._config)
            self._rope_factors = self._add_rope()
            self._weights = list(_weights(self._config, Type[type]))
        with reading("generation_config.json"):
            self._add_sampling(read_json(files, "generation_config.json"))
        add_tokenizer(self._writer, files, self._config)

    def _add_dimensions(self, config: dict[str, Any]) -> None:
        super()._add_dimensions(config)
        writer = self._writer
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_layer_norm_rms_eps(positive(config.get("rms_norm_eps", 1e-6)))
        writer.add_vocab_size(config["vocab_size"])

    def _add_rope(self) -> NDArray[np.float32] | None:
        """What Llama 3 divides each frequency by, if it is one."""
        writer, config, size = self._writer, self._config, self._config["head_dim"]
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        base = positive(rope.get("rope_theta", config.get("rope_theta", 10000)))
        writer.add_rope_freq_base(base)
        writer.add_rope_dimension_count(size)
        match rope.get("rope_type", rope.get("type", "default")):
            case "default":
                return None
            case "linear":
                writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(positive(rope["factor"]))
                return None
            case "llama3":  # slow rotations are slowed by `factor`, fast ones are kept, and those between are blended
                low, high = positive(rope["low_freq_factor"]), positive(rope["high_freq_factor"])
                wavelengths = 2 * math.pi * base ** (np.arange(0, size, 2) / size)
                turns = positive(rope["original_max_position_embeddings"]) / wavelengths
                kept = np.interp(turns, [low, high], [0, 1])
                return (1 / ((1 - kept) / positive(rope["factor"]) + kept)).astype(np.float32)
            case other:
                raise unconvertible(f"it uses the RoPE scaling {other[:40]!r}")

    def _add_sampling(self, generation: dict[str, Any]) -> None:
        keys = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
        for source, key in keys.items():
            if generation.get(source) is not None:
                self._writer.add_float32(f"general.sampling.{key}", float(generation[source]))
        if generation.get("top_k") is not None:
            self._writer.add_int32("general.sampling.top_k", int(generation["top_k"]))

    def _pair(self, tensors: dict[str, Tensor]) -> list[tuple[Weight, Tensor]]:
        pairs = []
        if (factors := self._rope_factors) is not None:
            weight = Weight("rope_freqs.weight", "rope_scaling", factors.shape, Type.F32)
            pairs.append((weight, Tensor.from_array(weight.name, weight.type, weight.shape, factors)))
        pairs += self._take_weights(tensors)
        for name in tensors:  # a tied head, and old tables of frequencies, are copies of what we have
            if name != "lm_head.weight" and not name.endswith(".rotary_emb.inv_freq"):
                raise unconvertible(f"the tensor {name[:80]!r} is no part of a Llama")
        return pairs


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """With its defaults filled in."""
    config = {key: value for key, value in config.items() if value is not None}
    if config.get("model_type") not in ("llama", "mistral"):
        raise unconvertible(f"its model_type is {str(config.get('model_type'))[:40]!r}, not llama, mistral or bert")
    if config.get("hidden_act", "silu") != "silu":
        raise unconvertible("its hidden_act is not silu")
    for key in ("quantization_config", "attention_bias", "mlp_bias"):
        if config.get(key):
            raise unconvertible(f"its config.json sets {key}")
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.setdefault("max_position_embeddings", 2048)
    if config["model_type"] == "mistral" and "sliding_window" in config:  # llama has no window: stay within it
        config["max_position_embeddings"] = min(config["max_position_embeddings"], config["sliding_window"])
    check_limits(config)
    if config["head_dim"] % 2 or config["num_attention_heads"] % config["num_key_value_heads"]:
        raise ValueError("its heads do not divide evenly")
    return config


def _weights(config: dict[str, Any], type: Type) -> Iterator[Weight]:
    def weight(name: str, source: str, *shape: int, wanted: Type = type, rotated: bool = False) -> Weight:
        head = config["head_dim"] if rotated else 0
        return Weight(f"{name}.weight", f"{source}.weight", shape, stored_type(shape, wanted), head)

    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    tied = config.get("tie_word_embeddings", False)
    head_type = Type.Q8_0 if type == Type.Q4_0 else type  # four bits in the head cost the most accuracy
    yield weight("token_embd", "model.embed_tokens", vocabulary, width, wanted=head_type if tied else type)
    for index in range(config["num_hidden_layers"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        yield weight(f"{block}.attn_norm", f"{layer}.input_layernorm", width)
        yield weight(f"{block}.attn_q", f"{layer}.self_attn.q_proj", queries, width, rotated=True)
        yield weight(f"{block}.attn_k", f"{layer}.self_attn.k_proj", keys, width, rotated=True)
        yield weight(f"{block}.attn_v", f"{layer}.self_attn.v_proj", keys, width)
        yield weight(f"{block}.attn_output", f"{layer}.self_attn.o_proj", width, queries)
        yield weight(f"{block}.ffn_norm", f"{layer}.post_attention_layernorm", width)
        yield weight(f"{block}.ffn_gate", f"{layer}.mlp.gate_proj", hidden, width)
        yield weight(f"{block}.ffn_up", f"{layer}.mlp.up_proj", hidden, width)
        yield weight(f"{block}.ffn_down", f"{layer}.mlp.down_proj", width, hidden)
    yield weight("output_norm", "model.norm", width)
    if not tied:
        yield weight("output", "lm_head", vocabulary, width, wanted=head_type)
