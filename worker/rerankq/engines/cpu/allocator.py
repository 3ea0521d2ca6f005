"""Keeps a forward pass's freed memory for the next one."""

import ctypes
import platform

# mallopt's parameters, from glibc's malloc.h.
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3
MEBIBYTE = 2**20


def keep_freed_memory() -> None:
    """glibc gives each layer's activations back to the kernel, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(TRIM_THRESHOLD, 256 * MEBIBYTE)
        mallopt(TOP_PAD, 64 * MEBIBYTE)
        mallopt(MMAP_THRESHOLD, 32 * MEBIBYTE)
