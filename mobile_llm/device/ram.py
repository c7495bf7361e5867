"""How much RAM there is. A phone's GPU takes its buffers from it, and running out kills all of Termux."""

from pathlib import Path

MEMINFO = Path("/proc/meminfo")


def available_bytes() -> int:
    """What can be had without swapping: free memory, and the caches that the kernel would give up."""
    return _read("MemAvailable", "available")


def total_bytes() -> int:
    return _read("MemTotal", "total")


def _read(line_label: str, psutil_field: str) -> int:
    """Android lets apps read /proc/meminfo, and only its own build of psutil imports, so psutil is for the rest."""
    if MEMINFO.exists():
        for line in MEMINFO.read_text().splitlines():
            label, _, kibibytes = line.partition(":")
            if label == line_label:
                return int(kibibytes.split()[0]) * 1024
    import psutil

    return getattr(psutil.virtual_memory(), psutil_field)
