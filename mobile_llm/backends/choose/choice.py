"""Which path a model takes: the fastest that fits and has passed its self-check."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mobile_llm.backends.base import KVType
from mobile_llm.backends.choose import budget, marker, verdicts
from mobile_llm.backends.choose.budget import TooLarge
from mobile_llm.backends.choose.paths import Path, cpu_paths, group_paths
from mobile_llm.backends.choose.verdicts import Verdict, first_line
from mobile_llm.backends.ops import Plan
from mobile_llm.backends.program import Program
from mobile_llm.backends.runner import Progress
from mobile_llm.device import driver, routes
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers

if TYPE_CHECKING:
    from mobile_llm.backends.choose.timing import Speed
    from mobile_llm.backends.choose.tuning import Tuner

TINY_BYTES = 16 << 20  # of weights; such a model is fast anywhere, and its timings would show only the caches
HOPELESS = 2  # times the CPU's time; under "auto", a GPU that slow is not tuned
PLAIN_DOTS = ("float", "portable")
SEE_DOCTOR = "`mobile-llm doctor` shows more"


@dataclass(frozen=True)
class Request:
    plan: Plan
    device: str
    kernels: str | None
    context: int
    kv: KVType
    ignore_memory: bool = False

    def __post_init__(self) -> None:
        if self.kernels and (self.device == "numpy" or (self.device, self.kernels) == ("gpu", "cpu")):
            raise MobileLLMError(f"The {self.kernels} kernels cannot run with device {self.device}. Leave one out.")

    def program(self, path: Path) -> Program:
        """TooLarge unless it fits."""
        if self.ignore_memory:
            return path.lower(self.plan, self.context, self.kv)
        return budget.program_within(path, self.plan, self.context, self.kv)


@dataclass(frozen=True)
class Pick:
    path: Path | None  # None for NumPy
    reason: str
    notice: str = ""  # for the user, unless all went well
    token_seconds: float | None = None  # of prefill on a GPU


@dataclass
class Choice:
    request: Request
    progress: Progress
    tuning_seconds: float | None = None  # asks for a thorough search
    afresh: bool = False  # heed no earlier verdict
    failures: tuple[str, ...] = ()  # labels of paths, or places, that failed in mid-reply
    verdicts: dict[Path, Verdict] = field(default_factory=dict)  # of all that were tried, in order
    programs: dict[Path, Program] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # why better paths were passed over
    speeds: dict[Path, "Speed"] = field(default_factory=dict)
    settled: bool = True  # the next start would choose alike

    def pick(self) -> Pick:
        """May be called again once a path that would not open has been given a verdict."""
        self.problems.clear()
        if self.request.device == "numpy":
            return Pick(None, "asked for")
        try:
            path, reason = self._best()
            if path and (path.on_gpu or self.tuning_seconds):
                self._time_alone(path)
        finally:
            if tuner := vars(self).get("_tuner"):
                tuner.finish()
                self.settled &= tuner.settled
        seconds = self.speeds[path].prefill if path and path.on_gpu and path in self.speeds else None
        if not self.problems:
            return Pick(path, reason, "", seconds)
        problem = self.problems[0]
        if path:
            return Pick(path, problem, f"Using the {path.label}, as {problem}. {SEE_DOCTOR}.", seconds)
        problem = self.problems[-1]
        return Pick(None, problem, f"Using NumPy, which is very slow, as {problem}. {self._cpu_advice()}.")

    @cached_property
    def profiles(self) -> list[Profile] | DeviceError:
        try:
            return [profile for profile, _ in driver.find_devices(self.progress)]
        except DeviceError as error:
            return error

    @property
    def found_profiles(self) -> list[Profile]:
        return [] if isinstance(self.profiles, DeviceError) else self.profiles

    def _best(self) -> tuple[Path | None, str]:
        request = self.request
        on_gpu = request.device == "gpu" or (request.device == "auto" and request.kernels != "cpu")
        gpu = self._gpu() if on_gpu else None
        if request.device == "gpu" and not gpu:
            advice = str(self.profiles).partition("\n")[2] if isinstance(self.profiles, DeviceError) else ""
            raise MobileLLMError(
                f"No GPU can be used: {self.problems[0]}.\n{advice or f'{SEE_DOCTOR}.'} `--device auto` takes the CPU."
            )
        if gpu and (request.device == "gpu" or request.kernels):
            return self._tuned(gpu), "asked for"
        if gpu and self._untimed:
            return gpu, "the model is too small for timing to matter"
        before, cpu = len(self.problems), None
        try:
            cpu = self._cpu()
        except TooLarge:
            if not gpu:
                raise
        if gpu and cpu:
            path, reason = self._faster(gpu, cpu)
            if path.on_gpu:
                del self.problems[before:]
            elif reason:
                del self.problems[:before]
            return path, reason
        if gpu:
            del self.problems[before:]
            return self._tuned(gpu), "the CPU cannot take the model"
        if not cpu and request.kernels:
            raise MobileLLMError(f"The {request.kernels} kernels cannot be used: {self.problems[-1]}.\n{SEE_DOCTOR}.")
        return cpu, "no GPU was found" if on_gpu else "asked for"

    def _gpu(self) -> Path | None:
        profile = self._profile(gpu=True)
        if isinstance(self.profiles, DeviceError):
            cause = first_line(self.profiles)
            self.problems.append(cause[0].lower() + cause[1:])
        elif not profile:
            if self.request.device == "gpu" or routes.on_android():
                self.problems.append("OpenCL offers no GPU")
        elif marker.rebooted(profile):
            self.problems.append(f"the phone restarted while the {profile.title} was tried (`mobile-llm tune` retries)")
        else:
            try:
                return self._first_sound(group_paths(profile, self.request.kernels))
            except TooLarge as error:
                if self.request.device == "gpu":
                    raise
                self.settled = False
                self.problems.append(f"t{first_line(error)[1:]}")
        return None

    def _cpu(self) -> Path | None:
        if self.request.kernels not in (None, "cpu"):
            if profile := self._profile(gpu=False):
                return self._first_sound(group_paths(profile, self.request.kernels))
            self.problems.append("OpenCL offers no CPU device")
            return None
        native = self._first_sound(cpu_paths(None)) if compilers.find_clang() else None
        path = native or self._first_sound(self._opencl_cpu_paths())
        if not path and not compilers.find_clang():
            self.problems.append("clang is not installed")
        if not path or self._untimed:
            return path

        def rivals() -> list[Path]:
            return [other for other in self._opencl_cpu_paths() if native and other.variant == native.variant]

        return self._tuner.cpu(path, rivals)

    def _opencl_cpu_paths(self) -> list[Path]:
        profile = self._profile(gpu=False)
        return cpu_paths(profile) if profile else []

    def _profile(self, *, gpu: bool) -> Profile | None:
        return next((profile for profile in self.found_profiles if profile.is_gpu == gpu), None)

    def _first_sound(self, paths: list[Path]) -> Path | None:
        """After a fault that other packed dot products would share, only plain forms; after two stalls, none."""
        plain_only, stalls = False, 0
        for path in paths:
            if stalls >= 2 or (plain_only and path.variant.dot not in PLAIN_DOTS):
                continue
            if path.place in self.failures or path.label in self.failures:
                self.problems.append(f"the {path.label} failed in mid-reply")
                continue
            verdict = self._verdict(path)
            while verdict.outcome == "too wide" and (narrower := path.narrowed(verdict.limit)) != path:
                path, verdict = narrower, self._verdict(narrower)
            if verdict.outcome == "passed":
                return path
            self.problems.append(f"the {path.label} {verdict.detail}")
            stalls += verdict.outcome in ("hung", "mishap")
            plain_only |= stalls > 0 or any(error > 1 and "mat" not in name for name, error in verdict.errors.items())
        return None

    def _verdict(self, path: Path) -> Verdict:
        if (key := path.unthreaded) not in self.verdicts:
            request = self.request
            try:
                program = self.programs[key] = request.program(path)
                known = None if self.afresh else verdicts.remembered(path, program)
                verdict = known or verdicts.find(path, request.plan, program, request.kv, self.progress)
            except DeviceError as error:
                verdict = Verdict("refused", f"cannot take the model: {first_line(error)}")
            self.verdicts[key] = verdict
            self.settled &= verdict.outcome != "mishap"
        return self.verdicts[key]

    def _sound(self, path: Path) -> bool:
        try:
            return self._verdict(path).outcome == "passed"
        except TooLarge:
            return False

    @cached_property
    def _untimed(self) -> bool:
        """Nor does a reply that is under way wait for timings."""
        return bool(self.failures) or budget.bytes_of(budget.matrices(self.request.plan)) < TINY_BYTES

    @cached_property
    def _tuner(self) -> "Tuner":
        from mobile_llm.backends.choose.tuning import Tuner

        return Tuner(self.request.plan, self.request.kv, self._sound, self.progress, self.tuning_seconds)

    def _tuned(self, gpu: Path) -> Path:
        return gpu if self._untimed else self._tuner.gpu(gpu)

    def _faster(self, gpu: Path, cpu: Path) -> tuple[Path, str]:
        """The reason is empty if it is among the problems."""
        speeds = self._tuner.speeds(gpu, cpu)
        if speeds and (speeds[0].turn < HOPELESS * speeds[1].turn or self._tuner.will_tune(gpu)):
            gpu = self._tuned(gpu)
            speeds = self._tuner.speeds(gpu, cpu)
        if not speeds:
            self.problems.insert(0, f"{gpu.place} failed while it was timed")
            return cpu, ""
        self.speeds |= {gpu: speeds[0], cpu: speeds[1]}
        (fast, path), (slow, other) = sorted([(speeds[0].turn, gpu), (speeds[1].turn, cpu)], key=lambda pair: pair[0])
        return path, f"a typical turn measured {fast:.1f} s here, and {slow:.1f} s on {other.place}"

    def _time_alone(self, path: Path) -> None:
        if path not in self.speeds and not self._untimed and (speeds := self._tuner.speeds(path)):
            self.speeds[path] = speeds[0]

    def _cpu_advice(self) -> str:
        if compilers.find_clang():
            return SEE_DOCTOR
        if routes.on_android():
            return "Run `pkg install clang`"
        return "Install clang, or run `pip install pyopencl pocl-binary-distribution`"
