"""Vision projectors, each named as `clip.projector_type` names it.

Each has `build(model: VisionSource) -> Projector`, and the ARCHITECTURES of the language models that it is for.
"""

import importlib
import pkgutil

from mobile_llm.errors import MobileLLMError
from mobile_llm.models.vit import Projector, VisionSource
from mobile_llm.weights.gguf_file import GGUFFile

PROJECTORS = tuple(module.name for module in pkgutil.iter_modules(__path__))


def type_of(file: GGUFFile) -> str:
    """Refuses the kinds that cannot run. It needs only the metadata."""
    name = file.get("clip.vision.projector_type", str, "") or file.get("clip.projector_type", str, "")
    if name not in PROJECTORS:
        raise MobileLLMError(
            f"{file.path} has the projector type {name[:80]!r}, which is not supported.\n"
            f"Use a model with one of these: {', '.join(PROJECTORS)}."
        )
    return name


def architectures_of(name: str) -> tuple[str, ...]:
    return importlib.import_module(f"{__name__}.{name}").ARCHITECTURES


def load(file: GGUFFile, *, int8: bool = False) -> Projector:
    """Check the file and build its operations."""
    module = importlib.import_module(f"{__name__}.{type_of(file)}")
    source = VisionSource(file, int8)
    projector = module.build(source)
    source.check_all_used()
    return projector
