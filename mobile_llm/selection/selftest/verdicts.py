"""Whether a target may serve a user: its self-check in a child process, and the outcome remembered."""

import enum
import functools
import hashlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mobile_llm import disk_cache
from mobile_llm.compiler.program import Program
from mobile_llm.device.toolchain import BuildInterrupted, BuildRefused
from mobile_llm.graph import Graph, KVType
from mobile_llm.selection import crash_sentinel
from mobile_llm.selection.effort import Effort
from mobile_llm.selection.selftest.shapes import reads_weights, shape_of
from mobile_llm.selection.targets import Target

if TYPE_CHECKING:
    from mobile_llm.device.child import ChildFailed

KERNEL_SECONDS = 45.0  # to build or run one kernel
PROGRAM_SECONDS = 300.0  # the CPU family's kernels are built all at once
STRIKES = 3  # of a passing mishap, before it is remembered
PACKAGE = Path(__file__).parents[2]
# The trials, their inputs and bounds, and the NumPy reference.
CHECKING_CODE = ("selection/selftest/*.py", "selection/synthetic.py", "compiler/evaluation.py", "compiler/ops/*.py")


class Outcome(enum.StrEnum):
    PASSED = "passed"
    TOO_WIDE = "too wide"
    WRONG = "wrong"
    REFUSED = "refused"
    CRASHED = "crashed"
    HUNG = "hung"
    MISHAP = "mishap"  # it may have nothing to do with the kernels, such as a lost GPU
    INTERRUPTED = "interrupted"  # by a kill or a full disk; never remembered


# A crash or a hang may have been the phone's load, so of all failures only a wrong result is held for ever.
LIFETIMES = dict.fromkeys([Outcome.REFUSED, Outcome.CRASHED, Outcome.HUNG], disk_cache.WEEK)
LIFETIMES[Outcome.MISHAP] = disk_cache.HOUR


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""  # follows "the ... kernels on ..." in a sentence
    errors: dict[str, float] = field(default_factory=dict)  # each kernel's worst, as a share of what is allowed
    limit: int = 0  # of a group's lanes, if too wide
    beyond_products: bool = False  # a kernel is wrong that reads no weights, so another dot product would not help


@functools.cache
def code_digest(package: Path) -> str:
    paths = sorted(path for pattern in CHECKING_CODE for path in package.glob(pattern))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()


def key_for(target: Target, program: Program) -> str:
    """It changes with the device, its driver or compiler, the config, a kernel's source or shape, and the check."""
    shapes = dict.fromkeys((launch.kernel, shape_of(launch)) for launch in program.launches)
    numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(kernel for kernel, _ in shapes))}
    source = hashlib.sha256("\0".join(target.sources(numbers)).encode()).hexdigest()
    launches = [(numbers[kernel], kernel.lanes, kernel.vector, shape) for kernel, shape in shapes]
    return disk_cache.key_of("verdict", target.compiler(), target.config, source, launches, code_digest(PACKAGE))


def remembered(target: Target, program: Program) -> Verdict | None:
    saved = disk_cache.load(key_for(target, program))
    return Verdict(**saved | {"outcome": Outcome(saved["outcome"])}) if saved else None


def find(target: Target, graph: Graph, program: Program, kv: KVType, effort: Effort) -> Verdict:
    """Checks now, a second time if interrupted, and remembers."""
    for _ in range(2):
        if (verdict := check(target, graph, program, kv, effort)).outcome is not Outcome.INTERRUPTED:
            _remember(key_for(target, program), verdict)
            break
    return verdict


def check(target: Target, graph: Graph, program: Program, kv: KVType, effort: Effort) -> Verdict:
    # A warm start has no use for these.
    from mobile_llm.device import child
    from mobile_llm.selection import synthetic
    from mobile_llm.selection.selftest import self_check, trials

    resident = replace(graph, cached_experts=None)  # the kernels are the same, and trials have no host to fetch experts
    parcel = synthetic.parcel(trials.graph_to_check(target, resident, program, kv))
    try:
        with crash_sentinel.armed(target):
            found = child.run(
                self_check.examine,
                *(target, parcel, kv),
                limit=silence_allowed(target),
                on_report=lambda said: effort.progress(*said),
                on_wait=effort.look,
                niceness=effort.niceness,
            )
    except child.ChildFailed as failure:
        when = f" while {failure.last[0].lower()}" if failure.last else ""
        if interrupted(failure):
            return Verdict(Outcome.INTERRUPTED, f"could not be checked: {first_line(failure)}")
        if isinstance(failure, child.ChildRaised):
            refused = target.on_gpu and issubclass(failure.kind, BuildRefused)
            return Verdict(Outcome.REFUSED if refused else Outcome.MISHAP, f"failed{when}: {first_line(failure)}")
        return Verdict(Outcome.HUNG if isinstance(failure, child.ChildHung) else Outcome.CRASHED, f"{failure}{when}")
    finally:
        effort.progress(self_check.CHECKING, 1, 1)
    if isinstance(found, int):
        return Verdict(Outcome.TOO_WIDE, f"can have only {found} work-items in a group", limit=found)
    if not (wrong := [name for name, error in found.items() if error > 1]):
        return Verdict(Outcome.PASSED, "", found)
    products = {launch.kernel.name for launch in program.launches if reads_weights(launch)}
    detail = f"gave wrong results in {wrong[0]}" + f" and {len(wrong) - 1} more" * (len(wrong) > 1)
    return Verdict(Outcome.WRONG, detail, found, 0, any(products.isdisjoint(name.split()) for name in wrong))


def silence_allowed(target: Target) -> float:
    return KERNEL_SECONDS if target.profile else PROGRAM_SECONDS


def interrupted(failure: "ChildFailed") -> bool:
    """Whether the child or its compiler was killed, or ran out of memory or disk."""
    from mobile_llm.device import child

    if isinstance(failure, child.ChildRaised):
        return issubclass(failure.kind, BuildInterrupted | MemoryError | OSError)
    return isinstance(failure, child.ChildInterrupted)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:200]


def _remember(key: str, verdict: Verdict) -> None:
    strikes = (disk_cache.load(f"{key}-strikes") or 0) + 1
    disk_cache.forget(f"{key}*")
    if verdict.outcome is Outcome.MISHAP and strikes < STRIKES:
        disk_cache.save(f"{key}-strikes", strikes, disk_cache.HOUR)
    else:
        disk_cache.save(key, asdict(verdict), LIFETIMES.get(verdict.outcome))
