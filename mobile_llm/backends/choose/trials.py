"""A program taken apart by operation, so that each distinct kernel can run alone on inputs of the host's choosing."""

from dataclasses import dataclass

from mobile_llm.backends import ops
from mobile_llm.backends.base import KVType
from mobile_llm.backends.choose.paths import Path
from mobile_llm.backends.choose.stand_in import WINDOW, stand_in
from mobile_llm.backends.choose.verdicts import shape_of
from mobile_llm.backends.lowering import LOWERINGS, subjects
from mobile_llm.backends.lowering.builder import Builder
from mobile_llm.backends.ops import Op, Plan
from mobile_llm.backends.program import Buffer, Launch, Place, Program, kernels_of
from mobile_llm.errors import DeviceError
from mobile_llm.kernels.library import PAGE
from mobile_llm.kernels.variant import Variant, round_up

HEAD_ROWS = (
    4133,
    16411,
    65557,
)  # ragged; a shorter head may be given another kernel, so the first that serves is taken


@dataclass(frozen=True)
class Work:
    """What one operation, or the head, does in one tier. A value is held as floats (Place) or as records (Buffer)."""

    launches: list[Launch]
    inputs: list[tuple[Op, Place | Buffer]]
    results: list[tuple[Op, Place | Buffer]]

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(launch.kernel.name for launch in self.launches))


@dataclass(frozen=True)
class Trials:
    program: Program
    context: int
    works: dict[Op | Plan, dict[int, Work]]  # by tier; the plan stands for its head
    launches: list[Launch]  # of those, in the program's order


def plan_to_check(path: Path, plan: Plan, program: Program, kv: KVType) -> Plan:
    """The stand-in with the shortest head whose trials launch the very kernels of the model's program."""
    for rows in [*(rows for rows in HEAD_ROWS if rows < plan.vocabulary), plan.vocabulary]:
        candidate = stand_in(plan, rows, window=WINDOW)
        if kernels_of(take_apart(path, candidate, kv).launches) == kernels_of(program.launches):
            return candidate
    raise DeviceError("the self-check cannot reach all of its kernels")


def turning_point(variant: Variant) -> int:
    """A position at which a span begins, past the first wrap of a window's ring."""
    return round_up(2 * variant.chunk + WINDOW + PAGE, variant.span)


def take_apart(path: Path, plan: Plan, kv: KVType) -> Trials:
    """Keeps the first operation to launch each kernel in each shape."""
    context = turning_point(path.variant) + 3 * path.variant.chunk
    b = Builder(plan, path.variant, context, kv, path.max_alloc)
    works: dict[Op | Plan, dict[int, Work]] = {}
    for tier in path.variant.tiers:
        for subject in subjects(b, tier):
            works.setdefault(subject, {})[tier] = _lowered(b, subject)
    seen: set[object] = set()
    kept = set()
    fillers = {op.cache: op for op in plan.ops if isinstance(op, ops.Attention) and op.k is not None}
    for subject, tiers in works.items():
        cache = subject.cache if isinstance(subject, ops.Attention) else None
        shapes = {
            (tier, launch.kernel, shape_of(launch), bool(cache and cache.window))
            for tier, work in tiers.items()
            for launch in work.launches
        }
        if not shapes <= seen:
            seen |= shapes
            kept |= {subject, fillers[cache]} if cache else {subject}
    works = {subject: tiers for subject, tiers in works.items() if subject in kept}
    chosen = {launch for tiers in works.values() for work in tiers.values() for launch in work.launches}
    return Trials(b.program, context, works, [launch for launch in b.program.launches if launch in chosen])


def _lowered(b: Builder, subject: Op | Plan) -> Work:
    """What the lowering adds to the tier's values are the results."""
    floats, records, start = dict(b.tier.floats), dict(b.tier.records), len(b.launches)
    LOWERINGS[type(subject)](b, subject)
    sources = [subject.hidden] if isinstance(subject, Plan) else list(subject.inputs)
    inputs: list[tuple[Op, Place | Buffer]] = []
    for source in sources:
        held = [(source, forms[source]) for forms in (floats, records) if source in forms]
        inputs += held
        sources += [] if held else source.inputs  # it is computed on the way
    results: list[tuple[Op, Place | Buffer]] = [
        (op, to) for op, to in b.tier.floats.items() if floats.get(op) is not to
    ]
    results += [(op, to) for op, to in b.tier.records.items() if op not in records]
    return Work(b.launches[start:], inputs, results)
