"""Shared libraries, compiled on the spot and kept in the disk cache."""

import contextlib
import ctypes
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mobile_llm import disk_cache
from mobile_llm.errors import DeviceError


class BuildRefused(DeviceError):
    """A compiler would not take the source, and would not the next time."""


class BuildInterrupted(DeviceError):
    """The compiler was killed, or the disk is full."""


LEAST_ROOM = 8 << 20  # bytes of disk; with fewer, a failed build is put down to that


def find_clang() -> str | None:
    """The system's clang, or else the `ziglang` wheel's program, which has one inside."""
    if clang := shutil.which("clang"):
        return clang
    wheel = importlib.util.find_spec("ziglang")
    return str(Path(wheel.origin).with_name("zig")) if wheel and wheel.origin else None


def identity(compiler: str) -> list[object]:
    """For a cache's key."""
    status = os.stat(compiler)
    return [sys.platform, platform.machine(), status.st_size, status.st_mtime]


def load_library(
    compiler: str,
    source: str,
    flags: Sequence[str],
    linker_flags: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
) -> ctypes.CDLL:
    """`flags` name the language of `source`. `files` are put beside it, for the linker."""
    import tempfile

    cache = disk_cache.programs()
    try:
        key = disk_cache.key_of("library", identity(compiler), source, flags, linker_flags, files)
        if cache.read(key):  # loading a damaged library is a crash, not an error
            with contextlib.suppress(OSError):
                return ctypes.CDLL(str(cache.folder / key))
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {"source": source, **(files or {})}.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            for command in _commands(compiler, flags, linker_flags):
                _run(command, folder)
            cache.write(key, [Path(folder, "library.so").read_bytes()])
            return ctypes.CDLL(str(Path(folder, "library.so")))
    except OSError as error:
        raise BuildInterrupted(f"a library could not be built or loaded ({error.strerror or error})") from error


def first_error(log: str) -> str:
    """The line of a compiler's log that is worth showing."""
    lines = log.strip().splitlines()
    return next((line for line in lines if "error" in line), lines[0] if lines else "").strip()


def _commands(compiler: str, flags: Sequence[str], linker_flags: Sequence[str]) -> list[list[str]]:
    """A desktop with zig alone has no linker and no C library to link with; the process supplies memcpy."""
    if Path(compiler).name == "zig":
        compile = [compiler, "clang", "-c", "-fPIC", *flags, "source", "-o", "object.o"]
        return [compile, [compiler, "ld.lld", "-shared", *linker_flags, "object.o", "-o", "library.so"]]
    passed_on = [f"-Wl,{flag}" for flag in linker_flags]
    return [[compiler, "-shared", "-fPIC", *flags, "source", *passed_on, "-o", "library.so"]]


def _run(command: list[str], folder: str) -> None:
    import subprocess

    from mobile_llm.device.child import KILLS

    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if -done.returncode in KILLS:
        raise BuildInterrupted("the compiler was killed")
    if done.returncode and shutil.disk_usage(folder).free < LEAST_ROOM:
        raise BuildInterrupted("the disk is full")
    if done.returncode:
        raise BuildRefused(f"the compiler refused the code ({first_error(done.stderr)})")
