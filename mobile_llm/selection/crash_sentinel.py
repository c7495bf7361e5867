"""A file on the disk while a GPU does something for the first time, so that a driver does not reboot the phone again.

Whatever else ends the work removes the file: we do, or after a signal a shell that outlives us. If Android kills all of
Termux, the next start removes it, and only a reboot before that start can be mistaken for the driver's.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from mobile_llm import disk_cache
from mobile_llm.device.profile import Profile
from mobile_llm.selection.targets import Target

SOON = 900  # seconds from a sentinel to a boot that is put down to the driver at once
MEMORY = 52 * disk_cache.WEEK  # for which a reboot counts towards the length of the next ban
SWEEPER = """trap '' HUP INT TERM; read -r _; rm -f -- "$1" """


@contextlib.contextmanager
def armed(target: Target) -> Iterator[None]:
    if not (target.profile and target.on_gpu):
        yield
        return
    from mobile_llm.device import child  # a warm start has no use for it

    key, sweeper = f"{_key('sentinel', target.profile)}-{os.getpid()}-{threading.get_ident()}", child.Child()
    try:
        with contextlib.suppress(child.ChildFailed):
            sweeper.start(child.shell(SWEEPER, str(disk_cache.results().folder / key)))
        disk_cache.save(key, {"time": time.time(), "process": os.getpid()}, durable=True)
        yield
    finally:
        disk_cache.forget(key)
        sweeper.stop(grace=0)


def rebooted(profile: Profile) -> bool:
    """Whether the GPU is to be left alone: for a week, and four times as long after each further reboot.

    A sentinel from long before the boot is forgiven once. It may show a kill, or a phone that froze overnight.
    """
    for key in disk_cache.results().keys(f"{_key('sentinel', profile)}-*"):
        sentinel = disk_cache.load(key)
        if sentinel and sentinel["time"] < boot_time():
            _count_reboot(profile, certain=boot_time() - sentinel["time"] < SOON)
        elif sentinel and os.path.exists(f"/proc/{sentinel['process']}"):
            continue
        disk_cache.forget(key)
    return bool(disk_cache.load(_key("ban", profile)))


def pardon(profile: Profile) -> None:
    for kind in ("sentinel", "ban", "bans", "doubt"):
        disk_cache.forget(f"{_key(kind, profile)}*")


def boot_time() -> float:
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _count_reboot(profile: Profile, *, certain: bool) -> None:
    if not (certain or disk_cache.load(_key("doubt", profile))):
        disk_cache.save(_key("doubt", profile), True, disk_cache.WEEK, durable=True)
    elif not disk_cache.load(_key("ban", profile)):
        bans = disk_cache.load(_key("bans", profile)) or 0
        disk_cache.save(_key("ban", profile), True, disk_cache.WEEK * 4**bans, durable=True)
        disk_cache.save(_key("bans", profile), bans + 1, MEMORY)


def _key(kind: str, profile: Profile) -> str:
    return disk_cache.key_of(kind, profile.key)
