"""Which target a model takes: the fastest that fits and has passed its self-check."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mobile_llm.compiler.program import Program
from mobile_llm.device import driver, routes
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import compilers
from mobile_llm.runtime.runner import Progress
from mobile_llm.selection import budget, crash_sentinel
from mobile_llm.selection.budget import TooLarge
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Verdict, first_line
from mobile_llm.selection.targets import Target, cpu_targets, group_targets

if TYPE_CHECKING:
    from mobile_llm.selection.autotune.timing import Speed
    from mobile_llm.selection.autotune.tuning import Tuner

TINY_BYTES = 16 << 20  # of weights; such a model is fast anywhere, and its timings would show only the caches
HOPELESS = 2  # times the CPU's time; under "auto", a GPU that slow is not tuned
PLAIN_DOTS = ("float", "portable")
SEE_DOCTOR = "`mobile-llm doctor` shows more"


@dataclass(frozen=True)
class Request:
    graph: Graph
    device: str
    kernels: str | None
    context: int
    kv: KVType
    ignore_memory: bool = False

    def __post_init__(self) -> None:
        if self.kernels and (self.device == "numpy" or (self.device, self.kernels) == ("gpu", "cpu")):
            raise MobileLLMError(f"The {self.kernels} kernels cannot run with device {self.device}. Leave one out.")

    def program(self, target: Target) -> Program:
        """TooLarge unless it fits."""
        if self.ignore_memory:
            return target.compile(self.graph, self.context, self.kv)
        return budget.program_within(target, self.graph, self.context, self.kv)


@dataclass(frozen=True)
class Pick:
    target: Target | None  # None for NumPy
    reason: str
    notice: str = ""  # for the user, unless all went well
    token_seconds: float | None = None  # of prefill on a GPU


@dataclass
class Choice:
    request: Request
    progress: Progress
    tuning_seconds: float | None = None  # asks for a thorough search
    afresh: bool = False  # heed no earlier verdict
    failures: tuple[str, ...] = ()  # labels of targets, or places, that failed in mid-reply
    verdicts: dict[Target, Verdict] = field(default_factory=dict)  # of all that were tried, in order
    programs: dict[Target, Program] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # why better targets were passed over
    speeds: dict[Target, "Speed"] = field(default_factory=dict)
    settled: bool = True  # the next start would choose alike

    def pick(self) -> Pick:
        """May be called again once a target that would not open has been given a verdict."""
        self.problems.clear()
        if self.request.device == "numpy":
            return Pick(None, "asked for")
        try:
            target, reason = self._best()
            if target and (target.on_gpu or self.tuning_seconds):
                self._time_alone(target)
        finally:
            if tuner := vars(self).get("_tuner"):
                tuner.finish()
                self.settled &= tuner.settled
        seconds = self.speeds[target].prefill if target and target.on_gpu and target in self.speeds else None
        if not self.problems:
            return Pick(target, reason, "", seconds)
        problem = self.problems[0]
        if target:
            return Pick(target, problem, f"Using the {target.label}, as {problem}. {SEE_DOCTOR}.", seconds)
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

    def _best(self) -> tuple[Target | None, str]:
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
            target, reason = self._faster(gpu, cpu)
            if target.on_gpu:
                del self.problems[before:]
            elif reason:
                del self.problems[:before]
            return target, reason
        if gpu:
            del self.problems[before:]
            return self._tuned(gpu), "the CPU cannot take the model"
        if not cpu and request.kernels:
            raise MobileLLMError(f"The {request.kernels} kernels cannot be used: {self.problems[-1]}.\n{SEE_DOCTOR}.")
        return cpu, "no GPU was found" if on_gpu else "asked for"

    def _gpu(self) -> Target | None:
        profile = self._profile(gpu=True)
        if isinstance(self.profiles, DeviceError):
            cause = first_line(self.profiles)
            self.problems.append(cause[0].lower() + cause[1:])
        elif not profile:
            if self.request.device == "gpu" or routes.on_android():
                self.problems.append("OpenCL offers no GPU")
        elif crash_sentinel.rebooted(profile):
            self.problems.append(f"the phone restarted while the {profile.title} was tried (`mobile-llm tune` retries)")
        else:
            try:
                return self._first_sound(group_targets(profile, self.request.kernels))
            except TooLarge as error:
                if self.request.device == "gpu":
                    raise
                self.settled = False
                self.problems.append(f"t{first_line(error)[1:]}")
        return None

    def _cpu(self) -> Target | None:
        if self.request.kernels not in (None, "cpu"):
            if profile := self._profile(gpu=False):
                return self._first_sound(group_targets(profile, self.request.kernels))
            self.problems.append("OpenCL offers no CPU device")
            return None
        if not compilers.find_clang():
            self.problems.append("clang is not installed")
            return None
        target = self._first_sound(cpu_targets())
        return target if not target or self._untimed else self._tuner.cpu(target)

    def _profile(self, *, gpu: bool) -> Profile | None:
        return next((profile for profile in self.found_profiles if profile.is_gpu == gpu), None)

    def _first_sound(self, targets: list[Target]) -> Target | None:
        """After a fault that other packed dot products would share, only plain forms; after two stalls, none."""
        plain_only, stalls = False, 0
        for target in targets:
            if stalls >= 2 or (plain_only and target.config.dot not in PLAIN_DOTS):
                continue
            if target.place in self.failures or target.label in self.failures:
                self.problems.append(f"the {target.label} failed in mid-reply")
                continue
            verdict = self._verdict(target)
            while verdict.outcome == "too wide" and (narrower := target.narrowed(verdict.limit)) != target:
                target, verdict = narrower, self._verdict(narrower)
            if verdict.outcome == "passed":
                return target
            self.problems.append(f"the {target.label} {verdict.detail}")
            stalls += verdict.outcome in ("hung", "mishap")
            plain_only |= stalls > 0 or any(error > 1 and "mat" not in name for name, error in verdict.errors.items())
        return None

    def _verdict(self, target: Target) -> Verdict:
        if (key := target.unthreaded) not in self.verdicts:
            request = self.request
            try:
                program = self.programs[key] = request.program(target)
                known = None if self.afresh else verdicts.remembered(target, program)
                verdict = known or verdicts.find(target, request.graph, program, request.kv, self.progress)
            except DeviceError as error:
                verdict = Verdict("refused", f"cannot take the model: {first_line(error)}")
            self.verdicts[key] = verdict
            self.settled &= verdict.outcome != "mishap"
        return self.verdicts[key]

    def _sound(self, target: Target) -> bool:
        try:
            return self._verdict(target).outcome == "passed"
        except TooLarge:
            return False

    @cached_property
    def _untimed(self) -> bool:
        """Nor does a reply that is under way wait for timings."""
        return bool(self.failures) or budget.bytes_of(self.request.graph.matrices) < TINY_BYTES

    @cached_property
    def _tuner(self) -> "Tuner":
        from mobile_llm.selection.autotune.tuning import Tuner

        return Tuner(self.request.graph, self.request.kv, self._sound, self.progress, self.tuning_seconds)

    def _tuned(self, gpu: Target) -> Target:
        return gpu if self._untimed else self._tuner.gpu(gpu)

    def _faster(self, gpu: Target, cpu: Target) -> tuple[Target, str]:
        """The reason is empty if it is among the problems."""
        speeds = self._tuner.speeds(gpu, cpu)
        if speeds and (speeds[0].turn < HOPELESS * speeds[1].turn or self._tuner.will_tune(gpu)):
            gpu = self._tuned(gpu)
            speeds = self._tuner.speeds(gpu, cpu)
        if not speeds:
            self.problems.insert(0, f"{gpu.place} failed while it was timed")
            return cpu, ""
        self.speeds |= {gpu: speeds[0], cpu: speeds[1]}
        (fast, target), (slow, other) = sorted([(speeds[0].turn, gpu), (speeds[1].turn, cpu)], key=lambda pair: pair[0])
        return target, f"a typical turn measured {fast:.1f} s here, and {slow:.1f} s on {other.place}"

    def _time_alone(self, target: Target) -> None:
        if target not in self.speeds and not self._untimed and (speeds := self._tuner.speeds(target)):
            self.speeds[target] = speeds[0]

    def _cpu_advice(self) -> str:
        if compilers.find_clang():
            return SEE_DOCTOR
        if routes.on_android():
            return "Run `pkg install clang`"
        return "Install clang, or run `pip install ziglang`"
