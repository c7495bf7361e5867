"""What a model's file says of itself, read without loading it."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mobile_llm.models.embedders import is_embedder
from mobile_llm.text.chat_template import has_thinking
from mobile_llm.weights import companions, names
from mobile_llm.weights.gguf_file import GGUFFile


@dataclass(frozen=True)
class Card:
    architecture: str
    parameters: int
    type: str
    size: int  # of the weights
    context: int  # that it was trained on
    width: int
    capabilities: tuple[str, ...]  # in Ollama's words
    license: str
    template: str
    identity: str

    @property
    def is_embedder(self) -> bool:
        return "embedding" in self.capabilities

    @property
    def parameters_text(self) -> str:
        return f"{self.parameters / 1e9:.1f}B" if self.parameters >= 1e9 else f"{self.parameters / 1e6:.3g}M"


def read(path: Path) -> Card:
    """It is remembered until the file or its folder changes."""
    return _read(path, *(each.stat().st_mtime_ns if each.exists() else 0 for each in (path, path.parent)))


@functools.lru_cache(256)
def _read(path: Path, *_stamps: int) -> Card:
    with GGUFFile(path) as file:
        architecture, template = file.get("general.architecture", str), file.get("tokenizer.chat_template", str, "")
        by_type = Counter[str]()
        for tensor in file.tensors.values():
            by_type[tensor.type.name] += math.prod(tensor.shape)
        abilities = {
            "completion": True,
            "tools": bool(template),
            "thinking": has_thinking(template),
            "vision": "image" in template and companions.find(path, companions.MMPROJ) is not None,
        }
        return Card(
            architecture,
            by_type.total(),
            names.type_of(path.name) or max(by_type, key=by_type.__getitem__, default=""),
            sum(tensor.nbytes for tensor in file.tensors.values()),
            file.get(f"{architecture}.context_length", int, 0),
            file.get(f"{architecture}.embedding_length", int, 0),
            ("embedding",) if is_embedder(file) else tuple(name for name, has in abilities.items() if has),
            file.get("general.license", str, ""),
            template,
            file.identity,
        )
