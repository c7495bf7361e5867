"""From a model's name to something that runs."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mobile_llm import models
from mobile_llm.engine import supported
from mobile_llm.models import lora
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.runner import Progress
from mobile_llm.selection.exact_paths import with_exact_paths
from mobile_llm.selection.loader import Loader
from mobile_llm.selection.request import Request
from mobile_llm.weights import companions
from mobile_llm.weights.gguf_file import GGUFFile

DEFAULT_CONTEXT = 4096


class Loaded(NamedTuple):
    file: GGUFFile
    model: models.Model
    loader: Loader
    executable: Executable
    downloaded: bool  # just now


def load_model(
    source: str | os.PathLike[str] | GGUFFile,
    context: int | None,
    settings: dict[str, Any],
    make_loader: Callable[[Request], Loader],
    progress: Progress,
    opened: contextlib.ExitStack,
    adapter: str | os.PathLike[str] | None = None,
    mmproj_given: bool = False,
) -> Loaded:
    """`settings` are the other fields of a Request. The file and the loader are closed with `opened`."""
    downloads: list[GGUFFile] = []

    def check_download(header: GGUFFile) -> None:
        downloads.append(header)
        supported.check(header)

    file = source if isinstance(source, GGUFFile) else GGUFFile(supported.fetch(source, progress, check_download))
    supported.check(opened.enter_context(file))

    build = models.load if adapter is None else partial(lora.load, path=adapter)
    model = build(file, context, pictures=mmproj_given or _has_projector(file))  # its graph

    graph = with_exact_paths(model.graph, file.identity)
    loader = make_loader(Request(graph, context=context or default_context(model), **settings))
    opened.callback(loader.close)
    while True:
        choice = loader.select()
        program = loader.compile(choice)
        if executable := loader.load(choice, program):
            return Loaded(file, model, loader, executable, bool(downloads))


def _has_projector(file: GGUFFile) -> bool:
    """Beside it, or perhaps in its repository. Either is of use only if its chat template can show a picture."""
    if "image" not in str(file.metadata.get("tokenizer.chat_template")):
        return False
    return bool(companions.find(file.path, companions.MMPROJ)) or companions.may_fetch(file.path, companions.MMPROJ)


def default_context(model: models.Model) -> int:
    return min(DEFAULT_CONTEXT, model.short_context)
