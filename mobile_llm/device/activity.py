"""Whether a model is at work in this process, so that no timing is taken beside a reply."""

import contextlib
import math
import os
from collections.abc import Iterator

from mobile_llm.device.clock import running_time

_under_way: set[object] = set()
_last_ended = -math.inf
os.register_at_fork(after_in_child=_under_way.clear)


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Around loading a model, and around a reply with its rests. It may be nested, and used from any thread."""
    global _last_ended
    _under_way.add(work := object())
    try:
        yield
    finally:
        _last_ended = running_time()
        _under_way.discard(work)


def idle_since(moment: float) -> bool:
    """Whether nothing has been busy since this `running_time`."""
    return not _under_way and _last_ended < moment
