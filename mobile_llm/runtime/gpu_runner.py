"""Runs a program on an OpenCL device. Arguments are bound once, so a submission only enqueues."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.program import SLACK, Buffer, Copy, Groups, Launch, kernels_of
from mobile_llm.device.affinity import Affinity, Placement, for_gpu_host
from mobile_llm.device.context import device_errors, open_queue
from mobile_llm.device.driver import load_opencl, own_threads
from mobile_llm.device.profile import Profile
from mobile_llm.device.toolchain import BuildRefused
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import compilers
from mobile_llm.kernels.config import round_up
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import Kernel
from mobile_llm.runtime.runner import REMAPPED_BYTES, Progress, Runner, fill
from mobile_llm.runtime.watch import Watch

FIRST_FLUSH = 8  # launches; the device starts on these while the rest are enqueued
# A forked child never frees these: a thread of the driver may have held its lock at the fork, and is gone.
_inherited: list["GPURunner"] = []


class GroupTooLarge(DeviceError):
    """A kernel was built, but cannot run with as many lanes as its config gives it."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"a kernel can have only {limit} work-items in a group")
        self.limit = limit


class GPURunner(Runner):
    def __init__(self, config: GPUConfig, profile: Profile, device: Any, placement: Placement | None = None) -> None:
        self.config, self.profile, self.device = config, profile, device
        self.max_alloc = profile.max_alloc
        self._cl, self._queue = load_opencl(), open_queue(profile, device)
        self._kernels: dict[Launch, Any] = {}
        self._unbound: dict[Launch, Any] = {}  # built, and waiting for their buffers
        self._memory: dict[Buffer, Any] = {}
        self._images: dict[tuple[Buffer, int], Any] = {}  # views of buffers, by the words in a texel
        self._users: dict[Buffer, list[tuple[Launch, int]]] = {}  # the arguments that must follow a growth
        # An input is mapped again behind each submission, so that filling it for the next needs no wait of its own.
        self._mapped: dict[Buffer, NDArray[np.uint8]] = {}
        self._sent: dict[Buffer, int] = {}
        self._busy, self._watch = False, Watch()
        watcher, self.placement = self._watch.thread_id, placement or Placement()
        self._affinity = Affinity(self.placement, for_gpu_host, lambda: [watcher, *own_threads()])

    def build(self, launches: list[Launch], progress: Progress) -> None:
        cl, kernels = self._cl, kernels_of(launches)
        programs: dict[Kernel, Any] = {}
        with device_errors():
            for kernel in kernels:
                programs[kernel] = self._program(kernel)
                query = cl.kernel_work_group_info.WORK_GROUP_SIZE
                limit = cl.Kernel(programs[kernel], kernel.name).get_work_group_info(query, self._queue.device)
                if limit < kernel.lanes:
                    raise GroupTooLarge(limit)
                progress("Building kernels", len(programs), len(kernels))
            self._unbound = {launch: cl.Kernel(programs[launch.kernel], launch.kernel.name) for launch in launches}

    def _program(self, kernel: Kernel) -> Any:
        try:
            return compilers.build_program(self._queue, self.profile, self.config.program(kernel), self.config.options)
        except BuildRefused as error:
            raise BuildRefused(f"{kernel.locate(str(error))}: {error}") from error

    def allocate(self, buffers: dict[Buffer, int], progress: Progress) -> None:
        buffers = {buffer: nbytes for buffer, nbytes in buffers.items() if buffer not in self._memory}
        total, done = sum(nbytes for buffer, nbytes in buffers.items() if buffer.role == "weights"), 0
        with device_errors():
            for buffer, nbytes in buffers.items():
                self._memory[buffer] = self._filled(buffer) if buffer.content else self._zeros(buffer, nbytes)
                if buffer.role == "weights":
                    progress("Loading weights", done := done + nbytes, total)
            for launch, kernel in self._unbound.items():
                for index, argument in enumerate(launch.arguments):
                    if not isinstance(argument, Buffer):
                        kernel.set_arg(
                            index, np.float32(argument) if isinstance(argument, float) else np.int32(argument)
                        )
                        continue
                    words = launch.images.get(index)
                    kernel.set_arg(index, self._image(argument, words) if words else self._memory[argument])
                    if argument.role == "state":
                        self._users.setdefault(argument, []).append((launch, index))
            self._kernels, self._unbound = self._kernels | self._unbound, {}
            self._watch.call(self._queue.finish)

    def release(self, launches: list[Launch], buffers: list[Buffer]) -> None:
        self.wait()
        with device_errors():
            for buffer in buffers:
                if buffer in self._mapped:
                    self._unmap(self._mapped.pop(buffer))
                for held in (self._memory, self._sent, self._users):
                    held.pop(buffer, None)
        for launch in launches:
            self._kernels.pop(launch, None)
        self._images = {key: image for key, image in self._images.items() if key[0] in self._memory}
        self._users = {key: [use for use in uses if use[0] in self._kernels] for key, uses in self._users.items()}

    def _new(self, buffer: Buffer, nbytes: int) -> Any:
        flags = self._cl.mem_flags
        access = flags.READ_ONLY if buffer.content else flags.READ_WRITE
        visible = self.config.memory != "copy" or buffer.role in ("input", "output")
        line = self.config.image_line if buffer.role in self.config.images else 0
        size = round_up(nbytes + SLACK, line or 1)
        return self._cl.Buffer(self._queue.context, access | (flags.ALLOC_HOST_PTR if visible else 0), size)

    def _image(self, buffer: Buffer, words: int) -> Any:
        if (buffer, words) not in self._images:
            cl, memory, line = self._cl, self._memory[buffer], self.config.image_line
            view = cl.ImageDescriptor()
            view.image_type = cl.mem_object_type.IMAGE2D if line else cl.mem_object_type.IMAGE1D_BUFFER
            view.shape = (line // (4 * words), memory.size // line) if line else (memory.size // (4 * words),)
            view.pitches, view.num_mip_levels, view.num_samples, view.buffer = (line, 0), 0, 0, memory
            order = cl.channel_order.RGBA if words == 4 else cl.channel_order.RG
            texel = cl.ImageFormat(order, cl.channel_type.UNSIGNED_INT32)
            self._images[buffer, words] = cl.Image(self._queue.context, cl.mem_flags.READ_ONLY, texel, desc=view)
        return self._images[buffer, words]

    def _zeros(self, buffer: Buffer, nbytes: int) -> Any:
        memory = self._new(buffer, nbytes)
        self._cl.enqueue_fill_buffer(self._queue, memory, np.int32(0), 0, memory.size)
        return memory

    def _filled(self, buffer: Buffer) -> Any:
        cl, size = self._cl, buffer.nbytes + SLACK
        if self.config.memory == "svm" and buffer.role == "weights" and not self.config.image:
            memory = cl.SVMAllocation(self._queue.context, size, 128, cl.svm_mem_flags.READ_ONLY, self._queue)
            with memory.map_rw(self._queue) as mapped:
                fill(np.frombuffer(mapped, np.uint8), buffer)
            return memory
        memory = self._new(buffer, buffer.nbytes)
        mapped = self._map(memory, cl.map_flags.WRITE_INVALIDATE_REGION, 0, size)
        fill(mapped, buffer)
        mapped[buffer.nbytes :] = 0
        self._unmap(mapped)
        return memory

    def _map(self, memory: Any, flags: int, start: int, nbytes: int, *, wait: bool = True) -> NDArray[np.uint8]:
        polling = wait and self._busy and self.config.polling
        mapped, event = self._cl.enqueue_map_buffer(
            self._queue, memory, flags, start, nbytes, np.uint8, is_blocking=wait and not polling
        )
        if polling:
            self._poll(event)
        return mapped

    def _poll(self, event: Any) -> None:
        """Keeps this core awake, since some phones slow their memory down while every core sleeps."""
        self._queue.flush()
        while event.command_execution_status > self._cl.command_execution_status.COMPLETE and not self._watch.hung:
            os.sched_yield()
        event.wait()  # returns at once, raises if the work failed, and makes its results visible

    def _unmap(self, mapped: Any) -> None:
        mapped.base.release(self._queue)

    def grow(self, buffer: Buffer, nbytes: int) -> None:
        if nbytes + SLACK <= self._memory[buffer].size:
            return
        with device_errors():
            old, new = self._memory[buffer], self._zeros(buffer, nbytes)
            self._cl.enqueue_copy(self._queue, new, old, byte_count=old.size - SLACK)
            self._watch.call(self._queue.finish)  # so that only one cache at a time is held twice
            try:
                self._bind(buffer, new)
            except KeyboardInterrupt:  # or some kernels would write the old buffer, and some read the new
                self._bind(buffer, new)
                raise

    def _bind(self, buffer: Buffer, memory: Any) -> None:
        self._memory[buffer] = memory
        for launch, index in self._users[buffer]:
            self._kernels[launch].set_arg(index, memory)

    def copy(self, buffer: Buffer, source: int, target: int, nbytes: int) -> None:
        self.transfer(Copy(buffer, source, buffer, target, nbytes))

    def transfer(self, copy: Copy) -> None:
        source, target = self._memory[copy.source], self._memory[copy.target]
        with device_errors():
            self._cl.enqueue_copy(
                self._queue, target, source, byte_count=copy.nbytes, src_offset=copy.start, dst_offset=copy.at
            )

    def follow(self, written: Mapping[Buffer, np.ndarray], copies: Sequence[Copy], prepared: Any) -> None:
        """Earlier work may still read the inputs, so their new values wait in buffers of their own."""
        cl, self._busy = self._cl, True
        with device_errors():
            self._unmap_inputs()
            for buffer, values in written.items():
                staged = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
                cl.enqueue_copy(self._queue, self._memory[buffer], staged, byte_count=values.nbytes)
        for copy in copies:
            self.transfer(copy)
        self.start(prepared, map_inputs=False)

    def _unmap_inputs(self) -> None:
        while self._mapped:
            self._unmap(self._mapped.popitem()[1])

    def prepare(self, work: list[tuple[Launch, Groups]]) -> list[list[tuple[Any, ...]]]:
        calls = [
            (self._queue, self._kernels[launch], (x * launch.kernel.lanes, y, z), (launch.kernel.lanes, 1, 1))
            for launch, (x, y, z) in work
        ]
        later = range(FIRST_FLUSH, len(calls), self.config.flush_every or len(calls) + 1)
        return [calls[start:stop] for start, stop in pairwise([0, *later, len(calls)])]

    def start(self, prepared: list[list[tuple[Any, ...]]], *, map_inputs: bool = True) -> None:
        enqueue, writing = self._cl.enqueue_nd_range_kernel, self._cl.map_flags.WRITE_INVALIDATE_REGION
        self._affinity.follow()
        with device_errors(), self._affinity.caller_pinned():
            self._unmap_inputs()
            self._busy = True
            for calls in prepared:
                for call in calls:
                    enqueue(*call)
                self._queue.flush()
            for buffer, nbytes in self._sent.items() if map_inputs else ():
                self._mapped[buffer] = self._map(self._memory[buffer], writing, 0, nbytes, wait=False)

    def wait(self) -> None:
        if self._busy or self._watch.hung:
            with device_errors():
                if self.config.polling:
                    self._watch.call(lambda: self._poll(self._cl.enqueue_marker(self._queue)))
                else:
                    self._watch.call(self._queue.finish)
            self._busy = False

    def write(self, buffer: Buffer, values: np.ndarray, start: int = 0) -> None:
        if not values.nbytes:
            return
        self.wait()
        with device_errors():
            if buffer in self._mapped and (buffer.role != "input" or self._mapped[buffer].nbytes < values.nbytes):
                self._unmap(self._mapped.pop(buffer))
            if buffer not in self._mapped:  # it is listed until the end, so that `start` tidies up after a Ctrl-C
                writing = self._cl.map_flags.WRITE_INVALIDATE_REGION
                self._mapped[buffer] = self._map(self._memory[buffer], writing, start, values.nbytes)
            self._mapped[buffer][: values.nbytes] = values.reshape(-1).view(np.uint8)
            self._unmap(self._mapped.pop(buffer))
        self._sent.pop(buffer, None)
        if buffer.role == "input" and values.nbytes <= REMAPPED_BYTES:
            self._sent[buffer] = min(values.nbytes + 64, buffer.nbytes)  # with room for longer page tables

    def read(self, buffer: Buffer, start: int, nbytes: int) -> NDArray[np.uint8]:
        def copy() -> NDArray[np.uint8]:
            """All on the watched thread, where Ctrl-C cannot leave the buffer mapped."""
            mapped = self._map(self._memory[buffer], self._cl.map_flags.READ, start, nbytes)
            values = np.array(mapped)
            self._unmap(mapped)
            return values

        if not nbytes:
            return np.empty(0, np.uint8)
        self._busy = True  # if interrupted, the next wait lets the copy end
        with device_errors():
            values = self._watch.call(copy)
        self._busy = False
        return values

    def close(self) -> None:
        self._affinity.release()
        if self._watch.forked:
            _inherited.append(self)
            return
        with contextlib.suppress(self._cl.Error, DeviceError):
            self._unmap_inputs()
            self._watch.call(self._queue.finish)
        self._kernels, self._images, self._memory, self._users = {}, {}, {}, {}
