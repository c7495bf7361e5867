"""A phone whose devices, verdicts and timings are what a test says. Its executables hold no weights and run nothing."""

import time
from dataclasses import replace

from mobile_llm import disk_cache, models
from mobile_llm.device import cpu, driver, ram
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import compilers
from mobile_llm.models.shapes import RandomFile
from mobile_llm.selection import effort
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.autotune.timing import Speed
from mobile_llm.selection.loader import Loader
from mobile_llm.selection.request import Request
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict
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


def later(monkeypatch, seconds):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + seconds)


def phone_fixture(monkeypatch, tmp_path):
    yield (phone := MockPhone(monkeypatch, tmp_path / "findings"))
    phone.close()


class IdleRunner:
    def __init__(self, target):
        self.target, self.started, self.max_alloc = target, [], target.max_alloc

    def prepare(self, work):
        return [launch for launch, _ in work]

    def start(self, prepared):
        self.started.append(prepared)

    def build(self, *_):
        """As are all its other methods."""

    allocate = release = write = copy = grow = wait = close = build


class MockPhone:
    """`verdict(target)` and `speed(target)` may be replaced. `checked` and `raced` list what they were asked about."""

    def __init__(self, monkeypatch, folder):
        self.profiles, self.khz, self.available, self.clang = (
            [ADRENO],
            [3000, 2400, 2400, 2400, 1800, 1800],
            4 << 30,
            True,
        )
        self.verdict = lambda target: Verdict(Outcome.PASSED)
        self.speed = lambda target: Speed(0.001, 0.01) if target.on_gpu else Speed(0.004, 0.012)
        self.checked, self.built, self.raced, self.notices, self.looked = [], [], [], [], 0
        self.loader = None
        monkeypatch.setattr(effort, "QUIET_SECONDS", 0)
        monkeypatch.setattr(effort, "LOOK_SECONDS", 0.002)
        monkeypatch.setattr(driver, "will_search_again", lambda: False)
        monkeypatch.setattr(disk_cache, "_folder", lambda: folder)
        monkeypatch.setattr(driver, "find_devices", self._devices)
        monkeypatch.setattr(cpu, "usable_cores", lambda: [cpu.Core(*core) for core in enumerate(self.khz)])
        monkeypatch.setattr(ram, "available_bytes", lambda: self.available)
        monkeypatch.setattr(compilers, "find_clang", lambda: __file__ if self.clang else None)
        monkeypatch.setattr(verdicts, "check", self._check)
        monkeypatch.setattr(timing.Sample, "race", self._race)
        monkeypatch.setattr(timing.Sample, "build", lambda _, target, effort: self.built.append(target))
        monkeypatch.setattr(Target, "runner", lambda target: IdleRunner(target))

    def start(self, graph=SMALL, device="auto", kernels=None, context=512, *, may_work=lambda: False, **options):
        """A start whose background gets nothing done, unless it `may_work`."""
        self.close()
        self.checked, self.built, self.raced, self.notices, self.looked = [], [], [], [], 0
        request = Request(graph, device, kernels, context, "f16", **options)
        self.loader = Loader(request, self.notices.append, may_work=may_work)
        return self.loader.load_best()

    def open(self, *arguments, **options):
        """What a model runs on once it has been idle for long enough. Notices of the meantime are left out."""
        executable = self.start(*arguments, **options, may_work=lambda: True)
        if not self.loader.preparation:
            return executable
        self.loader.preparation.thread.join()
        self.notices.clear()
        self.loader = Loader(self.loader.request, self.notices.append, may_work=lambda: False)
        executable = self.loader.load_best()
        self.close()
        return executable

    def take_over(self, failed):
        self.notices.clear()
        return self.loader.replace(failed)

    def close(self):
        if self.loader:
            self.loader.close()

    def _devices(self, progress=None):
        self.looked += 1
        if not self.profiles:
            raise DeviceError("No OpenCL driver works (ICD loader: no platform).\nInstall one.")
        return [(profile, None) for profile in self.profiles]

    def _check(self, target, *_):
        self.checked.append(target)
        return self.verdict(target)

    def _race(self, targets, _):
        self.raced += targets
        return [self.speed(target) for target in targets]
