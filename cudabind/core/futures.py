"""The one thread that completes events' futures. It polls, so no Python runs in a driver callback."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from cudabind._backends.protocol import refuse_forked
from cudabind._engine import check_work
from cudabind._engine.clock import running_time
from cudabind.errors import Error

if TYPE_CHECKING:
    from cudabind._engine import Work

THREAD_NAME = "cudabind completion"
# The oldest event is waited for without the GIL, and the others are looked at this often.
_ROUND_SECONDS = 0.001
_EXIT_SECONDS = 1.0


class _Future(Future[None]):
    """Raises where no thread could ever complete it: in a forked child, and in another one's callback."""

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def result(self, timeout: float | None = None) -> None:
        self._refuse_endless_wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait(timeout)
        return super().exception(timeout)

    def _refuse_endless_wait(self, timeout: float | None) -> None:
        if self._process != os.getpid():
            refuse_forked()
        if timeout is None and _completer.is_this_thread() and not self.done():
            raise Error(
                "a future's callback cannot wait for another event's future, since both need the "
                "completion thread: use add_done_callback"
            )


def _exiting(seconds: float) -> bool:
    raise Error("the program is exiting, so the completion thread has stopped: use event.synchronize()")


class _Pending(NamedTuple):
    future: Future[None]
    poll: Callable[[float], bool]
    work: Work
    since: float

    def settle(self, seconds: float = 0.0) -> bool:
        """Complete the future if that can be done within `seconds`. Return whether it is finished with."""
        future, failure = self.future, None
        if not future.cancelled():
            try:
                done = self.poll(seconds)
                check_work(self.work, 0 if done else running_time() - self.since)
                if not done:
                    return False
            except Exception as error:
                failure = error
        if future.set_running_or_notify_cancel():
            if failure is None:
                future.set_result(None)
            else:
                future.set_exception(failure)
        return True


class _Completer:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._arrivals: SimpleQueue[_Pending | None] = SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._ident: int | None = None
        self._stopped = False

    def is_this_thread(self) -> bool:
        return self._ident == threading.get_ident()

    def add(self, pending: _Pending) -> None:
        with self._starting:
            if not self._stopped:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
                    thread.start()
                    self._thread = thread
                return self._arrivals.put(pending)
        pending._replace(poll=_exiting).settle()

    def stop(self) -> None:
        """The driver may crash if the process ends while a thread is inside it."""
        with self._starting:
            self._stopped = True
            self._arrivals.put(None)
        if self._thread is not None:
            self._thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        self._ident = threading.get_ident()
        waiting: list[_Pending] = []
        while self._admit(waiting):
            start = time.monotonic()
            waiting[:] = [each for each in waiting if not _settled(each, 0)]
            # With very many futures, looking at them all must not take up the GIL.
            if waiting and _settled(
                waiting[0], min(max(_ROUND_SECONDS, 4 * (time.monotonic() - start)), 0.05)
            ):
                del waiting[0]
        for each in waiting:  # a later exit handler may be waiting for it
            _settled(each._replace(poll=_exiting), 0)

    def _admit(self, waiting: list[_Pending]) -> bool:
        """Sleeps while there is nothing to wait for. Returns False at exit."""
        while not waiting or not self._arrivals.empty():
            if (arrival := self._arrivals.get()) is None:
                return False
            waiting.append(arrival)
        return True


def _settled(pending: _Pending, seconds: float) -> bool:
    with suppress(BaseException):  # one user's callback must not end everybody's futures
        return pending.settle(seconds)
    return True


_completer = _Completer()
atexit.register(_completer.stop)
os.register_at_fork(after_in_child=_completer.forget)


def future_of(poll: Callable[[float], bool], work: Work) -> Future[None]:
    pending = _Pending(_Future(), poll, work, running_time())
    if not pending.settle():
        _completer.add(pending)
    return pending.future
