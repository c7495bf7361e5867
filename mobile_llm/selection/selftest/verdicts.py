"""Whether a target may serve a user: its self-check in a child process, and the outcome remembered."""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from typing import Literal

from mobile_llm import disk_cache
from mobile_llm.compiler.program import Extent, Launch, Program
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import compilers
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.runtime.runner import Progress
from mobile_llm.selection import crash_sentinel
from mobile_llm.selection.targets import Target

KERNEL_SECONDS = 45.0  # to build or run one kernel
PROGRAM_SECONDS = 300.0  # the CPU family's kernels are built all at once
STRIKES = 3  # of a passing mishap, before it is remembered

# A "mishap" may have nothing to do with the kernels: a lost GPU, a full disk, a child killed for its memory.
Outcome = Literal["passed", "too wide", "wrong", "refused", "crashed", "hung", "mishap"]
# A crash or a hang may have been the phone's load, so neither is held against a driver for ever.
LIFETIMES = {
    "refused": 7 * disk_cache.DAY,
    "crashed": 7 * disk_cache.DAY,
    "hung": 7 * disk_cache.DAY,
    "mishap": disk_cache.HOUR,
}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""  # follows "the ... kernels on ..." in a sentence
    errors: dict[str, float] = field(default_factory=dict)  # each kernel's worst, as a share of what is allowed
    limit: int = 0  # of a group's lanes, if too wide


def shape_of(launch: Launch) -> tuple[int, ...]:
    """Its groups, and a matrix's sizes. The numbers that other kernels take follow the context."""
    sizes = launch.arguments if launch.kernel.name.startswith("mat") else []
    return *launch.groups(Extent(1)), *(size for size in sizes if isinstance(size, int))


def key_for(target: Target, program: Program) -> str:
    """It changes with the device, its driver or compiler, the config, and any kernel's source or launch shape."""
    shapes = dict.fromkeys((launch.kernel, shape_of(launch)) for launch in program.launches)
    kernels = list(dict.fromkeys(kernel for kernel, _ in shapes))
    config, numbers = target.config, {kernel: number for number, kernel in enumerate(kernels)}
    prelude = config.program(kernels[0]) if isinstance(config, GPUConfig) else config.program({})
    source = hashlib.sha256("\0".join([prelude, *(kernel.text for kernel in kernels)]).encode()).hexdigest()
    launches = [(numbers[kernel], kernel.lanes, kernel.vector, shape) for kernel, shape in shapes]
    return disk_cache.key_of("verdict", target.profile.key if target.profile else _clang(), config, source, launches)


def remembered(target: Target, program: Program) -> Verdict | None:
    saved = disk_cache.load(key_for(target, program))
    return Verdict(**saved) if saved else None


def find(target: Target, graph: Graph, program: Program, kv: KVType, progress: Progress) -> Verdict:
    """Checks now, and remembers."""
    verdict, key = check(target, graph, program, kv, progress), key_for(target, program)
    strikes = (disk_cache.load(f"{key}-strikes") or 0) + 1
    disk_cache.forget(f"{key}*")
    if verdict.outcome == "mishap" and strikes < STRIKES:
        disk_cache.save(f"{key}-strikes", strikes, disk_cache.HOUR)
    else:
        disk_cache.save(key, asdict(verdict), LIFETIMES.get(verdict.outcome))
    return verdict


def check(target: Target, graph: Graph, program: Program, kv: KVType, progress: Progress) -> Verdict:
    from mobile_llm.device import child
    from mobile_llm.selection import synthetic
    from mobile_llm.selection.selftest import (
        self_check,
        trials,  # a warm start has no use for these
    )

    parcel = synthetic.parcel(trials.graph_to_check(target, graph, program, kv))
    limit = KERNEL_SECONDS if isinstance(target.config, GPUConfig) else PROGRAM_SECONDS
    try:
        with crash_sentinel.marked(target):
            found = child.run(
                self_check.examine, target, parcel, kv, limit=limit, on_report=lambda said: progress(*said)
            )
    except child.ChildFailed as failure:
        building = bool(failure.last) and failure.last[0] == self_check.BUILDING
        when = "while being built" if building else "in their check"
        if isinstance(failure, child.ChildHung):
            return Verdict("hung", f"{failure} {when}")
        if isinstance(failure, child.ChildCrashed):
            return Verdict("mishap" if "SIGKILL" in str(failure) else "crashed", f"{failure} {when}")
        return Verdict("refused" if building and target.on_gpu else "mishap", f"failed {when}: {first_line(failure)}")
    finally:
        progress(self_check.CHECKING, 1, 1)
    if isinstance(found, int):
        return Verdict("too wide", f"can have only {found} work-items in a group", limit=found)
    wrong = [name for name, error in found.items() if error > 1]
    more = f" and {len(wrong) - 1} more" * (len(wrong) > 1)
    return Verdict("wrong", f"gave wrong results in {wrong[0]}{more}", found) if wrong else Verdict("passed", "", found)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:200]


def _clang() -> object:
    clang = compilers.find_clang()
    return clang and [os.uname().machine, os.path.getsize(clang), os.path.getmtime(clang), compilers.CLANG_FLAGS]
