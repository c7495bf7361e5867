"""Termux's wake lock, which keeps the processor running while the screen is off."""

import contextlib
import shutil
from collections.abc import Callable, Iterator

from mobile_llm.power.child import Child, shell
from mobile_llm.power.readings import SensorError

TIMEOUT = 15.0  # the commands can take 10 s

# The shell lets go when its input closes, so the lock is released even if we are killed.
HOLD = "trap '' PIPE; termux-wake-lock >&2 </dev/null || exit; echo held; read -r _; termux-wake-unlock >&2"


@contextlib.contextmanager
def wake_lock(wanted: bool | None, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock if `wanted`. Termux has only one, so releasing it also drops one that the user had taken."""
    if wanted and not shutil.which("termux-wake-lock"):
        notify("There is no termux-wake-lock here, so no wake lock is held.")
        wanted = False
    if not wanted:
        yield
        return
    child = Child()
    try:
        child.start(shell(HOLD))
        try:
            if child.ask(TIMEOUT, until=b"\n") != b"held\n":
                raise SensorError("it failed")
        except SensorError as error:
            child.stop(grace=0)
            notify(f"termux-wake-lock: {error}. The phone may sleep when its screen is off.")
        yield
    finally:
        child.stop(grace=TIMEOUT)
