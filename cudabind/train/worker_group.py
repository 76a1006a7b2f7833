"""What the worker threads of one process share: a barrier, a core, and what their solvers need to stop."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import NamedTuple, Protocol, Self

from cudabind.comm import Comm
from cudabind.core import Graph, running_time, wait_until
from cudabind.errors import Timeout
from cudabind.train.signals import Signals
from cudabind.train.wakeup import WakeupEvent

_USUAL_SECONDS = 0.01  # of a wait, which is slept through without the cost of a deadline


class Late(Timeout):
    """Another worker's doing, and so never the first cause."""


class Levels(dict[int, float]):
    """A number for each worker, by rank. A worker can wait until all are so high."""

    def __init__(self, wakeups: dict[int, WakeupEvent]) -> None:
        super().__init__(dict.fromkeys(wakeups, 0.0))
        self._wakeups, self._lock, self.least = wakeups, threading.Lock(), 0.0
        self._waiting: dict[int, float] = {}

    def set(self, rank: int, level: float) -> None:
        with self._lock:
            before, self[rank] = self[rank], level
            if before > self.least and level > self.least:  # another worker is the least, and stays so
                return
            self.least = least = min(self.values())
        if self._waiting:
            for other, wanted in self._waiting.copy().items():
                if least >= wanted:
                    self._waiting.pop(other, None)
                    self._wakeups[other].set()

    def wait(self, comm: Comm, wanted: float) -> None:
        if self.least >= wanted:
            return

        def all_came(seconds: float) -> bool:
            if not (came := self._sleep(comm.rank, wanted, seconds)):
                comm.raise_if_failed()
            return came

        try:
            if not self._sleep(comm.rank, wanted, _USUAL_SECONDS):
                wait_until(all_came, comm.timeout)
        except Timeout:
            late = ", ".join(str(rank) for rank, level in self.items() if level < wanted)
            comm.raise_if_failed()  # which may have been what timed out
            cause = f"worker {late} was not ready in {comm.timeout:g} s"
            comm.abort(timeout=0, reason=cause)  # the counts are out of step from here on
            raise Late(cause) from None
        finally:
            self._waiting.pop(comm.rank, None)

    def _sleep(self, rank: int, wanted: float, seconds: float) -> bool:
        self._waiting[rank] = wanted
        if self.least < wanted:  # or the last came before this one was known to be waiting
            self._wakeups[rank].wait(seconds)
        return self.least >= wanted


class Barrier:
    """Lets the workers wait for each other on the host.

    One may also promise to pass it so many times with nothing between that could hold it up. Where all have,
    each goes through those passes at once.
    """

    def __init__(self, ranks: list[int]) -> None:
        self._wakeups = {rank: WakeupEvent() for rank in ranks}
        self.counts, self.promises = Levels(self._wakeups), Levels(self._wakeups)
        self.claims = dict.fromkeys(ranks, 0.0)  # how far each has gone, or is about to, on promises

    def arrive(self, rank: int, count: float) -> None:
        """With no promise beyond. A worker that has ended is there for good, with an infinite count."""
        self.promises.set(rank, count)
        self.counts.set(rank, count)

    def wait(self, comm: Comm) -> int:
        """Returns how often the workers have passed it."""
        self.arrive(comm.rank, number := int(self.counts[comm.rank]) + 1)
        self.counts.wait(comm, number)
        return number


# A worker's queue must not fill up behind a collective that another has yet to enqueue: a graph with a host
# node then waits in the driver and holds up all other threads. On an H100 that took 28 such graphs, about a
# dozen of NCCL's, or about 1,000 entries in all. A run of kernels takes one entry, as does any other node.
_MOST_BARRIERS_AHEAD = 16  # at two for each replay of collectives
_MOST_ENTRIES_AHEAD, _KERNELS_AN_ENTRY = 600, 100
_MOST_NODES_ON_ONE_CORE = 500  # a larger graph may take so long to launch that it should have its own


