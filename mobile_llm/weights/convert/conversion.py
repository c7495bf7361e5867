"""What the conversions of all architectures share: the weights are written a few rows at a time."""

import contextlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.convert.checkpoint import read_safetensors, reading, unconvertible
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
    rotated_head: int = 0  # the rows of each head, if RoPE turns them

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


class Conversion(ABC):
    """Made from the small files alone, so that most refusals come before the weights are needed."""

    _weights: list[Weight]

    def __init__(self, architecture: str, name: str, type: str) -> None:
        self._writer = gguf.GGUFWriter(None, architecture)
        self._writer.add_type("model")
        self._writer.add_name(name.encode(errors="replace").decode())
        self._writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type}"])
        self._writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    @property
    def size(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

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

    def _add_dimensions(self, config: dict[str, Any]) -> None:
        writer = self._writer
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])

    @abstractmethod
    def _pair(self, tensors: dict[str, Tensor]) -> list[tuple[Weight, Tensor]]:
        """Each weight to write, and its values. Refuses a tensor of the checkpoint that would be lost."""

    def _take_weights(self, tensors: dict[str, Tensor]) -> list[tuple[Weight, Tensor]]:
        """They are removed from `tensors`."""
        pairs = []
        for weight in self._weights:
            if (tensor := tensors.pop(weight.source, None)) is None:
                raise unconvertible(f"it lacks the tensor {weight.source}")
            if tensor.shape != weight.shape:
                raise unconvertible(f"{weight.source} is {tensor.shape}, but config.json makes it {weight.shape}")
            pairs.append((weight, tensor))
        return pairs

    def _write_header(self, path: Path, weights: list[Weight]) -> None:
        for weight in weights:
            self._writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), weight.nbytes, weight.type)
        with contextlib.closing(self._writer), reading("The model's configuration"):
            self._writer.write_header_to_file(path)
            self._writer.write_kv_data_to_file()
            self._writer.write_ti_data_to_file()

    def _slices(self, weight: Weight, tensor: Tensor) -> Iterator[bytes]:
        head = weight.rotated_head or 1
        step = head * max(1, SLICE_WEIGHTS // (head * tensor.cols))
        for start in range(0, tensor.rows, step):
            rows = tensor.floats(start, start + step)
            if not np.abs(rows).max() <= 65504:
                raise MobileLLMError(f"{weight.source} holds NaN, or values beyond half precision. Check the weights.")
            if weight.rotated_head:  # transformers rotates a head's two halves together, GGUF its neighbouring rows
                rows = rows.reshape(-1, 2, head // 2, tensor.cols).swapaxes(1, 2)
            with np.errstate(over="ignore", invalid="ignore"):  # in blocks so near zero that their scale is zero
                data = gguf.quantize(rows.reshape(1, -1), weight.type)
            yield data.tobytes()


def stored_type(shape: tuple[int, ...], wanted: Type) -> Type:
    return Type.F32 if len(shape) == 1 else Type.F16 if shape[1] % 32 else wanted


def check_limits(config: dict[str, Any]) -> None:
    for key, most in LIMITS.items():
        if type(config[key]) is not int or not 0 < config[key] <= most:
            raise ValueError(f"{key} is not a whole number from 1 to {most}")


def positive(value: float) -> float:
    if not 0 < value < 1e30:
        raise ValueError(f"{value} stands where a positive number must")
    return float(value)
