"""Reach an OpenCL driver."""

from typing import Any

from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError


def load_opencl() -> Any:
    """The pyopencl module, with a driver behind it. Call this before anything imports pyopencl."""
    try:
        import pyopencl

        pyopencl.get_platforms()
    except Exception as error:
        raise DeviceError(f"OpenCL is not available: {error}") from error
    return pyopencl


def find_devices() -> list[tuple[Profile, Any]]:
    """Each device with its profile, GPUs first. DeviceError if there is no driver."""
    cl = load_opencl()
    found = [(Profile.from_device(d), d) for platform in cl.get_platforms() for d in platform.get_devices()]
    return sorted(found, key=lambda pair: not pair[0].is_gpu)
