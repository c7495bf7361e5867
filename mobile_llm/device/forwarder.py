"""A libOpenCL, generated and compiled on the spot, that passes pyopencl's calls to any vendor's library.

It takes the soname that pyopencl's extension module asks for: libOpenCL.so in Termux, and a mangled one in the desktop
wheels. Once it is loaded, the linker gives it to pyopencl in place of the ICD loader. So the vendor's library may live
in another linker namespace, need not be an ICD, and may lack the functions of later OpenCL versions.
"""

import contextlib
import ctypes
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from mobile_llm import storage
from mobile_llm.device import elf

# Every OpenCL function takes only integers and pointers, so passing on this many words, the most that any has, serves
# them all with no headers.
WORDS = 14
CL_INVALID_OPERATION = -59

# Functions that return an object and that a driver may lack, as too new or deprecated, with how many arguments they
# take, since the last one receives the error code; 0 where none does.
OPTIONAL_CREATORS = {
    "clCloneKernel": 2,
    "clCreateBufferWithProperties": 6,
    "clCreateCommandQueue": 4,
    "clCreateCommandQueueWithProperties": 4,
    "clCreateFromGLBuffer": 4,
    "clCreateFromGLRenderbuffer": 4,
    "clCreateFromGLTexture": 6,
    "clCreateFromGLTexture2D": 6,
    "clCreateFromGLTexture3D": 6,
    "clCreateImage2D": 8,
    "clCreateImage3D": 10,
    "clCreateImageWithProperties": 7,
    "clCreatePipe": 6,
    "clCreateProgramWithBuiltInKernels": 5,
    "clCreateProgramWithIL": 4,
    "clCreateSampler": 5,
    "clCreateSamplerWithProperties": 3,
    "clCreateSubBuffer": 5,
    "clCreateImage": 6,
    "clCreateUserEvent": 2,
    "clCreateContextFromType": 5,
    "clEnqueueMapImage": 12,
    "clLinkProgram": 9,
    "clGetExtensionFunctionAddressForPlatform": 0,
    "clGetExtensionFunctionAddress": 0,
    "clSVMAlloc": 0,
}
REQUIRED = (
    "clGetPlatformIDs",
    "clGetDeviceIDs",
    "clCreateContext",
    "clCreateBuffer",
    "clEnqueueMapBuffer",
    "clCreateProgramWithSource",
    "clCreateProgramWithBinary",
    "clCreateKernel",
)


class Forwarder:
    """Making one loads it. That comes before the vendor's library, which may have the same soname, and pyopencl."""

    def __init__(self, extension: Path) -> None:
        libraries, symbols = elf.imports(extension)
        soname = next((name for name in libraries if name.startswith("libOpenCL")), None)
        if soname is None:
            raise OSError("pyopencl is not linked to a shared libOpenCL")
        self.versions = {name: version for name, version in sorted(symbols.items()) if re.match("cl[A-Z]", name)}
        self.library = _load(soname, _source(list(self.versions)), _version_script(self.versions))

    def bind(self, find: Callable[[str], int | None]) -> None:
        """Send each function to the address that `find` gives for its name."""
        targets = {name: find(name) for name in self.versions}
        # A search through a library that links to libOpenCL ends at this one, which would call itself for ever.
        targets = {name: None if target == address(self.library, name) else target for name, target in targets.items()}
        if missing := [name for name in REQUIRED if not targets[name]]:
            raise OSError(f"the library has no {missing[0]}")
        (ctypes.c_void_p * len(targets)).in_dll(self.library, "mobile_llm_targets")[:] = list(targets.values())


def address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value


def compiler() -> str | None:
    return shutil.which("clang") or shutil.which("cc")


def _source(names: list[str]) -> str:
    arguments = ", ".join(f"a{position}" for position in range(1, WORDS + 1))
    parameters = arguments.replace("a", "word a")
    lines = ["typedef unsigned long word;", f"word (*mobile_llm_targets[{len(names)}])({parameters});"]
    for index, name in enumerate(names):
        if name not in OPTIONAL_CREATORS:
            refusal = f"return {CL_INVALID_OPERATION};"
        elif last := OPTIONAL_CREATORS[name]:
            refusal = f"if (a{last}) *(int *)a{last} = {CL_INVALID_OPERATION}; return 0;"
        else:
            refusal = "return 0;"
        target = f"mobile_llm_targets[{index}]"
        lines.append(f"word {name}({parameters}) {{ if ({target}) return {target}({arguments}); {refusal} }}")
    return "\n".join(lines)


def _version_script(versions: dict[str, str]) -> str:
    """The linker insists on the symbol versions, such as OPENCL_1.2, that pyopencl was linked against."""
    return "\n".join(
        f"{version} {{ {' '.join(f'{name};' for name in versions if versions[name] == version)} }};"
        for version in sorted(set(versions.values()) - {""})
    )


def _load(soname: str, source: str, script: str) -> ctypes.CDLL:
    key = hashlib.sha256(f"{soname}\0{source}\0{script}".encode()).hexdigest()[:24]
    cached = storage.cache_dir() / "driver" / f"forwarder-{key}.so"
    with contextlib.suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:  # loading a damaged library is a crash, not an error
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = _compile(Path(folder), soname, source, script)
        with contextlib.suppress(OSError), storage.replacing(cached, durable=False) as file:
            binary = built.read_bytes()
            file.write(binary + hashlib.sha256(binary).digest())
        return ctypes.CDLL(str(built))


def _compile(folder: Path, soname: str, source: str, script: str) -> Path:
    if not (cc := compiler()):
        raise OSError("no C compiler was found")
    (folder / "forwarder.c").write_text(source)
    (folder / "versions").write_text(script)
    command = [cc, "-O1", "-shared", "-fPIC", "-nostdlib", "forwarder.c", "-o", "forwarder.so", f"-Wl,-soname,{soname}"]
    command += ["-Wl,--version-script,versions"] if script else []
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise OSError(f"the C compiler failed: {done.stderr[:300]}")
    return folder / "forwarder.so"
