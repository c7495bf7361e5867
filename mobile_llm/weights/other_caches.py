"""The models that other programs have downloaded. They are only ever read.

Hugging Face  models--OWNER--REPO/snapshots/COMMIT/FILE, with the current commit in refs/main
llama.cpp     the same, or OWNER_REPO_FILE
Ollama        manifests/HOST/OWNER/NAME/TAG, a JSON list of layers, which are in blobs/
"""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mobile_llm.weights import names
from mobile_llm.weights.names import Reference
from mobile_llm.weights.split import part_names

FLAT_NAME = re.compile(r"(?P<owner>[^_]+)_(?P<repo>.+?-GGUF|[^_]+)_(?P<file>.+)", re.IGNORECASE)
OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"
DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


@dataclass(frozen=True)
class CachedModel:
    program: str
    name: str
    source: str  # as a StoredModel's; empty for Ollama's
    file: str
    path: Path
    size: int


def scan() -> list[CachedModel]:
    """By name. What is unfinished or unreadable is passed over."""
    caches = _folder("XDG_CACHE_HOME", Path.home() / ".cache")
    hub = _folder("HF_HUB_CACHE", _folder("HF_HOME", caches / "huggingface") / "hub")
    llama_cpp = _folder("LLAMA_CACHE", caches / "llama.cpp")
    found: dict[str, CachedModel] = {}
    for models in (
        _named("Hugging Face", _snapshots(hub)),
        _named("llama.cpp", _snapshots(llama_cpp)),
        _named("llama.cpp", _flat(llama_cpp)),
        _ollama(_folder("OLLAMA_MODELS", Path.home() / ".ollama" / "models")),
    ):
        with contextlib.suppress(OSError):
            for model in models:
                found.setdefault(model.name, model)
    return sorted(found.values(), key=lambda model: model.name)


def _folder(variable: str, default: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(variable) or default)))


def _snapshots(hub: Path) -> Iterator[tuple[str, str, Path]]:
    """Each file's repository, name and path. The current snapshot comes last, and so prevails."""
    for repo in hub.glob("models--*--*"):
        current = ""
        with contextlib.suppress(OSError):
            current = (repo / "refs" / "main").read_text(errors="replace").strip()
        source = repo.name.removeprefix("models--").replace("--", "/", 1)
        for snapshot in sorted(
            repo.glob("snapshots/*"), key=lambda each: (each.name == current, each.lstat().st_mtime)
        ):
            for path in snapshot.rglob("*"):
                yield source, path.relative_to(snapshot).as_posix(), path


def _flat(folder: Path) -> Iterator[tuple[str, str, Path]]:
    for path in folder.glob("*"):
        if match := FLAT_NAME.fullmatch(path.name):
            yield f"{match['owner']}/{match['repo']}", match["file"], path


def _named(program: str, files: Iterator[tuple[str, str, Path]]) -> Iterator[CachedModel]:
    repos: dict[str, dict[str, Path]] = defaultdict(dict)
    for source, file, path in files:
        repos[source][file] = path
    for source, paths in repos.items():
        models = names.gguf_models(paths)
        for file in models:
            with contextlib.suppress(OSError, KeyError):
                size = sum(paths[part].stat().st_size for part in part_names(file))
                reference = names.shortest(Reference(source), file, models)
                yield CachedModel(program, reference.name, reference.key, file, paths[file], size)


def _ollama(root: Path) -> Iterator[CachedModel]:
    for manifest in root.glob("manifests/*/*/*/*"):
        host, owner, name, tag = manifest.parts[-4:]
        prefix = f"{host}/{owner}/".removeprefix("registry.ollama.ai/").removeprefix("library/")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == OLLAMA_WEIGHTS and (digest := DIGEST.fullmatch(layer["digest"])):
                    path = root / "blobs" / f"sha256-{digest[1]}"
                    yield CachedModel("Ollama", f"{prefix}{name}:{tag}", "", path.name, path, path.stat().st_size)
