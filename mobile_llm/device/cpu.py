"""The processor's instruction sets and cores, from the kernel: PoCL names a newer CPU after an older one."""

import contextlib
import functools
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mobile_llm.device.android import proc_field

CPUINFO = Path("/proc/cpuinfo")
STATUS, THREAD_STATUS = Path("/proc/self/status"), Path("/proc/thread-self/status")
CORES = Path("/sys/devices/system/cpu")

# The kernel's name for each feature that matters here, and ours.
FEATURES = {
    **{name: name for name in ("ssse3", "avx", "avx2", "fma", "f16c", "avx_vnni", "sse4a")},
    **{name: name for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16")},
    **{name: name for name in ("neon", "i8mm", "bf16", "sve", "sve2")},
    "asimd": "neon",
    "asimddp": "dotprod",
    "asimdhp": "fp16",
}

_last_seen: list["Core"] = []
_pinnings: set[object] = set()  # under way


class Core(NamedTuple):
    number: int  # as the affinity mask counts
    top_khz: int  # 0 where the kernel does not say


@functools.cache
def features() -> frozenset[str]:
    """The values of FEATURES that every core has. A thread may move, and some chips mix unlike cores."""
    try:
        lines = CPUINFO.read_text().splitlines()
    except OSError:
        lines = []
    fields = (line.partition(":") for line in lines)
    cores = [set(flags.split()) for label, _, flags in fields if label.strip() in ("flags", "Features")]
    if not cores:
        return frozenset({"neon"} if platform.machine() in ("aarch64", "arm64") else ())
    return frozenset(FEATURES[flag] for flag in set.intersection(*cores) if flag in FEATURES)


def usable_cores() -> list[Core]:
    """The cores that this process may use now, fastest first. Android takes the big ones from a background app."""
    global _last_seen
    if not (_pinnings and _last_seen):
        cores = (Core(number, _top_khz(number)) for number in allowed_numbers(STATUS))
        _last_seen = sorted(cores, key=lambda core: (-core.top_khz, core.number))
    return _last_seen


@contextlib.contextmanager
def steady_view() -> Iterator[None]:
    """While the calling thread is pinned. The process's mask is its main thread's, and would then mislead."""
    if threading.current_thread() is threading.main_thread():
        _pinnings.add(pinning := object())
        try:
            yield
        finally:
            _pinnings.discard(pinning)
    else:
        yield


def allowed_numbers(status: Path) -> set[int]:
    """The kernels of the 8 Gen 2 and of Unisoc's chips leave idle big cores out of sched_getaffinity's answer.

    The status file has the mask itself, which may also name cores that are switched off or do not exist.
    """
    with contextlib.suppress(OSError, ValueError):
        if allowed := _numbers(proc_field(status, "Cpus_allowed_list")) & _numbers((CORES / "online").read_text()):
            return allowed
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _numbers(text: str) -> set[int]:
    """Such as "0-3,7"."""
    ranges = [part.split("-") for part in text.split(",")]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _top_khz(number: int) -> int:
    try:
        return int((CORES / f"cpu{number}/cpufreq/cpuinfo_max_freq").read_text())
    except (OSError, ValueError):
        return 0
