"""Reaching a driver, on a made-up phone whose libraries stand over a CPU runtime. Each start is a new process."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.programs import need

from mobile_llm import disk_cache
from mobile_llm.device import child, driver, forwarder, pocl, routes
from mobile_llm.errors import DeviceError

HERE = Path(__file__).parent
# Runs in every process, the probes too. The phone's routes are offered, and lead into a folder of the test's.
SITE = """
import os, pathlib, sys
if module := os.environ.get("HIDE"):
    sys.modules[module] = None
from mobile_llm.device import driver, routes
if os.environ.get("IGNORE_HANDLES"):  # as some releases of Python 3.13 and 3.14 do
    import ctypes
    load = ctypes.CDLL.__init__
    ctypes.CDLL.__init__ = lambda self, name, *args, handle=None, **options: load(self, name, *args, **options)
if vendor := os.environ.get("VENDOR"):
    routes.on_android = lambda: True
    routes.VENDOR_FOLDERS = (pathlib.Path(vendor),)
driver.PROBE_SECONDS = float(os.environ.get("PROBE_SECONDS", 60))
"""
START = """
import json, sys
children = []
sys.addaudithook(lambda event, details: children.append(details[0]) if event == "subprocess.Popen" else None)
from mobile_llm.device import context, driver
from mobile_llm.errors import DeviceError
seen = {}
try:
    %s
    profile, device = driver.find_devices()[0]
    seen |= {"title": profile.title, "family": profile.family}
    %s
except DeviceError as error:
    seen["error"] = str(error)
