"""The further GGUF files of a model, such as its vision projector. They lie in the folder of its own file."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import names, store
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.names import Reference
from mobile_llm.weights.stored_model import Progress, StoredModel


class ProjectorFile(GGUFFile):
    def _check_is_model(self) -> None:
        if not self.get("clip.has_vision_encoder", bool, False):
            raise MobileLLMError(f"{self.path} is not a vision projector. Give the model's mmproj file.")


@dataclass(frozen=True)
class Companion:
    word: str  # in its file's name, and the catalogue's field that says whether a model has one
    title: str
    types: tuple[str, ...]  # the best first
    opener: type[GGUFFile] = GGUFFile


MMPROJ = Companion("mmproj", "vision projector", ("Q8_0", "F16", "BF16", "F32"), ProjectorFile)


def find(model: Path, kind: Companion) -> Path | None:
    """The one in the model's folder."""
    with contextlib.suppress(OSError):
        if name := choose(model.name, os.listdir(model.parent), kind):
            return model.parent / name
    return None


def may_fetch(model: Path, kind: Companion) -> bool:
    """Whether it came from a repository that is not known to lack one."""
    return _origin(model, kind) is not None


def fetch(model: Path, kind: Companion, progress: Progress) -> Path | None:
    """The one in the model's folder, or else the one of its repository, which is downloaded into that folder."""
    if (found := find(model, kind)) or not (origin := _origin(model, kind)):
        return found

    from mobile_llm.weights import pull

    with store.writing(origin.name, " --mmproj" * (kind is MMPROJ)):
        return pull.companion(origin, kind.title, lambda files: choose(origin.file, files, kind), kind.opener, progress)


def choose(model: str, files: Iterable[str], kind: Companion) -> str | None:
    """One that is named after the model. One named after none will do only where there is no other model."""
    files = [file for file in files if file.lower().endswith(".gguf")]
    own, offered = _stem(model, kind), [file for file in files if kind.word in _words(file)]
    named = [file for file in offered if _stem(file, kind) == own]
    if not named and {_stem(file, kind) for file in names.gguf_models(files)} <= {own}:
        named = [file for file in offered if set(_stem(file, kind)) <= set(own)]

    def rank(file: str) -> tuple[int, str]:
        return (*kind.types, names.type_of(file)).index(names.type_of(file)), file

    return min(named, key=rank, default=None)


def _words(file: str) -> list[str]:
    name = re.sub(r"(-\d{5}-OF-\d{5})?\.GGUF$", "", PurePosixPath(file).name.upper())
    return re.findall(r"[a-z0-9]+", names.TYPE.sub("", name).lower())


def _stem(file: str, kind: Companion) -> tuple[str, ...]:
    """The words of a name that say which model it is."""
    return tuple(word for word in _words(file) if word not in (kind.word, "model"))


def _origin(model: Path, kind: Companion) -> StoredModel | None:
    stored = next((each for each in store.stored() if each.path == model), None)
    if stored is None or (reference := Reference(stored.source)).is_folder:
        return None
    return stored if reference.entry is None or getattr(reference.entry, kind.word) else None
