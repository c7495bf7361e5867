"""Turns a GGUF file into a graph of operations."""

import importlib
import pkgutil
from dataclasses import dataclass

from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.models import architectures, arithmetic_keys, embedders, rope
from mobile_llm.models.source import ANOTHER_MODEL, Source
from mobile_llm.weights.gguf_file import GGUFFile

ARCHITECTURES = tuple(module.name for module in pkgutil.iter_modules(architectures.__path__))
MIXTURES = ("gemma4", "granitemoe", "lfm2moe", "qwen35moe", "qwen3moe")


@dataclass(frozen=True)
class Model:
    graph: Graph
    architecture: str
    trained_context: int
    short_context: int  # a longer context needs another graph, which is a little worse on short texts (LongRoPE)
    pictures: bool = False  # the graph can read a projector's embeddings


def architecture_of(file: GGUFFile) -> str:
    """Refuses the kinds of model that cannot run. It needs only the metadata."""
    name = file.get("general.architecture", str)
    if name not in ARCHITECTURES and name in embedders.ARCHITECTURES:
        raise MobileLLMError(
            f"{file.path} is an embedding model, which cannot generate text.\n"
            "Use it with `mobile-llm embed`, or as the --embedder of a language model."
        )
    if name not in ARCHITECTURES:
        raise MobileLLMError(
            f"{file.path} has the architecture {name[:80]!r}, which is not supported.\n"
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    if file.get(f"{name}.expert_count", int, 0) and name not in MIXTURES:
        raise MobileLLMError(
            f"{file.path} is a mixture of experts of the architecture {name}, which is not supported.\n"
            f"Use a dense model, or a mixture of one of these: {', '.join(MIXTURES)}."
        )
    if not file.get(f"{name}.attention.causal", bool, True):
        raise MobileLLMError(f"{file.path} is an encoder, which cannot generate text. {ANOTHER_MODEL}")
    arithmetic_keys.refuse_rotated(file)
    return name


def load(file: GGUFFile, context: int | None = None, *, pictures: bool = False) -> Model:
    """Check the file and build its graph for `context` tokens, by default `short_context`. No matrix is read."""
    name = architecture_of(file)
    source = Source(file, name, context, pictures)
    graph = importlib.import_module(f"{architectures.__name__}.{name}").build(source)
    source.check_all_used()
    arithmetic_keys.refuse_unread(source, graph)
    return Model(graph, name, source.trained_context, rope.short_context(source), pictures)
