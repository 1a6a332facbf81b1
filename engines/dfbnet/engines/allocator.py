"""Controls when glibc gives freed memory back to the kernel. With another libc, it does nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# By default glibc returns each freed activation to the kernel, and faults it in again.
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Where glibc's own thresholds settle in a process that has large arrays.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}


def keep_freed_memory() -> None:
    _set_options(_KEEPING)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    keep_freed_memory()
    try:
        yield
    finally:
        _set_options(_USUAL)
        release_freed_memory()


def release_freed_memory() -> None:
    """Many small blocks leave holes in the heap, which one large block could never reuse."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _set_options(options: dict[int, int]) -> None:
    for option, value in options.items() if _is_glibc() else ():
        ctypes.CDLL(None).mallopt(option, value)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
