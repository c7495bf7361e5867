"""Runs a program on the CPU: a submission is one call for each thread, which walks a table of launches."""

import contextlib
import ctypes
import mmap
import queue
import struct
import threading
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import SLACK, Argument, Buffer, Groups, Launch
from mobile_llm.device.context import device_errors, open_queue
from mobile_llm.device.driver import load_opencl
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.config import round_up
from mobile_llm.kernels.cpu import ENTRY, TALLY, CPUConfig
from mobile_llm.runtime.runner import Progress, Runner, fill


class CPURunner(Runner):
    """Buffers are the process's own memory, and kernels get their addresses."""

    def __init__(self, config: CPUConfig, threads: int) -> None:
        self.config, self.threads = config, threads
        self._memory: dict[Buffer, NDArray[np.uint8]] = {}
        self._numbers: dict[Launch, int] = {}  # of their kernels
        self._entries: dict[Launch, NDArray[np.int64]] = {}

    @abstractmethod
    def _compile(self, kernels: dict[Any, list[type]]) -> None: ...

    def build(self, launches: list[Launch], progress: Progress) -> None:
        kernels = {launch.kernel: [type(argument) for argument in launch.arguments] for launch in launches}
        numbers = {kernel: number for number, kernel in enumerate(kernels)}
        self._numbers = {launch: numbers[launch.kernel] for launch in launches}
        self._compile(kernels)

    def allocate(self, buffers: dict[Buffer, int], progress: Progress) -> None:
        """Caches get their full size at once: the system gives them pages only as they are used."""
        weights = [buffer for buffer in buffers if buffer.role == "weights"]
        self._memory = _arena(weights, huge=True) | _arena([b for b in buffers if b.role != "weights"], huge=False)
        total, done = sum(buffer.nbytes for buffer in weights), 0
        for buffer, memory in self._memory.items():
            fill(memory, buffer)
            if buffer.role == "weights":
                progress("Loading weights", done := done + buffer.nbytes, total)
        addresses = {buffer: memory.ctypes.data for buffer, memory in self._memory.items()}
        for launch, number in self._numbers.items():
            words = [0, number, 0, 0, *(_word(argument, addresses) for argument in launch.arguments)]
            self._entries[launch] = np.array(words + [0] * (ENTRY - len(words)), np.int64)

    def grow(self, buffer: Buffer, nbytes: int) -> None:
        """It has had its full size from the start."""

    def prepare(self, work: list[tuple[Launch, Groups]]) -> NDArray[np.int64]:
        table = np.stack([*(self._entries[launch] for launch, _ in work), np.full(ENTRY, -1)])
        groups = np.array([groups for _, groups in work], np.int64).reshape(-1, 3)
        table[:-1, 0], table[:-1, 2:4] = groups.prod(axis=1).cumsum(), groups[:, :2]
        return table

    def write(self, buffer: Buffer, values: np.ndarray) -> None:
        self.wait()
        self._memory[buffer][: values.nbytes] = values.reshape(-1).view(np.uint8)

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        self.wait()
        return self._memory[buffer][start : start + nbytes].copy()

    def close(self) -> None:
        self.wait()
        self._memory, self._entries = {}, {}


class NativeRunner(CPURunner):
    """The kernels built by clang, on threads of our own. The thread that waits for the work joins in it."""

    def __init__(self, config: CPUConfig, threads: int) -> None:
        super().__init__(config, threads)
        self._jobs: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._job: tuple[Any, ...] | None = None
        self._workers = 0

    def _compile(self, kernels: dict[Any, list[type]]) -> None:
        library = compilers.build_library(self.config.program(kernels, pocl=False), self.config.march)
        self._walk = library.walk_on_thread
        self._walk.argtypes, self._walk.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int), None

    def start(self, prepared: NDArray[np.int64]) -> None:
        self.wait()
        # Each job has tallies of its own and keeps its memory alive, so a thread that comes late does no harm.
        tallies = (ctypes.c_int * (TALLY * (2 + self.threads)))()
        self._job = (self._walk, prepared.ctypes.data, tallies, self.threads, prepared, self._memory)
        for worker in range(self.threads - 1):
            if worker >= self._workers:
                threading.Thread(target=_work, args=[self._jobs], name="mobile-llm", daemon=True).start()
                self._workers += 1
            self._jobs.put(self._job)

    def wait(self) -> None:
        if self._job:
            self._walk(*self._job[1:4])
            self._job = None

    def close(self) -> None:
        super().close()
        for _ in range(self._workers):
            self._jobs.put(None)
        self._workers = 0

    def __del__(self) -> None:
        self.close()


class PoCLRunner(CPURunner):
    """The same walk as one launch on an OpenCL CPU device, a work-group for each thread."""

    def __init__(self, config: CPUConfig, threads: int, profile: Profile, device: Any) -> None:
        super().__init__(config, threads)
        self.profile, self.device = profile, device
        self._cl, self._queue = load_opencl(), open_queue(profile, device)
        self._table: NDArray[np.int64] | None = None  # while it is being walked

    def _compile(self, kernels: dict[Any, list[type]]) -> None:
        program = compilers.build_program(self._queue, self.profile, self.config.program(kernels, pocl=True), "")
        self._kernel = self._cl.Kernel(program, "walk_on_pocl")

    def start(self, prepared: NDArray[np.int64]) -> None:
        self.wait()
        self._tallies = np.zeros(TALLY * (2 + self.threads), np.int32)
        self._table = prepared
        for i, word in enumerate(
            [np.uint64(prepared.ctypes.data), np.uint64(self._tallies.ctypes.data), np.int32(self.threads)]
        ):
            self._kernel.set_arg(i, word)
        with device_errors():
            self._cl.enqueue_nd_range_kernel(self._queue, self._kernel, (self.threads,), (1,))
            self._queue.flush()

    def wait(self) -> None:
        if self._table is not None:
            try:
                with device_errors():
                    self._queue.finish()
            except DeviceError:
                self._table = None  # so that closing does not fail too
                raise
            self._table = None

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, DeviceError):  # the queue may never have opened
            self.wait()


def _work(jobs: queue.SimpleQueue[tuple[Any, ...] | None]) -> None:
    while job := jobs.get():
        job[0](*job[1:4])
        del job


def _word(argument: Argument, addresses: dict[Buffer, int]) -> int:
    if isinstance(argument, Buffer):
        return addresses[argument]
    return struct.unpack("i", struct.pack("f", argument))[0] if isinstance(argument, float) else argument


def _arena(buffers: list[Buffer], *, huge: bool) -> dict[Buffer, NDArray[np.uint8]]:
    """Zeroed memory, one buffer after the other. Weights stream faster from huge pages."""
    ends = np.cumsum([0, *(round_up(buffer.nbytes + SLACK, 128) for buffer in buffers)])
    try:
        pages = mmap.mmap(-1, int(ends[-1]) + 1, mmap.MAP_PRIVATE)
    except OSError as error:
        raise DeviceError(f"{ends[-1]} bytes of memory were refused ({error.strerror})") from error
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return {buffer: memory[start:end] for buffer, start, end in zip(buffers, ends, ends[1:], strict=False)}