class StepSize(NamedTuple):
    barriers: int  # that it would pass without a promise
    lead: int  # the barriers by which a worker may be ahead of another in such steps
    is_short: bool

    @classmethod
    def of(cls, graph: Graph, barriers: int) -> Self:
        nodes, kernels = sum(graph.nodes.values()), graph.nodes.get("kernel", 0)
        entries = 1 + nodes - kernels + kernels // _KERNELS_AN_ENTRY
        fitting = min(_MOST_BARRIERS_AHEAD // max(barriers, 1), _MOST_ENTRIES_AHEAD // entries)
        return cls(barriers, fitting * barriers, nodes <= _MOST_NODES_ON_ONE_CORE)


class CollectiveGuard:
    """A block in which all workers enqueue a collective, and do nothing else.

    The driver may wait for the device while it holds a lock that every thread needs: to finish a capture, to
    load a kernel, to allocate, or on a full queue. Outside such a block, no kernel then waits for a thread.
    Workers that are sure to do none of that for a while `promise` it instead, and do not meet.
    """

    def __init__(self, barrier: Barrier, comm: Comm) -> None:
        self._barrier, self.comm, self._rank = barrier, comm, comm.rank

    def __enter__(self) -> None:
        self._barrier.wait(self.comm)

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self._barrier.wait(self.comm)

    @property
    def barriers_passed(self) -> int:
        return int(self._barrier.counts[self._rank])

    @property
    def has_promised(self) -> bool:
        """Also if it has since gone to the barrier, while another worker went on by the promise."""
        barrier = self._barrier
        return max(barrier.promises[self._rank], *barrier.claims.values()) > barrier.counts[self._rank]

    def promise(self, size: StepSize, further: Callable[[StepSize], int]) -> bool:
        """For a step's blocks, and `further(size)` barriers after them. Waits for all to answer.

        If all have promised these blocks, enqueue their collectives and call `keep_promise`. If not, enter
        the blocks one by one. A worker that would be over its lead lets all catch up first.
        """
        barrier, rank, (barriers, lead, _) = self._barrier, self._rank, size
        if not lead:
            return False
        promises, start = barrier.promises, barrier.counts[rank]
        if promises[rank] <= (end := start + barriers):
            promises.set(rank, end + further(size))
        if end - lead > barrier.counts.least:
            barrier.counts.wait(self.comm, start)
        if promises.least <= start:
            promises.wait(self.comm, start + 1)
        barrier.claims[rank] = end  # first, so that one who withdraws now sees it
        if promises.least >= end:
            return True
        barrier.claims[rank] = start
        return False

    def keep_promise(self) -> None:
        """Unless it has promised further, waits until the others have enqueued theirs too."""
        barrier, rank = self._barrier, self._rank
        barrier.counts.set(rank, count := barrier.claims[rank])
        if barrier.promises[rank] == count:
            barrier.counts.wait(self.comm, count)

    def withdraw_promise(self) -> bool:
        """Return False if another worker has relied on it. If not, wait until all have got this far."""
        barrier, count = self._barrier, self._barrier.counts[self._rank]
        if self.has_promised:
            barrier.arrive(self._rank, count)
            if max(barrier.claims.values()) > count:
                return False
            barrier.counts.wait(self.comm, count)
        return True


_GRACE_STEPS = 4  # that an orderly stop takes, which come on top of its deadline


class Stoppable(Protocol):
    """An open solver."""

    takes_signals: bool
    built_at: int | None

    @property
    def any(self) -> bool: ...
    @property
    def step_seconds(self) -> float: ...


class WorkerGroup:
    def __init__(self, ranks: list[int], cancel: threading.Event) -> None:
        self.cancel, self.signals = cancel, Signals()
        self.stop_requests: set[Stoppable] = set()  # of the open solvers
        self.has_had_solvers = False
        self.barrier, self.core, self.size = Barrier(ranks), SharedCore(), len(ranks)
        self.writing: set[int] = set()  # threads
        self.taking: set[int] = set()
        self._latest_progress = 0.0
        # What would hold up another worker's collective, and so is left to the end. It is given a timeout.
        self.postponed: list[Callable[[float], object]] | None = [] if self.size > 1 else None

    @property
    def takes_signals(self) -> bool:
        return any(each.takes_signals for each in self.stop_requests.copy())

    def note_progress(self) -> None:
        self._latest_progress = running_time()

    def is_overdue(self, requested_at: float, seconds: float) -> bool:
        """Whether a stop has been at a standstill for so long."""
        steps = _GRACE_STEPS * max((each.step_seconds for each in self.stop_requests.copy()), default=0)
        waited = running_time() - max(requested_at, self._latest_progress)
        # One that takes a snapshot without the others only waits for them.
        saving = self.writing or len(self.taking) == self.size
        return not saving and waited > seconds + steps


class _ThisThread(threading.local):
    group: WorkerGroup | None = None
    comm: Comm | None = None


this_thread = _ThisThread()


def wait_for_workers(comm: Comm) -> int | None:
    """As `Barrier.wait`. Only on a worker's own communicator are all of them sure to come."""
    if this_thread.group is not None and comm is this_thread.comm:
        return this_thread.group.barrier.wait(comm)
    return None


def guard_for(comm: Comm) -> CollectiveGuard | None:
    """Only NCCL's collectives wait on the device for a rank's call, and only threads share the driver."""
    group = this_thread.group
    if group is None or group.size == 1 or comm is not this_thread.comm or comm.transport != "nccl":
        return None
    return CollectiveGuard(group.barrier, comm)


def apart_from_collectives(action: Callable[[float], object], timeout: float) -> None:
    """Call `action(timeout)`, which waits in the driver for all GPUs: now, or when the workers have ended.

    Another worker's collective may be waiting on its GPU for this thread's next call.
    """
    if (group := this_thread.group) is not None and (postponed := group.postponed) is not None:
        postponed.append(action)
    else:
        action(timeout)


@contextmanager
def unhurried(*, together: bool = False) -> Iterator[None]:
    """A stop does not cut this block short, since a snapshot would be lost. All ranks run one `together`."""
    if (group := this_thread.group) is None:
        yield
        return
    threads = group.taking if together else group.writing
    threads.add(threading.get_ident())
    try:
        yield
    finally:
        group.note_progress()
        threads.discard(threading.get_ident())


_current_core = ctypes.PyDLL(None).sched_getcpu
yield_core = ctypes.CDLL(None).sched_yield  # `os.sched_yield` keeps the GIL, in many versions


def _confine(cores: set[int]) -> None:
    with suppress(OSError):  # a sandbox may forbid it, which only costs speed
        os.sched_setaffinity(0, cores)


class SharedCore:
    """Keeps worker threads on one core while they take short, steady steps.

    The GIL lets one thread at a time run such a step's Python anyway. On cores of their own, each would
    first fetch the interpreter's memory from the last one's cache, which takes longer than the step.
    """

    def __init__(self) -> None:
        self._core = 0
        self._threads: dict[int, set[int]] = {}  # by identity, with the cores that each had before

    def join(self) -> None:
        """Move the calling thread, unless it is there already or is kept off that core."""
        if get_ident() in self._threads:
            return
        if not self._threads:
            self._core = _current_core()
        self._threads[get_ident()] = allowed = os.sched_getaffinity(0)
        _confine(allowed & {self._core} or allowed)

    def leave(self) -> None:
        """Before the user's code runs, whose threads and processes would inherit the one core."""
        if (allowed := self._threads.pop(get_ident(), None)) is not None:
            _confine(allowed)
