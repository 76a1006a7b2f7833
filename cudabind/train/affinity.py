"""Keeps a process's worker threads on one core while they take short, steady steps."""

import ctypes
import os
from contextlib import suppress
from threading import get_ident

_libc = ctypes.PyDLL(None)


def _confine(cores: set[int]) -> None:
    with suppress(OSError):  # a sandbox may forbid it, which only costs speed
        os.sched_setaffinity(0, cores)


class SharedCore:
    """The GIL lets one thread at a time run such a step's Python anyway. On cores of their own, each would
    first fetch the interpreter's memory from the last one's cache, which takes longer than the step.
    """

    def __init__(self) -> None:
        self._core = 0
        self.threads: dict[int, set[int]] = {}  # by identity, with the cores that each had before

    def join(self) -> None:
        """Move the calling thread, unless it is kept off that core."""
        if not self.threads:
            self._core = _libc.sched_getcpu()
        self.threads[get_ident()] = allowed = os.sched_getaffinity(0)
        _confine(allowed & {self._core} or allowed)

    def leave(self) -> None:
        """Before the user's code runs, whose threads and processes would inherit the one core."""
        if (allowed := self.threads.pop(get_ident(), None)) is not None:
            _confine(allowed)
