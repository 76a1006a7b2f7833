"""Holds Ctrl-C and SIGTERM back until a step is over."""

import _signal
import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

# `signal`'s own two try to turn each handler into an enum, which would double a short call of `step`.
_get_handler, _set_handler = _signal.getsignal, _signal.signal

_HELD_BACK = int(signal.SIGINT), int(signal.SIGTERM)
_LEFT_ALONE = None, int(signal.SIG_IGN)  # None is a handler written in C, which could not be put back
_ECHO_SECONDS = 1.0  # in which a launcher forwards the SIGTERM that its whole group has had


def announce(message: str) -> None:
    """Unbuffered: a handler may have interrupted a write to sys.stderr, or be about to end the process."""
    with suppress(OSError):
        os.write(2, f"cudabind: {message}\n".encode())


def _ends_the_program(handler: object) -> bool:
    return handler in (signal.SIG_DFL, signal.default_int_handler)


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
            for number in _HELD_BACK:
                if (previous := _get_handler(number)) not in _LEFT_ALONE:
                    self._previous[number] = previous
                    _set_handler(number, self._catch)
        return self

    @property
    def fatal(self) -> bool:
        """Whether one was caught that is going to end the program, which has no handler of its own for it."""
        return _ends_the_program(self._previous.get(self.caught or 0))

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self.caught is None:
            self.caught, self._caught_at = number, time.monotonic()
            # It may have gone to a DataLoader's workers too, at whose death torch raises from a handler.
            if number == signal.SIGTERM and callable(_get_handler(signal.SIGCHLD)):
                self._previous[signal.SIGCHLD] = _get_handler(signal.SIGCHLD)
                _set_handler(signal.SIGCHLD, self._catch)
        elif number == signal.SIGINT or (
            number == signal.SIGTERM and time.monotonic() - self._caught_at > _ECHO_SECONDS
        ):
            if _ends_the_program(self._previous.get(number)):
                name = signal.Signals(number).name
                announce(f"a second signal, {name}, cut the stop short. Its snapshot may be missing.")
            self._put_back()
            signal.raise_signal(number)

    def _put_back(self) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            if _get_handler(number) == self._catch:  # or a callback has set its own
                _set_handler(number, previous)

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
        elif _get_handler(number) == signal.SIG_DFL:
            raise SystemExit(128 + number)  # so that `with` blocks end, and output is flushed
        else:
            signal.raise_signal(number)


def _let_go_in_child() -> None:
    """No step ends in a forked process, which would hold a signal back for good, and outlive `terminate`."""
    for number in _HELD_BACK:
        while isinstance(holder := getattr(_get_handler(number), "__self__", None), Signals):
            if number not in holder._previous:  # the program has put a stale handler back
                break
            holder._put_back()


os.register_at_fork(after_in_child=_let_go_in_child)
