"""Short names for models that suit a phone."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

WORKING_BYTES = 600_000_000  # beside the weights: the process itself, and a KV cache for the default context


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    architecture: str
    repo: str
    type: str
    size: int
    file: str | None = None
    unloaded: int = 0
    mmproj: bool = False
    mtp: bool = False
    embedder: bool = False


@functools.cache
def entries() -> tuple[Entry, ...]:
    """Language models, then embedding models; each smallest first."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return tuple(
        sorted(
            (Entry(name, **fields) for name, fields in table.items()), key=lambda entry: (entry.embedder, entry.size)
        )
    )


def find(name: str) -> Entry | None:
    return next((entry for entry in entries() if entry.name == name.lower()), None)


def fits(name: str, size: int, memory_bytes: int) -> bool:
    """Whether a model whose file has this size should be able to chat in this much available memory."""
    entry = find(name)
    if entry and entry.embedder:
        return False
    return size - (entry.unloaded if entry else 0) + WORKING_BYTES <= memory_bytes


def fitting(memory_bytes: int) -> list[Entry]:
    """Smallest first."""
    return [entry for entry in entries() if fits(entry.name, entry.size, memory_bytes)]
