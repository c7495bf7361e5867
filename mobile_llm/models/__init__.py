"""Turns a GGUF file into a plan of operations."""

import importlib
import pkgutil
from dataclasses import dataclass

from mobile_llm.backends.ops import Plan
from mobile_llm.errors import MobileLLMError
from mobile_llm.models import architectures, rope
from mobile_llm.models.source import Source
from mobile_llm.weights.gguf_file import GGUFFile

ARCHITECTURES = tuple(module.name for module in pkgutil.iter_modules(architectures.__path__))


@dataclass(frozen=True)
class Model:
    plan: Plan
    architecture: str
    trained_context: int
    short_context: int  # a longer context needs another plan, which is a little worse on short texts (LongRoPE)


def load(file: GGUFFile, context: int | None = None) -> Model:
    """Check the file and plan for `context` tokens, by default `short_context`. No matrix is read."""
    name = file.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise MobileLLMError(
            f"{file.path} has the architecture {name[:80]!r}, which is not supported.\n"
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    source = Source(file, name, context)
    plan = importlib.import_module(f"{architectures.__name__}.{name}").build(source)
    source.check_all_used()
    return Model(plan, name, source.trained_context, rope.short_context(source))
