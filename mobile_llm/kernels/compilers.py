"""Source in, something to call out: by an OpenCL driver or by clang, through the cache of binaries."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mobile_llm.device.driver import load_opencl
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import binaries

CLANG_FLAGS = ["-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-O3", "-fno-strict-aliasing", "-fPIC", "-w"]


def build_program(queue: Any, profile: Profile, source: str, options: str) -> Any:
    """A built program. It avoids pyopencl.Program, whose own cache turns a refused option into a KeyError."""
    cl, path = load_opencl(), binaries.path_for(profile.key, options, source)

    def build(*content: Any) -> Any:
        program = cl._cl._Program(queue.context, *content)
        with warnings.catch_warnings(action="ignore"):  # Adreno's log is never empty
            try:
                program._build(f"-w {options}".encode(), [queue.device])
            except cl.Error as error:
                log = program.get_build_info(queue.device, cl.program_build_info.LOG)
                raise DeviceError(f"its compiler refused a kernel ({_first_error(log) or error})") from error
        return program

    def from_binary(binary: bytes | None) -> Any:
        try:
            return build([queue.device], [binary]) if binary else None
        except (cl.Error, DeviceError):
            return None

    if program := from_binary(binaries.load(path)):
        return program
    program = build(source)
    (binary,) = program.get_info(cl.program_info.BINARIES)
    # What runs, and so what is checked, is what later starts will load.
    if reloaded := from_binary(bytes(binary)):
        binaries.save(path, bytes(binary))
    return reloaded or program


def find_clang() -> str | None:
    return shutil.which("clang")


def build_library(source: str, march: str) -> ctypes.CDLL:
    clang = find_clang()
    if clang is None:
        raise DeviceError("clang is not installed")
    flags = [*CLANG_FLAGS, "-shared", *[f"-march={march}"] * bool(march)]
    status = os.stat(clang)
    path = binaries.path_for(sys.platform, platform.machine(), f"{status.st_size} {status.st_mtime}", *flags, source)
    try:
        if binaries.load(path):
            return ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "kernels.so")
            done = subprocess.run([clang, *flags, "-", "-o", built], input=source, capture_output=True, text=True)
            if done.returncode:
                raise DeviceError(f"clang refused the kernels ({_first_error(done.stderr)})")
            binaries.save(path, built.read_bytes())
            return ctypes.CDLL(str(path if binaries.load(path) else built))
    except OSError as error:
        raise DeviceError(f"the kernels could not be built or loaded ({error})") from error


def _first_error(log: str) -> str:
    lines = log.strip().splitlines()
    return next((line for line in lines if "error" in line), lines[0] if lines else "").strip()
