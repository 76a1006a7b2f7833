"""Decides how many of the process's helper threads a job gets."""

from cudabind._backends import limits
from cudabind._native import lib

HUGE_PAGE = lib.CB_HUGE_PAGE
_SPARE_CORES = 2  # for the threads that drive the GPU
_MOST_THREADS = 16  # fewer fill the link


def threads_for(nbytes: int, bytes_a_thread: int) -> int:
    """Counts the caller, which works too."""
    if (threads := nbytes // bytes_a_thread) <= 1:
        return 1
    return max(min(threads, limits.cores() - _SPARE_CORES, _MOST_THREADS), 1)


def touch_pages(address: int, nbytes: int) -> None:
    """Have the system back writable memory now, on several threads. Its contents stay as they are."""
    lib.cb_touch(address, nbytes, threads_for(nbytes, HUGE_PAGE))
