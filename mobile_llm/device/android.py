"""Whether this is a phone, and the files in which its kernel answers."""

import os
import sys
from pathlib import Path


def on_android() -> bool:
    """Before Python 3.13, sys.platform is "linux" there."""
    return sys.platform == "android" or hasattr(sys, "getandroidapilevel") or "TERMUX_VERSION" in os.environ


def proc_field(file: Path, label: str) -> str:
    """From a file of `label: value` lines; "" if it is not there."""
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(f"{label}:")), "")
