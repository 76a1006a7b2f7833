"""What the worker threads of one process share with the solvers that run on them."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cudabind.comm import Comm
from cudabind.errors import Timeout
from cudabind.train.stepping.pacing import Pace
from cudabind.train.stepping.signals import Signals

_SLICE_SECONDS = 0.02
_GRACE_SECONDS, _GRACE_STEPS = 1.0, 4  # that the workers have, together, for an orderly stop


class Crew:
    def __init__(self, ranks: list[int], cancel: threading.Event) -> None:
        self.cancel, self.signals = cancel, Signals()
        self.paces: set[Pace] = set()  # of the open solvers
        self.takers: set[object] = set()  # those of them that take signals
        self.has_had_solvers = False
        self._changed = threading.Condition()
        self._meetings = dict.fromkeys(ranks, 0.0)
        self._saving = 0
        self._latest_progress = 0.0

    def meet(self, comm: Comm) -> None:
        """Wait on the host for the other workers. One that has ended counts as there."""
        deadline = time.monotonic() + comm.timeout
        with self._changed:
            number = self._meetings[comm.rank] = self._meetings[comm.rank] + 1
            self._changed.notify_all()
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: min(self._meetings.values()) >= number, _SLICE_SECONDS):
                    return
                late = [rank for rank, theirs in self._meetings.items() if theirs < number]
            comm.raise_if_failed()
            if late and time.monotonic() > deadline:
                raise Late(f"worker {', '.join(map(str, late))} was not ready in {comm.timeout:g} s")

    def leave(self, rank: int) -> None:
        with self._changed:
            self._meetings[rank] = math.inf
            self._changed.notify_all()

    def note_progress(self) -> None:
        self._latest_progress = time.monotonic()

    def is_overdue(self, wished_at: float) -> bool:
        """Whether a stop has come to a standstill."""
        steps = _GRACE_STEPS * max((pace.seconds for pace in self.paces.copy()), default=0)
        waited = time.monotonic() - max(wished_at, self._latest_progress)
        return not self._saving and waited > _GRACE_SECONDS + steps

    @contextmanager
    def saving(self) -> Iterator[None]:
        with self._changed:
            self._saving += 1
        try:
            yield
        finally:
            self.note_progress()
            with self._changed:
                self._saving -= 1


class Late(Timeout):
    """Another worker's doing, and so never the first cause."""


class _ThisThread(threading.local):
    crew: Crew | None = None
    comm: Comm | None = None


this_thread = _ThisThread()


def meet_workers(comm: Comm) -> None:
    """Only on a worker's own communicator are all of them sure to come."""
    if this_thread.crew is not None and comm is this_thread.comm:
        this_thread.crew.meet(comm)


@contextmanager
def unhurried() -> Iterator[None]:
    """A stop does not cut this block short, since a snapshot would be lost."""
    if this_thread.crew is None:
        yield
    else:
        with this_thread.crew.saving():
            yield
