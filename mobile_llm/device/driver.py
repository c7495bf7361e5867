"""Reach an OpenCL driver: try each route in a child process, remember the best, and take it in this process."""

import contextlib
import enum
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mobile_llm import disk_cache
from mobile_llm.device import affinity, forwarder, pocl, routes, toolchain
from mobile_llm.device.profile import Profile
from mobile_llm.device.routes import LOADER, Route
from mobile_llm.errors import DeviceError

PROBE_SECONDS = 20.0
MOST_HANGS = 2  # then the search ends, since a phone's other routes lead to the same driver
SEARCHING = "Looking for the GPU's driver"
NO_PYOPENCL = "no pyopencl"
LOADER_VARIABLES = ("OCL_ICD_", "OPENCL_", "RUSTICL_", "POCL_DEVICES", "LD_LIBRARY_PATH")
# What a route led to. A GPU behind clvk or rusticl is kept in reserve while the vendor's own driver is sought.
NOTHING, CPU, LAYERED_GPU, GPU = range(4)

Progress = Callable[[str, int, int], None]  # label, done, total

_opencl: Any = None
_loading = threading.Lock()
_earlier_threads: set[int] = set()  # those that other libraries had started before the driver was loaded


class Failure(enum.IntEnum):
    """Why a route led nowhere. The later ones tell a user more."""

    NONE = 0
    ABSENT = 1  # this phone has no library of that name
    NO_DEVICE = 2  # the ICD loader knows none that works
    REFUSED = 3  # the library does not load, or has no device
    NO_COMPILER = 4
    NO_PYOPENCL = 5
    INTERRUPTED = 6  # a kill or a full disk, which says nothing about the driver
    CRASHED = 7
    HUNG = 8


class Attempt(NamedTuple):
    route: Route
    reached: int  # NOTHING, CPU, LAYERED_GPU or GPU
    message: str  # the devices found, or the loader's reason; one line with nothing personal in it
    failure: Failure = Failure.NONE

    @property
    def next_step(self) -> str:
        """What the user can do about a route that led nowhere."""
        android = routes.on_android()
        match self.failure:
            case Failure.NONE:
                return ""
            case Failure.CRASHED | Failure.HUNG:
                return "Restart the device, then run `mobile-llm doctor`, which tries again."
            case Failure.INTERRUPTED:
                return "Make sure that the disk has room. The next start tries again."
            case Failure.NO_COMPILER:
                return "Run `pkg install clang`." if android else "Install clang."
            case Failure.NO_PYOPENCL:
                return _how_to_install()
        if not android:
            return "Install your GPU's OpenCL driver, or for the CPU mobile-llm's `pocl` or `intel` extra."
        return "Try `pkg install opencl-vendor-driver` (Mali, PowerVR) or `pkg install clvk`, then `mobile-llm doctor`."


def load_opencl(progress: Progress | None = None) -> Any:
    """The pyopencl module, with a driver behind it. Call this before anything imports pyopencl."""
    global _opencl
    if _opencl:
        return _opencl
    with _loading:
        extension = _extension()
        attempts = _recall() or _search(extension, progress, thorough=False)
        if not (chosen := best(attempts)):
            telling = max(attempts, key=lambda attempt: attempt.failure)
            raise DeviceError(f"No OpenCL driver works ({telling.route}: {telling.message}).\n{telling.next_step}")
        if not _opencl and chosen.route != LOADER and "pyopencl._cl" in sys.modules:
            raise DeviceError(
                "pyopencl was imported before its driver was found.\nImport it after making the first LLM."
            )
        _earlier_threads.update(() if _opencl else affinity.foreign_threads())
        try:
            _opencl = _opencl or _take(chosen.route, extension)
        except (OSError, ImportError, DeviceError) as error:
            disk_cache.forget(circumstances())
            cause = f"{chosen.route}: {_one_line(str(error))}"
            raise DeviceError(
                f"The OpenCL driver has stopped working ({cause}).\nThe next start looks again."
            ) from error
    return _opencl


def find_devices(progress: Progress | None = None) -> list[tuple[Profile, Any]]:
    """Each device with its profile, GPUs first. DeviceError if there is no driver."""
    found = [(Profile.from_device(device), device) for device in _devices(load_opencl(progress))]
    return sorted(found, key=lambda pair: -_rank(pair[0]))


def own_threads() -> set[int]:
    """The ids of the threads that the driver has started, as far as that can be told."""
    return affinity.foreign_threads() - _earlier_threads


def survey(progress: Progress | None = None) -> list[Attempt]:
    """Try every route afresh, for a report, and remember the best. DeviceError if pyopencl is not installed."""
    return _search(_extension(), progress, thorough=True)


def circumstances() -> str:
    """The key under which the attempts are remembered. It changes with whatever could change their outcome."""
    try:
        extension = _extension()
    except DeviceError:
        return NO_PYOPENCL
    candidates = routes.candidates()
    icd_folders = [os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"), f"{sys.base_prefix}/etc/OpenCL/vendors"]
    files = [str(extension), f"{extension.parent}/.libs", *icd_folders, *(route.library for route in candidates)]
    stamps = []
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(LOADER_VARIABLES))
    tools = bool(forwarder.compiler()), bool(shutil.which("cc"))
    # The vendor's files all bear one fixed date, so a system update shows in their sizes and in the kernel's build.
    return disk_cache.key_of("routes", candidates, stamps, variables, tools, os.uname().version)


