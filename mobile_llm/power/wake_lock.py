"""Termux's wake lock, which keeps the processor running while the screen is off."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator

from mobile_llm.device.child import Child, ChildFailed, shell

TIMEOUT = 15.0  # the commands can take 10 s
LOOK_SECONDS = 1.0  # between looks at the shell that holds the lock

# The shell lets go when its input closes, so the lock is released even if we are killed.
HOLD = """trap '' PIPE; exec 2>/dev/null; termux-wake-lock >&2 </dev/null || exit
echo held; read -r _; termux-wake-unlock >&2"""


@contextlib.contextmanager
def wake_lock(wanted: bool | None, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock if `wanted`. Termux has only one, so releasing it also drops one that the user had taken."""
    if wanted and not shutil.which("termux-wake-lock"):
        notify("There is no termux-wake-lock here, so no wake lock is held.")
        wanted = False
    if not wanted:
        yield
        return
    holder, ending = Child(), threading.Event()
    keeper = threading.Thread(target=_keep, args=[holder, ending], name="wake-lock", daemon=True)
    try:
        try:
            _take(holder)
        except ChildFailed as error:
            holder.stop(grace=0)
            notify(f"termux-wake-lock {error}. The phone may sleep when its screen is off.")
        else:
            keeper.start()
        yield
    finally:
        ending.set()
        if keeper.ident:
            keeper.join()
        if holder.stop(grace=TIMEOUT) != 0 and keeper.ident:  # the shell did not live to let go
            with contextlib.suppress(ChildFailed):
                holder.start(["termux-wake-unlock"])
                holder.stop(grace=TIMEOUT)


def _take(holder: Child) -> None:
    holder.start(shell(HOLD))
    if holder.read_until(b"\n", TIMEOUT) != b"held\n":
        raise ChildFailed("failed")


def _keep(holder: Child, ending: threading.Event) -> None:
    """Android kills idle children too. Another shell takes the place of one that it has killed."""
    with contextlib.suppress(ChildFailed):
        while not ending.wait(LOOK_SECONDS):
            if holder.process and holder.process.poll() is not None:
                _take(holder)
