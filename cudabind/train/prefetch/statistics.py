"""Where a prefetcher's time goes."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from cudabind.core import Device, Stream
from cudabind.errors import Error

_SECONDS_BETWEEN_LAPS = 5e-3  # so that timing takes under a hundredth of the time


@dataclass(frozen=True, kw_only=True)
class PrefetchStats:
    """Totals over the batches that were taken. Times on the device are estimated from a sample of them."""

    batches: int
    seconds: float
    """From asking for the first batch to getting the latest."""
    waited_seconds: float
    """The consumer's thread in `next`. It also waits there when it is far ahead of its own stream."""
    stalled_seconds: float
    """The consumer's stream, idle for want of a batch."""
    load_seconds: float
    """The source, putting batches into pinned memory."""
    link_seconds: float
    """Batches crossing to the device."""
    limit: Literal["loading", "link", "consumer"]
    """Which of the three was busy longest, and so set the pace."""
    in_place: bool
    """Whether the device gathers rows out of the source's own memory."""


class Stopwatch:
    """Times some of a series of spans on the device, one at a time, and never waits.

    One thread starts and stops it. A span that is timed stands for those that were passed over before it.
    """

    def __init__(self, device: Device) -> None:
        self._start, self._stop = device.event(timing=True), device.event(timing=True)
        self._lock = threading.Lock()
        self.due = 0.0  # by `perf_counter`. Callers look first, since a call would show in a small batch.
        self._counted = self._pending = self._spans = 0
        self._seconds = 0.0

    def start(self, stream: Stream) -> bool:
        """Says whether it did. It may be started again without a stop."""
        if free := self._collect():
            stream.record(self._start)
        return free

    def stop(self, stream: Stream, spans_so_far: int) -> None:
        stream.record(self._stop)
        self._pending, self._counted = spans_so_far - self._counted, spans_so_far
        self.due = time.perf_counter() + _SECONDS_BETWEEN_LAPS

    def _collect(self) -> bool:
        """Says whether the events are free."""
        with self._lock:
            if self._pending:
                with suppress(Error):  # the stream's owner hears of a failure
                    if not (self._start.done() and self._stop.done()):
                        return False
                    self._seconds += self._stop.seconds_since(self._start) * self._pending
                    self._spans += self._pending
                self._pending = 0
            return True

    def mean(self) -> float:
        self._collect()
        return self._seconds / max(self._spans, 1)

    def close(self) -> None:
        self._collect()
        self._start.close()
        self._stop.close()


class Meter:
    """The consumer writes the first four figures, and whoever loads the other two."""

    def __init__(self, device: Device, in_place: bool) -> None:
        self.batches = 0
        self.began = self.latest = self.waited = 0.0
        self.loads, self.loading = 0, 0.0
        self.stalls, self.link = Stopwatch(device), Stopwatch(device)
        self._in_place = in_place

    def read(self) -> PrefetchStats:
        seconds = self.latest - self.began
        stalled = min(self.stalls.mean() * self.batches, seconds)
        busy: dict[Literal["loading", "link", "consumer"], float] = {
            "consumer": seconds - stalled,
            "loading": self.loading / max(self.loads, 1) * self.batches,
            "link": self.link.mean() * self.batches,
        }
        return PrefetchStats(
            batches=self.batches,
            seconds=seconds,
            waited_seconds=self.waited,
            stalled_seconds=stalled,
            load_seconds=busy["loading"],
            link_seconds=busy["link"],
            limit=max(busy, key=busy.__getitem__),
            in_place=self._in_place,
        )

    def close(self) -> None:
        self.stalls.close()
        self.link.close()
