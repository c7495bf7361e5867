"""Source in, something to call out: by an OpenCL driver or by clang, through the disk cache."""

import ctypes
import warnings
from typing import Any

from mobile_llm import disk_cache
from mobile_llm.device import routes, toolchain
from mobile_llm.device.driver import load_opencl
from mobile_llm.device.profile import Profile
from mobile_llm.device.toolchain import BuildRefused, find_clang, first_error
from mobile_llm.errors import DeviceError

CLANG_FLAGS = ["-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-O3", "-fno-strict-aliasing", "-w"]


def program_key(profile: Profile, source: str, options: str) -> str:
    return disk_cache.key_of("program", profile.key, options, source)


def build_program(queue: Any, profile: Profile, source: str, options: str) -> Any:
    """A built program. It avoids pyopencl.Program, whose own cache turns a refused option into a KeyError."""
    cl, cache, key = load_opencl(), disk_cache.programs(), program_key(profile, source, options)

    def build(*content: Any) -> Any:
        program = cl._cl._Program(queue.context, *content)
        with warnings.catch_warnings(action="ignore"), routes.driver_in_reach():  # Adreno's log is never empty
            try:
                program._build(f"-w {options}".encode(), [queue.device])
            except cl.Error as error:
                log = program.get_build_info(queue.device, cl.program_build_info.LOG)
                kind = DeviceError if error.code == cl.status_code.OUT_OF_HOST_MEMORY else BuildRefused
                raise kind(f"its compiler refused a kernel ({first_error(log) or error})") from error
        return program

    def from_binary(binary: bytes | memoryview | None) -> Any:
        try:
            return build([queue.device], [bytes(binary)]) if binary else None
        except (cl.Error, DeviceError):
            return None

    if program := from_binary(cache.read(key)):
        return program
    program = build(source)
    (binary,) = program.get_info(cl.program_info.BINARIES)
    # What runs, and so what is checked, is what later starts will load.
    if reloaded := from_binary(bytes(binary)):
        cache.write(key, [bytes(binary)])
    return reloaded or program


def build_library(source: str, march: str) -> ctypes.CDLL:
    if not (clang := find_clang()):
        raise DeviceError("clang is not installed")
    return toolchain.load_library(clang, source, [*CLANG_FLAGS, *[f"-march={march}"] * bool(march)])
