"""What runs a program's launches and holds its buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import Buffer, Copy, Groups, Launch

# An input of up to this size lasts for one submission, as a GPU maps it again behind each. A larger one lasts.
REMAPPED_BYTES = 1 << 20

Progress = Callable[[str, int, int], None]  # label, done, total


def no_progress(label: str, done: int, total: int) -> None:
    """For work that nobody follows."""


class Runner(ABC):
    """Work runs in the order in which it is asked for. Any failure of the device is a DeviceError."""

    max_alloc: int  # bytes

    @abstractmethod
    def build(self, launches: list[Launch], progress: Progress) -> None:
        """Make the launches' kernels, from the cache where possible."""

    @abstractmethod
    def allocate(self, buffers: dict[Buffer, int], progress: Progress) -> None:
        """Make those that are new at these first sizes, with their content, and bind the launches that were built."""

    @abstractmethod
    def release(self, launches: list[Launch], buffers: list[Buffer]) -> None:
        """Forget these launches, and free these buffers."""

    @abstractmethod
    def grow(self, buffer: Buffer, nbytes: int) -> None:
        """Lengthen a buffer with zeros, unless it is that long already."""

    @abstractmethod
    def copy(self, buffer: Buffer, source: int, target: int, nbytes: int) -> None:
        """Between two parts of a buffer that do not overlap."""

    @abstractmethod
    def prepare(self, work: list[tuple[Launch, Groups]]) -> Any:
        """Something that `start` takes, any number of times."""

    @abstractmethod
    def start(self, prepared: Any) -> None:
        """May return before the work is done."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None:
        """An input is written from its start, and lasts for one `start`."""

    @abstractmethod
    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        """A copy, once the work before it is done."""

    def follow(self, written: Mapping[Buffer, np.ndarray], copies: Sequence[Copy], prepared: Any) -> None:
        """Write inputs, copy into them and start, behind the work under way and with no wait. Only a GPU can."""
        raise NotImplementedError

    def host_memory(self, buffer: Buffer) -> NDArray[np.uint8] | None:
        """The buffer itself, if any thread may write the parts of it that no launch is reading."""
        return None

    @abstractmethod
    def close(self) -> None: ...


def fill(memory: NDArray[np.uint8], buffer: Buffer) -> None:
    """Copy a buffer's content into its memory, front to back: scattered writes to mapped memory are very slow."""
    start = 0
    for part in buffer.content() if buffer.content else ():
        memory[start : start + part.nbytes] = part.reshape(-1).view(np.uint8)
        start += part.nbytes
