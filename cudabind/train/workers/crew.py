"""What the worker threads of one process share with the solvers that run on them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cudabind.comm import Comm
from cudabind.train.stepping.pacing import Pace
from cudabind.train.stepping.signals import Signals
from cudabind.train.workers.progress import Progress

# Behind a few replays that wait for a peer, the driver blocks in the next, and holds a lock that the peer's
# thread may need to get there.
_MOST_REPLAYS_AHEAD = 2
_GRACE_SECONDS, _GRACE_STEPS = 1.0, 4  # that the workers have, together, for an orderly stop


class Crew:
    def __init__(self, ranks: list[int], cancel: threading.Event) -> None:
        self.cancel, self.signals = cancel, Signals()
        self.paces: set[Pace] = set()  # of the open solvers
        self.takers: set[object] = set()  # those of them that take signals
        self.has_had_solvers = False
        self.meetings, self.replays = Progress(ranks), Progress(ranks)
        self._lock = threading.Lock()
        self._saving = 0
        self._latest_progress = 0.0

    def leave(self, rank: int) -> None:
        self.meetings.leave(rank)
        self.replays.leave(rank)

    def note_progress(self) -> None:
        self._latest_progress = time.monotonic()

    def is_overdue(self, wished_at: float) -> bool:
        """Whether a stop has come to a standstill."""
        steps = _GRACE_STEPS * max((pace.seconds for pace in self.paces.copy()), default=0)
        waited = time.monotonic() - max(wished_at, self._latest_progress)
        return not self._saving and waited > _GRACE_SECONDS + steps

    @contextmanager
    def saving(self) -> Iterator[None]:
        with self._lock:
            self._saving += 1
        try:
            yield
        finally:
            self.note_progress()
            with self._lock:
                self._saving -= 1


class _ThisThread(threading.local):
    crew: Crew | None = None
    comm: Comm | None = None


this_thread = _ThisThread()


def meet_workers(comm: Comm) -> None:
    """Only on a worker's own communicator are all of them sure to come."""
    if this_thread.crew is not None and comm is this_thread.comm:
        this_thread.crew.meetings.advance(comm.rank)
        this_thread.crew.meetings.wait(comm)


def stay_near_workers(comm: Comm) -> None:
    """Before a replay of collectives, wait until the other workers are about to make theirs."""
    if (crew := this_thread.crew) is not None and comm is this_thread.comm:
        crew.replays.wait(comm, _MOST_REPLAYS_AHEAD - 1)
        crew.replays.advance(comm.rank)


@contextmanager
def unhurried() -> Iterator[None]:
    """A stop does not cut this block short, since a snapshot would be lost."""
    if this_thread.crew is None:
        yield
    else:
        with this_thread.crew.saving():
            yield
