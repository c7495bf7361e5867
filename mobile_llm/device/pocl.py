"""Make the PoCL wheel work on processors that are newer than its compiler.

LLVM 14 calls AMD's Zen 5 and later "generic", a name that its own clang then refuses, so no program builds. Later
versions of PoCL choose by features and take POCL_LLVM_CPU_NAME; in 3.0 the only way is to correct the device's record.
"""

import ctypes
import os
from typing import Any

from mobile_llm.device import cpu

TRIPLE, UNKNOWN = b"x86_64-unknown-linux-gnu", b"generic"  # the record points to the two from neighbouring words
RECORD_WORDS = 128
# By the feature from which PoCL picks its library of builtins, the processor that the library was compiled for.
NAMES = {"avx512f": b"skylake-avx512", "avx2": b"haswell"}


def name_the_processor(device: Any) -> None:
    """Does nothing for any other runtime or processor."""
    if not (device.driver_version.startswith("3.0") and device.version.encode().endswith(TRIPLE + b"-" + UNKNOWN)):
        return
    name = next((name for feature, name in NAMES.items() if feature in cpu.features()), b"x86-64")
    duplicate = ctypes.CDLL(None).strdup  # PoCL owns the string
    duplicate.restype = ctypes.c_void_p
    record = (ctypes.c_size_t * RECORD_WORDS).from_address(device.int_ptr)
    for index in range(1, RECORD_WORDS):
        if _points_to(record[index - 1], TRIPLE) and _points_to(record[index], UNKNOWN):
            record[index] = duplicate(name)
            return


def _points_to(word: int, text: bytes) -> bool:
    """Reading through the kernel turns a word that is no pointer into an error, not a crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), len(text) + 1, word) == text + b"\0"
    except (OSError, OverflowError):
        return False
