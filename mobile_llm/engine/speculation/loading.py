"""Finds a model's drafter and loads it beside the model. One that the user gave must work; our own may be skipped."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.engine import supported
from mobile_llm.engine.session import Listeners, Session
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.models import drafters
from mobile_llm.models.drafters import DraftModel
from mobile_llm.runtime.candidates import NotFinite
from mobile_llm.runtime.executable import Executable
from mobile_llm.selection.budget import TooLarge
from mobile_llm.weights import companions
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.stored_model import Progress

MTP = companions.Companion("mtp", "drafter", ("Q4_0", "Q8_0", "F16", "BF16", "F32"))
Given = str | os.PathLike[str] | bool | None  # None finds the model's own drafter, and False is none


class DraftSource:
    def __init__(self, listeners: Listeners) -> None:
        self.model: DraftModel | None = None
        self._listeners, self._required = listeners, False

    def open(self, given: Given, file: GGUFFile, graph: Graph, context: int, opened: contextlib.ExitStack) -> None:
        """The target's file and graph. The drafter's file is closed with `opened`."""
        self._required = isinstance(given, str | os.PathLike)
        with self._skipping():
            if isinstance(given, str | os.PathLike):
                path = supported.fetch(given, self._listeners.progress, drafters.check)
                self.model = drafters.load(opened.enter_context(GGUFFile(path)), file, graph, context)
            elif given is None and drafters.has_own(file):
                self.model = drafters.load(file, file, graph, context)
            elif given is None and (found := _assistant_of(file)):
                self.model = drafters.load(opened.enter_context(GGUFFile(found)), file, graph, context)

    def load(self, session: Session) -> tuple[DraftModel, Executable] | None:
        """On the session's device. If that has taken over from another, the reply goes on whatever happens."""
        loaded = None
        if model := self.model:
            with self._skipping():
                try:
                    executable = session.loader.beside(model.graph, session.executable.context)
                    _try_out(model, executable)
                except NotFinite as error:
                    session.loader.release(model.graph)
                    raise MobileLLMError(
                        f"{model.path} is damaged: its results are not finite. Download it again."
                    ) from error
                except TooLarge as error:
                    raise MobileLLMError(
                        f"{model.path} does not fit in memory as a drafter. Close other apps, or lower --context."
                    ) from error
                loaded = model, executable
        self._required = False
        return loaded

    def give_up(self, session: Session, cause: str) -> None:
        if model := self.model:
            self.model = None
            session.loader.release(model.graph)
            self._listeners.notify(f"Going on without the drafter in {model.path}, as {cause}.")

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        try:
            yield
        except MobileLLMError as error:
            if self._required:
                raise
            self.model = None
            self._listeners.notify(f"Going on without the model's drafter: {_one_line(error)}")


def fetch_assistant(file: GGUFFile, progress: Progress, notify: Callable[[str], None]) -> None:
    """Downloads the drafter of a stored model, if it has one. The model is of use without it."""
    try:
        if drafters.takes_assistant(file):
            companions.fetch(file.path, MTP, progress)
    except MobileLLMError as error:
        notify(f"The model's drafter was not downloaded: {_one_line(error)} `mobile-llm pull` tries again.")


def _assistant_of(file: GGUFFile) -> Path | None:
    return companions.find(file.path, MTP) if drafters.takes_assistant(file) else None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _try_out(model: DraftModel, executable: Executable) -> None:
    """One step, which shows damaged weights. The target has read nothing yet, so any of its pages may be borrowed."""
    cache = executable.new_cache()
    inputs = {"hidden": np.ones((1, model.hidden_width), np.float32)}
    executable.run(Batch([Extension(cache.new_sequence(), [0], 1)], inputs=inputs), cache).candidates()
