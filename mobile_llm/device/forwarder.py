"""A libOpenCL, generated and compiled on the spot, that passes pyopencl's calls to any vendor's library.

It takes the soname that pyopencl's extension module asks for: libOpenCL.so in Termux, and a mangled one in the desktop
wheels. Once it is loaded, the linker gives it to pyopencl in place of the ICD loader. So the vendor's library may live
in another linker namespace, need not be an ICD, and may lack the functions of later OpenCL versions.
"""

import ctypes
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mobile_llm import disk_cache
from mobile_llm.device import toolchain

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


class NoCompiler(OSError):
    """The forwarder cannot be built."""


class Forwarder:
    """Making one loads it. That comes before the vendor's library, which may have the same soname, and pyopencl."""

    def __init__(self, extension: Path) -> None:
        soname, self.versions = imports(extension)
        if not (cc := compiler()):
            raise NoCompiler("no C compiler was found")
        script = _version_script(self.versions)
        linker_flags = [f"-soname={soname}", *["--version-script=versions"] * bool(script)]
        flags = ["-x", "c", "-O1", "-nostdlib"]
        self.library = toolchain.load_library(
            cc, _source(list(self.versions)), flags, linker_flags, {"versions": script}
        )

    def bind(self, find: Callable[[str], int | None]) -> None:
        """Send each function to the address that `find` gives for its name."""
        targets = {name: find(name) for name in self.versions}
        # A search through a library that links to libOpenCL ends at this one, which would call itself for ever.
        targets = {name: None if target == _address(self.library, name) else target for name, target in targets.items()}
        if missing := [name for name in REQUIRED if not targets[name]]:
            raise OSError(f"the library has no {missing[0]}")
        (ctypes.c_void_p * len(targets)).in_dll(self.library, "mobile_llm_targets")[:] = list(targets.values())


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value


def compiler() -> str | None:
    return toolchain.find_clang() or shutil.which("cc")


def imports(extension: Path) -> tuple[str, dict[str, str]]:
    """The soname of the extension's libOpenCL, and each function that it takes from it with its version, or ""."""
    status = extension.stat()
    key = disk_cache.key_of("imports", str(extension), status.st_size, status.st_mtime_ns)
    if not (found := disk_cache.load(key)):
        disk_cache.save(key, found := _read_imports(extension))
    return found[0], found[1]


def _read_imports(extension: Path) -> tuple[str, dict[str, str]]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        with extension.open("rb") as file:
            sections: dict[str, Any] = {section["sh_type"]: section for section in ELFFile(file).iter_sections()}
            needed = [tag.needed for tag in sections["SHT_DYNAMIC"].iter_tags("DT_NEEDED")]
            needs, numbers = sections.get("SHT_GNU_verneed"), sections.get("SHT_GNU_versym")
            functions = {}
            for index, symbol in enumerate(sections["SHT_DYNSYM"].iter_symbols()):
                if symbol["st_shndx"] == "SHN_UNDEF" and re.match("cl[A-Z]", symbol.name):
                    version = needs.get_version(numbers.get_symbol(index)["ndx"]) if needs and numbers else None
                    functions[symbol.name] = version[1].name if version else ""
    except (ELFError, KeyError) as error:
        raise OSError(f"{extension.name} is not a shared library") from error
    for soname in needed:
        if soname.startswith("libOpenCL"):
            return soname, dict(sorted(functions.items()))
    raise OSError("pyopencl is not linked to a shared libOpenCL")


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
