"""Shows the bytes that pass to a function of the caller's, on several threads, as a checksum needs."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.threads import threads_for
from cudabind._engine import Closeable, waits

Inspect = Callable[[str, int, NDArray[np.uint8]], object]

_TASK_BYTES = 4 << 20


class Inspector(Closeable):
    """An array must stay as it is for as long as something refers to it."""

    def __init__(self, inspect: Inspect | None, left: Callable[[], float], most_threads: int) -> None:
        self.wanted, self._inspect, self._left = inspect is not None, inspect, left
        self._threads = threads_for(most_threads, 1)
        self._pool = ThreadPoolExecutor(self._threads, "cudabind inspection")
        self._tasks: deque[Future[None]] = deque()
        self._pieces: list[tuple[str, int, NDArray[np.uint8]]] = []
        self._nbytes = 0

    def add(self, name: str, offset: int, data: NDArray[np.uint8]) -> None:
        for start in range(0, len(data) if self.wanted else 0, _TASK_BYTES):
            piece = data[start : start + _TASK_BYTES]
            piece.flags.writeable = False
            self._pieces.append((name, offset + start, piece))
            self._nbytes += len(piece)
            if self._nbytes >= _TASK_BYTES:
                self._start()
                self._wait(2 * self._threads)

    def _start(self) -> None:
        pieces, self._pieces, self._nbytes = self._pieces, [], 0
        try:
            self._tasks.append(self._pool.submit(self._show, pieces))
        except RuntimeError:  # at exit, when no thread can be started
            self._show(pieces)

    def _show(self, pieces: list[tuple[str, int, NDArray[np.uint8]]]) -> None:
        while pieces and self._inspect is not None:
            self._inspect(*pieces.pop())

    def _wait(self, most: int) -> None:
        while len(self._tasks) > most:
            wait_for(self._tasks[0], self._left(), "the inspection of tensors")
            self._tasks.popleft()

    def finish(self) -> None:
        """Wait until all has been seen, and raise what the function has."""
        if self._pieces:
            self._start()
        self._wait(0)

    def close(self) -> None:
        self._pieces = []
        self._pool.shutdown(cancel_futures=True)


def wait_for(future: Future[None], timeout: float | None, what: str) -> None:
    def poll(seconds: float) -> bool:
        with suppress(TimeoutError):
            future.exception(max(seconds, 0))
        return future.done()

    waits.wait_until(poll, timeout, what=what)
    future.result()
