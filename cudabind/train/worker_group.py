"""What the worker threads of one process share: a barrier, and what their solvers need in order to stop."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from cudabind.comm import Comm
from cudabind.core import running_time, wait_until
from cudabind.errors import Timeout
from cudabind.train.signals import Signals
from cudabind.train.wakeup import Bell


class Late(Timeout):
    """Another worker's doing, and so never the first cause."""


class Meetings:
    def __init__(self, ranks: list[int]) -> None:
        self._counts = dict.fromkeys(ranks, 0.0)
        self._bells = {rank: Bell() for rank in ranks}

    def _ring_all_but(self, rank: int) -> None:
        for other, bell in self._bells.items():
            if other != rank:
                bell.ring()

    def leave(self, rank: int) -> None:
        """A worker that has ended counts as there."""
        self._counts[rank] = math.inf
        self._ring_all_but(rank)

    def meet(self, comm: Comm) -> int:
        """Returns how many meetings there have been."""
        counts, rank = self._counts, comm.rank
        number = counts[rank] = int(counts[rank]) + 1
        if min(counts.values()) >= number:
            self._ring_all_but(rank)
            return number
        late: list[int] = []

        def all_came(seconds: float) -> bool:
            self._bells[rank].wait(seconds)
            late[:] = [other for other, theirs in counts.items() if theirs < number]
            if late:
                comm.raise_if_failed()
            return not late

        try:
            wait_until(all_came, comm.timeout)
        except Timeout:
            comm.raise_if_failed()  # which may have been what timed out
            cause = f"worker {', '.join(map(str, late))} was not ready in {comm.timeout:g} s"
            comm.abort(timeout=0, reason=cause)  # the counts are out of step from here on
            raise Late(cause) from None
        return number


class Unison:
    """A block in which all workers enqueue a collective, and do nothing else.

    The driver may wait for the device while it holds a lock that every thread needs: to finish a capture, to
    load a kernel, to allocate, or on a full queue. Outside such a block, no kernel then waits for a thread.
    """

    def __init__(self, meetings: Meetings, comm: Comm) -> None:
        self._meetings, self.comm = meetings, comm

    def __enter__(self) -> None:
        self._meetings.meet(self.comm)

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self._meetings.meet(self.comm)


_GRACE_STEPS = 4  # that an orderly stop takes, which come on top of its deadline


class Stoppable(Protocol):
    """An open solver."""

    takes_signals: bool
    meeting: int | None

    @property
    def any(self) -> bool: ...
    @property
    def step_seconds(self) -> float: ...


class Crew:
    def __init__(self, ranks: list[int], cancel: threading.Event) -> None:
        self.cancel, self.signals = cancel, Signals()
        self.wishes: set[Stoppable] = set()  # of the open solvers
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
        steps = _GRACE_STEPS * max((each.step_seconds for each in self.wishes.copy()), default=0)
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
