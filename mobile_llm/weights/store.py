"""From a model's name to a file on this device."""

import contextlib
import errno
import glob
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import names
from mobile_llm.weights.names import Reference
from mobile_llm.weights.stored_model import PARTIAL, Progress, StoredModel, locked, models_dir, scan

if TYPE_CHECKING:
    from mobile_llm.weights.pull import Check


def resolve(
    model: str | os.PathLike[str], progress: Progress | None = None, check: "Check" = lambda file: None
) -> Path:
    """The GGUF file for a path, a short name or "owner/repo:TYPE". It is pulled only if it is not here.

    `check` sees the metadata of a GGUF file early in its download, and ends that by raising a MobileLLMError.
    """
    reference = names.parse(model if isinstance(model, str) else os.path.abspath(os.path.expanduser(model)))
    if isinstance(reference, Path):
        if not os.path.exists(reference):
            raise MobileLLMError(f"{reference} does not exist. Check the path, or see `mobile-llm list`.")
        return reference
    # A folder that still holds weights may have changed since it was converted.
    has_weights = reference.is_folder and glob.glob("*.safetensors", root_dir=reference.source)
    models = [each for each in stored() if reference.is_folder or not names.COMPANION.search(each.file)]
    if not has_weights and (matches := _matching(reference, models)):
        best = names.best([match.file for match in matches])
        return _only(reference.name, [match for match in matches if match.file in best]).path
    if reference.is_folder and not os.path.isdir(reference.source):
        raise MobileLLMError(f"{reference.source} does not exist. Check the path, or see `mobile-llm list`.")

    from mobile_llm.weights import pull

    progress = progress or (lambda *_: None)
    with writing(reference.name):
        if reference.is_folder:
            return pull.from_folder(reference, progress)
        return pull.from_hub(reference, progress, check)


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        step = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check that folder"
        raise MobileLLMError(
            f"Cannot store {name}: {error.strerror or error} ({error.filename or models_dir()}). "
            f"{step} and try again: downloads resume."
        ) from None


def stored() -> list[StoredModel]:
    """The whole models, by name: `.name`, `.path`, `.size`."""
    return [model for model in scan(models_dir()) if model.whole]


def unfinished() -> list[StoredModel]:
    """Downloads that were interrupted, or are going on."""
    return scan(models_dir() / PARTIAL)


def remove(name: str) -> int:
    """Delete a stored model or an unfinished download, and return the bytes freed. Only the store is ever touched."""
    everything = scan(models_dir()) + unfinished()
    matches = [model for model in everything if name in (model.name, str(model.path))]
    if not matches:
        try:
            reference = names.parse(name)
        except MobileLLMError:
            reference = None
        matches = _matching(reference, everything) if isinstance(reference, Reference) else []
    if not matches:
        raise MobileLLMError(f"No stored model is named {name[:100]!r}. See `mobile-llm list`.")
    _only(name, matches)

    def refuse(_: int) -> None:
        raise MobileLLMError(f"{name} is being pulled by another process. Stop that first.")

    freed = 0
    for model in matches:
        try:
            with locked(model.folder, refuse):
                freed += model.size
                shutil.rmtree(model.folder)
        except OSError as error:
            raise MobileLLMError(
                f"Cannot delete {model.folder}: {error.strerror or error}. Check that folder."
            ) from None
    return freed


def _only(name: str, matches: list[StoredModel]) -> StoredModel:
    if len({model.name for model in matches}) > 1:
        listed = ", ".join(model.name for model in matches)
        raise MobileLLMError(f"{name} could be any of {listed}. Give one of those names.")
    return matches[0]


def _matching(reference: Reference, models: list[StoredModel]) -> list[StoredModel]:
    """A model keeps the name that it was pulled under, wherever the catalogue points later."""
    spelled = (
        replace(reference, tag=reference.tag.upper()) if names.TYPE.fullmatch(reference.tag.upper()) else reference
    )
    named = [model for model in models if model.name == spelled.name]
    return named or [model for model in models if model.source == reference.key and reference.picks(model.file)]
