"""A note on the disk while a GPU does something for the first time, so that a driver reboots the phone only once."""

import contextlib
import time
from collections.abc import Iterator

from mobile_llm.backends.choose import findings
from mobile_llm.backends.choose.paths import Path
from mobile_llm.device.profile import Profile

SOON = 1800  # seconds from a marker to a boot that is put down to the driver


@contextlib.contextmanager
def marked(path: Path) -> Iterator[None]:
    """Only an end that leaves no time to tidy up leaves the marker: a reboot, or a kill."""
    if not (path.profile and path.on_gpu):
        yield
        return
    key = _key(path.profile)
    findings.save(key, {"time": time.time(), "again": _idle_seconds(path.profile) is not None}, durable=True)
    try:
        yield
    finally:
        findings.forget(key)


def rebooted(profile: Profile) -> bool:
    """A marker from this boot shows only a kill. So may one from long before it, which is forgiven once."""
    idle = _idle_seconds(profile)
    if idle is not None and (idle < SOON or findings.load(_key(profile))["again"]):
        findings.save(_key(profile, "rebooted"), True, durable=True)
    return bool(findings.load(_key(profile, "rebooted")))


def pardon(profile: Profile) -> None:
    findings.forget(_key(profile))
    findings.forget(_key(profile, "rebooted"))


def boot_time() -> float:
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _idle_seconds(profile: Profile) -> float | None:
    """From a marker of an earlier boot to this one; None if there is no such marker."""
    marker = findings.load(_key(profile))
    return boot_time() - marker["time"] if marker and marker["time"] < boot_time() else None


def _key(profile: Profile, kind: str = "marker") -> str:
    return findings.key_of(kind, profile.key)
