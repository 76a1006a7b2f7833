"""The one loop behind every host wait. It works in slices, so that Ctrl-C and failures get through."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from cudabind.errors import Timeout

SLICE_SECONDS = 0.02


class Watcher(Protocol):
    """Lets a higher layer fail the waits that stand behind its work."""

    @property
    def failed(self) -> bool: ...

    def check(self, operation: str, waited: float) -> None:
        """Raise if `operation` has failed, or if `waited` seconds is too long for it."""


# Each watcher, with its latest operation. Replaced rather than changed, so that it can be shared.
Watchers = Mapping[Watcher, str]


def seconds_allowed(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return timeout


def countdown(timeout: float | None) -> Callable[[], float]:
    """Return a function that gives the seconds left, for several waits under one deadline."""
    deadline = time.monotonic() + seconds_allowed(timeout)
    return lambda: max(0.0, deadline - time.monotonic())


def check(watchers: Watchers, waited: float = 0.0) -> None:
    for watcher, operation in watchers.items():
        watcher.check(operation, waited)


def wait(poll: Callable[[float], bool], timeout: float | None, watchers: Watchers, what: object) -> None:
    allowed = seconds_allowed(timeout)
    start = time.monotonic()
    waited = 0.0
    while not poll(min(SLICE_SECONDS, allowed - waited)):
        waited = time.monotonic() - start
        check(watchers, waited)
        if waited >= allowed:
            raise Timeout(f"{what} was still busy after {waited:.3g} s")
    # An abort drains the stream too, and leaves garbage where the results should be.
    check(watchers)
