"""Decides how many of the process's helper threads a copy or a gather gets."""

import os

_BYTES_A_THREAD = 96 << 10  # less than this is copied sooner than a thread wakes
_SPARE_CORES = 2  # for the threads that drive the GPU


def threads_for(nbytes: int) -> int:
    """Counts the caller, which works too."""
    if (threads := nbytes // _BYTES_A_THREAD) <= 1:
        return 1
    return max(min(threads, len(os.sched_getaffinity(0)) - _SPARE_CORES), 1)
