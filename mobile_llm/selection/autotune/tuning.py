"""The search for a faster target than the default, within a budget of time. Each result is remembered."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from mobile_llm import disk_cache
from mobile_llm.device import child
from mobile_llm.device import cpu as processor
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import families
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.runtime.runner import Progress
from mobile_llm.selection import budget
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.autotune.timing import Heat, Speed
from mobile_llm.selection.targets import Target, group_targets, thread_counts

FIRST_SECONDS = 30
MARGIN = 1.04  # by which a rival must beat the holder, twice
NOISY = 1.3  # a spread beyond which a result is kept for only a week
LABEL = "Tuning"


class Tuner:
    """`sound(target)` runs the self-check. With `seconds`, it searches further, and heeds no earlier result."""

    def __init__(
        self,
        graph: Graph,
        kv: KVType,
        sound: Callable[[Target], bool],
        progress: Progress,
        seconds: float | None = None,
    ) -> None:
        self.graph, self.kv, self.sound, self.progress = graph, kv, sound, progress
        self.thorough, self.seconds = seconds is not None, seconds or FIRST_SECONDS
        self.settled = True  # nothing has happened that the next start should try again
        self._began: float | None = None
        self._lifetime: float | None = None  # of the result that is being found
        self._found: dict[str, Any] = {}

    def cpu(self, target: Target) -> Target:
        """The number of threads."""
        speeds = [core.top_khz for core in processor.usable_cores()]

        def search() -> dict[str, Any]:
            if not self.seconds:
                return {"cores": speeds, "threads": target.threads}
            best = self._winner(target, [replace(target, threads=count) for count in thread_counts()[1:]], _turn)
            return {"cores": speeds, "threads": best.threads}

        def covers(found: dict[str, Any]) -> bool:
            """Android takes cores from an app in the background; timing without them says nothing of them."""
            return all(speeds.count(speed) <= found["cores"].count(speed) for speed in speeds)

        found = self._remembered(["cpu", target.config.dot], search, covers, needs_cache=True)
        slowest = found["cores"][found["threads"] - 1]
        threads = min(found["threads"], sum(speed >= slowest for speed in speeds))
        return replace(target, threads=threads if threads >= min(2, found["threads"]) else thread_counts()[0])

    def gpu(self, target: Target) -> Target:
        """One axis at a time; when thorough, first the form of the dot product, then rounds while any gains."""
        assert isinstance(target.config, GPUConfig) and target.profile
        family = [
            other.narrowed(target.config.most_lanes) for other in group_targets(target.profile, target.config.family)
        ]
        forms = {other.config.dot: other for other in dropwhile(lambda other: other.label != target.label, family)}
        forms[target.config.dot] = target

        def search() -> dict[str, Any]:
            changes: dict[str, Any] = {}
            best, gained = self._winner(target, list(forms.values())[1:] if self.thorough else [], _turn), True
            while gained:
                gained, done = False, set[frozenset[str]]()
                while self._in_time() and (axis := self._next_axis(best, done)):
                    rivals = {best.changed(change): change for change in axis}
                    only_prefill = all(name.startswith("prefill") for change in axis for name in change)
                    winner = self._winner(best, list(rivals), _prefill if only_prefill else _turn)
                    if winner != best:
                        best, changes, gained = winner, changes | rivals[winner], self.thorough
            return {"dot": best.config.dot, "changes": changes}

        found = self._remembered(["gpu", *_name(target)], search, needs_cache=True)
        tuned = forms.get(found["dot"], target).changed(found["changes"])
        return tuned if self.sound(tuned) else target

    def will_tune(self, gpu: Target) -> bool:
        """Whether a search was asked for, or its result is at hand."""
        return self.thorough or bool(disk_cache.load(self._key(["gpu", *_name(gpu)])))

    def speeds(self, target: Target, rival: Target | None = None) -> tuple[Speed, Speed] | None:
        """Of the two side by side, or of one alone, twice. None if they could not be timed."""
        cores = [core.top_khz for core in processor.usable_cores()]

        def measure() -> dict[str, Any]:
            heats = self._race(target, [rival] if rival else [])
            self.settled &= bool(heats or self._lifetime)
            return {"cores": len(cores), "speeds": [(heat.holder, heat.speed) for heat in heats]}

        parts = ["speeds", *_name(target), *(_name(rival) if rival else ())]
        found = self._remembered(parts, measure, lambda found: not rival or found["cores"] >= len(cores))
        return next(((Speed(*own), Speed(*other)) for own, other in found["speeds"]), None)

    def finish(self) -> None:
        if self._began is not None:
            self.progress(LABEL, 1, 1)

    def _next_axis(self, target: Target, done: set[frozenset[str]]) -> list[dict[str, Any]] | None:
        """The axes are asked for anew each time, since they leave out the holder's own values."""
        assert isinstance(target.config, GPUConfig) and target.profile
        for axis in families.alternatives(target.config, target.profile, self.thorough):
            if (names := frozenset(name for change in axis for name in change)) not in done:
                done.add(names)
                return axis
        return None

    def _winner(self, holder: Target, rivals: list[Target], cost: Callable[[Speed], float]) -> Target:
        """A rival must be clearly faster, pass the self-check, and be clearly faster again."""

        def gain(heat: Heat) -> float:
            """Less the noise of the timings."""
            return cost(heat.holder) / cost(heat.speed) / max(heat.holder.spread, heat.speed.spread)

        for heat in sorted(self._race(holder, rivals) if rivals else [], key=gain, reverse=True):
            if gain(heat) > MARGIN and self.sound(heat.target):
                again = self._race(holder, [heat.target])
                return heat.target if again and gain(again[0]) > MARGIN else holder
        return holder

    def _race(self, holder: Target, rivals: list[Target]) -> list[Heat]:
        heats = []
        self._tick()
        try:
            for heat in timing.race(holder, rivals, self.graph, self.kv, self._deadline(), self._tick):
                heats.append(heat)
                if max(heat.speed.spread, heat.holder.spread) > NOISY:
                    self._lifetime = self._lifetime or 7 * disk_cache.DAY
        except (child.ChildHung, child.ChildCrashed) as failure:
            self._lifetime = disk_cache.DAY if "SIGKILL" in str(failure) else 7 * disk_cache.DAY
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
        found = self._found.get(key) or (None if self.thorough else disk_cache.load(key))
        if not (found and holds(found)):
            if needs_cache and not disk_cache.can_save():
                self.seconds = 0
            self._lifetime = None
            found = find()
            if self.settled:
                disk_cache.save(key, found, self._lifetime)
        self._found[key] = found
        return found

    def _key(self, parts: list[Any]) -> str:
        return disk_cache.key_of("tuning", budget.shapes_of(self.graph), self.kv, *parts)

    def _deadline(self) -> float:
        if self._began is None:
            self._began = time.monotonic()
        return self._began + self.seconds

    def _in_time(self) -> bool:
        return self._deadline() > time.monotonic() and self.settled

    def _tick(self) -> None:
        total = max(1, round(self.seconds))
        self.progress(LABEL, min(total - 1, max(0, int(total - self._deadline() + time.monotonic()))), total)


def _name(target: Target) -> list[Any]:
    """Without the threads, which follow the cores that a start happens to have."""
    config = target.config
    return [target.profile and target.profile.key, config if isinstance(config, GPUConfig) else config.dot]


def _turn(speed: Speed) -> float:
    return speed.turn


def _prefill(speed: Speed) -> float:
    return speed.prefill
