"""From a model's name to a file on this device."""

import contextlib
import errno
import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import catalogue, names, other_caches
from mobile_llm.weights.names import Reference
from mobile_llm.weights.other_caches import CachedModel
from mobile_llm.weights.stored_model import PARTIAL, Progress, StoredModel, locked, models_dir, scan

if TYPE_CHECKING:
    from mobile_llm.weights.pull import Check

Model = TypeVar("Model", bound=StoredModel | CachedModel)
_downloads_forbidden = False


def resolve(
    model: str | os.PathLike[str], progress: Progress | None = None, check: "Check" = lambda file: None
) -> Path:
    """The GGUF file for a path, a short name or "owner/repo:TYPE". It is pulled only if it is not here.

    `check` sees the metadata of a GGUF file early in its download, and ends that by raising a MobileLLMError.
    """
    if path := find(model):
        return path
    reference = _parse(model)
    if isinstance(reference, Path) or (reference.is_folder and not os.path.isdir(reference.source)):
        missing = reference if isinstance(reference, Path) else reference.source
        raise MobileLLMError(f"{missing} does not exist. Check the path, or see `mobile-llm list`.")

    from mobile_llm.weights import pull

    progress = progress or (lambda *_: None)
    with writing(reference.name):
        if reference.is_folder:
            return pull.from_folder(reference, progress)
        return pull.from_hub(reference, progress, check)


def find(model: str | os.PathLike[str]) -> Path | None:
    """As `resolve`, but only what is on this device: in the store, or else in another program's cache."""
    try:
        reference = _parse(model)
    except MobileLLMError:
        if path := _ollama_model(str(model), f"{model}:latest"):
            return path
        raise
    if isinstance(reference, Path):
        return reference if os.path.exists(reference) else None
    # A folder that still holds weights may have changed since it was converted.
    if reference.is_folder and glob.glob("*.safetensors", root_dir=reference.source):
        return None
    own = [each for each in stored() if reference.is_folder or not names.COMPANION.search(each.file)]
    return _best(reference, own) or _best(reference, other_caches.scan()) or _ollama_model(str(model))


def find_named(name: str) -> Path | None:
    """As `find`, for a name from a stranger: it is never looked for as a path."""
    source, _, tag = name.partition(":")
    entry = catalogue.find(source)
    reference = Reference(entry.repo, tag or entry.type) if entry else Reference(source, tag)
    with contextlib.suppress(MobileLLMError):
        return _best(reference, available()) if names.REPO.fullmatch(reference.source) else None
    return None


def available() -> list[StoredModel | CachedModel]:
    """The stored models, then those of other names in other programs' caches."""
    own = stored()
    taken = {model.name for model in own}
    return [*own, *(model for model in other_caches.scan() if model.name not in taken)]


@contextlib.contextmanager
def no_downloads() -> Iterator[None]:
    """For the whole process."""
    global _downloads_forbidden
    _downloads_forbidden = True
    try:
        yield
    finally:
        _downloads_forbidden = False


@contextlib.contextmanager
def writing(name: str, flags: str = "") -> Iterator[None]:
    """`flags` are those with which `pull` would fetch the same."""
    if _downloads_forbidden:
        raise MobileLLMError(f"That needs a download, which no request starts. Run `mobile-llm pull {name}{flags}`.")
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
    if not matches and (cached := next((each for each in other_caches.scan() if each.name == name), None)):
        raise MobileLLMError(f"{name} is in {cached.program}'s cache, which is only read. Delete it with that program.")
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


def _parse(model: str | os.PathLike[str]) -> Reference | Path:
    return names.parse(model if isinstance(model, str) else os.path.abspath(os.path.expanduser(model)))


def _ollama_model(*spellings: str) -> Path | None:
    return next((each.path for each in other_caches.scan() if not each.source and each.name in spellings), None)


def _best(reference: Reference, models: Sequence[Model]) -> Path | None:
    matches = _matching(reference, [model for model in models if model.source])
    best = names.best([match.file for match in matches])
    return _only(reference.name, [match for match in matches if match.file in best]).path if matches else None


def _only(name: str, matches: list[Model]) -> Model:
    if len({model.name for model in matches}) > 1:
        listed = ", ".join(model.name for model in matches)
        raise MobileLLMError(f"{name} could be any of {listed}. Give one of those names.")
    return matches[0]


def _matching(reference: Reference, models: list[Model]) -> list[Model]:
    """A model keeps the name that it was pulled under, wherever the catalogue points later."""
    spelled = (
        replace(reference, tag=reference.tag.upper()) if names.TYPE.fullmatch(reference.tag.upper()) else reference
    )
    named = [model for model in models if model.name == spelled.name]
    return named or [model for model in models if model.source == reference.key and reference.picks(model.file)]
