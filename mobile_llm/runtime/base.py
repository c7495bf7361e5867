"""What the engine asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mobile_llm.graph import Floats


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


@dataclass(frozen=True)
class Snapshot:
    """A backend's state after `position` tokens, as bytes that only the same model, path and settings can read."""

    position: int
    arrays: list[NDArray[np.uint8]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class Backend(ABC):
    """Runs one graph over one sequence of tokens. Any method may raise DeviceError; the backend is then of no use."""

    info: Info
    context: int  # the most tokens that it can hold
    chunk: int  # the most tokens in one submission
    position: int  # the tokens that it holds, those just submitted included
    state_format: str  # snapshots carry over between backends of one model, context and kv type that agree on this
    failures: tuple[str, ...] = ()  # what failed in mid-reply before this one took over, for the choice of the next

    @abstractmethod
    def submit(self, tokens: Sequence[int], outputs: int) -> None:
        """Start on the next 1 to `chunk` tokens, with logits for the last `outputs` (0 to FEW_TOKENS) of them.

        May return before the work is done. Every other call, and the next submission, waits for it.
        """

    @abstractmethod
    def wait(self) -> None:
        """Return once the last submission is done."""

    @abstractmethod
    def candidates(self) -> list[Candidates]:
        """The highest logits of each output of the last submission. Raises DeviceError if any logit is not finite."""

    @abstractmethod
    def logits(self, output: int) -> Floats:
        """All the logits of one output of the last submission: [vocabulary]."""

    @abstractmethod
    def score(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """Take the next 1 to `chunk` tokens as a prompt, and yield the logits of all, a few rows at a time."""

    @property
    @abstractmethod
    def earliest(self) -> int:
        """The lowest position but 0 that `rewind` can reach now.

        It is 0 with full attention, at least FEW_TOKENS back with sliding windows and convolutions (less, just
        after a `restore`), and `position` itself with a delta rule.
        """

    @abstractmethod
    def rewind(self, position: int) -> None:
        """Forget the tokens from `position` on. It must be 0, or between `earliest` and `self.position`."""

    @abstractmethod
    def snapshot(self, *, whole: bool) -> Snapshot:
        """Copy the state out. Unless `whole`, only the part that `rewind` cannot bring back (a checkpoint)."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, *, whole: bool) -> None:
        """Go to a snapshot. A checkpoint is valid while the tokens before its position have not been replaced."""

    @abstractmethod
    def close(self) -> None:
        """Free the memory and end the threads."""
