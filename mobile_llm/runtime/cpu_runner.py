"""Runs a program on the CPU: a submission is one call for each thread, which goes through a table of launches."""

import contextlib
import ctypes
import mmap
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import SLACK, Argument, Buffer, Groups, Launch
from mobile_llm.device.affinity import Placement
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.config import round_up
from mobile_llm.kernels.cpu import ENTRY, CPUConfig
from mobile_llm.kernels.gpu import LARGEST_BUFFER
from mobile_llm.runtime.runner import Progress, Runner, fill
from mobile_llm.runtime.threads import ThreadPool
from mobile_llm.weights.gguf_file import READ_THREADS


@dataclass
class Submission:
    work: list[tuple[Launch, Groups]]
    table: NDArray[np.int64] | None = None  # as dispatch.cl reads it
    entries: object = None  # the runner's when the table was made; it has new ones once a buffer has moved


class CPURunner(Runner):
    """The kernels built by clang, on threads of our own. Buffers are the process's memory."""

    max_alloc = LARGEST_BUFFER

    def __init__(self, config: CPUConfig, placement: Placement | int) -> None:
        self.config, self.pool = config, ThreadPool(placement)
        self._memory: dict[Buffer, NDArray[np.uint8]] = {}  # replaced, never changed, as a late thread may hold it
        self._kernels: dict[Launch, tuple[Any, int]] = {}  # the entry point of its program, and its number there
        self._entries: dict[Launch, NDArray[np.int64]] = {}

    @property
    def threads(self) -> int:
        return self.pool.threads

    def build(self, launches: list[Launch], progress: Progress) -> None:
        kernels = {launch.kernel: [type(argument) for argument in launch.arguments] for launch in launches}
        numbers, entry = {kernel: number for number, kernel in enumerate(kernels)}, self._compile(kernels)
        self._kernels |= {launch: (entry, numbers[launch.kernel]) for launch in launches}

    def _compile(self, kernels: dict[Any, list[type]]) -> Any:
        entry = compilers.build_library(self.config.program(kernels), self.config.march).run_launches
        entry.argtypes, entry.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int), None
        return entry

    def allocate(self, buffers: dict[Buffer, int], progress: Progress) -> None:
        """A state gets room for a full context at once: the system gives it pages only as they are used."""
        new = [buffer for buffer in buffers if buffer not in self._memory]
        weights, states = ([buffer for buffer in new if buffer.role == role] for role in ("weights", "state"))
        made = _arena(weights, huge=True) | _arena([each for each in new if each.role not in ("weights", "state")])
        made |= {buffer: _zeros(buffer.nbytes + SLACK) for buffer in states}
        total, done = sum(buffer.nbytes for buffer in weights), 0
        for buffer in made.keys() - weights:
            fill(made[buffer], buffer)
        with ThreadPoolExecutor(min(self.threads or 1, READ_THREADS)) as loaders:
            try:
                for buffer, _ in zip(weights, loaders.map(lambda each: fill(made[each], each), weights), strict=True):
                    progress("Loading weights", done := done + buffer.nbytes, total)
            finally:
                loaders.shutdown(cancel_futures=True)
        self._memory = self._memory | made

    def release(self, launches: list[Launch], buffers: list[Buffer]) -> None:
        self.wait()
        gone = {*launches, *buffers}
        self._kernels = {launch: kernel for launch, kernel in self._kernels.items() if launch not in gone}
        self._memory = {buffer: memory for buffer, memory in self._memory.items() if buffer not in gone}
        self._entries = {}

    def grow(self, buffer: Buffer, nbytes: int) -> None:
        old = self._memory[buffer]
        if nbytes + SLACK > old.nbytes:
            self.wait()
            new = _zeros(2 * nbytes + SLACK)
            new[: old.nbytes] = old
            self._entries, self._memory = {}, self._memory | {buffer: new}

    def copy(self, buffer: Buffer, source: int, target: int, nbytes: int) -> None:
        self.wait()
        self._memory[buffer][target : target + nbytes] = self._memory[buffer][source : source + nbytes]

    def prepare(self, work: list[tuple[Launch, Groups]]) -> Submission:
        return Submission(work)

    def start(self, prepared: Submission) -> None:
        self.wait()
        entry, _ = self._kernels[prepared.work[0][0]] if prepared.work else next(iter(self._kernels.values()))
        self.pool.start(entry, self._table(prepared), self._memory)

    def wait(self) -> None:
        self.pool.wait()

    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None:
        self.wait()
        self._memory[buffer][start : start + values.nbytes] = values.reshape(-1).view(np.uint8)

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        self.wait()
        return self._memory[buffer][start : start + nbytes].copy()

    def host_memory(self, buffer: Buffer) -> NDArray[np.uint8]:
        return self._memory[buffer]

    def close(self) -> None:
        self.pool.close()
        self._memory, self._entries = {}, {}

    def _table(self, prepared: Submission) -> NDArray[np.int64]:
        if prepared.table is None or prepared.entries is not self._entries:
            table = np.stack([*(self._entry(launch) for launch, _ in prepared.work), np.full(ENTRY, -1)])
            groups = np.array([groups for _, groups in prepared.work], np.int64).reshape(-1, 3)
            table[:-1, 0], table[:-1, 2:4] = groups.prod(axis=1).cumsum(), groups[:, :2]
            prepared.table, prepared.entries = table, self._entries
        return prepared.table

    def _entry(self, launch: Launch) -> NDArray[np.int64]:
        if launch not in self._entries:
            words = [0, self._kernels[launch][1], 0, 0, *map(self._word, launch.arguments)]
            self._entries[launch] = np.array(words + [0] * (ENTRY - len(words)), np.int64)
        return self._entries[launch]

    def _word(self, argument: Argument) -> int:
        if isinstance(argument, Buffer):
            return self._memory[argument].ctypes.data
        return struct.unpack("i", struct.pack("f", argument))[0] if isinstance(argument, float) else argument


def _arena(buffers: list[Buffer], *, huge: bool = False) -> dict[Buffer, NDArray[np.uint8]]:
    """One buffer after the other."""
    ends = np.cumsum([0, *(round_up(buffer.nbytes + SLACK, 128) for buffer in buffers)])
    memory = _zeros(int(ends[-1]) + 1, huge=huge)
    return {buffer: memory[start:end] for buffer, start, end in zip(buffers, ends, ends[1:], strict=False)}


def _zeros(nbytes: int, *, huge: bool = False) -> NDArray[np.uint8]:
    """Weights stream faster from huge pages."""
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise DeviceError(f"{nbytes} bytes of memory were refused ({error.strerror})") from error
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
