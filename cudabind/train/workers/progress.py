"""Lets the worker threads of one process wait for each other on the host."""

import math
import threading
import time

from cudabind.comm import Comm
from cudabind.errors import Timeout

_SLICE_SECONDS = 0.02


class Late(Timeout):
    """Another worker's doing, and so never the first cause."""


class Progress:
    """How far each worker has got through a series that all of them go through."""

    def __init__(self, ranks: list[int]) -> None:
        self._counts = dict.fromkeys(ranks, 0.0)
        self._changed = threading.Condition()
        self._waiting = 0

    def advance(self, rank: int, by: float = 1) -> None:
        self._counts[rank] += by
        if self._waiting:
            with self._changed:
                self._changed.notify_all()

    def leave(self, rank: int) -> None:
        """Nobody waits for a worker that has ended."""
        self.advance(rank, math.inf)

    def wait(self, comm: Comm, lead: int = 0) -> None:
        """Until this rank is at most `lead` ahead of every other."""
        counts, least = self._counts, self._counts[comm.rank] - lead
        if min(counts.values()) >= least:
            return
        deadline = time.monotonic() + comm.timeout
        while True:
            with self._changed:
                self._waiting += 1
                try:
                    if self._changed.wait_for(lambda: min(counts.values()) >= least, _SLICE_SECONDS):
                        return
                finally:
                    self._waiting -= 1
            comm.raise_if_failed()
            late = [rank for rank, theirs in counts.items() if theirs < least]
            if late and time.monotonic() > deadline:
                raise Late(f"worker {', '.join(map(str, late))} was not ready in {comm.timeout:g} s")
