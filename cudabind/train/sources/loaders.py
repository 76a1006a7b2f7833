"""Python threads that share the loading of one batch."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from cudabind.errors import Closed
from cudabind.train.sources.protocol import at_least

_MOST_BY_DEFAULT = 8


class _Reader(threading.local):
    def __init__(self) -> None:
        self.abandoned: Callable[[], bool] = bool


# The prefetch thread puts here how to tell that nobody wants its batch any more.
this_reader = _Reader()


def raise_if_abandoned() -> None:
    if this_reader.abandoned():
        raise Closed("the batch is no longer wanted")


class _Job:
    def __init__(self, task: Callable[[int], object], count: int) -> None:
        self.task = task
        self.numbers = iter(range(count))
        self.abandoned = this_reader.abandoned
        self.failures: dict[int, BaseException] = {}
        self.at_work: list[threading.Lock] = []

    def work(self) -> None:
        with (mine := threading.Lock()):
            self.at_work.append(mine)
            while not (self.failures or self.abandoned()) and (at := next(self.numbers, None)) is not None:
                try:
                    self.task(at)
                except BaseException as error:
                    self.failures[at] = error
                    if isinstance(error, KeyboardInterrupt) and _is_main_thread():
                        raise


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _help(jobs: "SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job.work()
        del job  # which refers to the source
    jobs.put(None)  # for the next helper


class Loaders:
    """The threads start at first use and end when this is dropped.

    They are daemons, unlike an executor's, which a stuck sample would keep the process waiting for.
    """

    def __init__(self, threads: int | None) -> None:
        usual = min(len(os.sched_getaffinity(0)), _MOST_BY_DEFAULT)
        self._helpers = (usual if threads is None else at_least(1, "threads", threads)) - 1
        self._unstarted = iter(range(self._helpers))
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.close = weakref.finalize(self, self._jobs.put, None)

    def run(self, task: Callable[[int], object], count: int) -> None:
        """Call `task(i)` for every i below `count`, on this thread too. The lowest failure is raised."""
        job = _Job(task, count)
        for _ in range(min(self._helpers, count - 1)):
            if next(self._unstarted, None) is not None:
                threading.Thread(
                    target=_help, args=(self._jobs,), name="cudabind loader", daemon=True
                ).start()
            self._jobs.put(job)
        job.work()
        for lock in job.at_work:  # a helper that comes later finds nothing to do
            with lock:
                pass
        if job.failures:
            raise job.failures[min(job.failures)]
        raise_if_abandoned()
