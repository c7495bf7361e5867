"""Gives freed memory back to the system, which the C library would otherwise keep for later."""

import ctypes
import gc
import sys

from mobile_llm.device.android import on_android

M_PURGE = -101  # Bionic's
M_ARENA_MAX = -8  # glibc's


def use_one_arena() -> None:
    """glibc never trims the top of a further thread's arena, and may keep tens of MB in each."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(M_ARENA_MAX, 1)


def trim() -> None:
    # Python frees a megabyte of small objects only once all have gone, and its method cache would keep stray names.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    elif on_android() and hasattr(libc, "mallopt"):
        libc.mallopt(M_PURGE, 0)
