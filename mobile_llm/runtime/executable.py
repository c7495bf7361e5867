"""A graph that is ready to run. It holds no sequence: those are in the KV cache that each run is given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.batch import Batch
from mobile_llm.graph import Floats
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.kv_cache import KVCache


@dataclass(frozen=True)
class Info:
    """What a model runs on, and why."""

    backend: str  # "opencl", "native" or "numpy"
    vendor: str
    gpu: str | None  # None on a CPU
    kernels: str | None  # "adreno", "mali", "generic" or "cpu"; None for NumPy
    reason: str


@dataclass(frozen=True)
class Candidates:
    """Every token whose logit is at least min(logits), in no order: TOP_CANDIDATES or more, or the whole vocabulary."""

    tokens: NDArray[np.int32]
    logits: Floats
    guess: int = 0  # the token that a Relay has drafted to follow


class Outputs(ABC):
    """The results of a run that may still be under way. Each method waits for it. They last until the next run."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def candidates(self) -> list[Candidates]:
        """The highest logits of each of the batch's outputs. Raises DeviceError if any logit is not finite."""

    @abstractmethod
    def logits(self, output: int) -> Floats:
        """All the logits of one of the batch's outputs: [vocabulary]."""

    @abstractmethod
    def head(self, tokens: Sequence[int]) -> Floats:
        """Make up to FEW_TOKENS tokens of a `whole` batch, by index, its outputs, and give all their logits."""

    @abstractmethod
    def __getitem__(self, name: str) -> Floats:
        """A named output of a `whole` batch: [tokens, width]."""


class Executable(ABC):
    """Any method, and any of Outputs, may raise DeviceError; the executable is then of no use."""

    info: Info
    context: int  # the most tokens of one sequence
    chunk: int  # tokens of a prefill batch
    largest_batch: int  # as many or more, for tokens that must go together
    short_turn = 0  # up to this many tokens of a prompt are read sooner by decode steps than by prefill
    state_format: str  # snapshots carry over between executables of one model, context and kv type that agree on this
    failures: tuple[str, ...] = ()  # what failed in mid-reply before this one took over, for the choice of the next

    def run(self, batch: Batch, cache: KVCache) -> Outputs:
        """Add the batch's tokens to their sequences. May return before the work is done; CacheFull does no work."""
        most = self.largest_batch if batch.prefill else FEW_TOKENS
        sizes_fit = all(0 <= each.outputs <= len(each.tokens) > 0 for each in batch.extensions)
        if not (sizes_fit and 0 < len(batch.tokens) <= most and len(batch.outputs) <= FEW_TOKENS):
            raise ValueError(f"cannot take {len(batch.tokens)} tokens with {len(batch.outputs)} outputs")
        if batch.last_position >= self.context:
            raise ValueError(f"cannot take a token at position {batch.last_position} of {self.context}")
        for extension in batch.extensions:
            cache.reserve(extension.sequence, len(extension.tokens))
        for extension in batch.extensions:
            extension.sequence.torn = True
        outputs = self._start(batch)
        for extension in batch.extensions:
            cache.advance(extension.sequence, len(extension.tokens))
        return outputs

    @abstractmethod
    def _start(self, batch: Batch) -> Outputs:
        """Each sequence has the pages for its new tokens."""

    @abstractmethod
    def new_cache(self) -> KVCache:
        """An empty cache, over the same memory as any earlier one, which must not be used again."""

    @abstractmethod
    def close(self) -> None:
        """Free the memory and end the threads."""
