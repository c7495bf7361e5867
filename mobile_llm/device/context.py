"""A context and a queue that yield the GPU to the screen."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from mobile_llm.device import routes
from mobile_llm.device.driver import load_opencl
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError

# Context properties by extension: low priority, yet a high clock, since decoding comes in bursts too short to raise it.
ADRENO_HINTS = {"cl_qcom_priority_hint": (0x40C9, 0x40CC), "cl_qcom_perf_hint": (0x40C2, 0x40C3)}
QUEUE_PRIORITY_KHR, QUEUE_PRIORITY_LOW_KHR = 0x1096, 4


def open_queue(profile: Profile, device: Any) -> Any:
    """An in-order `pyopencl.CommandQueue` on a new context (its `.context`), at low priority where there is one."""
    cl = load_opencl()
    try:
        with routes.driver_in_reach():
            context = _hinted_context(cl, profile, device) or cl.Context([device])
        queue = _low_priority_queue(cl, profile, context, device) or cl.CommandQueue(context, device)
        queue.kept_context = context  # Intel's runtime forgets a context that only a queue holds
        return queue
    except cl.Error as error:
        raise DeviceError(f"{profile.title} cannot be opened ({error}). Run `mobile-llm doctor`.") from error


@contextlib.contextmanager
def device_errors() -> Iterator[None]:
    """Turns pyopencl's errors into ours."""
    try:
        yield
    except load_opencl().Error as error:
        raise DeviceError(str(error).splitlines()[0]) from error


def _hinted_context(cl: Any, profile: Profile, device: Any) -> Any:
    """None if there are no hints or the driver refuses them. pyopencl rejects properties that it does not know."""
    words = [word for extension, hint in ADRENO_HINTS.items() if extension in profile.extensions for word in hint]
    if not words:
        return None
    # Looking through pyopencl's extension module finds the very library that it calls.
    create = ctypes.CDLL(cl._cl.__file__).clCreateContext
    create.restype = ctypes.c_void_p
    properties = (ctypes.c_ssize_t * (len(words) + 1))(*words, 0)
    handle = create(properties, 1, ctypes.byref(ctypes.c_void_p(device.int_ptr)), None, None, None)
    return cl.Context.from_int_ptr(ctypes.c_ssize_t(handle).value, retain=False) if handle else None


def _low_priority_queue(cl: Any, profile: Profile, context: Any, device: Any) -> Any:
    if "cl_khr_priority_hints" not in profile.extensions:
        return None
    try:
        return cl.CommandQueue(context, device, [QUEUE_PRIORITY_KHR, QUEUE_PRIORITY_LOW_KHR])
    except cl.Error:
        return None
