"""What the worker threads of one process share with the solvers that run on them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from cudabind.comm import Comm
from cudabind.core import running_time
from cudabind.train.stepping.signals import Signals
from cudabind.train.workers.meetings import Meetings, Unison

if TYPE_CHECKING:
    from cudabind.train.stepping.stopping import Wishes

_GRACE_STEPS = 4  # that an orderly stop takes, which come on top of its deadline


class Crew:
    def __init__(self, ranks: list[int], cancel: threading.Event) -> None:
        self.cancel, self.signals = cancel, Signals()
        self.wishes: set[Wishes] = set()  # of the open solvers
        self.has_had_solvers = False
        self.meetings, self.size = Meetings(ranks), len(ranks)
        self.writing: set[int] = set()  # threads
        self.taking: set[int] = set()
        self._latest_progress = 0.0
        # What would hold up another worker's collective, and so is left to the end. It is given a timeout.
        self.postponed: list[Callable[[float], object]] | None = [] if self.size > 1 else None

    @property
    def takes_signals(self) -> bool:
        return any(each.takes_signals for each in self.wishes.copy())

    def note_progress(self) -> None:
        self._latest_progress = running_time()

    def is_overdue(self, wished_at: float, seconds: float) -> bool:
        """Whether a stop has been at a standstill for so long."""
        steps = _GRACE_STEPS * max((each.pace.seconds for each in self.wishes.copy()), default=0)
        waited = running_time() - max(wished_at, self._latest_progress)
        # One that takes a snapshot without the others only waits for them.
        saving = self.writing or len(self.taking) == self.size
        return not saving and waited > seconds + steps


class _ThisThread(threading.local):
    crew: Crew | None = None
    comm: Comm | None = None


this_thread = _ThisThread()


def meet_workers(comm: Comm) -> int | None:
    """Returns the meeting's number. Only on a worker's own communicator are all of them sure to come."""
    if this_thread.crew is not None and comm is this_thread.comm:
        return this_thread.crew.meetings.meet(comm)
    return None


def unison_on(comm: Comm) -> Unison | None:
    """Only NCCL's collectives wait on the device for a rank's call, and only threads share the driver."""
    crew = this_thread.crew
    if crew is None or crew.size == 1 or comm is not this_thread.comm or comm.transport != "nccl":
        return None
    return Unison(crew.meetings, comm)


def apart_from_collectives(action: Callable[[float], object], timeout: float) -> None:
    """Call `action(timeout)`, which waits in the driver for all GPUs: now, or when the workers have ended.

    Another worker's collective may be waiting on its GPU for this thread's next call.
    """
    if (crew := this_thread.crew) is not None and (postponed := crew.postponed) is not None:
        postponed.append(action)
    else:
        action(timeout)


def in_unison(comm: Comm) -> AbstractContextManager[None]:
    return unison_on(comm) or nullcontext()


@contextmanager
def unhurried(*, together: bool = False) -> Iterator[None]:
    """A stop does not cut this block short, since a snapshot would be lost. All ranks run one `together`."""
    if (crew := this_thread.crew) is None:
        yield
        return
    threads = crew.taking if together else crew.writing
    threads.add(threading.get_ident())
    try:
        yield
    finally:
        crew.note_progress()
        threads.discard(threading.get_ident())
