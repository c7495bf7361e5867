"""A Llama or Mistral checkpoint as a GGUF file of the llama architecture, converted a few rows at a time."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.convert.checkpoint import read_json, read_safetensors, reading, unconvertible
from mobile_llm.weights.convert.vocabulary import add_tokenizer
from mobile_llm.weights.gguf_file import OpenFile
from mobile_llm.weights.tensor import Tensor

TYPES = ("Q4_0", "Q8_0", "F16")
SLICE_WEIGHTS = 1 << 17  # small enough that the quantiser's temporaries stay in the CPU's cache
# The most that each number of config.json may be.
LIMITS = {
    "vocab_size": 1 << 20,
    "num_hidden_layers": 1 << 10,
    "hidden_size": 1 << 16,
    "intermediate_size": 1 << 18,
    "num_attention_heads": 1 << 10,
    "num_key_value_heads": 1 << 10,
    "head_dim": 1 << 12,
    "max_position_embeddings": 1 << 30,
}


@dataclass(frozen=True)
class Weight:
    name: str
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]
    type: Type
    rotated: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


class Conversion:
    """Made from the small files alone, so that most refusals come before the weights are needed."""

    def __init__(self, files: Mapping[str, Path], name: str, type: str) -> None:
        self._writer = gguf.GGUFWriter(None, "llama")
        self._writer.add_type("model")
        self._writer.add_name(name.encode(errors="replace").decode())
        self._writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type}"])
        self._writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        with reading("config.json"):
            self._config = _checked(read_json(files, "config.json"))
            self._add_dimensions()
            self._rope_factors = self._add_rope()
            self._weights = list(_weights(self._config, Type[type]))
        with reading("generation_config.json"):
            self._add_sampling(read_json(files, "generation_config.json"))
        add_tokenizer(self._writer, files, self._config)
        self.size = sum(weight.nbytes for weight in self._weights)

    def write(self, shards: list[Path], path: Path, report: Callable[[int, int], None]) -> None:
        with contextlib.ExitStack() as stack:
            tensors: dict[str, Tensor] = {}
            for shard in shards:
                tensors |= read_safetensors(stack.enter_context(contextlib.closing(OpenFile(shard))))
            pairs = self._pair(tensors)
            self._write_header(path, [weight for weight, _ in pairs])
            done, total = 0, sum(weight.nbytes for weight, _ in pairs)
            with path.open("ab") as output:
                for weight, tensor in pairs:
                    self._writer.write_padding(output, output.tell())
                    for data in self._slices(weight, tensor):
                        done += output.write(data)
                        report(done, total)
                self._writer.write_padding(output, output.tell())
                output.flush()
                os.fsync(output.fileno())

    def _add_dimensions(self) -> None:
        writer, config = self._writer, self._config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_layer_norm_rms_eps(_positive(config.get("rms_norm_eps", 1e-6)))
        writer.add_vocab_size(config["vocab_size"])

    def _add_rope(self) -> NDArray[np.float32] | None:
        """What Llama 3 divides each frequency by, if it is one."""
        writer, config, size = self._writer, self._config, self._config["head_dim"]
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        base = _positive(rope.get("rope_theta", config.get("rope_theta", 10000)))
        writer.add_rope_freq_base(base)
        writer.add_rope_dimension_count(size)
        match rope.get("rope_type", rope.get("type", "default")):
            case "default":
                return None
            case "linear":
                writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(_positive(rope["factor"]))
                return None
            case "llama3":  # slow rotations are slowed by `factor`, fast ones are kept, and those between are blended
                low, high = _positive(rope["low_freq_factor"]), _positive(rope["high_freq_factor"])
                wavelengths = 2 * math.pi * base ** (np.arange(0, size, 2) / size)
                turns = _positive(rope["original_max_position_embeddings"]) / wavelengths
                kept = np.interp(turns, [low, high], [0, 1])
                return (1 / ((1 - kept) / _positive(rope["factor"]) + kept)).astype(np.float32)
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
        for weight in self._weights:
            if (tensor := tensors.pop(weight.source, None)) is None:
                raise unconvertible(f"it lacks the tensor {weight.source}")
            if tensor.shape != weight.shape:
                raise unconvertible(f"{weight.source} is {tensor.shape}, but config.json makes it {weight.shape}")
            pairs.append((weight, tensor))
        for name in tensors:  # a tied head, and old tables of frequencies, are copies of what we have
            if name != "lm_head.weight" and not name.endswith(".rotary_emb.inv_freq"):
                raise unconvertible(f"the tensor {name[:80]!r} is no part of a Llama")
        return pairs

    def _write_header(self, path: Path, weights: list[Weight]) -> None:
        for weight in weights:
            self._writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), weight.nbytes, weight.type)
        with contextlib.closing(self._writer), reading("The model's configuration"):
            self._writer.write_header_to_file(path)
            self._writer.write_kv_data_to_file()
            self._writer.write_ti_data_to_file()

    def _slices(self, weight: Weight, tensor: Tensor) -> Iterator[bytes]:
        head = self._config["head_dim"]
        step = head * max(1, SLICE_WEIGHTS // (head * tensor.cols))
        for start in range(0, tensor.rows, step):
            rows = tensor.floats(start, start + step)
            if not np.abs(rows).max() <= 65504:
                raise MobileLLMError(f"{weight.source} holds NaN, or values beyond half precision. Check the weights.")
            if weight.rotated:  # transformers rotates a head's two halves together, GGUF its neighbouring rows
                rows = rows.reshape(-1, 2, head // 2, tensor.cols).swapaxes(1, 2)
            with np.errstate(over="ignore", invalid="ignore"):  # in blocks so near zero that their scale is zero
                data = gguf.quantize(rows.reshape(1, -1), weight.type)
            yield data.tobytes()


def _positive(value: float) -> float:
    if not 0 < value < 1e30:
        raise ValueError(f"{value} stands where a positive number must")
    return float(value)


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """With its defaults filled in."""
    config = {key: value for key, value in config.items() if value is not None}
    if config.get("model_type") not in ("llama", "mistral"):
        raise unconvertible(f"its model_type is {str(config.get('model_type'))[:40]!r}, not llama or mistral")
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
    for key, most in LIMITS.items():
        if type(config[key]) is not int or not 0 < config[key] <= most:
            raise ValueError(f"{key} is not a whole number from 1 to {most}")
    if config["head_dim"] % 2 or config["num_attention_heads"] % config["num_key_value_heads"]:
        raise ValueError("its heads do not divide evenly")
    return config


def _weights(config: dict[str, Any], type: Type) -> Iterator[Weight]:
    def weight(name: str, source: str, *shape: int, wanted: Type = type, rotated: bool = False) -> Weight:
        chosen = Type.F32 if len(shape) == 1 else Type.F16 if shape[1] % 32 else wanted
        return Weight(f"{name}.weight", f"{source}.weight", shape, chosen, rotated)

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
