"""Keeps a worker's queue short in seconds, so that a stop comes soon even if steps are slow."""

import time
from collections import deque

from cudabind.train.stepping.results import Results

_MOST_SECONDS_QUEUED = 0.25
_STEPS_TO_WARM_UP, _STEPS_TO_FILL_THE_QUEUE = 2, 6
_LONGEST_GUESS = 1.0  # seconds


class Pace:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._gaps = deque([0.0] * 3, 3)
        self._last, self._steps = time.monotonic(), 0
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
        """Before each step. It leaves one queued at least, so that the device has work."""
        results = self._results
        self._cautious = max(sorted(self._gaps)[1], 0.9 * self._cautious)
        if self._cautious * (results.depth - 1) > _MOST_SECONDS_QUEUED:
            results.wait_for(
                results.enqueued - 1 - max(int(_MOST_SECONDS_QUEUED / self._cautious), 1), timeout
            )
        now = time.monotonic()
        if self._steps >= _STEPS_TO_WARM_UP:
            self._gaps.append(now - self._last)
        self._last, self._steps = now, self._steps + 1
