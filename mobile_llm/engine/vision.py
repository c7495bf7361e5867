"""A model's eyes: its projector, which is opened at the first picture, and the tiles that it has encoded."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from weakref import WeakValueDictionary

from mobile_llm import disk_cache, models
from mobile_llm.compiler import ops
from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.compiler.program import Launch
from mobile_llm.device import ram
from mobile_llm.engine.picture_tokens import Encoding, PromptPictures, spans_of
from mobile_llm.engine.session import Session
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats, Graph
from mobile_llm.images import sources
from mobile_llm.images.picture import Picture
from mobile_llm.images.tiles import Box, Detail, Tile
from mobile_llm.kernels.config import round_up
from mobile_llm.models import projectors
from mobile_llm.models.vit import Projector
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.runner import Runner
from mobile_llm.selection.budget import weights_in
from mobile_llm.selection.exact_paths import with_exact_paths
from mobile_llm.text.messages import PicturePart
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights import companions
from mobile_llm.weights.companions import ProjectorFile
from mobile_llm.weights.narrowing import FLOAT_TYPES
from mobile_llm.weights.stored_model import Progress

MOST_PICTURES = 1000
KEPT_BYTES = 48 << 20  # of embeddings, beyond those of the prompts that are held
SHORT_BYTES = 400 << 20  # with less memory free than this, the projector's is given back after use
BUCKET_STEP, MERGER_STEP = 512, 64  # patches, and tokens
WORK_BETWEEN_STOPS, MOST_STOPS = 50 * 10**9, 32  # multiply-adds
LARGE = (3000, 3000)  # a picture whose tiles are as large as they get
OTHER_PROJECTOR = "Give the mmproj file that was published with the model."


Watcher = list[tuple[Encoding, Callable[[], bool]]]  # the tile under way, if any, and whether to go on


class _GivenUp(Exception):
    pass


class Vision:
    """Any thread may turn pictures into tokens. What takes the session is for the thread that holds it."""

    def __init__(
        self,
        model: models.Model,
        path: Path,
        context: int,
        mmproj: str | os.PathLike[str] | None,
        detail: Detail,
        progress: Progress,
    ) -> None:
        self._model, self._model_path, self.detail, self._progress = model, path, detail, progress
        self.mmproj = None if mmproj is None else Path(mmproj).expanduser()  # as the user gave it
        attentions = [op for op in model.graph.ops if isinstance(op, ops.Attention)]
        self._bidirectional = any(op.bidirectional_pictures for op in attentions)
        self._axes = any(op.rope and op.rope.axes for op in attentions)
        self._context = context
        self._lock = threading.RLock()
        self._opened: tuple[ProjectorFile, Projector] | None = None
        self._known: WeakValueDictionary[str, Encoding] = WeakValueDictionary()
        self._recent: list[Encoding] = []  # keeps them alive
        self._graphs: tuple[Graph, ...] = ()  # the encoder and the merger, once they have been loaded
        self._watcher: Watcher = []
        self._capacity = 0  # of those, in patches

    def open(self) -> tuple[ProjectorFile, Projector]:
        """Fetches the projector if need be, and checks it. Nothing is loaded on the device yet."""
        with self._lock:
            if self._opened is None:
                file = ProjectorFile(self._path())
                # Beside a quantised model, int8 adds little to the error. A model in floats gets the file's own types.
                int8 = any(matrix.type not in FLOAT_TYPES for matrix in self._model.graph.matrices)
                self._opened = file, self._checked(file, projectors.load(file, int8=int8))
            return self._opened

    def spell(self, parts: Sequence[PicturePart], tokenizer: Tokenizer) -> tuple[str, list[list[str | list[int]]]]:
        """The token that a template writes for a picture, and the text and ids that stand for each of these."""
        projector = self.open()[1]
        added = tokenizer.control | tokenizer.user_defined
        if projector.marker not in added:
            raise MobileLLMError(f"{self._model_path} has no token {projector.marker} for pictures. {OTHER_PROJECTOR}")
        placeholder = added.get(projector.placeholder, added[projector.marker])
        if len(parts) > MOST_PICTURES:
            raise MobileLLMError(f"The chat has {len(parts)} pictures, and may have {MOST_PICTURES}. Start a new one.")
        spellings, room = [], 2 * self._context
        for source, detail, name in reversed(parts):
            picture = Picture(sources.read(source, name), name)
            spelling: list[str | list[int]] = []
            for page, part in projector.paged_layout(picture.size, detail or self.detail):
                if isinstance(part, str):
                    spelling.append(part)
                    continue
                # A prompt that reaches this far back is only ever counted, so its oldest pictures need no identity.
                room -= (size := math.prod(projector.grid(part)))
                own = self._encoding(picture, page, part).tokens(placeholder) if room > 0 else [placeholder] * size
                spelling.append(own)
            spellings.append(spelling)
        return projector.marker, spellings[::-1]

    def in_prompt(self, prompt: list[int]) -> PromptPictures:
        """Decodes the pictures that are still to be encoded, so that a damaged one is refused before any work."""
        pictures = PromptPictures(prompt, bidirectional=self._bidirectional, axes=self._axes)
        with self._lock:
            if any(self._known.get(span.encoding.key) is not span.encoding for span in pictures.spans):
                raise MobileLLMError("The ids hold a picture of another LLM. Get them from this one's prompt_tokens().")
            waiting = [(each, *each.source) for each in pictures.unencoded() if each.source]
            for picture, group in groupby(waiting, lambda entry: entry[1]):
                own = list(group)
                tiles = picture.tiles([(page, tile) for _, _, page, tile in own], self.open()[1].filter)
                for (encoding, *_), pixels in zip(own, tiles, strict=True):
                    encoding.pixels, encoding.source = pixels, None
        return pictures

    def restore(self, tokens: list[int]) -> None:
        """Takes in the embeddings that these tokens of a saved state have brought."""
        with self._lock:
            for _, _, encoding in spans_of(tokens):
                known = self._known.setdefault(encoding.key, encoding)
                known.embeddings, known.source = encoding.embeddings, None
                self._keep(known)

    def load(self, encoding: Encoding, session: Session) -> None:
        """Puts the projector on the device, with room for this tile. Larger graphs take over the smaller's weights."""
        projector = self.open()[1]
        patches = encoding.size * projector.merge**2
        old, graphs, capacity = self._graphs, self._graphs, self._capacity
        if patches > capacity:
            usual = (part for part in projector.layout(LARGE, self.detail) if not isinstance(part, str))
            largest = max(width * height for width, height in (tile.size for tile in usual)) // projector.patch**2
            capacity = round_up(max(patches, largest), BUCKET_STEP)
            buckets = capacity, round_up(-(-capacity // projector.merge**2), MERGER_STEP)
            outputs = projector.encoder, projector.merger
            graphs = tuple(Graph({"hidden": op}, (bucket,)) for op, bucket in zip(outputs, buckets, strict=True))
            graphs = tuple(with_exact_paths(graph, self.open()[0].identity) for graph in graphs)
        try:
            for graph in graphs:
                session.loader.beside(graph, _context(graph))
            if isinstance(encoder := session.loader.beside(graphs[0], capacity), KernelExecutable):
                _add_stops(encoder.program.launches, capacity * weights_in(graphs[0]), self._watcher)
            self._graphs, self._capacity = graphs, capacity
        finally:
            self._release({*old, *graphs} - {*self._graphs}, session)

    def encode(self, encoding: Encoding, session: Session, go_on: Callable[[], bool] = lambda: True) -> None:
        """After `load`. A long pass asks `go_on` now and then, with the device at rest, and is given up if not."""
        projector, pixels = self.open()[1], encoding.pixels
        assert pixels is not None
        self._watcher[:] = [(encoding, go_on)]
        try:
            hidden = self._run(self._graphs[0], projector.encoder_inputs(pixels), session)
        except _GivenUp:
            return
        finally:
            self._watcher.clear()
            encoding.share = 0.0
        encoding.embeddings = self._run(self._graphs[1], projector.merger_inputs(hidden, pixels), session).copy()
        encoding.pixels = None
        with self._lock:
            self._keep(encoding)

    def trim(self, session: Session) -> None:
        """Frees the projector if memory is short."""
        if self._graphs and ram.available_bytes() < SHORT_BYTES:
            self._release(self._graphs, session)
            self._graphs, self._capacity = (), 0

    def close(self) -> None:
        self._recent = []
        if self._opened:
            self._opened[0].close()

    def _path(self) -> Path:
        if self.mmproj:
            return self.mmproj
        is_served = any(self._model.architecture in projectors.architectures_of(each) for each in projectors.PROJECTORS)
        if (
            is_served
            and self._model.pictures
            and (found := companions.fetch(self._model_path, companions.MMPROJ, self._progress))
        ):
            return found
        raise MobileLLMError(
            f"{self._model_path.name} has no vision projector that is supported, so it cannot look at pictures.\n"
            "Use a model that can, such as smolvlm-256m or qwen3.5-0.8b, or give this one's mmproj file (--mmproj)."
        )

    def _checked(self, file: ProjectorFile, projector: Projector) -> Projector:
        architecture, width = self._model.architecture, self._model.graph.outputs["hidden"].width
        served = projectors.architectures_of(projectors.type_of(file))
        if architecture not in served or width != projector.merger.width:
            raise MobileLLMError(
                f"{file.path} is for a {served[0]} model of width {projector.merger.width}, "
                f"and this is a {architecture} model of width {width}. {OTHER_PROJECTOR}"
            )
        return projector

    def _encoding(self, picture: Picture, page: Box, tile: Tile) -> Encoding:
        file, projector = self.open()
        key = disk_cache.key_of("tile", file.identity, picture.digest, page, tile)
        with self._lock:
            return self._known.setdefault(key, Encoding(key, *projector.grid(tile), (picture, page, tile)))

    def _keep(self, encoding: Encoding) -> None:
        self._recent = [*(each for each in self._recent if each is not encoding), encoding]
        while sum(each.embeddings.nbytes for each in self._recent if each.embeddings is not None) > KEPT_BYTES:
            del self._recent[0]

    def _run(self, graph: Graph, inputs: dict[str, Floats], session: Session) -> Floats:
        executable, tokens = session.loader.beside(graph, _context(graph)), [0] * len(next(iter(inputs.values())))
        batch = Batch([Extension(SequenceState(), tokens)], prefill=True, whole=True, inputs=inputs)
        return executable.run(batch, executable.new_cache())["hidden"]

    def _release(self, graphs: Iterable[Graph], session: Session) -> None:
        for graph in graphs:
            session.loader.release(graph)


def _add_stops(launches: list[Launch], work: int, watcher: Watcher) -> None:
    """One tile of Gemma 3 takes a phone many seconds, in which the bar should move and Ctrl-C should be heard."""

    def stop(share: float, runner: Runner) -> None:
        runner.wait()
        for encoding, go_on in watcher:
            encoding.share = share
            if not go_on():
                raise _GivenUp

    stride = -(-len(launches) // min(max(work // WORK_BETWEEN_STOPS, 1), MOST_STOPS))
    for index in range(stride, len(launches), stride):
        launches[index].before = partial(stop, index / len(launches))


def _context(graph: Graph) -> int:
    return max(graph.buckets or ())
