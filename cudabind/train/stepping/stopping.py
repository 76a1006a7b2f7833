"""Wishes that take effect between steps: signals, and the ranks' agreement on when."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from cudabind.comm import Comm
from cudabind.core import Stream

_STEPS_BETWEEN_VOTES = 8
_ECHO_SECONDS = 1.0  # in which a launcher forwards the SIGTERM that its whole group has had


class Stopped(Exception):
    """Ends a wait for a batch."""


class Signals:
    """Holds the first SIGINT or SIGTERM back until the block ends. A second one acts at once."""

    def __init__(self) -> None:
        self.caught: int | None = None
        self.deferred = False  # it is to outlast this block, and so are the handlers
        self._caught_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.deferred = False
        if not self._previous and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler written in C, which could not be put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._take(number)
        return self

    def _take(self, number: int) -> None:
        self._previous[number] = signal.getsignal(number)
        signal.signal(number, self._catch)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self.caught is None:
            self.caught, self._caught_at = number, time.monotonic()
            # It may have gone to a DataLoader's workers too, at whose death torch raises from a handler.
            if number == signal.SIGTERM and callable(signal.getsignal(signal.SIGCHLD)):
                self._take(signal.SIGCHLD)
        elif number == signal.SIGINT or (
            number == signal.SIGTERM and time.monotonic() - self._caught_at > _ECHO_SECONDS
        ):
            self._put_back()
            signal.raise_signal(number)

    def _put_back(self) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._catch:  # or a callback has set its own
                signal.signal(number, previous)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None or self.caught is None or not self.deferred:
            self.deliver(error)

    def deliver(self, error: BaseException | None) -> None:
        self._put_back()
        number, self.caught = self.caught, None
        if number is None:
            return
        if error is not None:  # which an exit would hide
            error.add_note(f"Raised while stopping for {signal.Signals(number).name}.")
        elif signal.getsignal(number) == signal.SIG_DFL:
            raise SystemExit(128 + number)  # so that `with` blocks end, and output is flushed
        else:
            signal.raise_signal(number)


class Ballot:
    """Tells all ranks, at the same iteration, that one of them has a wish. Each must ask in every step.

    They vote every few steps, and count the votes at the next, so that nobody waits.
    """

    def __init__(self, comm: Comm | None, stream: Stream, timeout: float | None) -> None:
        self.shared = comm is not None and comm.size > 1
        self._comm, self._stream, self._timeout = comm, stream, timeout
        self._voted_at: int | None = None
        if self.shared:
            device = stream.device
            self._votes, self._count = device.empty(1, "int32"), device.pinned(1, "int32")
            self._counted = device.event()

    def carried(self, iteration: int, wish: bool) -> bool:
        if not self.shared:
            return wish
        if self._voted_at is None:  # at the start, or after a wish was carried
            self._vote(wish)
            self._voted_at = iteration - _STEPS_BETWEEN_VOTES
        if 0 <= iteration - self._voted_at < _STEPS_BETWEEN_VOTES:
            return False
        self._counted.synchronize(self._timeout)
        if self._count.numpy()[0]:
            self._voted_at = None
            return True
        self._vote(wish)
        self._voted_at = iteration
        return False

    def _vote(self, wish: bool) -> None:
        assert self._comm is not None
        self._stream.fill(self._votes, wish)
        self._comm.all_reduce(self._votes, "max", stream=self._stream)
        self._stream.copy(self._count, self._votes)
        self._stream.record(self._counted)
