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
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.compilers import CLANG_FLAGS
from mobile_llm.runtime.cpu_runner import CPURunner
from tools import phone_isa

HARNESS = Path(__file__).parents[2] / "tools/arm_harness.c"
BASE = 0x20_0000_0000  # where the harness sees the shared memory
TALLIES, TABLE, BUFFERS = 1 << 10, 1 << 16, 1 << 22  # places in it
TARGET = ["--target=aarch64-linux-android24", "-mno-outline-atomics"]  # those would need clang's runtime library
AMD64_PACKAGES = ["mesa-opencl-icd", "mesa-drm-shim", "python3", "coreutils", "qemu-user"]  # phone_isa.py shares them
# Each form runs on a processor that has just what it asks for, so that a later instruction is a crash.
PROCESSORS = {"portable": "cortex-a53", "neon": "cortex-a53", "dotprod": "cortex-a76", "i8mm": "max"}


def qemu():
    if path := shutil.which("qemu-aarch64"):
        return path
    need("apt-get")
    return phone_isa.debian_root("amd64", AMD64_PACKAGES) / "usr/bin/qemu-aarch64"


def cross_compile(source, march):
    """A folder in the cache with the assembly (kernels.s) and the program (harness)."""
    clang, flags = need("clang"), [*TARGET, *[f"-march={march}"] * bool(march)]
    key = f"{os.stat(clang).st_mtime} {flags} {CLANG_FLAGS} {HARNESS.read_text()} {source}"
    folder = storage.cache_dir() / "arm" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not folder.exists():
        need("ld.lld")
        folder.parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=folder.parent))
        subprocess.run(
            [clang, *flags, *CLANG_FLAGS, "-S", "-", "-o", work / "kernels.s"], input=source.encode(), check=True
        )
        link = ["-O1", f"-DBASE={BASE}L", "-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld", "-w"]
        subprocess.run([clang, *flags, *link, HARNESS, work / "kernels.s", "-o", work / "harness"], check=True)
        with contextlib.suppress(OSError):  # another test was sooner
            work.rename(folder)
    return folder


class EmulatedRunner(CPURunner):
    """The real table of launches, with its buffers moved to a file that the emulated processes map."""

    workers = ()

    def _compile(self, kernels):
        self.folder = cross_compile(self.config.program(kernels, pocl=False), self.config.march)

    def allocate(self, buffers, progress):
        super().allocate(buffers, progress)
        starts = np.cumsum([BUFFERS, *(memory.nbytes for memory in self._memory.values())])
        self.addresses, self.workers = {}, []
        with tempfile.TemporaryFile() as file:
            file.truncate(starts[-1] + mmap.PAGESIZE)
            self.shared = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            self.shared[:32].view(np.int64)[:] = len(self.shared), self.threads, BASE + TABLE, BASE + TALLIES
            for (buffer, memory), start in zip(self._memory.items(), starts, strict=False):
                self.addresses[memory.ctypes.data] = BASE + start
                self._memory[buffer] = self.shared[start : start + memory.nbytes]
                self._memory[buffer][:] = memory
            command = [qemu(), "-cpu", PROCESSORS[self.config.dot], self.folder / "harness"]
            for _ in range(self.threads):
                ours, theirs = socket.socketpair()
                with theirs:
                    self.workers.append((subprocess.Popen(command, stdin=file, stdout=theirs), ours))

    def prepare(self, work):
        table = super().prepare(work).reshape(-1)
        return np.array([self.addresses.get(word, word) for word in table.tolist()], np.int64).view(np.uint8)

    def start(self, prepared):
        self.shared[TALLIES:TABLE] = 0
        self.shared[TABLE:BUFFERS][: len(prepared)] = prepared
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

    __del__ = close
