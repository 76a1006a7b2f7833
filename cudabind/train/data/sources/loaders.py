"""Python threads that share the loading of one batch."""

import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from threading import Lock, Thread, current_thread, local, main_thread

from cudabind.errors import Closed
from cudabind.train.checks import at_least


class _Reader(local):
    """What the prefetch thread tells the code that it calls, and passes on to its helpers."""

    def __init__(self) -> None:
        self.abandoned: Callable[[], bool] = bool  # whether nobody wants the batch any more
        self.surroundings: Callable[[], AbstractContextManager[None]] = nullcontext


this_reader = _Reader()


def raise_if_abandoned() -> None:
    if this_reader.abandoned():
        raise Closed("the batch is no longer wanted")


class _Job:
    def __init__(self, task: Callable[[int], object], count: int) -> None:
        self.task = task
        self.numbers = iter(range(count))
        self.abandoned, self.surroundings = this_reader.abandoned, this_reader.surroundings
        self.failures: dict[int, BaseException] = {}
        self.at_work: list[Lock] = []

    def work(self) -> None:
        with (mine := Lock()):
            self.at_work.append(mine)
            while not (self.failures or self.abandoned()) and (at := next(self.numbers, None)) is not None:
                try:
                    self.task(at)
                except BaseException as error:
                    self.failures[at] = error
                    if isinstance(error, KeyboardInterrupt) and current_thread() is main_thread():
                        raise


def _help(jobs: "SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        this_reader.abandoned = job.abandoned
        with job.surroundings():
            job.work()
        this_reader.abandoned = bool
        del job  # which refers to the prefetcher's slots
    jobs.put(None)  # for the next helper


class Tuner:
    """Finds how many threads load fastest: many for work that waits or releases the GIL, and else one.

    Now and then it tries half or twice as many. Ties go to fewer, since threads that fight for the GIL are
    about equally slow until one is alone.
    """

    _MOST, _FIRST = 16, 8
    _RUNS_BETWEEN_TRIALS = 15
    _MARGIN = 1.1

    def __init__(self) -> None:
        self.threads = self._best = self._FIRST
        self._seconds = 0.0
        self._fewer = True
        self._until_trial = 2  # the first run is cold

    def learn(self, seconds: float) -> None:
        """Takes the time that a task took on `threads` threads, and sets those for the next run."""
        if self.threads == self._best:
            self._seconds = seconds
            self._until_trial -= 1
        elif seconds < self._seconds * (self._MARGIN if self._fewer else 1 / self._MARGIN):
            self._best, self._seconds = self.threads, seconds
        else:
            self._turn()
        if self._until_trial <= 0 and self._best == (1 if self._fewer else self._MOST):
            self._turn()
        trial = self._best // 2 if self._fewer else self._best * 2
        self.threads = min(max(trial, 1), self._MOST) if self._until_trial <= 0 else self._best

    def _turn(self) -> None:
        self._fewer, self._until_trial = not self._fewer, self._RUNS_BETWEEN_TRIALS


class Loaders:
    """The threads start at first use and end when this is dropped.

    They are daemons, unlike an executor's, which a stuck sample would keep the process waiting for.
    """

    def __init__(self, threads: int | None) -> None:
        self._threads = None if threads is None else at_least(1, "threads", threads)
        self._tuner = Tuner()
        self._started = 0
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.close = weakref.finalize(self, self._jobs.put, None)

    def run(self, task: Callable[[int], object], count: int) -> None:
        """Call `task(i)` for every i below `count`, on this thread too. The lowest failure is raised."""
        job, began = _Job(task, count), time.perf_counter()
        for helper in range(min(self._threads or self._tuner.threads, count) - 1):
            if helper >= self._started:
                Thread(target=_help, args=(self._jobs,), name="cudabind loader", daemon=True).start()
                self._started += 1
            self._jobs.put(job)
        try:
            job.work()
            for lock in job.at_work:
                with lock:
                    pass
        finally:  # a helper that comes later finds nothing to do, and must not keep the source's files open
            job.task = lambda number: None
        if job.failures:
            try:
                raise job.failures[min(job.failures)]
            finally:  # or a cycle through the tracebacks would keep the slots
                job.failures = dict.fromkeys(job.failures, Closed())
        raise_if_abandoned()
        if count:
            self._tuner.learn((time.perf_counter() - began) / count)
