"""What the PoCL wheel (version 3.0, the desktop's CPU device) needs before it can run a kernel."""

import ctypes
import importlib.util
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from mobile_llm import storage
from mobile_llm.device import cpu

TRIPLE, UNKNOWN = b"x86_64-unknown-linux-gnu", b"generic"  # the record points to the two from neighbouring words
RECORD_WORDS = 128
# By the feature from which PoCL picks its library of builtins, the processor that the library was compiled for.
NAMES = {"avx512f": b"skylake-avx512", "avx2": b"haswell"}
# PoCL asks for libgcc and libc, which come only with a C compiler. Its kernels need neither at link time.
LD = """#!/bin/sh
for word; do shift; case $word in -l*) ;; *) set -- "$@" "$word" ;; esac; done
exec {linker} "$@"
"""


def is_wheel(device: Any) -> bool:
    return device.driver_version.startswith("3.0") and f"PoCL HSTR: pthread-{TRIPLE.decode()}-" in device.version


def linker() -> list[str]:
    """A linker's command, if there is one. With none, PoCL aborts the process at the first launch."""
    folders = [folder for folder in os.get_exec_path() if folder != str(_script().parent)]
    if path := shutil.which("ld", path=os.pathsep.join(folders)):
        return [path]
    zig = importlib.util.find_spec("ziglang")
    return [str(Path(zig.origin).with_name("zig")), "ld.lld"] if zig and zig.origin else []


def prepare(device: Any) -> None:
    """Make the wheel's device ready in this process."""
    name_the_processor(device.int_ptr)
    script, path = _script(), os.environ.get("PATH", "")
    if not shutil.which("cc") and str(script.parent) not in path:
        with storage.replacing(script, durable=False) as file:
            file.write(os.fsencode(LD.format(linker=shlex.join(linker()))))
            os.fchmod(file.fileno(), 0o700)
        os.environ["PATH"] = os.pathsep.join(filter(None, [str(script.parent), path]))


def name_the_processor(device_handle: int) -> None:
    """PoCL's LLVM 14 calls AMD's Zen 5 and later "generic", a name that its clang then refuses, so nothing builds.

    Later versions of PoCL go by features and take POCL_LLVM_CPU_NAME; here the device's record has to be corrected.
    """
    name = next((name for feature, name in NAMES.items() if feature in cpu.features()), b"x86-64")
    duplicate = ctypes.CDLL(None).strdup  # PoCL owns the string
    duplicate.restype = ctypes.c_void_p
    record = (ctypes.c_size_t * RECORD_WORDS).from_address(device_handle)
    for index in range(1, RECORD_WORDS):
        if _points_to(record[index - 1], TRIPLE) and _points_to(record[index], UNKNOWN):
            record[index] = duplicate(name)
            return


def _script() -> Path:
    return storage.cache_dir() / "driver/bin/ld"


def _points_to(word: int, text: bytes) -> bool:
    """Reading through the kernel turns a word that is no pointer into an error, not a crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), len(text) + 1, word) == text + b"\0"
    except (OSError, OverflowError):
        return False