def will_search_again() -> bool:
    """Whether the next start looks for the driver afresh, as it does after an interruption."""
    return circumstances() != NO_PYOPENCL and not _recall()


def best(attempts: list[Attempt]) -> Attempt | None:
    """The attempt whose route is taken: the first of those that got furthest."""
    return max((attempt for attempt in attempts if attempt.reached), key=lambda attempt: attempt.reached, default=None)


def _extension() -> Path:
    """pyopencl's extension module, found without importing it."""
    package = importlib.util.find_spec("pyopencl")
    module = package and importlib.machinery.PathFinder.find_spec("_cl", package.submodule_search_locations or [])
    if not (module and module.origin):
        # A notice quotes only the first line, and a plain `pip install .` on a phone ends here.
        how = "(`bash termux/install.sh` builds it)" if routes.on_android() else "here"
        raise DeviceError(f"pyopencl, which the GPU needs, is not installed {how}.\n{_how_to_install()}")
    return Path(module.origin)


def _how_to_install() -> str:
    if routes.on_android():
        return "Run `bash termux/install.sh` in mobile-llm's source folder."
    return "Run `pip install pyopencl`."


def _search(extension: Path, progress: Progress | None, *, thorough: bool) -> list[Attempt]:
    attempts: list[Attempt] = []
    progress = progress or (lambda *_: None)
    for route in routes.candidates():
        progress(SEARCHING, len(attempts), 0)
        attempt = _attempt(route, extension)
        attempts.append(_attempt(route, extension) if attempt.failure == Failure.INTERRUPTED else attempt)
        hangs = sum(attempt.failure == Failure.HUNG for attempt in attempts)
        if not thorough and (attempts[-1].reached == GPU or hangs == MOST_HANGS):
            break
    progress(SEARCHING, len(attempts), len(attempts))
    _remember(attempts)
    return attempts


def _attempt(route: Route, extension: Path) -> Attempt:
    from mobile_llm.device import child  # a warm start has no use for it

    try:
        return child.run(_probe, route, extension, limit=PROBE_SECONDS)
    except child.ChildFailed as error:
        kinds = {child.ChildInterrupted: Failure.INTERRUPTED, child.ChildHung: Failure.HUNG}
        return Attempt(route, NOTHING, _one_line(str(error)), kinds.get(type(error), Failure.CRASHED))


def _probe(route: Route, extension: Path) -> Attempt:
    """Runs in a child."""
    try:
        profiles = [Profile.from_device(device) for device in _devices(_take(route, extension))]
    except ImportError as error:
        return Attempt(route, NOTHING, _one_line(f"pyopencl does not import: {error}"), Failure.NO_PYOPENCL)
    except (OSError, DeviceError) as error:
        kinds = {forwarder.NoCompiler: Failure.NO_COMPILER, toolchain.BuildInterrupted: Failure.INTERRUPTED}
        usual = Failure.NO_DEVICE if route == LOADER else Failure.ABSENT if routes.is_absent(route) else Failure.REFUSED
        return Attempt(route, NOTHING, _one_line(str(error)), kinds.get(type(error), usual))
    names = ", ".join(f"{profile.title} ({profile.platform})" for profile in profiles)
    return Attempt(route, max(map(_rank, profiles)), _one_line(names))


def _take(route: Route, extension: Path) -> Any:
    """pyopencl, once the driver has shown its devices."""
    with routes.taken(route, extension):
        cl = importlib.import_module("pyopencl")
        with routes.driver_in_reach():
            _devices(cl)
    return cl


def _devices(cl: Any) -> list[Any]:
    """OSError if there is none. Each type is asked for alone, as Adreno finds nothing for a combination."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise OSError(str(error)) from error
    devices = []
    for platform in platforms:
        for kind in (cl.device_type.GPU, cl.device_type.CPU):
            with contextlib.suppress(cl.Error):  # one broken platform must not hide the others
                devices += platform.get_devices(kind)
    if not devices:
        raise OSError("no platform has a device")
    if usable := [device for device in dict.fromkeys(devices) if not pocl.builds_nothing(device)]:
        return usable
    raise OSError("this PoCL needs gcc, and a processor that it knows")


def _rank(profile: Profile) -> int:
    return (LAYERED_GPU if profile.layered else GPU) if profile.is_gpu else CPU


def _one_line(message: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in message)
    return " ".join(printable.replace(f"{Path.home()}/", "~/").split())


def _remember(attempts: list[Attempt]) -> None:
    """A GPU that was found stays found. The lack of one expires: soon after a first crash or hang, which may have
    been the phone's load, and at once after an interruption."""
    key, failures = circumstances(), {attempt.failure for attempt in attempts}
    if any(attempt.reached == GPU for attempt in attempts):
        disk_cache.save(key, attempts)
    elif Failure.INTERRUPTED in failures:
        disk_cache.forget(key)
    elif failures & {Failure.CRASHED, Failure.HUNG} and not disk_cache.load(f"{key}-broke"):
        disk_cache.save(key, attempts, disk_cache.DAY)
        disk_cache.save(f"{key}-broke", True, 4 * disk_cache.WEEK)
    else:
        disk_cache.save(key, attempts, disk_cache.WEEK)


def _recall() -> list[Attempt]:
    saved = disk_cache.load(circumstances()) or []
    return [Attempt(Route(*route), reached, message, Failure(failure)) for route, reached, message, failure in saved]