print(json.dumps(seen | {"children": len(children)}))
"""
SURVEY = "seen['survey'] = {str(a.route): [a.message, a.next_step] for a in driver.survey()}"
COMPUTE = """import numpy as np
    from mobile_llm.kernels import compilers
    cl, queue = driver.load_opencl(), context.open_queue(profile, device)
    source = "kernel void fill(global int *out, int add) { int i = get_global_id(0); out[i] = i * i + add; }"
    kernel = cl.Kernel(compilers.build_program(queue, profile, source, ""), "fill")
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, 16)
    kernel(queue, (4,), None, buffer, np.int32(7))
    seen["values"] = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, 4, np.int32)[0].tolist()
    for lacking in (kernel.clone, device.host_timer) if profile.is_gpu else ():
        try:
            lacking()
        except cl.Error as error:
            seen.setdefault("refusals", []).append(error.code)"""
SQUARES = [7, 8, 11, 16]


@pytest.fixture(scope="module")
def bundled():
    """The folder in which the pyopencl wheel has its loader."""
    package = importlib.util.find_spec("pyopencl")
    folder = package and Path(package.origin).parent / ".libs"
    if not (folder and pocl.intel_runtime()):
        pytest.skip("needs pyopencl's wheel and the intel extra")
    return folder


@pytest.fixture(scope="module")
def build(bundled, tmp_path_factory):
    """Compiles a stand-in driver, once for each set of options, and copies it to a path."""
    folder, source = tmp_path_factory.mktemp("drivers"), HERE / "stand_in_driver.c"
    text = source.read_text()
    names = re.findall(r"(?:word |ON_HANDLE\()(cl\w+)[()]", text)
    names += [f"cl{verb}{kind}" for kind in re.findall(r"COUNTED\(([A-Z]\w+)", text) for verb in ("Retain", "Release")]
    (folder / "offered.h").write_text("\n".join(f"OFFER({name})" for name in names))
    runtime = [f'-DRUNTIME="{next(bundled.glob("libOpenCL*"))}"', f'-DDRIVER="{pocl.intel_runtime()}"']

    def build(path, *options):
        built = folder / f"{hash(options)}.so"
        if not built.exists():
            compile_library(built, source, f"-I{folder}", *runtime, *options)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, path)

    return build


def compile_library(path, *arguments):
    subprocess.run([need("cc"), "-shared", "-fPIC", "-o", path, *arguments, "-ldl"], check=True)


class Machine:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.vendor, self.system = folder / "vendor", folder / "system"
        self.vendor.mkdir()
        self.system.mkdir()
        (folder / "sitecustomize.py").write_text(SITE)
        (folder / "icd").mkdir()
        self.env = os.environ | {
            "PYTHONPATH": f"{folder}:{HERE.parent.parent}",
            "XDG_CACHE_HOME": str(self.cache),
            "POCL_DEVICES": "none",
            "OCL_ICD_VENDORS": str(folder / "icd"),
            "LD_LIBRARY_PATH": str(self.system),
            "HOME": str(folder),
        }

    def add_linker(self, name):
        compile_library(self.system / name, HERE / "stand_in_linker.c", f'-DVENDOR="{self.vendor}"')

    def start(self, before="", after="", **variables):
        command = [sys.executable, "-c", START % (before, after)]
        done = subprocess.run(command, env=self.env | variables, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        *printed, last = done.stdout.splitlines()
        return json.loads(last) | {"printed": printed}


@pytest.fixture
def desktop(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def phone(desktop):
    """Its ICD loader finds no device."""
    desktop.env |= {"VENDOR": str(desktop.vendor)}
    return desktop


def test_a_desktop_computes_on_the_extras_with_no_compiler_and_starts_warm_with_no_child(desktop, bundled):
    del desktop.env["OCL_ICD_VENDORS"], desktop.env["POCL_DEVICES"]
    (desktop.cache / "pytools").parent.mkdir()
    (desktop.cache / "pytools").write_text("a file where pyopencl would keep its own cache")
    first, second = desktop.start(PATH=""), desktop.start(after=COMPUTE, PATH="")
    assert (first["family"], first["children"]) == ("cpu", 2)
    assert (second["values"], second["children"]) == (SQUARES, 0)


@pytest.mark.parametrize(
    ("name", "cc", "useless"), [("znver3", "cc", False), ("generic", "cc", True), ("znver3", None, True)]
)
def test_a_pocl_that_cannot_build_is_left_out(monkeypatch, name, cc, useless):
    monkeypatch.setattr(shutil, "which", lambda _: cc)
    version = f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-{name}"
    assert pocl.builds_nothing(SimpleNamespace(driver_version="3.0-rc2", version=version)) == useless


def test_a_driver_that_is_no_icd_computes_and_is_remembered(phone, build):
    phone.add_linker("libvndksupport.so")
    build(phone.vendor / "libOpenCL.so")
    assert phone.start()["children"] == 2  # the loader, then sphal
    seen = phone.start(after=COMPUTE, IGNORE_HANDLES="1")
    assert (seen["title"], seen["family"], seen["values"], seen["children"]) == ("Adreno 505", "adreno", SQUARES, 0)
    assert seen["refusals"] == [-59, -59]  # what the driver lacks is an error, not a crash
    assert seen["printed"] == ["hint 40C9=40CC", "hint 40C2=40C3"]
    assert phone.start(after=COMPUTE, REFUSE_HINTS="1")["values"] == SQUARES


def test_a_pixel_driver_computes_through_the_linkers_namespace(phone, build):
    phone.add_linker("libdl.so")
    build(phone.vendor / "libOpenCL-pixel.so", "-DPIXEL")
    seen = phone.start(after=COMPUTE)
    assert (seen["values"], seen["children"]) == (SQUARES, 5)


def test_a_missing_dependency_is_named_and_the_next_library_tried(phone, build, tmp_path):
    phone.add_linker("libdl.so")
    (tmp_path / "common.c").write_text("void graphics_common(void) {}")
    compile_library(tmp_path / "libgraphics.common-V4.so", tmp_path / "common.c")
    build(phone.vendor / "libOpenCL.so", "-DDEPENDENT", f"-L{tmp_path}", "-lgraphics.common-V4")
    assert "libgraphics.common-V4.so" in phone.start()["error"].splitlines()[0]

    build(phone.vendor / "egl/mt6895/libGLES_mali.so")
    seen = phone.start(before=SURVEY)
    assert seen["family"] == "adreno"
    message, next_step = seen["survey"]["sphal libOpenCL.so"]
    assert "libgraphics.common-V4.so" in message and "pkg install" in next_step
    assert seen["survey"][f"sphal {phone.vendor}/egl/mt6895/libGLES_mali.so"] == [
        "Adreno 505 (QUALCOMM Snapdragon(TM))",
        "",
    ]
    assert "~/vendor/libPVROCL.so" in seen["survey"]["sphal libPVROCL.so"][0]  # the home folder is personal


def test_a_driver_that_hangs_is_waited_for_once(phone, build):
    build(phone.vendor / "libOpenCL.so", "-DHANG")
    del phone.env["VENDOR"]
    phone.env["MOBILE_LLM_OPENCL"] = str(phone.vendor / "libOpenCL.so")
    assert "hung" in phone.start(PROBE_SECONDS="2")["error"]
    again = phone.start()
    assert ("hung" in again["error"], again["children"]) == (True, 0)


class Search:
    """On a phone whose probes all end as `outcome` says."""

    def __init__(self, monkeypatch, folder):
        self.monkeypatch = monkeypatch
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        monkeypatch.setattr(driver, "_opencl", None)
        monkeypatch.setattr(routes, "on_android", lambda: True)
        monkeypatch.setattr(child, "run", self._probe)

    def probes(self, outcome, days_later=0):
        self.outcome, self.count, self.steps, now = outcome, 0, [], time.time() + days_later * disk_cache.DAY
        self.monkeypatch.setattr(time, "time", lambda: now)
        with pytest.raises(DeviceError):
            driver.find_devices(lambda label, *step: self.steps.append(step))
        return self.count

    def _probe(self, *_, limit):
        self.count += 1
        raise self.outcome("failed")


def test_a_search_shows_itself_and_ends_at_the_second_hang(monkeypatch, tmp_path):
    search = Search(monkeypatch, tmp_path)
    assert (search.probes(child.ChildHung), search.steps) == (2, [(0, 0), (1, 0), (2, 2)])


@pytest.mark.parametrize("outcome", [child.ChildHung, child.ChildCrashed])
def test_a_broken_driver_is_tried_again_after_a_day_and_then_weekly(monkeypatch, tmp_path, outcome):
    search = Search(monkeypatch, tmp_path)
    tried = [bool(search.probes(outcome, days)) for days in (0, 0.9, 0.2, 6, 2, 6, 2)]
    assert tried == [True, False, True, False, True, False, True]


def test_a_killed_probe_is_never_remembered(monkeypatch, tmp_path):
    search = Search(monkeypatch, tmp_path)
    assert all(search.probes(child.ChildInterrupted) for _ in range(5)) and driver.will_search_again()


def test_a_crash_is_stepped_over(desktop, build):
    build(desktop.vendor / "libOpenCL.so", "-DCRASH")
    del desktop.env["OCL_ICD_VENDORS"]
    seen = desktop.start(before=SURVEY, MOBILE_LLM_OPENCL=str(desktop.vendor / "libOpenCL.so"))
    assert seen["family"] == "cpu"
    assert seen["survey"][f"file {desktop.vendor}/libOpenCL.so"][0] == "crashed (SIGSEGV)"


def test_without_namespaces_the_search_path_changes_only_if_it_must_and_only_for_a_while(phone, build, tmp_path):
    compile_library(phone.system / "libdl.so", HERE / "stand_in_linker.c", '-DVENDOR="/nowhere"')
    build(phone.vendor / "libOpenCL.so")
    seen = phone.start()
    assert (seen["family"], seen["printed"]) == ("adreno", [])

    (tmp_path / "common.c").write_text("void graphics_common(void) {}")
    compile_library(phone.vendor / "libcommon.so", tmp_path / "common.c", "-Wl,-soname,libcommon.so")
    build(phone.vendor / "libOpenCL.so", "-DDEPENDENT", f"-L{phone.vendor}", "-lcommon")
    seen = phone.start(ON_VENDOR_PATH=str(phone.vendor / "libcommon.so"))
    assert seen["family"] == "adreno"
    assert set(seen["printed"][::2]) == {f"path /system/lib64:{phone.vendor}"}
    assert seen["printed"][-1] == f"path {phone.system}" and set(seen["printed"][1::2]) == {seen["printed"][-1]}


def test_a_damaged_or_unwritable_cache_is_harmless(desktop, build):
    build(desktop.vendor / "libOpenCL.so")
    desktop.env["MOBILE_LLM_OPENCL"] = str(desktop.vendor / "libOpenCL.so")
    assert desktop.start()["family"] == "adreno"
    for pattern in ("library-*", "routes-*", "imports-*"):
        (file,) = desktop.cache.rglob(pattern)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert desktop.start()["family"] == "adreno"
    assert desktop.start(XDG_CACHE_HOME=str(desktop.folder / "sitecustomize.py"))["family"] == "adreno"


def test_an_early_import_of_pyopencl_is_explained(desktop, build):
    build(desktop.vendor / "libOpenCL.so")
    seen = desktop.start(before="import pyopencl", MOBILE_LLM_OPENCL=str(desktop.vendor / "libOpenCL.so"))
    assert "imported before" in seen["error"]


def test_a_phone_with_no_compiler_is_told_to_install_one(phone, build):
    build(phone.vendor / "libOpenCL.so")
    assert phone.start(PATH="", HIDE="ziglang")["error"].endswith("\nRun `pkg install clang`.")
    assert phone.start()["family"] == "adreno"


def test_no_pyopencl_is_an_error_with_a_next_step(phone):
    seen = phone.start(HIDE="pyopencl")
    assert ("install.sh" in seen["error"].splitlines()[0], seen["children"]) == (True, 0)


def test_imports_are_read_as_nm_reads_them(bundled):
    extension = next(bundled.parent.glob("_cl.*.so"))
    listing = subprocess.run([need("nm"), "-Du", extension], capture_output=True, text=True, check=True).stdout
    soname, functions = forwarder._read_imports(extension)
    symbols = [line.split()[-1] for line in listing.splitlines()]
    assert functions == dict(symbol.partition("@")[::2] for symbol in symbols if re.match("cl[A-Z]", symbol))
    assert soname == next(bundled.glob("libOpenCL*")).name
