"""A phone whose devices, verdicts and timings are what a test says. Its backends hold no weights and run nothing."""

from dataclasses import replace

from mobile_llm import disk_cache, models
from mobile_llm.device import cpu, driver, ram
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import compilers
from mobile_llm.models.shapes import RandomFile
from mobile_llm.selection import open_executable
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.autotune.timing import Heat, Speed
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Verdict
from mobile_llm.selection.targets import Target

ADRENO = Profile(
    platform="QUALCOMM Snapdragon(TM)",
    name="QUALCOMM Adreno(TM)",
    version="OpenCL 3.0 Adreno(TM) 740",
    driver="Compiler E031.45.02.00",
    c_versions=("1.2", "2.0", "3.0"),
    extensions=frozenset({"cl_qcom_dot_product8", "cl_khr_integer_dot_product"}),
    compute_units=6,
    max_group=1024,
    local_bytes=32768,
    max_alloc=1 << 30,
    global_bytes=6 << 30,
    image_1d_texels=1 << 27,
)
POCL = replace(ADRENO, platform="Portable Computing Language", name="pthread", version="OpenCL 3.0", is_gpu=False)
SMALL = models.load(RandomFile("360M", layers=1, vocabulary=300)).graph  # too small to be timed
LARGE = models.load(RandomFile("360M", layers=2)).graph


class IdleRunner:
    def __init__(self, target):
        self.target, self.started = target, []

    def prepare(self, work):
        return [launch for launch, _ in work]

    def start(self, prepared):
        self.started.append(prepared)

    def build(self, *_):
        """As are all its other methods."""

    allocate = write = copy = grow = wait = close = build


class MockPhone:
    """`verdict(target)` and `speed(target)` may be replaced. `checked` and `raced` list what they were asked about."""

    def __init__(self, monkeypatch, folder):
        self.profiles, self.khz, self.available, self.clang = (
            [ADRENO],
            [3000, 2400, 2400, 2400, 1800, 1800],
            4 << 30,
            True,
        )
        self.verdict = lambda target: Verdict("passed")
        self.speed = lambda target: Speed(0.001, 0.01) if target.on_gpu else Speed(0.004, 0.012)
        self.checked, self.raced, self.notices, self.looked = [], [], [], 0
        monkeypatch.setattr(disk_cache, "_folder", lambda: folder)
        monkeypatch.setattr(driver, "find_devices", self._devices)
        monkeypatch.setattr(cpu, "usable_cores", lambda: [cpu.Core(*core) for core in enumerate(self.khz)])
        monkeypatch.setattr(ram, "available_bytes", lambda: self.available)
        monkeypatch.setattr(compilers, "find_clang", lambda: __file__ if self.clang else None)
        monkeypatch.setattr(verdicts, "check", self._check)
        monkeypatch.setattr(timing, "race", self._race)
        monkeypatch.setattr(Target, "runner", lambda target: IdleRunner(target))

    def open(self, graph=SMALL, device="auto", kernels=None, context=512, **options):
        self.checked, self.raced, self.notices, self.looked = [], [], [], 0
        settings = {"device": device, "kernels": kernels, "context": context, "kv": "f16"}
        return open_executable(graph, **settings, **options, notify=self.notices.append)

    def _devices(self, progress=None):
        self.looked += 1
        if not self.profiles:
            raise DeviceError("No OpenCL driver works (ICD loader: no platform).\nInstall one.")
        return [(profile, None) for profile in self.profiles]

    def _check(self, target, *_):
        self.checked.append(target)
        return self.verdict(target)

    def _race(self, holder, rivals, *_):
        self.raced += [holder, *rivals]
        return [Heat(target, self.speed(target), self.speed(holder)) for target in rivals or [holder]]
