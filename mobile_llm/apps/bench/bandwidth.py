"""How fast a device reads memory, which is the ceiling of decoding, and how fast it takes an upload."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from mobile_llm.compiler.program import SLACK, Buffer, Groups, Launch, buffers_of
from mobile_llm.device import ram
from mobile_llm.device.context import device_errors, open_queue
from mobile_llm.device.driver import load_opencl
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import library
from mobile_llm.runtime.cpu_runner import CPURunner
from mobile_llm.runtime.executable import Executable
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.runner import Runner

MIB = 1 << 20
FEWEST_BYTES, MOST_BYTES = 128 * MIB, 1024 * MIB  # a phone's caches hold up to some 40 MiB, a desktop's 100 and more
UPLOAD_BYTES = 64 * MIB
PATTERNS = ((MIB, 1), (MIB, 4), (MIB // 16, 1))  # the bytes that a group reads, and in how many streams
SUBMISSION_SECONDS = 0.02  # long enough to hide the wait, short enough for a phone's screen


def probe_bytes() -> int:
    """A sixteenth of the free memory, within the limits."""
    available = ram.available_bytes()
    if available < 3 * FEWEST_BYTES:
        raise MobileLLMError("Too little memory is free to measure the bandwidth. Close some apps.")
    return min(max(available // 16, FEWEST_BYTES), MOST_BYTES) // MIB * MIB


class Bandwidth:
    """Holds a large buffer on the device of an unused runner, which it takes over, to be read again and again.

    It keeps the fastest of a few patterns of access. Each must give the right sum, so none can have skipped a byte.
    """

    def __init__(self, runner: Runner, nbytes: int | None = None) -> None:
        assert isinstance(runner, GPURunner | CPURunner)
        self._runner, self._expected = runner, 0
        self.nbytes = nbytes or probe_bytes()
        lanes, largest = 1, self.nbytes
        if isinstance(runner, GPURunner):
            runner.config = replace(runner.config, image=False)  # the kernel takes a plain buffer
            lanes, largest = runner.config.group, (runner.profile.max_alloc - SLACK) // MIB * MIB
            self.nbytes = min(self.nbytes, runner.profile.global_bytes // 4 // MIB * MIB)
        kernel = library.kernel(runner.config, "read_bandwidth", 1 << lanes.bit_length() - 1)
        sizes = {start: min(largest, self.nbytes - start) for start in range(0, self.nbytes, largest)}
        pieces = [Buffer("weights", size, partial(self._noise, start, size)) for start, size in sizes.items()]

        def reading(piece: Buffer, run: int, streams: int) -> tuple[Launch, Groups]:
            steps, groups = run // (16 * kernel.vector * kernel.lanes), (piece.nbytes // run, 1, 1)
            gap, stride = (kernel.lanes, 4 * kernel.lanes) if streams == 1 else (steps * kernel.lanes, kernel.lanes)
            sums = Buffer("floats", 4 * groups[0] * kernel.lanes)
            return Launch(kernel, [piece, steps, gap, stride, sums], lambda _: groups), groups

        patterns = [[reading(piece, *pattern) for piece in pieces] for pattern in PATTERNS]
        launches = [launch for work in patterns for launch, _ in work]
        try:
            runner.build(launches, lambda *_: None)
            runner.allocate({buffer: buffer.nbytes for buffer in buffers_of(launches)}, lambda *_: None)
            seconds, work = min(((self._trial(work), work) for work in patterns), key=lambda trial: trial[0])
            self._passes = min(max(1, round(SUBMISSION_SECONDS / seconds)), 64)
            self._prepared = runner.prepare(work * self._passes)
        except BaseException:
            runner.close()
            raise

    @classmethod
    def beside(cls, executable: Executable, nbytes: int | None = None) -> Self | None:
        """On the same device and count of threads as an executable. None for NumPy."""
        return cls(_twin(executable.runner), nbytes) if isinstance(executable, KernelExecutable) else None

    def measure(self, seconds: float = 0.25) -> float:
        """Bytes a second, on average over about this long."""
        elapsed, submissions = 0.0, 0
        while not submissions or elapsed < seconds:
            elapsed += run_seconds(self._runner, self._prepared)
            submissions += 1
        return submissions * self._passes * self.nbytes / elapsed

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _noise(self, start: int, nbytes: int) -> Iterator[np.ndarray]:
        """No two pages are alike, so the system can neither share nor compress them."""
        block = np.random.default_rng(0).integers(1 << 32, size=MIB // 4, dtype=np.uint32)
        for number in range(start // MIB, (start + nbytes) // MIB):
            words = block + np.uint32(number)
            self._expected += int(words.sum(dtype=np.uint32))
            yield words

    def _trial(self, work: list[tuple[Launch, Groups]]) -> float:
        prepared, total = self._runner.prepare(work), 0
        seconds = min(run_seconds(self._runner, prepared) for _ in range(3))
        for launch, _ in work:
            sums = launch.arguments[-1]
            assert isinstance(sums, Buffer)
            total += int(self._runner.read(sums, 0, sums.nbytes).view(np.uint32).sum(dtype=np.uint32))
        if (total - self._expected) % (1 << 32):
            raise DeviceError("it read back other bytes than were written")
        return seconds


def read_bandwidth(runner: Runner) -> float:
    """Bytes a second on the device of an unused runner, which is then closed."""
    with Bandwidth(runner) as bandwidth:
        return statistics.median(bandwidth.measure(0.1) for _ in range(5))


def run_seconds(runner: Runner, prepared: Any) -> float:
    began = time.perf_counter()
    runner.start(prepared)
    runner.wait()
    return time.perf_counter() - began


def upload_speeds(profile: Profile, device: Any) -> dict[str, float]:
    """Bytes a second into a new buffer: "copy" by the driver, and "map" by writing into host-visible memory."""
    cl, queue = load_opencl(), open_queue(profile, device)
    source = np.full(min(UPLOAD_BYTES, profile.max_alloc), 0x5A, np.uint8)

    def copy() -> None:
        cl.enqueue_copy(queue, cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, source.nbytes), source)

    def map() -> None:
        memory = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.ALLOC_HOST_PTR, source.nbytes)
        mapped, _ = cl.enqueue_map_buffer(
            queue, memory, cl.map_flags.WRITE_INVALIDATE_REGION, 0, source.shape, np.uint8
        )
        mapped[:] = source
        mapped.base.release(queue)

    def speed(upload: Callable[[], None]) -> float:
        began = time.perf_counter()
        upload()
        queue.finish()
        return source.nbytes / (time.perf_counter() - began)

    with device_errors():
        return {upload.__name__: statistics.median(speed(upload) for _ in range(3)) for upload in (copy, map)}


def _twin(runner: Runner) -> Runner:
    if isinstance(runner, GPURunner):
        return GPURunner(runner.config, runner.profile, runner.device, runner.placement)
    assert isinstance(runner, CPURunner)
    return CPURunner(runner.config, runner.pool.placement)
