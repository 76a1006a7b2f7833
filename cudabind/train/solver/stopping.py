"""The ways in which a solver is asked to stop."""

import threading
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from cudabind.core import running_time
from cudabind.train.optim.results import Results
from cudabind.train.signals import Signals, announce
from cudabind.train.worker_group import this_thread

_MOST_SECONDS_QUEUED = 0.25
_STEPS_TO_WARM_UP, _STEPS_TO_FILL_THE_QUEUE = 2, 6
_LONGEST_GUESS = 1.0  # seconds


class Pace:
    """Keeps a worker's queue short in seconds, so that a stop comes soon even if steps are slow."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._gaps = deque([0.0] * 3, 3)
        self._last, self._iteration, self._steps = time.monotonic(), 0, 0
        # It falls slowly, since the steps that fill a longer queue seem to take no time.
        self._cautious = _MOST_SECONDS_QUEUED

    @property
    def seconds(self) -> float:
        """Of a step. One that is slow, as with an evaluation, or quick, as after a wait, does not count.

        At the start a slow one does, within bounds, since those that fill the queue seem to take no time.
        """
        _, middle, longest = sorted(self._gaps.copy())
        if self._steps > _STEPS_TO_FILL_THE_QUEUE:
            return middle
        return max(middle, min(longest, _LONGEST_GUESS))

    def hold_back(self, timeout: float | None) -> None:
        """Before a step and its repeats. It leaves one queued at least, so that the device has work."""
        results = self._results
        steps = max(results.enqueued - self._iteration, 1)
        self._cautious = max(sorted(self._gaps)[1], 0.9**steps * self._cautious)
        if self._cautious * (results.depth - 1) > _MOST_SECONDS_QUEUED:
            results.wait_for(
                results.enqueued - 1 - max(int(_MOST_SECONDS_QUEUED / self._cautious), 1), timeout
            )
        now = time.monotonic()
        if self._steps >= _STEPS_TO_WARM_UP:
            self._gaps.append((now - self._last) / steps)
        self._last, self._iteration, self._steps = now, results.enqueued, self._steps + 1


_SLICE_SECONDS = 0.01


class Stopped(Exception):
    """Ends a wait for a batch."""


class Interrupted(KeyboardInterrupt):
    """Ends a worker whose solver has stopped for a signal. The main thread raises the real thing."""


class StopRequests:
    """A solver that is built on a worker thread also obeys that worker's cancel and its root's signals."""

    def __init__(self, cancel: threading.Event | None, takes_signals: bool, pace: Pace) -> None:
        self.group = group = this_thread.group
        self.asked = False
        self.built_at: int | None = None  # the workers' barrier. Solvers with the same one step together.
        self.signals, self.takes_signals, self.pace = Signals(), takes_signals, pace
        self._heard = group.signals if group is not None and takes_signals else self.signals
        self._cancels = [event for event in (cancel, group.cancel if group else None) if event is not None]

    def open(self) -> None:
        if self.group is not None:
            self.group.stop_requests.add(self)
            self.group.has_had_solvers = True

    @property
    def step_seconds(self) -> float:
        return self.pace.seconds

    @property
    def signalled(self) -> bool:
        return self._heard.caught is not None

    def wait_for_signal(self, seconds: float) -> bool:
        """Whether one has been caught, or is within so long."""
        deadline = running_time() + (seconds if self.takes_signals else 0)
        while not self.signalled and running_time() < deadline:
            time.sleep(_SLICE_SECONDS)
        return self.signalled

    @property
    def any(self) -> bool:
        for event in self._cancels:
            if event.is_set():
                return True
        return self.asked or self._heard.caught is not None

    @property
    def of_any_thread(self) -> bool:
        """A rank that waits for its source makes no control all-reduce, and so hears of no stop."""
        if self.group is None or self.built_at is None:
            return False
        return any(each.any for each in self.group.stop_requests.copy() if each.built_at == self.built_at)

    def listening(self) -> AbstractContextManager[object]:
        return self.signals if self.takes_signals else nullcontext()

    def grant(self) -> None:
        """All ranks have stopped."""
        self.asked = False
        if self.group is not None and self.any:
            self.group.note_progress()

    def end_worker(self) -> None:
        """As a signal would end the main thread, once the stop is complete."""
        if self._heard is not self.signals and self._heard.fatal:
            raise Interrupted

    def close(self, error: BaseException | None) -> None:
        if self.group is not None:
            self.group.stop_requests.discard(self)
        if error is None and self.signals.deferred and self.signals.fatal:
            announce(
                "the solver was closed before all ranks had heard of the signal, so it took no snapshot."
            )
        self.signals.deliver(error)
