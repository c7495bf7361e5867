"""Models with random weights in the shapes of real ones, for measuring speed without a download."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.gguf_header import Metadata
from mobile_llm.weights.quants import random_rows
from mobile_llm.weights.quants.types import FLOATS, QUANTS
from mobile_llm.weights.tensor import Tensor


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool
    context: int
    rope_base: float
    experts: int = 0  # with any it is a Qwen3 mixture, and otherwise a Llama
    used: int = 0
    own_head_size: int = 0

    @property
    def head_size(self) -> int:
        return self.own_head_size or self.width // self.heads


SHAPES = {
    "360M": Shape(32, 960, 2560, 15, 5, 49152, True, 8192, 100000.0),  # SmolLM2
    "1B": Shape(16, 2048, 8192, 32, 8, 128256, True, 131072, 500000.0),  # Llama 3.2
    "3B": Shape(28, 3072, 8192, 24, 8, 128256, True, 131072, 500000.0),  # Llama 3.2
    "7B": Shape(32, 4096, 11008, 32, 32, 32000, False, 4096, 10000.0),  # Llama 2
    "8B": Shape(32, 4096, 14336, 32, 8, 128256, False, 131072, 500000.0),  # Llama 3.1
    "30B-A3B": Shape(48, 2048, 768, 32, 4, 151936, False, 40960, 1000000.0, 128, 8, 128),  # Qwen3
}
NAMED = {type.name: type for type in (*FLOATS, *QUANTS)}
TYPES = (*NAMED, "Q4_K_M")
# What llama-quantize uses for a row that is not a whole number of blocks; Q4_0 for the types not here.
NARROW = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0, Type.IQ4_XS: Type.IQ4_NL}
QUIET_ATTENTION = (
    0.01  # in a mixture; at full size it would make all tokens alike, and they would choose the same experts
)
GROUP_WEIGHTS = 1 << 18  # drawn from one seed, so that any row can be made alone
WRITTEN_BYTES = 1 << 24  # at a time
FIRST_TOKENS = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
FIRST_TOKENS |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)} | {"▁": gguf.TokenType.NORMAL}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


class RandomFile(GGUFFile):
    """Stands in for a file. Weights are made when they are read, the same each time."""

    def __init__(
        self, shape: str, type: str = "Q4_0", *, layers: int | None = None, vocabulary: int | None = None
    ) -> None:
        shape, type = shape.upper(), type.upper()
        if shape not in SHAPES:
            raise MobileLLMError(f"There is no shape {shape!r}. Choose from {', '.join(SHAPES)}.")
        if type not in TYPES:
            raise MobileLLMError(f"Random weights cannot have the type {type!r}. Choose from {', '.join(TYPES)}.")
        if (layers is not None and layers < 1) or (vocabulary is not None and vocabulary < len(FIRST_TOKENS)):
            raise MobileLLMError(f"That model is too small. Give at least 1 layer and {len(FIRST_TOKENS)} tokens.")
        full = SHAPES[shape]
        sizes = replace(full, layers=layers or full.layers, vocabulary=vocabulary or full.vocabulary)
        self.path = Path(f"random-{shape}-{type}")
        self.identity = f"{self.path}-{sizes.layers}-{sizes.vocabulary}"
        self.metadata = Metadata(_metadata(str(self.path), sizes))
        self.tensors = {tensor.name: tensor for tensor in _tensors(sizes, type)}

    def close(self) -> None:
        """Nothing is open."""

    def write(self, path: Path) -> None:
        """Save it as a GGUF file, which llama.cpp loads too."""
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"])
        adders: dict[type, Any] = {
            bool: writer.add_bool,
            str: writer.add_string,
            int: writer.add_uint32,
            float: writer.add_float32,
        }
        for key, value in self.metadata.items():
            if key != "general.architecture":
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                adders.get(type(plain), writer.add_array)(key, plain)
        for name, tensor in self.tensors.items():
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with path.open("ab") as file:
            writer.write_padding(file, file.tell())
            for tensor in self.tensors.values():
                step = WRITTEN_BYTES // tensor.row_bytes
                for start in range(0, tensor.rows, step):
                    file.write(tensor.read(start, start + step).data)
                writer.write_padding(file, tensor.nbytes)


def _metadata(name: str, shape: Shape) -> Any:
    words = shape.vocabulary - len(FIRST_TOKENS)
    architecture = "qwen3moe" if shape.experts else "llama"
    keys = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": shape.rope_base,
    }
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": shape.used}
        keys |= {"expert_feed_forward_length": shape.hidden}
        keys |= dict.fromkeys(["attention.key_length", "attention.value_length"], shape.head_size)
    return {
        "general.architecture": architecture,
        "general.name": name,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*FIRST_TOKENS, *(f"▁w{index}" for index in range(words))],
        "tokenizer.ggml.token_type": np.array([*FIRST_TOKENS.values(), *[gguf.TokenType.NORMAL] * words], np.int32),
        "tokenizer.ggml.scores": np.zeros(shape.vocabulary, np.float32),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def _tensors(shape: Shape, kind: str) -> list[Tensor]:
    width, hidden, kv = shape.width, shape.hidden, shape.head_size * shape.kv_heads
    queries, stacked, suffix = (
        shape.head_size * shape.heads,
        [shape.experts] * bool(shape.experts),
        "_exps" * bool(shape.experts),
    )
    usual, finer = (Type.Q4_K, Type.Q6_K) if kind == "Q4_K_M" else (NAMED[kind], NAMED[kind])

    def norm(name: str, size: int = width, value: float = 1.0) -> Tensor:
        return Tensor.from_array(f"{name}.weight", Type.F32, (size,), np.full(size, value, np.float32))

    tensors = [_random("token_embd", finer if shape.tied else usual, shape.vocabulary, width), norm("output_norm")]
    if not shape.tied:
        tensors.append(_random("output", finer, shape.vocabulary, width))
    eighth = shape.layers // 8
    for index in range(shape.layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between them.
        inner = eighth <= index < 7 * shape.layers // 8
        sensitive = usual if inner and (index - eighth) % 3 != 2 else finer
        tensors += [
            norm(f"blk.{index}.attn_norm", value=QUIET_ATTENTION if shape.experts else 1.0),
            _random(f"blk.{index}.attn_q", usual, queries, width),
            _random(f"blk.{index}.attn_k", usual, kv, width),
            _random(f"blk.{index}.attn_v", sensitive, kv, width),
            _random(f"blk.{index}.attn_output", usual, width, queries),
            norm(f"blk.{index}.ffn_norm"),
            _random(f"blk.{index}.ffn_gate{suffix}", usual, *stacked, hidden, width),
            _random(f"blk.{index}.ffn_up{suffix}", usual, *stacked, hidden, width),
            _random(f"blk.{index}.ffn_down{suffix}", sensitive, *stacked, width, hidden),
        ]
        if shape.experts:
            tensors += [norm(f"blk.{index}.attn_{part}_norm", shape.head_size) for part in "qk"]
            tensors.append(_random(f"blk.{index}.ffn_gate_inp", Type.F32, shape.experts, width))
    return tensors


def _random(name: str, type: Type, *shape: int) -> Tensor:
    cols = shape[-1]
    if cols % gguf.GGML_QUANT_SIZES[type][0]:
        type = NARROW.get(type, Type.Q4_0)
    seed, group_rows = zlib.crc32(name.encode()), GROUP_WEIGHTS // cols

    def read(start: int, count: int) -> NDArray[np.uint8]:
        size = group_rows * tensor.row_bytes
        groups = range(start // size, math.ceil((start + count) / size))
        made = [random_rows(type, group_rows, cols, np.random.default_rng([seed, group])) for group in groups]
        return np.concatenate(made).reshape(-1)[start % size :][:count]

    tensor = Tensor(f"{name}.weight", type, shape, read)
    return tensor
