"""Bringing a model into the store: downloading it, converting it, or both."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import names
from mobile_llm.weights.convert import bert, checkpoint, llama
from mobile_llm.weights.convert.conversion import TYPES, Conversion
from mobile_llm.weights.gguf_file import GGUFFile, Preview
from mobile_llm.weights.names import Reference
from mobile_llm.weights.split import part_names
from mobile_llm.weights.stored_model import Progress, StoredModel, models_dir, safe_name, scan

if TYPE_CHECKING:
    from mobile_llm.weights.hub import RemoteFile, Repository

SPARE_BYTES = 100_000_000  # Android misbehaves on a full disk
PREVIEW_BYTES = 20 << 20  # more than the header of any real model

Check = Callable[[GGUFFile], None]


def from_hub(reference: Reference, progress: Progress, check: Check) -> Path:
    from mobile_llm.weights.hub import Repository

    with Repository(reference.source) as repository:
        files = repository.files()
        if _needs_converting(reference, files):
            return _download_and_convert(reference, repository, files, progress)
        return _download_gguf(reference, repository, files, progress, check)


def from_folder(reference: Reference, progress: Progress) -> Path:
    """A GGUF file there is used where it is. Safetensors are converted, and again whenever they have changed."""
    files = {path.name: path for path in Path(reference.source).iterdir() if path.is_file()}
    if not _needs_converting(reference, files):
        return Path(reference.source, names.choose(reference, names.gguf_models(files)))
    if (pooling := Path(reference.source, checkpoint.POOLING)).is_file():
        files[checkpoint.POOLING] = pooling
    used = sorted(name for name in files if name in checkpoint.DESCRIPTIONS or name.endswith(".safetensors"))
    state = [(name, files[name].stat().st_size, files[name].stat().st_mtime_ns) for name in used]
    model = _converted(reference, stamp=hashlib.sha256(ascii(state).encode()).hexdigest())

    def convert(workspace: Path) -> None:
        conversion = _plan(model, files)
        _check_space(model, workspace, conversion.size)
        shards = [files[name] for name in checkpoint.shard_names(files, files)]
        _convert(model, workspace, conversion, shards, progress)

    return _store(model, convert, progress)


def companion(
    model: StoredModel,
    title: str,
    choose: Callable[[Collection[str]], str | None],
    opener: type[GGUFFile],
    progress: Progress,
) -> Path | None:
    """Downloads the file that `choose` picks from a stored model's repository, if any, into the model's folder."""
    from mobile_llm.weights.hub import Repository

    with Repository(model.source) as repository:
        files = repository.files()
        if (name := choose(files)) is None:
            return None
        path, named = model.folder / safe_name(name), replace(model, name=f"{model.name}'s {title}")
        with model.workspace(lambda done: progress(f"Waiting for another pull of {model.name}", done, 0)) as workspace:
            if not path.exists():
                _drop_stale(workspace, files.values())
                part = _download(named, workspace, repository, [files[name]], progress)[name]
                with _refusing(named, workspace):
                    opener(part).close()
                part.replace(path)
        return path


def _needs_converting(reference: Reference, files: Collection[str]) -> bool:
    models = names.gguf_models(files)
    if "config.json" in files and any(name in files for name in checkpoint.WEIGHTS):
        return not models or (reference.tag.upper() in TYPES and not reference.among(models))
    if not models:
        raise MobileLLMError(
            f"{reference.source} holds no GGUF language model, nor a config.json with model.safetensors. "
            "Look for a GGUF repository of the model."
        )
    return False


def _download_gguf(
    reference: Reference, repository: "Repository", files: Mapping[str, "RemoteFile"], progress: Progress, check: Check
) -> Path:
    models = names.gguf_models(files)
    file = names.choose(reference, models)
    if missing := next((part for part in part_names(file) if part not in files), None):
        raise MobileLLMError(f"{reference.source} is missing the part {missing[:200]!r}. Choose another type.")
    model = StoredModel.new(names.shortest(reference, file, models), file)

    def download(workspace: Path) -> None:
        parts = [files[part] for part in part_names(file)]
        _drop_stale(workspace, parts)
        first, previewed = parts[0], False

        def preview(label: str, done: int, total: int) -> None:
            nonlocal previewed
            progress(label, done, total)
            if not previewed and done >= min(PREVIEW_BYTES, total):
                previewed = True
                with _part(workspace, first).open("rb") as part:
                    beginning = part.read(PREVIEW_BYTES)
                with _refusing(model, workspace), contextlib.suppress(EOFError):
                    check(Preview(safe_name(first.path), first.size, beginning))

        for name, path in _download(model, workspace, repository, parts, preview).items():
            path.replace(workspace / safe_name(name))

    return _store(model, download, progress)


def _download_and_convert(
    reference: Reference, repository: "Repository", files: Mapping[str, "RemoteFile"], progress: Progress
) -> Path:
    model = _converted(reference)

    def convert(workspace: Path) -> None:
        _drop_stale(workspace, files.values())
        # The small files come first, so that most refusals come before the weights are fetched.
        small = [files[name] for name in checkpoint.DESCRIPTIONS if name in files]
        for file in small:
            checkpoint.check_size(file.path, file.size)
        descriptions = _download(model, workspace, repository, small, lambda *_: None)
        try:
            conversion = _plan(model, descriptions)
            shards = [files[name] for name in checkpoint.shard_names(descriptions, files)]
        except MobileLLMError:
            _drop_stale(workspace, [])
            raise
        paths = _download(model, workspace, repository, shards, progress, also_needed=conversion.size)
        _convert(model, workspace, conversion, list(paths.values()), progress)

    return _store(model, convert, progress)


def _store(model: StoredModel, make: Callable[[Path], None], progress: Progress) -> Path:
    """Have `make` fill a workspace, unless the model is there already or another process gets it there first."""

    def is_stored() -> bool:
        return any(other.folder == model.folder and other.stamp == model.stamp for other in scan(models_dir()))

    if is_stored() and model.whole:
        return model.path
    with model.workspace(lambda done: progress(f"Waiting for another pull of {model.name}", done, 0)) as workspace:
        if not (is_stored() and model.whole):
            make(workspace)
            with _refusing(model, workspace):
                GGUFFile(workspace / model.path.name).close()
            model.install(workspace)
    return model.path


@contextlib.contextmanager
def _refusing(model: StoredModel, workspace: Path) -> Iterator[None]:
    try:
        yield
    except MobileLLMError as error:
        _drop_stale(workspace, [])
        cause = str(error).replace(f"{workspace}{os.sep}", "")
        raise MobileLLMError(f"{model.name} was not kept: {cause}") from None


def _part(workspace: Path, file: "RemoteFile") -> Path:
    """Named by its hash, so that a download resumes only on the same content."""
    return workspace / f"{file.digest}.part"


def _download(
    model: StoredModel,
    workspace: Path,
    repository: "Repository",
    files: list["RemoteFile"],
    progress: Progress,
    also_needed: int = 0,
) -> dict[str, Path]:
    paths = {file.path: _part(workspace, file) for file in files}
    total, before = sum(file.size for file in files), 0
    held = sum(path.stat().st_size for path in paths.values() if path.exists())
    _check_space(model, workspace, total - held + also_needed)

    def report(done: int) -> None:
        progress(f"Downloading {model.name}", before + done, total)

    for file in files:
        repository.download(file, paths[file.path], report)
        before += file.size
    report(0)
    return paths


def _drop_stale(workspace: Path, files: Collection["RemoteFile"]) -> None:
    """Delete what was downloaded of files that the repository has since replaced."""
    current = {file.digest for file in files}
    for path in workspace.glob("*.part"):
        if path.stem not in current:
            path.unlink()


def _check_space(model: StoredModel, workspace: Path, needed: int) -> None:
    free = shutil.disk_usage(workspace).free
    if needed > 0 and needed + SPARE_BYTES > free:
        raise MobileLLMError(
            f"{model.name} needs {(needed + SPARE_BYTES) // 10**6:,} MB of free space in {models_dir()}, "
            f"which has {free // 10**6:,} MB. Free some, as with `mobile-llm rm`, or choose a smaller model."
        )


def _converted(reference: Reference, stamp: str = "") -> StoredModel:
    type = reference.tag.upper() or "Q8_0"
    if type not in TYPES:
        raise MobileLLMError(
            f"{reference.source} holds safetensors, which cannot be converted to {reference.tag}. "
            f"Choose one of: {', '.join(TYPES)}."
        )
    file = f"{PurePosixPath(reference.key).name}-{type}.gguf"
    return StoredModel.new(Reference(reference.source, type), file, stamp)


def _plan(model: StoredModel, descriptions: Mapping[str, Path]) -> Conversion:
    is_bert = checkpoint.read_json(descriptions, "config.json").get("model_type") == "bert"
    return (bert.Bert if is_bert else llama.Llama)(
        descriptions, PurePosixPath(model.source).name, names.type_of(model.file)
    )


def _convert(
    model: StoredModel, workspace: Path, conversion: Conversion, shards: list[Path], progress: Progress
) -> None:
    path = workspace / model.path.name
    try:
        conversion.write(shards, path, lambda done, total: progress(f"Converting {model.name}", done, total))
    except BaseException:
        path.unlink(missing_ok=True)
        raise
