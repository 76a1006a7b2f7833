"""Where a prefetcher's time goes."""

import itertools
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from cudabind.core import Device, Stream
from cudabind.errors import Error
from cudabind.train.worker_group import this_thread

_ALWAYS_TIMED = 16  # spans at the start, while their pace is not known
_SECONDS_BETWEEN_LAPS = 25e-3  # on average, so that timing takes under a hundredth of the time


@dataclass(frozen=True, kw_only=True)
class PrefetchStats:
    """Totals over the batches that were taken, from `Prefetcher.stats`.

    Times on the device are estimated from a random sample of batches, which are on average 25 ms apart, times
    the number of worker threads. A wait for a batch that has not been loaded yet is always timed.
    """

    batches: int
    """How many have been taken."""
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
    """Times a random sample of a series of spans on the device, `interval` seconds apart, and never waits.

    One thread counts the spans, and starts and stops it once `count` has reached `due`. The clock must not
    pick them: where batches come in bursts, it would always pick the one after the stall. With an interval
    of 0, every span is timed.
    """

    def __init__(self, device: Device, most_pending: int, interval: float = _SECONDS_BETWEEN_LAPS) -> None:
        # Worker threads share the GIL, and so the time that timing may take.
        self._interval = interval * (this_thread.group.size if this_thread.group else 1)
        self._laps = [(device.event(timing=True), device.event(timing=True)) for _ in range(most_pending)]
        self._weights = [0.0] * most_pending  # how many spans each lap stands for
        self._stopped = self._collected = 0
        self._lock, self._random = threading.Lock(), random.Random(0)
        self._weight, self._latest = 1.0, (0, time.perf_counter())
        self._seconds = self._spans = 0.0
        self.running = False
        self.count = self.due = 0

    def start(self, stream: Stream) -> None:
        """A span that a timeout has cut short goes on."""
        if not self.running:
            self._collect()
            if self._stopped - self._collected < len(self._laps):
                stream.record(self._laps[self._stopped % len(self._laps)][0])
                self.running = True

    def stop(self, stream: Stream) -> None:
        if self.running:
            lap = self._stopped % len(self._laps)
            stream.record(self._laps[lap][1])
            self._weights[lap] = self._weight
            self.running, self._stopped = False, self._stopped + 1
        # Follow the pace since the last lap, by a factor of two at most, so that a pause or burst wears off.
        (count, then), now, weight = self._latest, time.perf_counter(), self._weight
        self._latest = self.count, now
        if self.count >= _ALWAYS_TIMED:
            fitting = self._interval * (self.count - count) / max(now - then, 1e-9)
            self._weight = max(min(fitting, 2 * weight), weight / 2, 1)
        self.due = self.count + self._random.randint(1, round(2 * self._weight) - 1)

    def _collect(self) -> None:
        if self._lock.locked():  # perhaps by the very code that a signal handler has interrupted
            return
        with self._lock:
            while self._collected < self._stopped:
                lap = self._collected % len(self._laps)
                start, stop = self._laps[lap]
                with suppress(Error):  # the stream's owner hears of a failure
                    if not stop.done():
                        return
                    self._seconds += stop.seconds_since(start) * self._weights[lap]
                    self._spans += self._weights[lap]
                self._collected += 1

    def mean(self) -> float:
        self._collect()
        return self._seconds / max(self._spans, 1)

    def total(self) -> float:
        return self.mean() * self.count

    def close(self) -> None:
        self._collect()
        for event in itertools.chain(*self._laps):
            event.close()


class Meter:
    """Whoever loads writes `loading` and `link`, and the consumer the rest."""

    def __init__(self, device: Device, depth: int, in_place: bool) -> None:
        self.began = self.latest = self.waited = self.loading = 0.0
        pending = 2 * depth + 1  # as far as the consumer can be ahead of its stream
        self.stalls, self.link = Stopwatch(device, pending), Stopwatch(device, pending)
        # For batches that were not loaded when asked for. A sample would miss a rare, long stall.
        self.late_stalls = Stopwatch(device, pending, interval=0)
        self._in_place = in_place

    def add_untimed(self, asked: float) -> None:
        """A batch that the consumer has loaded and taken since then."""
        self.latest = now = time.perf_counter()
        self.loading += now - asked
        self.waited += now - asked
        self.stalls.count += 1
        self.link.count += 1

    def read(self) -> PrefetchStats:
        batches = self.stalls.count + self.late_stalls.count
        seconds = max(self.latest - self.began, 0)
        stalled = min(self.stalls.total() + self.late_stalls.total(), seconds)
        busy: dict[Literal["loading", "link", "consumer"], float] = {
            "consumer": seconds - stalled,
            "loading": self.loading / max(self.link.count, 1) * batches,
            "link": self.link.mean() * batches,
        }
        return PrefetchStats(
            batches=batches,
            seconds=seconds,
            waited_seconds=self.waited,
            stalled_seconds=stalled,
            load_seconds=busy["loading"],
            link_seconds=busy["link"],
            limit=max(busy, key=busy.__getitem__),
            in_place=self._in_place,
        )

    def close(self) -> None:
        for stopwatch in (self.stalls, self.late_stalls, self.link):
            stopwatch.close()
