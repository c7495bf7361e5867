"""A loaded embedding model: texts in, unit vectors out."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
from gguf import PoolingType

from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.device.clock import running_time
from mobile_llm.engine import supported
from mobile_llm.engine.options import SWITCH, Rule, check, check_ids, one_of, whole
from mobile_llm.engine.session import Listeners, Session
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Floats
from mobile_llm.models import embedders
from mobile_llm.models.embedders.prefixes import prefixes_of
from mobile_llm.power.governor import Governor
from mobile_llm.runtime.executable import Info
from mobile_llm.selection.exact_paths import with_exact_paths
from mobile_llm.selection.loader import Loader
from mobile_llm.selection.request import Request
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

Kind = Literal["query", "document"]
Text = str | Sequence[int]
PASS_TOKENS = embedders.LEAST_BUCKET  # of short texts together: more gain nothing, and keep the governor waiting
TEXTS = Rule("a list of strings, or of lists of token ids", lambda value: isinstance(value, list | tuple | np.ndarray))


class TextTooLongError(MobileLLMError):
    pass


class Embedder:
    """`model` and the keywords are as for LLM. Threads may share one: their passes take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        kernels: str | None = None,
        context: int | None = None,
        power: str = "balanced",
        max_temp: float | None = None,
        min_battery: float | None = None,
        ignore_memory: bool = False,
        notify: Callable[[str], None] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        check("model", model, Rule("a name or a path", lambda value: isinstance(value, str | os.PathLike)))
        supported.check_settings(device, kernels, context, ignore_memory, notify, progress)
        self.listeners = listeners = Listeners(notify or logging.getLogger("mobile_llm").warning, progress)
        self._lock, self._closed = threading.Lock(), threading.Event()
        with contextlib.ExitStack() as opened:
            self.governor = governor = Governor(power, max_temp, min_battery, notify=listeners.notify)
            opened.callback(self.governor.close)
            file = opened.enter_context(GGUFFile(supported.fetch(model, listeners.progress, embedders.architecture_of)))
            self.path, self.identity = file.path, file.identity
            self.name = file.path.stem if os.path.isfile(os.path.expanduser(model)) else str(model)
            self._model = embedders.load(file, context and int(context))
            self.context, self.width = self._model.context, self._model.width
            self.tokenizer, self.prefixes = Tokenizer(file), prefixes_of(file)
            graph = with_exact_paths(self._model.graph, file.identity)
            request = Request(graph, device, kernels, self.context, "f16", ignore_memory)
            loader = Loader(request, listeners.notify, listeners.progress, lambda: not governor.refusal())
            opened.callback(loader.close)
            self._session = Session(loader, loader.load_best(), governor, listeners)
            opened.callback(self._session.close)
            self._opened = opened.pop_all()

    @property
    def info(self) -> Info:
        """What the model runs on now, and why."""
        return self._session.executable.info

    def embed(
        self,
        texts: Sequence[Text],
        *,
        kind: Kind | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        cancel: threading.Event | None = None,
    ) -> Floats:
        """[len(texts), width], each row of length 1. A text's vector does not depend on the other texts.

        `kind` puts the model's prefix for queries or documents before each text. `dimensions` keeps the first so many
        values. Setting `cancel` ends the work, or a pause for heat, with an error.
        """
        most = Rule(f"a whole number from 1 to {self.width}", whole(1, self.width))
        check("dimensions", dimensions, most, optional=True)
        sequences = self.tokenize(texts, kind=kind, truncate=truncate)
        vectors, done = np.empty((len(sequences), dimensions or self.width), np.float32), 0
        cancel = cancel or self._closed
        self.governor.begin(cancel)
        for together in packed(sequences, PASS_TOKENS):
            with self._lock:
                self._check_may_run(cancel)
                began = running_time()
                vectors[done : done + len(together)] = self._pooled(together)[:, :dimensions]
                seconds = running_time() - began
            done += len(together)
            self.listeners.progress("Embedding", done, len(sequences))
            self.governor.pace(0, seconds, cancel)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))

    def tokenize(
        self, texts: Sequence[Text], *, kind: Kind | None = None, truncate: bool = False, max_context: int | None = None
    ) -> list[list[int]]:
        """The ids that `embed` would read. Ids that are given get no prefix and no special tokens."""
        check("texts", texts, TEXTS)
        check("kind", kind, one_of("query", "document"), optional=True)
        check("truncate", truncate, SWITCH)
        tokenizer, prefix = self.tokenizer, getattr(self.prefixes, kind) if kind else ""
        first = tokenizer.with_bos([])
        ends = tokenizer.add_eos or self._model.pooling == PoolingType.LAST  # Qwen3's first files did not ask for it
        last = [tokenizer.eos] if ends and tokenizer.eos is not None else []
        sequences, context = [], min(self.context, max_context or self.context)
        for number, text in enumerate(texts, 1):
            name = f"Text {number} of {len(texts)}"
            if isinstance(text, str):
                ids = [*first, *tokenizer.encode(prefix + text), *last]
            else:
                ids = self._given_ids(text, name, prefix)
            if not ids:
                raise MobileLLMError(f"{name} is empty. Leave it out.")
            if len(ids) > context:
                if not truncate:
                    raise self._too_long(name, text, len(ids), context)
                ending = last if ids[-1:] == last else []
                ids = ids[: context - len(ending)] + ending
            sequences.append(ids)
        return sequences

    def close(self) -> None:
        """Free the model. Work under way ends with an error."""
        self._closed.set()
        with self._lock:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _given_ids(self, ids: Any, name: str, prefix: str) -> list[int]:
        check(name, ids, Rule("a string or a list of token ids", TEXTS.holds))
        if prefix:
            raise MobileLLMError("Token ids are read as they are, so they get no prefix. Pass text, or no kind.")
        check_ids(ids, self._model.vocabulary, name.lower())
        return list(map(int, ids))

    def _too_long(self, name: str, text: Text, tokens: int, context: int) -> TextTooLongError:
        start = f" ({text[:30]!r}…)" if isinstance(text, str) else ""
        longer = ", raise the context (--context)" * (context < self._model.trained_context)
        return TextTooLongError(
            f"{name}{start} has {tokens} tokens, and {self.name} reads {context}.\n"
            f"Split it{longer}, or have it cut with truncate (--truncate)."
        )

    def _check_may_run(self, cancel: threading.Event) -> None:
        if self._closed.is_set():
            raise MobileLLMError("The embedder is closed. Open another.")
        if cancel.is_set():
            raise MobileLLMError("The embedding was cancelled.")
        if self.governor.low_battery:
            raise MobileLLMError("The battery is too low to go on embedding. Plug in, or lower --min-battery.")

    def _pooled(self, sequences: list[list[int]]) -> Floats:
        hidden, ends = self._hidden(sequences), np.cumsum([len(each) for each in sequences])
        starts = np.concatenate([[0], ends[:-1]])
        if self._model.pooling == PoolingType.MEAN:
            vectors = np.stack([hidden[start:end].mean(axis=0) for start, end in zip(starts, ends, strict=True)])
        else:
            vectors = hidden[starts if self._model.pooling == PoolingType.CLS else ends - 1]
        for matrix in self._model.dense:  # row by row, as BLAS's order of sums follows the shape
            vectors = np.stack([matrix @ vector for vector in vectors])
        return vectors

    def _hidden(self, sequences: list[list[int]]) -> Floats:
        """If the device fails, the next takes over, until none is left."""
        session = self._session
        while True:
            session.recover(idle=True)
            batch = Batch([Extension(session.cache.new_sequence(), ids) for ids in sequences], prefill=True, whole=True)
            try:
                return session.executable.run(batch, session.cache)["hidden"]
            except DeviceError as error:
                session.fail(error)


def packed(sequences: list[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    """In order, as many together as have at most `tokens`. A longer one goes alone."""
    together: list[list[int]] = []
    size = 0
    for ids in sequences:
        if together and size + len(ids) > tokens:
            yield together
            together, size = [], 0
        together.append(ids)
        size += len(ids)
    if together:
        yield together
