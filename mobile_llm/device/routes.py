"""The ways to an OpenCL driver. None needs root or a variable exported by the user."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Literal, NamedTuple

from mobile_llm.device import pocl
from mobile_llm.device.android import on_android
from mobile_llm.device.forwarder import Forwarder

SYSTEM_FOLDER = Path("/system/lib64")
VENDOR_FOLDERS = (Path("/vendor/lib64"), Path("/odm/lib64"))
LIBRARY_NAMES = ("libOpenCL.so", "libGLES_mali.so", "libOpenCL_adreno.so", "libOpenCL-pixel.so", "libPVROCL.so")
NAMED_LIBRARY = "MOBILE_LLM_OPENCL"  # a variable that holds the path of a library to try first
ANDROID_DLEXT_USE_NAMESPACE = 0x200

_driver_needs_path = False  # whether it could be opened only with the vendor's folders on the search path


class Route(NamedTuple):
    # "loader" is the ICD loader that pyopencl was linked to, and "icd" the same with one driver named to it. "sphal" is
    # the linker namespace in which Android itself opens GPU drivers, with their own copies of the system's libraries.
    # "file" is a plain dlopen.
    way: Literal["loader", "icd", "sphal", "file"]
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
    if "OCL_ICD_VENDORS" not in os.environ and (runtime := pocl.intel_runtime()):
        routes.append(Route("icd", str(runtime)))
    return list(dict.fromkeys(routes))


def vendor_files() -> list[Path]:
    folders = _vendor_folders()
    return [folder / name for name in LIBRARY_NAMES for folder in folders if os.path.exists(folder / name)]


def is_absent(route: Route) -> bool:
    """Whether the route only guesses at a library that is not in the vendor's folders."""
    return route.library in LIBRARY_NAMES and route.library not in [file.name for file in vendor_files()]


@contextlib.contextmanager
def taken(route: Route, extension: Path) -> Iterator[None]:
    """pyopencl, whose extension module is given, calls the route's library if it is first used inside. Or OSError."""
    if route.way in ("sphal", "file"):
        forwarder = Forwarder(extension)
        handle = _open_in_sphal(route.library) if route.way == "sphal" else _open_file(route.library)
        with driver_in_reach():
            forwarder.bind(_finder(handle))
    # pyopencl's own cache is a database that gives a traceback once it is damaged, and we have no use for it.
    variables = {"PYOPENCL_NO_CACHE": "1"} | ({"OCL_ICD_VENDORS": route.library} if route.way == "icd" else {})
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def driver_in_reach() -> contextlib.AbstractContextManager[None]:
    """Around the calls in which a driver opens more of its libraries: the first ones, and builds."""
    return _vendor_search_path() if _driver_needs_path else contextlib.nullcontext()


def _vendor_folders() -> list[Path]:
    """Mali's library is in egl/, and MediaTek keeps parts in folders named after the chip, such as mt6895/."""
    folders = [folder for top in VENDOR_FOLDERS for folder in (top, top / "egl") if os.path.isdir(folder)]
    return [*folders, *(chip for folder in folders for chip in sorted(folder.glob("mt[0-9]*")))]


def _open_in_sphal(name: str) -> int:
    """By the call that Android offers for this; failing that by the linker's own, which also gives a reason."""
    with contextlib.suppress(OSError, AttributeError):
        load = ctypes.CDLL("libvndksupport.so").android_load_sphal_library
        load.argtypes, load.restype = (c_char_p, c_int), c_void_p
        if handle := load(os.fsencode(name), os.RTLD_NOW):
            return handle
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
        return handle
    raise OSError(os.fsdecode(dlerror() or b"the linker gave no reason"))


def _open_file(path: str) -> int:
    global _driver_needs_path
    try:
        return ctypes.CDLL(path)._handle
    except OSError:
        if not on_android():
            raise
    with _vendor_search_path():
        handle = ctypes.CDLL(path)._handle
    _driver_needs_path = True
    return handle


@contextlib.contextmanager
def _vendor_search_path() -> Iterator[None]:
    """Android's linker admits a vendor folder only while it is on the search path, here for this process alone.

    Termux's folder is not on it, since the system's libraries would take Termux's liblzma and the like for their own.
    Nor does the path stay, since Python's modules would then be given the system's.
    """

    def search(path: str) -> None:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libdl.so")["__loader_android_update_LD_LIBRARY_PATH"](os.fsencode(path))

    search(":".join(map(str, [SYSTEM_FOLDER, *_vendor_folders()])))
    try:
        yield
    finally:
        search(os.environ.get("LD_LIBRARY_PATH", ""))


def _finder(handle: int) -> Callable[[str], int | None]:
    """By dlsym, since some releases of Python 3.13 and 3.14 ignore the handle that is given to `ctypes.CDLL`."""
    dlsym = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)(("dlsym", ctypes.CDLL(None)))
    # Older Pixels export no OpenCL function: they are switched on, and then hand out each by name.
    if enable := dlsym(handle, b"enableOpenCL"):
        ctypes.CFUNCTYPE(None)(enable)()
    pointer = dlsym(handle, b"loadOpenCLPointer")
    ask = ctypes.CFUNCTYPE(c_void_p, c_char_p)(pointer) if pointer else lambda _: None
    return lambda name: ask(name.encode()) or dlsym(handle, name.encode())
