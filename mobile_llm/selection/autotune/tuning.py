"""The search for a faster target than the default: one axis at a time, and remembered after each timing."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import dropwhile
from typing import Any

from mobile_llm import disk_cache
from mobile_llm.device import affinity, child
from mobile_llm.device import cpu as processor
from mobile_llm.device.affinity import Placement
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import families
from mobile_llm.kernels.gpu import Axis, Change, GPUConfig
from mobile_llm.selection import budget
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.autotune.timing import Speed
from mobile_llm.selection.effort import Effort, Postponed, Priority
from mobile_llm.selection.selftest import verdicts
from mobile_llm.selection.targets import PLACEMENT, Target, group_targets

MARGIN = 1.04  # by which a rival must beat the holder, twice
NOISY = 1.3  # a spread of the timings beyond which a result is doubtful
DOUBTFUL, SURE = disk_cache.WEEK, 26 * disk_cache.WEEK  # the seconds for which a result holds
FORM = "form"  # in a change: the index of another of the family's configs
LABEL = "Tuning"


@dataclass
class Search:
    settings: Change = field(default_factory=dict)  # of the best so far
    done: dict[str, float] = field(default_factory=dict)  # for each axis, the time at which its result expires
    gains: dict[str, float] = field(default_factory=dict)  # for each change on the axis under way
    axis: str = ""  # that one
    doubtful: bool = False  # some timing on it was noisy, or failed
    chip: list[int] = field(default_factory=list)  # the cores that the placement was chosen among


class Tuner:
    """`sound(target)` runs the self-check. A `thorough` one searches further, and heeds no earlier result."""

    def __init__(
        self, graph: Graph, kv: KVType, sound: Callable[[Target], bool], effort: Effort, *, thorough: bool = False
    ) -> None:
        self.graph, self.kv, self.sound, self.effort, self.thorough = graph, kv, sound, effort, thorough
        self.pending = False  # some work was postponed
        self._known: dict[str, Any] = {}  # so that nothing is done twice where the cache cannot be written

    def tuned(self, default: Target, *, search: bool = True) -> Target:
        """The best that is known, after as much of the search as the effort allows."""
        key = self._key("tuning", default)
        state = Search(**self._load(key) or {})
        state.done = {axis: until for axis, until in state.done.items() if 0 < until - time.time() <= SURE}
        if not Placement(chip=tuple(state.chip)).covers(processor.usable_cores()):
            state.done.pop(PLACEMENT, None)
            state.settings.pop(PLACEMENT, None)
        try:
            while search:
                before = state.settings
                self._search(default, state, lambda: self._save(key, asdict(state)))
                if search := self.thorough and state.settings != before:  # another round, while any gains
                    state.done = {FORM: time.time() + SURE}
        except Postponed:
            self.pending = True
        try:
            best = _changed(default, state.settings)
            return best if self.sound(best) else default
        except Postponed:
            self.pending = True
            return default

    def speeds(
        self, defaults: list[Target], tuned: list[Target] | None, priority: Priority
    ) -> dict[Target, Speed] | None:
        """Of one target, or of two side by side. None if not timed yet; empty if the timing failed.

        The latest figures stand for any tuning of the same defaults. They are taken again for `tuned` once its search
        has ended.
        """
        key, cores, targets = self._key("speeds", *defaults), len(processor.usable_cores()), tuned or defaults
        known, subject = self._load(key), disk_cache.key_of("targets", targets)
        outdated = known and tuned and known["of"] != subject
        if not known or known["cores"] < cores or (outdated and (self.effort.concludes or not self.pending)):
            try:
                speeds = self._race(targets, priority)
            except Postponed:
                self.pending = True
            else:
                sure = speeds and all(speed.spread <= NOISY for speed in speeds)
                self._save(key, known := {"of": subject, "cores": cores, "speeds": speeds}, SURE if sure else DOUBTFUL)
        return known and {target: Speed(*speed) for target, speed in zip(targets, known["speeds"], strict=False)}

    def _search(self, default: Target, state: Search, save: Callable[[], None]) -> None:
        try:
            while axes := self._axes_left(default, state):
                self.effort.progress(LABEL, len(state.done), len(state.done) + len(axes))
                holder = _changed(default, state.settings)
                rivals = {name: [_changed(default, state.settings | c) for c in axis] for name, axis in axes.items()}
                if state.axis not in axes:
                    self._build(holder, Priority.TUNING)  # so that those with the same kernels count as built
                    state.axis = max(axes, key=lambda name: all(map(self._is_built, rivals[name])))
                    state.gains, state.doubtful = {}, False
                contest = dict(zip(map(json.dumps, axes[state.axis]), rivals[state.axis], strict=True))
                state.settings = state.settings | self._winner(holder, contest, state, save)
                if state.axis == PLACEMENT:
                    state.chip = [core.top_khz for core in processor.usable_cores()]
                state.done[state.axis], state.axis = time.time() + (DOUBTFUL if state.doubtful else SURE), ""
                save()
        finally:
            self.effort.progress(LABEL, 1, 1)

    def _winner(self, holder: Target, rivals: dict[str, Target], state: Search, save: Callable[[], None]) -> Change:
        """A rival must be clearly faster, pass the self-check, and be clearly faster again."""

        def gain(rival: Target) -> float:
            """Less the noise of the timings."""
            speeds = self._race([holder, rival], Priority.TUNING)
            noise = max((speed.spread for speed in speeds), default=2 * NOISY)
            state.doubtful |= noise > NOISY
            if not speeds:
                return 0
            own, other = speeds
            return (own.prefill / other.prefill if self._decode_alike(holder, rival) else own.turn / other.turn) / noise

        for change, rival in rivals.items():
            if change not in state.gains:
                state.gains[change] = gain(rival)
                save()
        for change in sorted(rivals, key=state.gains.__getitem__, reverse=True):
            if state.gains[change] > MARGIN and self.sound(rivals[change]):
                return json.loads(change) if gain(rivals[change]) > MARGIN else {}
        return {}

    def _axes_left(self, default: Target, state: Search) -> dict[str, Axis]:
        """By the fields that they change. They are asked for anew each time, as they leave out the holder's values."""
        holder, cores = _changed(default, state.settings), processor.usable_cores()
        candidates = affinity.for_gpu_host if holder.profile else affinity.for_workers
        own = holder.placement.resolve(cores, candidates)
        axes = [[{PLACEMENT: asdict(each)} for each in candidates(cores) if each.resolve(cores, candidates) != own]]
        if isinstance(holder.config, GPUConfig) and holder.profile:
            axes += families.alternatives(holder.config, holder.profile, self.thorough)
        if self.thorough and holder.profile and FORM not in state.done and len(forms := _forms(default)) > 1:
            return {FORM: [{FORM: index} for index in range(1, len(forms))]}
        named = {" ".join(sorted({name for change in axis for name in change})): axis for axis in axes if axis}
        return {name: axis for name, axis in named.items() if name not in state.done}

    def _race(self, targets: list[Target], priority: Priority) -> list[Speed]:
        """Nothing if they crash, hang or refuse. Postponed if they are killed."""
        try:
            if all(self._build(target, priority) for target in targets):
                return self.effort.time(priority, lambda: self._sample.race(targets, self.effort))
        except child.ChildFailed as failure:
            _postpone_if_interrupted(failure)
        return []

    def _build(self, target: Target, priority: Priority) -> bool:
        """Apart from the timing, since this may take minutes and can be done beside a reply."""
        key = self._sample.build_key(target)
        if (built := self._load(key)) is None:
            try:
                self.effort.build(priority, lambda: self._sample.build(target, self.effort))
                self._save(key, built := True)
            except child.ChildFailed as failure:
                _postpone_if_interrupted(failure)
                self._save(key, built := False, DOUBTFUL)
        return built

    def _is_built(self, target: Target) -> bool:
        return self._load(self._sample.build_key(target)) is not None

    def _decode_alike(self, holder: Target, rival: Target) -> bool:
        """Whether they differ in the prefill kernels alone, so that the noise of decoding may be left out."""
        if self._sample.build_key(holder) == self._sample.build_key(rival):
            return False
        return self._sample.decode_kernels(holder) == self._sample.decode_kernels(rival)

    @cached_property
    def _sample(self) -> timing.Sample:
        return timing.Sample(self.graph, self.kv)

    def _key(self, kind: str, *targets: Target) -> str:
        names = [(target.profile and target.profile.key, target.config) for target in targets]
        return disk_cache.key_of(kind, budget.shapes_of(self.graph), self.kv, names)

    def _load(self, key: str) -> Any:
        """A thorough search heeds only what it found itself, and that kernels have been built."""
        if key in self._known:
            return self._known[key]
        saved = disk_cache.load(key)
        return None if self.thorough and saved is not True else saved

    def _save(self, key: str, value: object, lifetime: float | None = None) -> None:
        self._known[key] = value
        disk_cache.save(key, value, lifetime)


def _forms(default: Target) -> list[Target]:
    """The default, then the family's configs that come after it."""
    assert isinstance(default.config, GPUConfig) and default.profile
    family = group_targets(default.profile, default.config.family)
    later = list(dropwhile(lambda other: other.label != default.label, family))[1:]
    return [default, *(other.narrowed(default.config.most_lanes) for other in later)]


def _changed(default: Target, settings: Change) -> Target:
    form = _forms(default)[settings[FORM]] if FORM in settings else default
    return form.changed({name: value for name, value in settings.items() if name != FORM})


def _postpone_if_interrupted(failure: child.ChildFailed) -> None:
    if verdicts.interrupted(failure):
        raise Postponed from failure
