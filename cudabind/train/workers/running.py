"""Starts worker threads, and sees them to their end."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Final, Generic, TypeVar

from cudabind.comm import DEFAULT_TIMEOUT, Comm
from cudabind.core import Device, Stream, running_time
from cudabind.errors import Aborted, Closed, Error, NcclError, Timeout
from cudabind.libs import Blas, Random
from cudabind.train.checks import at_least
from cudabind.train.signals import announce
from cudabind.train.solver.stopping import Interrupted
from cudabind.train.wakeup import WakeupEvent
from cudabind.train.worker_group import Late, WorkerGroup, this_thread

_Result = TypeVar("_Result")

_SLICE_SECONDS = 0.02
# After an abort, a worker that is stuck in its own code is abandoned. Either way, all is over within 2 s.
_SECONDS_AFTER_A_FAILURE, _SECONDS_AFTER_A_STOP = 1.7, 0.7
_SECONDS_FOR_A_CANCEL = 1.0  # which, unlike a signal, cannot be sent again to give up
_SECONDS_OF_SILENCE = 5.0  # after which a signal would seem to have been ignored
_SECONDS_TO_TIDY, _SECONDS_TO_TIDY_AN_ABORT = 5.0, 0.1


class Worker:
    """What one worker thread owns. All of it is closed when its function returns.

    Attributes:
        rank: Its number, from 0.
        size: The number of workers, in all processes.
        device: Its device, which may serve other workers too.
        stream: Its own stream.
        comm: Its own copy of the communicator.
        seed: The run's seed plus the rank.
        cancel: Setting this event stops all workers.
    """

    def __init__(self, comm: Comm, seed: int, cancel: threading.Event) -> None:
        self.rank: Final[int] = comm.rank
        self.size: Final[int] = comm.size
        self.device: Final[Device] = comm.device
        self.comm: Final[Comm] = comm
        self.seed: Final[int] = seed + comm.rank
        self.cancel: Final[threading.Event] = cancel
        self._owned = ExitStack()
        self.stream: Final[Stream] = self._owned.enter_context(comm.device.stream(name=f"worker {comm.rank}"))

    @cached_property
    def blas(self) -> Blas:
        """On `stream`. Made at first use."""
        return self._owned.enter_context(Blas(self.stream))

    @cached_property
    def random(self) -> Random:
        """On `stream`, with `seed`. Made at first use, which on a GPU may wait."""
        return self._owned.enter_context(Random(self.stream, self.seed))


def run_workers(
    devices: Iterable[Device | str],
    fn: Callable[[Worker], _Result],
    *,
    seed: int = 0,
    cancel: threading.Event | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[_Result]:
    """Call a function on one thread for each device, and wait for the threads and their streams.

    An exception in a worker ends all of them, and the first real cause is raised here, with its rank in a
    note. `cancel`, Ctrl-C and SIGTERM stop the workers' solvers at one iteration.

    The workers are aborted if a stop takes longer than four steps plus `timeout` or, for `cancel`, plus a
    second. That second also bounds their set-up, and what they do after their solver has stopped, so do
    longer work once this call has returned. A step's time runs from one step to the next, with what the
    caller does in between. It is known from the third step on. Up to the sixth, a single slow step counts
    too, as a second at most.

    Args:
        devices: A device for each worker. One may be listed more than once.
        fn: Is called with each `Worker`.
        seed: Rank 0's seed.
        cancel: Setting this event stops all workers.
        timeout: The communicator's, in seconds.

    Returns:
        What `fn` returned, by rank.

    Raises:
        Aborted: The workers were told to stop, and did not in time.

    Examples:
        >>> def work(worker):
        ...     total = worker.stream.upload([worker.rank + 1])
        ...     worker.comm.all_reduce(total, stream=worker.stream)
        ...     return worker.stream.download(total).item()
        >>> train.run_workers(cb.devices("host", 2), work)
        [3, 3]
    """
    run = Run(fn, seed, cancel)
    return run.on(join_threads(devices, timeout))


def join_threads(devices: Iterable[Device | str], timeout: float) -> list[Comm]:
    if isinstance(devices, Device | str):
        raise TypeError(f"devices must be a list of devices, not the one device {devices}")
    devices = list(devices)
    # A lone worker has no use for NCCL, and need not have it installed.
    return Comm.init_all(devices, timeout, transport="in-process" if len(devices) == 1 else None)


class Run(Generic[_Result]):
    """This process's workers: all of the communicator's, or the one that a launcher has started it for."""

    def __init__(self, fn: Callable[[Worker], _Result], seed: int, cancel: threading.Event | None) -> None:
        if not callable(fn):
            raise TypeError(f"workers need a function of a Worker, not {fn!r}")
        self._work_to_do = [fn]  # which may refer to this object
        self._seed, self._cancel = at_least(0, "seed", seed), cancel or threading.Event()
        self._comms: Sequence[Comm] = ()
        self._results: dict[int, _Result] = {}
        self._causes: list[tuple[BaseException, Comm]] = []
        self._effects: list[tuple[BaseException, Comm]] = []  # of a failed communicator
        self._ended: set[int] = set()
        self._news = WakeupEvent()

    def on(self, comms: Sequence[Comm]) -> list[_Result]:
        """Takes the communicators over."""
        self._comms, self._group = comms, WorkerGroup([comm.rank for comm in comms], self._cancel)
        try:
            with self._group.signals:
                late = self._run()
                self._do_postponed()
                if self._causes or (self._effects and late is None):
                    raise self._blamed(*(self._causes or self._effects)[0])
            if len(self._results) < len(comms):
                ranks = ", ".join(map(str, late or ()))
                cause = f"{ranks} did not in time" if self._group.has_had_solvers else "none had a solver yet"
                raise Aborted(f"the workers were told to stop, and were aborted: {cause}")
            return [self._results[comm.rank] for comm in comms]
        finally:  # a traceback refers to this object
            self._causes, self._effects, self._results = [], [], {}
            self._work_to_do.clear()

    def _run(self) -> list[int] | None:
        """Returns the ranks that were late for a stop, if that is why they were aborted."""
        threads, late = [], None
        try:
            for comm in self._comms:
                name = f"cudabind worker {comm.rank}"
                threads.append(threading.Thread(target=self._work, args=(comm,), name=name, daemon=True))
                threads[-1].start()
            late = self._supervise()
        finally:
            for comm in self._comms:
                comm.abort(timeout=0, reason="told to stop")  # does nothing to a worker that has finished
            failed = late is None and (self._causes or self._effects)
            deadline = running_time() + (_SECONDS_AFTER_A_FAILURE if failed else _SECONDS_AFTER_A_STOP)
            for number, comm in enumerate(self._comms):
                if number < len(threads) and threads[number].ident is not None:
                    while threads[number].is_alive() and running_time() < deadline:
                        threads[number].join(_SLICE_SECONDS)
                else:
                    comm.close()
        return late

    def _do_postponed(self) -> None:
        postponed, self._group.postponed = self._group.postponed, None
        aborted = self._causes or self._effects or len(self._ended) < len(self._comms)
        for action in postponed or ():
            action(_SECONDS_TO_TIDY_AN_ABORT if aborted else _SECONDS_TO_TIDY)

    def _supervise(self) -> list[int] | None:
        group, requested_at = self._group, None
        signalled = patient = announced = False
        while len(self._ended) < len(self._comms) and not (self._causes or self._effects):
            caught = group.signals.caught is not None
            if caught and not (group.takes_signals or group.signals.fatal or requested_at):
                group.signals.deliver(None)  # the program's own handler, which may cancel
                group.signals.__enter__()
                caught = self._cancel.is_set()
            signalled |= caught
            patient |= signalled and bool(group.stop_requests)  # there is a snapshot to lose
            if requested_at is None and (signalled or self._cancel.is_set()):
                # Without a solver, nothing would hear of a signal.
                requested_at = running_time()
                hopeless = not (group.takes_signals or self._cancel.is_set())
            if requested_at is not None:
                seconds = self._comms[0].timeout if patient else _SECONDS_FOR_A_CANCEL
                if hopeless or group.is_overdue(requested_at, seconds):
                    if patient:
                        why = "no solver takes signals" if hopeless else f"they did not stop in {seconds:g} s"
                        announce(
                            f"the workers were aborted, since {why}. The stop's snapshot may be missing."
                        )
                    return [comm.rank for comm in self._comms if comm.rank not in self._ended]
                if patient and not announced and running_time() - requested_at > _SECONDS_OF_SILENCE:
                    announced = True
                    announce("waiting for the workers to stop. A second signal gives up their snapshot.")
            if (comm := self._comms[0]).size > len(self._comms):  # another process may fail meanwhile
                try:
                    comm.raise_if_failed()
                except Closed:
                    pass
                except Error as error:
                    self.report(error, comm)
            self._news.wait(_SLICE_SECONDS)
        return None

    def _work(self, given: Comm) -> None:
        """The root keeps `given` to abort with, so that is closed last."""
        try:
            with given, given.copy() as comm, ExitStack() as owned:
                this_thread.group, this_thread.comm = self._group, comm
                try:
                    worker = Worker(comm, self._seed, self._cancel)
                    owned.enter_context(worker._owned)
                    result = self._work_to_do[0](worker)
                    worker.stream.synchronize()
                    self._results[worker.rank] = result
                except BaseException as error:
                    self.report(error, given)
                finally:
                    self._group.barrier.arrive(given.rank, math.inf)
        except BaseException as error:
            self.report(error, given)
        finally:
            self._ended.add(given.rank)
            self._news.set()

    @contextmanager
    def reporting(self, comm: Comm) -> Iterator[None]:
        """So that the other workers hear of an exception before this one has cleaned up."""
        try:
            yield
        except BaseException as error:
            self.report(error, comm)
            raise

    def report(self, error: BaseException, comm: Comm) -> None:
        """End all workers because of an exception, unless that only ends one which has stopped in order."""
        if isinstance(error, Interrupted):
            return
        (self._effects if _is_effect(error, comm) else self._causes).append((error, comm))
        comm.abort(timeout=0, reason=repr(error))
        self._news.set()

    def _blamed(self, error: BaseException, comm: Comm) -> BaseException:
        # A host stream's failure also comes out of the waits of the ranks behind it, but names its device.
        origins = [each for each in self._comms if f"work on a {each.device} stream" in str(error)]
        comm = origins[0] if len(origins) == 1 else comm
        error.add_note(f"Raised by worker {comm.rank} of {comm.size}, on {comm.device}.")
        return error


def _is_effect(error: BaseException, comm: Comm) -> bool:
    """A prefetcher's or a solver's own Timeout is a cause, and the communicator's is not."""
    if isinstance(error, Aborted | NcclError | Late):
        return True
    try:
        comm.raise_if_failed()
    except Error as failure:
        return isinstance(error, Timeout) and (isinstance(failure, Closed) or error.args == failure.args)
    return False
