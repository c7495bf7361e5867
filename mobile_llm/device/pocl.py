"""The OpenCL devices of two extras: `pocl`, the PoCL wheel (version 3.0), and `intel`, for where that cannot work."""

import shutil
import sys
from pathlib import Path
from typing import Any


def builds_nothing(device: Any) -> bool:
    """Whether this is a PoCL that would refuse every kernel, or abort the process at the first launch.

    An old LLVM calls a newer processor, such as AMD's Zen 5, "generic", and its clang refuses that name. PoCL also
    links each kernel with the linker and the libraries that come with a C compiler.
    """
    if not (device.driver_version.startswith("3.") and "PoCL HSTR: pthread-x86_64" in device.version):
        return False
    return device.version.endswith("-generic") or not shutil.which("cc")


def intel_runtime() -> Path | None:
    """pip puts it in the environment without registering it with the ICD loader."""
    path = Path(sys.prefix, "lib/libintelocl.so")
    return path.resolve() if path.exists() else None
