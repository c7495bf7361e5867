"""Which target a model takes: the fastest that fits and has passed its self-check, as far as that is known yet."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mobile_llm import disk_cache
from mobile_llm.compiler.program import Program
from mobile_llm.device import driver
from mobile_llm.device.android import on_android
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels import compilers
from mobile_llm.selection import budget, crash_sentinel
from mobile_llm.selection.budget import TooLarge
from mobile_llm.selection.effort import Effort, Postponed, Priority
from mobile_llm.selection.request import Choice, Request
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict, first_line
from mobile_llm.selection.targets import Target, cpu_targets, group_targets

if TYPE_CHECKING:
    from mobile_llm.selection.autotune.timing import Speed
    from mobile_llm.selection.autotune.tuning import Tuner

TINY_BYTES = 16 << 20  # of weights; such a model is fast anywhere, and its timings would show only the caches
HOPELESS = 2  # times the CPU's time; under "auto", a GPU that slow is not tuned
MOST_STALLS = 2  # hangs and mishaps, after which only a GPU's baseline kernels are still tried
SEE_DOCTOR = "`mobile-llm doctor` shows more"


@dataclass
class Found:
    """What one device offers."""

    target: Target | None = None
    problems: list[str] = field(default_factory=list)  # why its better targets were passed over
    unchecked: Target | None = None  # the next to be tried, if that was postponed
    too_large: TooLarge | None = None


@dataclass
class Selector:
    request: Request
    effort: Effort
    afresh: bool = False  # heed no earlier verdict
    thorough: bool = False  # heed no earlier timing, and search further
    failures: tuple[str, ...] = ()  # labels of targets, or places, that failed in mid-reply
    verdicts: dict[Target, Verdict] = field(default_factory=dict)  # of all that were tried, in order
    programs: dict[Target, Program] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    speeds: dict[Target, "Speed"] = field(default_factory=dict)
    pending: bool = False  # some work was postponed
    settled: bool = True  # nothing has happened that the next start should try again

    def select(self) -> Choice:
        """May be called again once a target that would not load has been given a verdict."""
        device, kernels = self.request.device, self.request.kernels
        if device == "numpy":
            return Choice(None, "asked for")
        if device == "cpu" or kernels == "cpu":
            return self._take_cpu(self._cpu(), "asked for")
        if device == "gpu":
            return self._take_gpu(self._gpu(Priority.NEEDED), "asked for")

        gpu = self._gpu(Priority.NEEDED if kernels else Priority.CHOICE)
        if gpu.target and (kernels or self._untimed):
            return self._take_gpu(gpu, "asked for" if kernels else "the model is not timed and the GPU works")
        cpu = self._cpu()
        if gpu.unchecked and not cpu.target:
            gpu = self._gpu(Priority.NEEDED)
        if gpu.target and cpu.target:
            return self._take_faster(gpu, cpu)
        if gpu.target:
            return self._take_gpu(gpu, "the CPU cannot take the model")
        if gpu.unchecked and not gpu.problems:
            return self._take_cpu_meanwhile(cpu, gpu.unchecked)
        cpu.problems[:0] = gpu.problems
        return self._take_cpu(cpu, "no GPU was found")

    @cached_property
    def profiles(self) -> list[Profile] | DeviceError:
        try:
            return [profile for profile, _ in driver.find_devices(self.effort.progress)]
        except DeviceError as error:
            return error
        finally:
            self.settled &= not driver.will_search_again()

    @property
    def found_profiles(self) -> list[Profile]:
        return [] if isinstance(self.profiles, DeviceError) else self.profiles

    @property
    def how_to_get_kernels(self) -> str:
        if compilers.find_clang():
            return f"Make sure that the disk has room; {SEE_DOCTOR}"
        return "Run `pkg install clang`" if on_android() else "Install clang, or run `pip install ziglang`"

    def _take_gpu(self, gpu: Found, reason: str) -> Choice:
        if not gpu.target:
            self.problems = gpu.problems
            advice = str(self.profiles).partition("\n")[2] if isinstance(self.profiles, DeviceError) else ""
            raise gpu.too_large or MobileLLMError(
                f"No GPU can be used: {gpu.problems[0]}.\n{advice or f'{SEE_DOCTOR}.'} `--device auto` takes the CPU."
            )
        if self._untimed:
            return self._choice(gpu.target, gpu.problems, reason)
        self._tuner.speeds([gpu.target], None, Priority.NEEDED)  # the length of its submissions follows
        tuned = self._tuner.tuned(gpu.target)
        self.speeds = self._tuner.speeds([gpu.target], [tuned], Priority.CHOICE) or {}
        return self._choice(tuned, gpu.problems, reason)

    def _take_cpu(self, cpu: Found, reason: str) -> Choice:
        if cpu.target:
            tuned = cpu.target if self._untimed or cpu.target.profile else self._tuner.tuned(cpu.target)
            if self.thorough and not self._untimed:
                self.speeds = self._tuner.speeds([cpu.target], [tuned], Priority.CHOICE) or {}
            return self._choice(tuned, cpu.problems, reason)
        self.problems = cpu.problems
        if cpu.too_large:
            raise cpu.too_large
        if kernels := self.request.kernels:
            raise MobileLLMError(f"The {kernels} kernels cannot be used: {cpu.problems[-1]}.\n{SEE_DOCTOR}.")
        advice = self.how_to_get_kernels
        return Choice(None, cpu.problems[-1], f"Using NumPy, which is very slow, as {cpu.problems[-1]}. {advice}.")

    def _take_cpu_meanwhile(self, cpu: Found, gpu: Target) -> Choice:
        if not disk_cache.can_save():
            cpu.problems.append(f"{gpu.place} cannot be prepared while the cache is full or read-only")
        choice = self._take_cpu(cpu, f"{gpu.place} is not ready yet")
        notice = f"Using the CPU while {gpu.place} is prepared in the background."
        return Choice(choice.target, choice.reason, choice.notice or notice)

    def _take_faster(self, gpu: Found, cpu: Found) -> Choice:
        assert gpu.target and cpu.target
        defaults = [gpu.target, cpu.target]
        speeds = self._tuner.speeds(defaults, None, Priority.CHOICE)
        if speeds is None:
            return self._take_cpu_meanwhile(cpu, gpu.target)
        if not speeds:
            cpu.problems.insert(0, f"{gpu.target.place} failed while it was timed")
            return self._take_cpu(cpu, "")
        promising = self.thorough or speeds[gpu.target].turn < HOPELESS * speeds[cpu.target].turn
        on_cpu = self._tuner.tuned(cpu.target)
        on_gpu = self._tuner.tuned(gpu.target, search=promising)
        earlier = {on_gpu: speeds[gpu.target], on_cpu: speeds[cpu.target]}
        self.speeds = self._tuner.speeds(defaults, [on_gpu, on_cpu], Priority.CHOICE) or earlier
        fast, slow = sorted(self.speeds, key=lambda target: self.speeds[target].turn)
        turns = f"{self.speeds[fast].turn:.1f} s here, and {self.speeds[slow].turn:.1f} s on {slow.place}"
        return self._choice(fast, (gpu if fast.on_gpu else cpu).problems, f"a typical turn measured {turns}")

    def _choice(self, target: Target, problems: list[str], reason: str) -> Choice:
        self.problems = problems
        if tuner := vars(self).get("_tuner"):
            self.pending |= tuner.pending
        seconds = self.speeds[target].prefill if target.on_gpu and target in self.speeds else None
        if problems:
            return Choice(target, problems[0], f"Using the {target.label}, as {problems[0]}. {SEE_DOCTOR}.", seconds)
        return Choice(target, reason, "", seconds)

    def _gpu(self, priority: Priority) -> Found:
        if isinstance(self.profiles, DeviceError):
            return Found(problems=[_clause(self.profiles)])
        profile = next((profile for profile in self.profiles if profile.is_gpu), None)
        if not profile:
            return Found(problems=["OpenCL offers no GPU"] * (self.request.device == "gpu" or on_android()))
        if crash_sentinel.rebooted(profile):
            problem = f"the phone restarted while the {profile.title} was tried (`mobile-llm tune` retries)"
            return Found(problems=[problem])
        return self._first_sound(group_targets(profile, self.request.kernels), priority)

    def _cpu(self) -> Found:
        if self.request.kernels not in (None, "cpu"):
            if profile := next((profile for profile in self.found_profiles if not profile.is_gpu), None):
                return self._first_sound(group_targets(profile, self.request.kernels), Priority.NEEDED)
            return Found(problems=["OpenCL offers no CPU device"])
        if not compilers.find_clang():
            return Found(problems=["clang is not installed"])
        return self._first_sound(cpu_targets(), Priority.NEEDED)

    def _first_sound(self, targets: list[Target], priority: Priority) -> Found:
        """After a fault that other packed dot products would share, only plain forms are tried."""
        found, plain_only, stalls = Found(), False, 0
        for target in targets:
            if not target.last_resort and (stalls >= MOST_STALLS or (plain_only and not target.plain)):
                continue
            if target.place in self.failures or target.label in self.failures:
                found.problems.append(f"the {target.label} failed in mid-reply")
                continue
            try:
                verdict = self._verdict(target, priority)
                while verdict.outcome is Outcome.TOO_WIDE and (narrower := target.narrowed(verdict.limit)) != target:
                    target, verdict = narrower, self._verdict(narrower, priority)
            except Postponed:
                if priority is Priority.NEEDED:  # the background has been stopped
                    raise
                self.pending, found.unchecked = True, target
                break
            except TooLarge as error:
                self.settled, found.too_large = False, error
                found.problems.append(_clause(error))
                break
            if verdict.outcome is Outcome.PASSED:
                found.target = target
                break
            found.problems.append(f"the {target.label} {verdict.detail}")
            stalls += verdict.outcome in (Outcome.HUNG, Outcome.MISHAP, Outcome.INTERRUPTED)
            plain_only |= stalls > 0 or verdict.beyond_products
        return found

    def _verdict(self, target: Target, priority: Priority) -> Verdict:
        """Or TooLarge, or Postponed."""
        if (key := target.unplaced) not in self.verdicts:
            graph, kv, effort = self.request.graph, self.request.kv, self.effort
            try:
                program = self.programs[key] = self.programs.get(key) or self.request.compile(key)
                known = None if self.afresh else verdicts.remembered(key, program)
                verdict = known or effort.build(priority, lambda: verdicts.find(key, graph, program, kv, effort))
            except DeviceError as error:
                verdict = Verdict(Outcome.REFUSED, f"cannot take the model: {first_line(error)}")
            if verdict.outcome is Outcome.INTERRUPTED and priority is not Priority.NEEDED:
                raise Postponed
            self.verdicts[key] = verdict
            self.settled &= verdict.outcome not in (Outcome.MISHAP, Outcome.INTERRUPTED)
        return self.verdicts[key]

    def _sound(self, target: Target) -> bool:
        try:
            return self._verdict(target, Priority.TUNING).outcome is Outcome.PASSED
        except TooLarge:
            return False

    @cached_property
    def _untimed(self) -> bool:
        """A reply that is under way waits for no timing, and a graph without a head has no turns to time."""
        graph = self.request.graph
        return bool(self.failures) or not graph.head or budget.bytes_of(graph.matrices) < TINY_BYTES

    @cached_property
    def _tuner(self) -> "Tuner":
        from mobile_llm.selection.autotune.tuning import Tuner

        return Tuner(self.request.graph, self.request.kv, self._sound, self.effort, thorough=self.thorough)


def _clause(error: Exception) -> str:
    line = first_line(error)
    return line[:1].lower() + line[1:]
