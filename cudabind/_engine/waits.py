"""The one loop behind every host wait. It works in slices, so that Ctrl-C and failures get through."""

import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from cudabind._backends.protocol import SPIN_SECONDS
from cudabind._engine.clock import running_time
from cudabind.errors import Timeout

SLICE_SECONDS = 0.02


def seconds_allowed(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return timeout


def forever() -> float:
    return math.inf


def countdown(timeout: float | None) -> Callable[[], float]:
    """Return a function that gives the seconds left, for several waits under one deadline."""
    if timeout is None:
        return forever
    deadline = running_time() + seconds_allowed(timeout)
    return lambda: max(0.0, deadline - running_time())


def wait(
    poll: Callable[[float], object],
    timeout: float | None,
    check: Callable[[float], object] | None,
    what: object,
) -> None:
    """`check(seconds_waited)` may raise. It is called after every slice, the last included."""
    allowed = seconds_allowed(timeout)
    start = running_time()
    waited = 0.0
    while not poll(min(SLICE_SECONDS if waited else SPIN_SECONDS, allowed - waited)):
        waited = running_time() - start
        if check:
            check(waited)
        if waited >= allowed:
            raise Timeout(f"{what} was still busy after {waited:.3g} s")
    if check:
        check(0)


def wait_until(
    poll: Callable[[float], object], timeout: float | None = None, *, what: object = "the work"
) -> None:
    """Wait for a condition of your own, in the way that cudabind waits.

    Ctrl-C ends the wait, and time in which the process is suspended does not count: see `running_time`.

    Args:
        poll: Called at least once as `poll(seconds)`, with 20 ms or less. It waits at most that long, and
            returns whether the wait is over, as `threading.Event.wait` does.
        timeout: The most seconds to wait.
        what: What the error names as still busy.

    Raises:
        Timeout: The deadline passed.

    Examples:
        >>> import threading
        >>> ready = threading.Event()
        >>> threading.Timer(0.01, ready.set).start()
        >>> cb.wait_until(ready.wait, timeout=10)
    """
    wait(poll, timeout, None, what)


def ends_in_time(poll: Callable[[float], bool], timeout: float) -> bool:
    """As `wait`, for a caller that goes on either way."""
    try:
        wait(poll, timeout, None, None)
    except Timeout:
        return False
    return True


def awaiting(future: Future[None]) -> Generator[Any, None, None]:
    import asyncio  # which is slow to import, and loaded already by whoever gets here

    return asyncio.wrap_future(future).__await__()
