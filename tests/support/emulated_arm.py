"""The Arm forms of the CPU kernels, built for Android by clang and run by QEMU. It shows values, never speed."""

import contextlib
import hashlib
import mmap
import os
import select
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from support.programs import need

from mobile_llm import storage
from mobile_llm.compiler.program import Buffer
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.compilers import CLANG_FLAGS
from mobile_llm.runtime.cpu_runner import CPURunner
from tools import phone_isa

HARNESS = Path(__file__).parents[2] / "tools/arm_harness.c"
BASE = 0x20_0000_0000  # where the harness sees the shared memory
COUNTERS, TABLE, BUFFERS = 1 << 10, 1 << 16, 1 << 22  # places in it
ROOM = 1 << 28  # bytes after the buffers, for caches to grow into
TARGET = ["--target=aarch64-linux-android24", "-mno-outline-atomics"]  # those would need clang's runtime library
AMD64_PACKAGES = ["mesa-opencl-icd", "mesa-drm-shim", "python3", "coreutils", "qemu-user"]  # phone_isa.py shares them
# Each form runs on a processor that has just what it asks for, so that a later instruction is a crash.
PROCESSORS = {"portable": "cortex-a53", "neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max"}


def qemu():
    if path := shutil.which("qemu-aarch64"):
        return path
    need("apt-get")
    return phone_isa.debian_root("amd64", AMD64_PACKAGES) / "usr/bin/qemu-aarch64"


def cross_compile(source, march, clang="clang"):
    """A folder in the cache with the assembly (kernels.s) and the program (harness)."""
    clang, flags = need(clang), [*TARGET, *[f"-march={march}"] * bool(march)]
    key = f"{os.stat(clang).st_mtime} {flags} {CLANG_FLAGS} {HARNESS.read_text()} {source}"
    folder = storage.cache_dir() / "arm" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=folder.parent))
        subprocess.run(
            [clang, *flags, *CLANG_FLAGS, "-S", "-", "-o", work / "kernels.s"], input=source.encode(), check=True
        )
        link = ["-O1", f"-DBASE={BASE}L", "-ffreestanding", "-nostdlib", "-static", f"--ld-path={need('ld.lld')}", "-w"]
        subprocess.run([clang, *flags, *link, HARNESS, work / "kernels.s", "-o", work / "harness"], check=True)
        with contextlib.suppress(OSError):  # another test was sooner
            work.rename(folder)
    return folder


class EmulatedRunner(CPURunner):
    """The real table of launches, with its buffers moved to a file that the emulated processes map."""

    workers, file = (), None

    def __init__(self, config, threads, clang="clang"):
        super().__init__(config, threads)
        self.clang = clang

    def _compile(self, kernels):
        self.folder = cross_compile(self.config.program(kernels), self.config.march, self.clang)

    def allocate(self, buffers, progress):
        super().allocate(buffers, progress)
        self.workers, self.end = [], BUFFERS
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.truncate(BUFFERS + ROOM + sum(memory.nbytes for memory in self._memory.values()))
        self.shared = np.frombuffer(mmap.mmap(self.file.fileno(), 0), np.uint8)
        self.header = self.shared[:48].view(np.int64)
        self.header[:4] = len(self.shared), self.threads, BASE + TABLE, BASE + COUNTERS
        for buffer in self._memory:
            self._share(buffer)
        self.command = [qemu(), "-cpu", PROCESSORS[self.config.dot], self.folder / "harness"]
        for _ in range(self.threads):
            ours, theirs = socket.socketpair()
            with theirs:
                self.workers.append((subprocess.Popen(self.command, stdin=self.file, stdout=theirs), ours))

    def run_groups(self, launch, groups, chosen, run):
        """A range of one launch's groups, in a process of their own. `run` starts it, as subprocess.run would."""
        self._write_table(self.prepare([(launch, groups)]))
        self.header[4:] = chosen.start, chosen.stop
        run(self.command, stdin=self.file)

    def _write_table(self, prepared):
        table = self._table(prepared).reshape(-1).view(np.uint8)
        self.shared[COUNTERS:TABLE] = 0
        self.shared[TABLE:BUFFERS][: len(table)] = table

    def grow(self, buffer, nbytes):
        before = self._memory[buffer]
        super().grow(buffer, nbytes)
        if self._memory[buffer] is not before:
            self._share(buffer)

    def _share(self, buffer):
        memory = self._memory[buffer]
        self._memory[buffer] = self.shared[self.end : self.end + memory.nbytes]
        self._memory[buffer][:] = memory
        self.end += -(-memory.nbytes // 128) * 128

    def _word(self, argument):
        return super()._word(argument) + (BASE - self.shared.ctypes.data if isinstance(argument, Buffer) else 0)

    def start(self, prepared):
        self._write_table(prepared)
        lines = [line for _, line in self.workers]
        for line in lines:
            line.send(b".")
        while lines:  # in any order: one that crashes leaves the others waiting for its work
            line = select.select(lines, [], [])[0][0]
            if not line.recv(1):
                self.close()
                raise DeviceError("the emulated program crashed")
            lines.remove(line)

    def wait(self):
        """The work is done when `start` returns."""

    def close(self):
        for process, line in self.workers:
            line.close()
            process.kill()
            process.wait()
        self.workers = ()
        if self.file:
            self.file.close()

    __del__ = close
