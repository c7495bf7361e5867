"""The search for a faster path than the default, within a budget of time. Each result is remembered."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from mobile_llm.backends.base import KVType
from mobile_llm.backends.choose import budget, findings, timing
from mobile_llm.backends.choose.paths import Path, group_paths, thread_counts
from mobile_llm.backends.choose.timing import Heat, Speed
from mobile_llm.backends.ops import Plan
from mobile_llm.backends.runner import Progress
from mobile_llm.device import child
from mobile_llm.device import cpu as processor
from mobile_llm.kernels import families
from mobile_llm.kernels.gpu import GPUVariant

FIRST_SECONDS = 30
MARGIN = 1.04  # by which a rival must beat the holder, twice
OPENCL_MARGIN = 1.15  # on the CPU: the kernels are the same, and loading OpenCL slows every start
NOISY = 1.3  # a spread beyond which a result is kept for only a week
LABEL = "Tuning"


class Tuner:
    """`sound(path)` runs the self-check. With `seconds`, it searches further, and heeds no earlier result."""

    def __init__(
        self, plan: Plan, kv: KVType, sound: Callable[[Path], bool], progress: Progress, seconds: float | None = None
    ) -> None:
        self.plan, self.kv, self.sound, self.progress = plan, kv, sound, progress
        self.thorough, self.seconds = seconds is not None, seconds or FIRST_SECONDS
        self.settled = True  # nothing has happened that the next start should try again
        self._began: float | None = None
        self._lifetime: float | None = None  # of the result that is being found
        self._found: dict[str, Any] = {}

    def cpu(self, path: Path, rivals: Callable[[], list[Path]]) -> Path:
        """The number of threads, and then clang's build against OpenCL's."""
        speeds = [core.top_khz for core in processor.usable_cores()]

        def search() -> dict[str, Any]:
            if not self.seconds:
                return {"cores": speeds, "threads": path.threads, "rival": False}
            best = self._winner(path, [replace(path, threads=count) for count in thread_counts()[1:]], _turn)
            others = [replace(other, threads=best.threads) for other in rivals()]
            rival = self._winner(best, others, _turn, OPENCL_MARGIN)
            return {"cores": speeds, "threads": best.threads, "rival": rival != best}

        def covers(found: dict[str, Any]) -> bool:
            """Android takes cores from an app in the background; timing without them says nothing of them."""
            return all(speeds.count(speed) <= found["cores"].count(speed) for speed in speeds)

        found = self._remembered(
            ["cpu", path.variant.dot, path.profile and path.profile.key], search, covers, needs_cache=True
        )
        slowest = found["cores"][found["threads"] - 1]
        threads = min(found["threads"], sum(speed >= slowest for speed in speeds))
        path = next(filter(self.sound, rivals()), path) if found["rival"] else path
        return replace(path, threads=threads if threads >= min(2, found["threads"]) else thread_counts()[0])

    def gpu(self, path: Path) -> Path:
        """One axis at a time; when thorough, first the form of the dot product, then rounds while any gains."""
        assert isinstance(path.variant, GPUVariant) and path.profile
        family = [other.narrowed(path.variant.most_lanes) for other in group_paths(path.profile, path.variant.family)]
        forms = {other.variant.dot: other for other in dropwhile(lambda other: other.label != path.label, family)}
        forms[path.variant.dot] = path

        def search() -> dict[str, Any]:
            changes: dict[str, Any] = {}
            best, gained = self._winner(path, list(forms.values())[1:] if self.thorough else [], _turn), True
            while gained:
                gained, done = False, set[frozenset[str]]()
                while self._in_time() and (axis := self._next_axis(best, done)):
                    rivals = {best.changed(change): change for change in axis}
                    only_prefill = all(name.startswith("prefill") for change in axis for name in change)
                    winner = self._winner(best, list(rivals), _prefill if only_prefill else _turn)
                    if winner != best:
                        best, changes, gained = winner, changes | rivals[winner], self.thorough
            return {"dot": best.variant.dot, "changes": changes}

        found = self._remembered(["gpu", *_name(path)], search, needs_cache=True)
        tuned = forms.get(found["dot"], path).changed(found["changes"])
        return tuned if self.sound(tuned) else path

    def will_tune(self, gpu: Path) -> bool:
        """Whether a search was asked for, or its result is at hand."""
        return self.thorough or bool(findings.load(self._key(["gpu", *_name(gpu)])))

    def speeds(self, path: Path, rival: Path | None = None) -> tuple[Speed, Speed] | None:
        """Of the two side by side, or of one alone, twice. None if they could not be timed."""
        cores = [core.top_khz for core in processor.usable_cores()]

        def measure() -> dict[str, Any]:
            heats = self._race(path, [rival] if rival else [])
            self.settled &= bool(heats or self._lifetime)
            return {"cores": len(cores), "speeds": [(heat.holder, heat.speed) for heat in heats]}

        parts = ["speeds", *_name(path), *(_name(rival) if rival else ())]
        found = self._remembered(parts, measure, lambda found: not rival or found["cores"] >= len(cores))
        return next(((Speed(*own), Speed(*other)) for own, other in found["speeds"]), None)

    def finish(self) -> None:
        if self._began is not None:
            self.progress(LABEL, 1, 1)

    def _next_axis(self, path: Path, done: set[frozenset[str]]) -> list[dict[str, Any]] | None:
        """The axes are asked for anew each time, since they leave out the holder's own values."""
        assert isinstance(path.variant, GPUVariant) and path.profile
        for axis in families.alternatives(path.variant, path.profile, self.thorough):
            if (names := frozenset(name for change in axis for name in change)) not in done:
                done.add(names)
                return axis
        return None

    def _winner(self, holder: Path, rivals: list[Path], cost: Callable[[Speed], float], margin: float = MARGIN) -> Path:
        """A rival must be clearly faster, pass the self-check, and be clearly faster again."""

        def gain(heat: Heat) -> float:
            """Less the noise of the timings."""
            return cost(heat.holder) / cost(heat.speed) / max(heat.holder.spread, heat.speed.spread)

        for heat in sorted(self._race(holder, rivals) if rivals else [], key=gain, reverse=True):
            if gain(heat) > margin and self.sound(heat.path):
                again = self._race(holder, [heat.path])
                return heat.path if again and gain(again[0]) > margin else holder
        return holder

    def _race(self, holder: Path, rivals: list[Path]) -> list[Heat]:
        heats = []
        self._tick()
        try:
            for heat in timing.race(holder, rivals, self.plan, self.kv, self._deadline(), self._tick):
                heats.append(heat)
                if max(heat.speed.spread, heat.holder.spread) > NOISY:
                    self._lifetime = self._lifetime or 7 * findings.DAY
        except (child.ChildHung, child.ChildCrashed) as failure:
            self._lifetime = findings.DAY if "SIGKILL" in str(failure) else 7 * findings.DAY
        except child.ChildFailed:
            self.settled = False
        return heats

    def _remembered(
        self,
        parts: list[Any],
        find: Callable[[], dict[str, Any]],
        holds: Callable[[dict[str, Any]], bool] = lambda _: True,
        *,
        needs_cache: bool = False,
    ) -> dict[str, Any]:
        """If it `needs_cache`, the search is too long to repeat at each start, and gets no time without one."""
        key = self._key(parts)
        found = self._found.get(key) or (None if self.thorough else findings.load(key))
        if not (found and holds(found)):
            if needs_cache and not findings.can_save():
                self.seconds = 0
            self._lifetime = None
            found = find()
            if self.settled:
                findings.save(key, found, self._lifetime)
        self._found[key] = found
        return found

    def _key(self, parts: list[Any]) -> str:
        return findings.key_of("tuning", budget.shapes_of(self.plan), self.kv, *parts)

    def _deadline(self) -> float:
        if self._began is None:
            self._began = time.monotonic()
        return self._began + self.seconds

    def _in_time(self) -> bool:
        return self._deadline() > time.monotonic() and self.settled

    def _tick(self) -> None:
        total = max(1, round(self.seconds))
        self.progress(LABEL, min(total - 1, max(0, int(total - self._deadline() + time.monotonic()))), total)


def _name(path: Path) -> list[Any]:
    """Without the threads, which follow the cores that a start happens to have."""
    variant = path.variant
    return [path.profile and path.profile.key, variant if isinstance(variant, GPUVariant) else variant.dot]


def _turn(speed: Speed) -> float:
    return speed.turn


def _prefill(speed: Speed) -> float:
    return speed.prefill
