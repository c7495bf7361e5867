"""The ways to an OpenCL driver. None needs root or a variable exported by the user."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from mobile_llm.device.forwarder import Forwarder, address

VENDOR_FOLDERS = (Path("/vendor/lib64"), Path("/odm/lib64"))
LIBRARY_NAMES = ("libOpenCL.so", "libGLES_mali.so", "libOpenCL_adreno.so", "libOpenCL-pixel.so", "libPVROCL.so")
NAMED_LIBRARY = "MOBILE_LLM_OPENCL"  # a variable that holds the path of a library to try first
ANDROID_DLEXT_USE_NAMESPACE = 0x200


class Route(NamedTuple):
    # "loader" is the ICD loader that pyopencl was linked to. "sphal" is the linker namespace in which Android itself
    # opens GPU drivers, with their own copies of the system's libraries. "file" is a plain dlopen.
    way: str
    library: str = ""

    def __str__(self) -> str:
        return f"{self.way} {self.library}" if self.library else "ICD loader"


LOADER = Route("loader")


class DlextInfo(ctypes.Structure):
    """bionic's android_dlextinfo."""

    _fields_ = (
        ("flags", c_uint64),
        ("reserved_addr", c_void_p),
        ("reserved_size", c_size_t),
        ("relro_fd", c_int),
        ("library_fd", c_int),
        ("library_fd_offset", c_int64),
        ("library_namespace", c_void_p),
    )


def on_android() -> bool:
    """Before Python 3.13, sys.platform is "linux" there."""
    return sys.platform == "android" or hasattr(sys, "getandroidapilevel")


def candidates() -> list[Route]:
    """The routes worth trying here, in order."""
    named = os.environ.get(NAMED_LIBRARY)
    routes = [Route("file", os.path.abspath(named)), LOADER] if named else [LOADER]
    if on_android():
        files = vendor_files()
        routes += [Route("sphal", name) for name in LIBRARY_NAMES]
        # Older versions of Android leave the subfolders out of sphal's search path.
        routes += [Route("sphal", str(file)) for file in files if file.parent not in VENDOR_FOLDERS]
        routes += [Route("file", str(file)) for file in files]
    return list(dict.fromkeys(routes))


def vendor_files() -> list[Path]:
    folders = _vendor_folders()
    return [folder / name for name in LIBRARY_NAMES for folder in folders if os.path.exists(folder / name)]


def take(route: Route, extension: Path) -> None:
    """Make a later import of pyopencl, whose extension module is given, call the route's library. OSError if not."""
    if route != LOADER:
        forwarder = Forwarder(extension)
        library = _open_in_sphal(route.library) if route.way == "sphal" else _open_file(route.library)
        forwarder.bind(_finder(library))


def _vendor_folders() -> list[Path]:
    """Mali's library is in egl/, and MediaTek keeps parts in folders named after the chip, such as mt6895/."""
    folders = [folder for top in VENDOR_FOLDERS for folder in (top, top / "egl") if os.path.isdir(folder)]
    return [*folders, *(chip for folder in folders for chip in sorted(folder.glob("mt[0-9]*")))]


def _open_in_sphal(name: str) -> ctypes.CDLL:
    """By the call that Android offers for this; failing that by the linker's own, which also gives a reason."""
    with contextlib.suppress(OSError, AttributeError):
        load = ctypes.CDLL("libvndksupport.so").android_load_sphal_library
        load.argtypes, load.restype = (c_char_p, c_int), c_void_p
        if handle := load(os.fsencode(name), os.RTLD_NOW):
            return ctypes.CDLL(name, handle=handle)
    linker = ctypes.CDLL("libdl.so")
    try:
        find = linker["__loader_android_get_exported_namespace"]
        dlopen, dlerror = linker.android_dlopen_ext, linker.dlerror
    except AttributeError as error:
        raise OSError("the linker offers no namespaces") from error
    find.restype, dlopen.restype, dlerror.restype = c_void_p, c_void_p, c_char_p
    if not (namespace := find(b"sphal")):
        raise OSError("the linker has no sphal namespace")
    options = DlextInfo(flags=ANDROID_DLEXT_USE_NAMESPACE, library_namespace=namespace)
    if handle := dlopen(os.fsencode(name), os.RTLD_NOW, ctypes.byref(options)):
        return ctypes.CDLL(name, handle=handle)
    raise OSError(os.fsdecode(dlerror() or b"the linker gave no reason"))


def _open_file(path: str) -> ctypes.CDLL:
    """Android's linker admits a vendor folder only once it is on the search path, here for this process alone.

    Termux's own folder goes first, or the vendor's libc++, libz and the like would shadow those that Python needs.
    """
    if on_android():
        with contextlib.suppress(OSError, AttributeError):
            update = ctypes.CDLL("libdl.so")["__loader_android_update_LD_LIBRARY_PATH"]
            folders = [os.environ.get("LD_LIBRARY_PATH"), Path(sys.base_prefix, "lib"), *_vendor_folders()]
            update(os.fsencode(":".join(str(folder) for folder in folders if folder)))
    return ctypes.CDLL(path)


def _finder(library: ctypes.CDLL) -> Callable[[str], int | None]:
    """Older Pixels export no OpenCL function: they are switched on, and then hand out each by name."""
    if hasattr(library, "enableOpenCL"):
        library.enableOpenCL()
    if not hasattr(library, "loadOpenCLPointer"):
        return lambda name: address(library, name)
    library.loadOpenCLPointer.restype = c_void_p
    return lambda name: library.loadOpenCLPointer(name.encode()) or address(library, name)
