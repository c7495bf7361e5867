"""The files of a Hugging Face checkpoint: JSON descriptions, and weights as safetensors."""

import contextlib
import json
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights.gguf_file import OpenFile
from mobile_llm.weights.tensor import Tensor

SINGLE, INDEX = WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
POOLING = "1_Pooling/config.json"
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    POOLING,
    INDEX,
)
MAX_DESCRIPTION_BYTES = 100_000_000  # also the limit that safetensors sets for its header
DTYPES = ("F32", "F16", "BF16")


def unconvertible(cause: str) -> MobileLLMError:
    return MobileLLMError(f"This model cannot be converted: {cause}. Look for a GGUF repository of it.")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever goes wrong while taking a file apart is the file's fault."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise MobileLLMError(f"{name} is damaged: {cause[:200]}. Download or export the model again.") from None


def check_size(name: str, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise unconvertible(f"its {name} is larger than {MAX_DESCRIPTION_BYTES // 10**6} MB")


def read_bytes(files: Mapping[str, Path], name: str) -> bytes:
    check_size(name, files[name].stat().st_size)
    return _not_a_pointer(name, files[name].read_bytes())


def read_json(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    with reading(name):
        return {**json.loads(read_bytes(files, name).decode("utf-8-sig"))} if name in files else {}


def shard_names(descriptions: Mapping[str, Path], available: Collection[str]) -> list[str]:
    if SINGLE in available:
        return [SINGLE]
    with reading(INDEX):
        shards = sorted(set(read_json(descriptions, INDEX)["weight_map"].values()))
        if missing := [shard for shard in shards if shard not in available]:
            raise MobileLLMError(f"The model's shard {missing[0][:100]!r} is missing. Download the model again.")
    return shards


def read_safetensors(file: OpenFile) -> dict[str, Tensor]:
    """u64 length | JSON {name: {dtype, shape, data_offsets}} | data"""
    tensors = {}
    with reading(str(file.path)):
        start = 8 + int.from_bytes(_not_a_pointer(str(file.path), file.read(0, min(file.size, 32)))[:8], "little")
        if start > min(file.size, MAX_DESCRIPTION_BYTES):
            raise ValueError("it does not begin with a whole safetensors header")
        for name, info in json.loads(file.read(8, start - 8)).items():
            if name == "__metadata__" or name.endswith(".position_ids"):  # BERT's, which only count
                continue
            if info["dtype"] not in DTYPES:
                raise unconvertible(f"the tensor {name[:80]!r} is {info['dtype'][:20]!r}, not F32, F16 or BF16")
            shape, (begin, end) = tuple(info["shape"]) or (1,), info["data_offsets"]
            if len(shape) > 4 or any(type(number) is not int or number < 0 for number in (*shape, begin, end)):
                raise ValueError(f"the tensor {name[:80]!r} has an impossible shape or offset")
            tensors[name] = Tensor(name, GGMLQuantizationType[info["dtype"]], shape, file.reader(start + begin))
            if end - begin != tensors[name].nbytes:
                raise ValueError(f"the tensor {name[:80]!r} is not the size of its shape")
            if start + end > file.size:
                raise ValueError("it is truncated")
    return tensors


def _not_a_pointer(name: str, data: bytes) -> bytes:
    if data.startswith(b"version https://git-lfs"):
        raise MobileLLMError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return data
