"""A note on the disk while a GPU does something for the first time, so that a driver reboots the phone only once."""

import contextlib
import time
from collections.abc import Iterator

from mobile_llm import disk_cache
from mobile_llm.device.profile import Profile
from mobile_llm.selection.targets import Target

SOON = 1800  # seconds from a marker to a boot that is put down to the driver


@contextlib.contextmanager
def marked(target: Target) -> Iterator[None]:
    """Only an end that leaves no time to tidy up leaves the marker: a reboot, or a kill."""
    if not (target.profile and target.on_gpu):
        yield
        return
    key = _key(target.profile)
    disk_cache.save(key, {"time": time.time(), "again": _idle_seconds(target.profile) is not None}, durable=True)
    try:
        yield
    finally:
        disk_cache.forget(key)


def rebooted(profile: Profile) -> bool:
    """A marker from this boot shows only a kill. So may one from long before it, which is forgiven once."""
    idle = _idle_seconds(profile)
    if idle is not None and (idle < SOON or disk_cache.load(_key(profile))["again"]):
        disk_cache.save(_key(profile, "rebooted"), True, durable=True)
    return bool(disk_cache.load(_key(profile, "rebooted")))


def pardon(profile: Profile) -> None:
    disk_cache.forget(_key(profile))
    disk_cache.forget(_key(profile, "rebooted"))


def boot_time() -> float:
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _idle_seconds(profile: Profile) -> float | None:
    """From a marker of an earlier boot to this one; None if there is no such marker."""
    marker = disk_cache.load(_key(profile))
    return boot_time() - marker["time"] if marker and marker["time"] < boot_time() else None


def _key(profile: Profile, kind: str = "marker") -> str:
    return disk_cache.key_of(kind, profile.key)
