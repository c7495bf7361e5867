"""The tokens that a backend holds, and the ways back to an earlier one."""

from collections.abc import Callable, Iterator, Sequence

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from mobile_llm import graph as ops
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Floats, KVType
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.base import Backend, Snapshot

MAX_CHECKPOINTS = 4
CHECKPOINT_BYTES = 128 << 20  # for all but the newest


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class State:
    """`tokens` is always a true account of what the backend holds first; the backend may hold more after them.

    Ctrl-C can strike between any two lines, so the record shrinks before the backend is changed and grows after, and
    `torn` is set for as long as a change is under way.
    """

    def __init__(self, graph: ops.Graph, open_backend: Callable[..., Backend]) -> None:
        self.recurrent = any(isinstance(op, ops.DeltaRule) for op in graph.ops)  # not even one token can be rewound
        self._convolves = any(isinstance(op, ops.Conv) for op in graph.ops)
        self._caches = {op.cache for op in graph.ops if isinstance(op, ops.Attention)}
        self._open_backend = open_backend
        self.backend = open_backend(failed=None)
        self.tokens: list[int] = []
        self.checkpoints: list[Snapshot] = []  # by position
        self.undo: Snapshot | None = None  # a recurrent model's checkpoint from before a draft
        self.torn = False
        self.failure: str | None = None  # why the backend has failed, until it is replaced

    @property
    def forgets(self) -> bool:
        """Whether going back can need a checkpoint."""
        windows = (cache.window for cache in self._caches if cache.window)
        return self.recurrent or self._convolves or min(windows, default=self.backend.context) < self.backend.context

    def cache_bytes(self, kv: KVType) -> int:
        """About how large the keys and values of the tokens held are."""
        held = len(self.tokens)
        values = sum(2 * cache.kv_heads * cache.head_size * min(held, cache.window or held) for cache in self._caches)
        block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kv.upper()]]
        return values * size // block

    def submit(self, tokens: Sequence[int], outputs: int) -> None:
        self.torn = True
        self.backend.submit(tokens, outputs)
        self.tokens += tokens
        self.torn = False

    def submit_draft(self, tokens: Sequence[int]) -> None:
        """A token, and guesses at the next ones that `take_back` may have to remove."""
        if self.recurrent:
            self.undo = self.backend.snapshot(whole=False) if len(tokens) > 1 else None
        self.submit(tokens, len(tokens))

    def score(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """The tokens are not recorded: they are a test's, and no chat will go on from them."""
        self.torn = True
        yield from self.backend.score(tokens)
        self.torn = False

    def take_back(self, position: int) -> None:
        """Go back exactly to `position`. What has to be read again is read a few at a time, to give the same bits."""
        kept = self.tokens[:position]
        self.seek(position)
        while (start := len(self.tokens)) < position:
            self.submit(kept[start : start + min(FEW_TOKENS, self.backend.chunk)], 0)

    def forget(self, position: int) -> None:
        """Strike the tokens from `position` on off the record. The backend is left for the next `seek`."""
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.position <= position]
        if self.undo and self.undo.position > position:
            self.undo = None
        del self.tokens[position:]

    def seek(self, position: int) -> None:
        """Go to `position`, or as close before it as is possible. Every run of submissions begins with this."""
        if self.failure:
            try:
                self.backend = self._open_backend(failed=self.backend)
            except MobileLLMError as refusal:
                raise MobileLLMError(f"The device failed: {self.failure}. {refusal}") from refusal
            self.failure = None
        backend = self.backend
        self.forget(position)
        position = len(self.tokens)
        trusted = not (self.torn and self.forgets)  # half a submission spoils a ring or a state, but no plain cache
        self.torn = True
        if position and not (trusted and backend.earliest <= position):
            checkpoint = self.undo or (self.checkpoints[-1] if self.checkpoints else None)
            self.forget(checkpoint.position if checkpoint else 0)
            if checkpoint:
                backend.restore(checkpoint, whole=False)
        backend.rewind(len(self.tokens))
        self.torn = False

    def checkpoint(self) -> None:
        """Keep a way back to here. The first one, which ends the system message, outlasts those after it."""
        if not self.tokens or (self.checkpoints and self.checkpoints[-1].position == len(self.tokens)):
            return
        kept = [*self.checkpoints, self.backend.snapshot(whole=False)]
        if len(kept) > MAX_CHECKPOINTS:
            del kept[1]
        while sum(checkpoint.nbytes for checkpoint in kept[:-1]) > CHECKPOINT_BYTES:
            del kept[1 if len(kept) > 3 else 0]
        self.checkpoints = kept

    def restore(self, tokens: list[int], whole: Snapshot, checkpoints: list[Snapshot]) -> None:
        self.seek(0)
        self.torn = True
        self.backend.restore(whole, whole=True)
        self.tokens = tokens
        self.checkpoints = checkpoints
        self.torn = False

    def fail(self, error: DeviceError) -> None:
        """The next `seek` opens the next path."""
        self.forget(0)
        self.failure = str(error).partition("\n")[0].rstrip(".") or "no cause was given"

    def close(self) -> None:
        self.forget(0)
        self.backend.close()
