"""Reach an OpenCL driver: try each route in a child process, remember the best, and take it in this process."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mobile_llm import storage
from mobile_llm.device import forwarder, pocl, routes
from mobile_llm.device.profile import Profile
from mobile_llm.device.routes import LOADER, Route
from mobile_llm.errors import DeviceError

PROBE_SECONDS = 20.0
RETRY_SECONDS = 24 * 3600  # a crash or a hang may have been the phone's load, so it gets a second try
MOST_HANGS = 2  # then the search ends, since a phone's other routes lead to the same driver
SEARCHING = "Looking for the GPU's driver"
LOADER_VARIABLES = ("OCL_ICD_", "OPENCL_", "RUSTICL_", "POCL_DEVICES", "LD_LIBRARY_PATH")
# What a route led to. A GPU behind clvk or rusticl is kept in reserve while the vendor's own driver is sought.
NOTHING, CPU, LAYERED_GPU, GPU = range(4)

Progress = Callable[[str, int, int], None]  # label, done, total

_opencl: Any = None


class Attempt(NamedTuple):
    route: Route
    reached: int  # NOTHING, CPU, LAYERED_GPU or GPU
    message: str  # the devices found, or the loader's reason; one line with nothing personal in it
    broke: bool = False  # the driver crashed or hung

    @property
    def next_step(self) -> str:
        """What the user can do about a route that led nowhere."""
        android = routes.on_android()
        if self.reached:
            return ""
        if self.broke:
            return "Restart the device, then run `mobile-llm doctor`, which tries again."
        if "C compiler" in self.message:
            return "Run `pkg install clang`." if android else "Install clang."
        if "PoCL has no linker" in self.message:
            return "Install gcc, or run `pip install ziglang`."
        if "pyopencl" in self.message:
            return _how_to_install()
        if not android:
            return "Install your GPU's OpenCL driver, or for the CPU `pip install pocl-binary-distribution`."
        return "Try `pkg install opencl-vendor-driver` (Mali, PowerVR) or `pkg install clvk`, then `mobile-llm doctor`."


def load_opencl(progress: Progress | None = None) -> Any:
    """The pyopencl module, with a driver behind it. Call this before anything imports pyopencl."""
    global _opencl
    if _opencl:
        return _opencl
    extension = _extension()
    attempts = _recall(extension) or _search(extension, progress, thorough=False)
    if not (chosen := best(attempts)):
        telling = max(attempts, key=_how_telling)
        raise DeviceError(f"No OpenCL driver works ({telling.route}: {telling.message}).\n{telling.next_step}")
    if chosen.route != LOADER and "pyopencl._cl" in sys.modules:
        raise DeviceError("pyopencl was imported before its driver was found.\nImport it after making the first LLM.")
    try:
        routes.take(chosen.route, extension)
        cl = _import_pyopencl()
        for device in filter(pocl.is_wheel, _devices(cl)):
            pocl.prepare(device)
    except OSError as error:
        with contextlib.suppress(OSError):
            _record(extension).unlink()
        cause = f"{chosen.route}: {_one_line(str(error))}"
        raise DeviceError(f"The OpenCL driver has stopped working ({cause}).\nThe next start looks again.") from error
    _opencl = cl
    return cl


def find_devices(progress: Progress | None = None) -> list[tuple[Profile, Any]]:
    """Each device with its profile, GPUs first. DeviceError if there is no driver."""
    found = [(Profile.from_device(device), device) for device in _devices(load_opencl(progress))]
    return sorted(found, key=lambda pair: -_rank(pair[0]))


def survey(progress: Progress | None = None) -> list[Attempt]:
    """Try every route afresh, for a report, and remember the best. DeviceError if pyopencl is not installed."""
    return _search(_extension(), progress, thorough=True)


def circumstances() -> str:
    """A name that changes with whatever could change which driver is found."""
    try:
        return _record(_extension()).name
    except DeviceError:
        return "no pyopencl"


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
    from mobile_llm.device import child  # a warm start has no use for it

    attempts: list[Attempt] = []
    hangs, record = 0, _record(extension)
    progress = progress or (lambda *_: None)
    for route in routes.candidates():
        progress(SEARCHING, len(attempts), 0)
        try:
            attempts.append(child.run(_probe, route, extension, limit=PROBE_SECONDS))
        except child.ChildFailed as failure:
            attempts.append(Attempt(route, NOTHING, _one_line(str(failure)), broke=True))
            hangs += isinstance(failure, child.ChildHung)
        if not thorough and (attempts[-1].reached == GPU or hangs == MOST_HANGS):
            break
    progress(SEARCHING, len(attempts), len(attempts))
    with contextlib.suppress(OSError), storage.replacing(record, durable=False) as file:
        file.write(json.dumps([record.exists(), attempts]).encode())  # whether this was a second try
    return attempts


def _probe(route: Route, extension: Path) -> Attempt:
    """Runs in a child."""
    from mobile_llm.device import child

    try:
        routes.take(route, extension)
        child.report("opened")
        cl = _import_pyopencl()
        child.report("imported")
        profiles = [Profile.from_device(device) for device in _devices(cl)]
    except OSError as error:
        return Attempt(route, NOTHING, _one_line(str(error)))
    names = ", ".join(f"{profile.title} ({profile.platform})" for profile in profiles)
    return Attempt(route, max(map(_rank, profiles)), _one_line(names))


def _import_pyopencl() -> Any:
    try:
        return importlib.import_module("pyopencl")
    except ImportError as error:
        raise OSError(f"pyopencl does not import: {error}") from error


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
    if usable := [device for device in dict.fromkeys(devices) if not pocl.is_wheel(device) or pocl.linker()]:
        return usable
    raise OSError("PoCL has no linker")


def _rank(profile: Profile) -> int:
    return (LAYERED_GPU if profile.layered else GPU) if profile.is_gpu else CPU


def _how_telling(attempt: Attempt) -> tuple[bool, bool, bool]:
    """Most failures only say that this phone has no library of that name, or that the loader knows no driver."""
    absent = any(f'{name}"' in attempt.message or f"{name}: cannot" in attempt.message for name in routes.LIBRARY_NAMES)
    return attempt.broke, not absent, attempt.route != LOADER


def _one_line(message: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in message)
    return " ".join(printable.replace(f"{Path.home()}/", "~/").split())


def _record(extension: Path) -> Path:
    """Where the attempts are remembered. The name changes with whatever could change their outcome."""
    candidates = routes.candidates()
    icd_folders = [os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"), f"{sys.base_prefix}/etc/OpenCL/vendors"]
    files = [str(extension), f"{extension.parent}/.libs", *icd_folders, *(route.library for route in candidates)]
    stamps = []
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(LOADER_VARIABLES))
    # The vendor's files all bear one fixed date, so a system update shows in their sizes and in the kernel's build.
    tools = bool(forwarder.compiler()), bool(pocl.linker())
    circumstances = (candidates, stamps, variables, tools, os.uname().version)
    return storage.cache_dir() / "driver" / f"routes-{hashlib.sha256(ascii(circumstances).encode()).hexdigest()[:24]}"


def _recall(extension: Path) -> list[Attempt]:
    """The remembered attempts; none if the record is missing, damaged or due for another try."""
    record = _record(extension)
    try:
        retried, saved = json.loads(record.read_bytes())
        attempts = [
            Attempt(Route(*route), int(reached), str(message), bool(broke)) for route, reached, message, broke in saved
        ]
        stale = not retried and abs(time.time() - record.stat().st_mtime) > RETRY_SECONDS
    except (OSError, ValueError, TypeError):
        return []
    unsettled = any(attempt.broke for attempt in attempts) and all(attempt.reached != GPU for attempt in attempts)
    known = {attempt.route for attempt in attempts} <= set(routes.candidates())
    return attempts if known and not (stale and unsettled) else []
