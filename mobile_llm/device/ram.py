"""How much RAM there is. A phone's GPU takes its buffers from it, and running out kills all of Termux."""

from pathlib import Path

from mobile_llm.device.android import on_android, proc_field

MEMINFO, STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
ANDROID_SHARE = 0.4  # of all RAM, which the app on the screen can count on


def available_bytes() -> int:
    """What can be had without swapping: free memory, and the caches that the kernel would give up."""
    return _read("MemAvailable", "available")


def obtainable_bytes() -> int:
    """That, or on Android what closing cached apps would free: MemAvailable counts their memory as used."""
    if not on_android():
        return available_bytes()
    held = sum(_field(STATUS, label) or 0 for label in ("RssAnon", "VmSwap"))
    return max(available_bytes(), int(ANDROID_SHARE * total_bytes()) - held)


def total_bytes() -> int:
    return _read("MemTotal", "total")


def _read(line_label: str, psutil_field: str) -> int:
    """Android lets apps read /proc/meminfo, and only its own build of psutil imports, so psutil is for the rest."""
    if (nbytes := _field(MEMINFO, line_label)) is not None:
        return nbytes
    import psutil

    return getattr(psutil.virtual_memory(), psutil_field)


def _field(file: Path, label: str) -> int | None:
    kibibytes = proc_field(file, label)
    return int(kibibytes.split()[0]) * 1024 if kibibytes else None
