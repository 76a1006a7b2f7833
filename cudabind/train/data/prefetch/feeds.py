"""Keeps the slots filled, from one position on.

Each side only advances a count of its own, and each step can be done twice. So Ctrl-C or a timeout, wherever
it lands, loses no batch and no slot.
"""

import atexit
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from cudabind.core import running_time, span, wait_until
from cudabind.errors import Timeout
from cudabind.train.data.prefetch.slots import Slot, Slots
from cudabind.train.data.sources.loaders import this_reader
from cudabind.train.wakeup import WakeupEvent
from cudabind.train.worker_group import yield_core

_EXIT_SECONDS = 1.0
NOTHING: Iterator[Any] = iter(())


class Feed:
    """Fills slots on the consumer's thread, for batches that are loaded sooner than another thread wakes."""

    def __init__(self, slots: Slots, start: int) -> None:
        self.slots, self.start = slots, start
        self.filled = self.taken = self.returned = 0
        self.ended = self.failed = self.stopped = False
        self._was_held_up = False  # by its stream, since the latest fill
        self.last = False  # no feed will follow it
        self.failure: BaseException | None = None  # of the batch after those that are filled
        self.ring, self.depth = slots.ring, len(slots.ring)
        # From `take_untouched`. It refers to batches, which would seem to be held by the consumer.
        self.untouched: Iterator[tuple[Any, Any, Slot]] = NOTHING

    def begin(self) -> None:
        """Start loading ahead, where that needs no call to `wait`."""

    def release(self) -> None:
        """The `consumed` events of the slots that were returned have been recorded."""

    def _fail(self, error: BaseException) -> None:
        self.failure = None if self.stopped else error
        self.failed = self.ended = True  # in this order, or it would seem to have ended cleanly

    def wait(self, timeout: float | None, check: Callable[[], object] | None) -> None:
        """Until the next batch is filled, or the feed has ended or stopped. `check` may raise meanwhile."""
        while self.filled < self.returned + self.depth and not (self.ended or self.stopped):
            slot = self.ring[self.filled % self.depth]
            # The last copy out of the pinned side may still be waiting its turn.
            if not slot.arrived.done():
                if self.filled > self.taken:
                    return
                self._was_held_up = True
                slot.stream.synchronize(timeout)
            # Only then, so that the consumer stays as far ahead of its stream as it can.
            time_to_spare, self._was_held_up = self._was_held_up, False
            try:
                self.ended = not self.slots.fill(slot, self.start + self.filled, time_to_spare)
                self.filled += not self.ended
            except Exception as error:
                self._fail(error)

    def wait_for_stream(self, timeout: float, check: Callable[[], object] | None) -> float:
        """Until the consumer's earlier work no longer holds up the next batch. Returns the seconds."""
        slot, began = self.ring[self.taken % self.depth], running_time()
        event = slot.arrived if self.slots.quick else slot.ready  # a thread waits for the transform too

        def is_free(seconds: float) -> bool:
            if check is not None:
                check()
            with suppress(Timeout):  # a collective's comes again from `done`
                event.synchronize(seconds)
            return self._has_news() or event.done()

        if not (self._has_news() or event.done()):
            self._was_held_up = True
            wait_until(is_free, timeout, what=slot.consumer)
        return running_time() - began

    def _has_news(self) -> bool:
        return self.filled != self.taken or self.ended or self.stopped

    def take_untouched(self) -> Iterator[tuple[Any, Any, Slot]]:
        """As `Prefetcher._take`, for full batches of arrays, while each comes back untouched.

        This is what taking comes to while the stream keeps up, and so the host sets the pace. It ends before
        any batch that needs more, such as a wait or timing.
        """
        slots, depth, first = self.slots, self.depth, self.taken
        arrays, meter, queue = slots.arrays, slots.meter, slots.queue
        if not (arrays and slots.quick and self.filled + 1 == first + depth == self.returned + 1 + depth):
            return
        cycle = []
        for number in range(first, first + depth):
            slot, last = self.ring[number % depth], self.ring[(number - 1) % depth]
            untouched, refill = slot.untouched_and_full(), slots.refill(last, slot)
            if not (untouched and refill and last.load and untouched.filled is slot.filled):
                return
            cycle.append((last, last.load, refill, slot, (untouched.batch, untouched.note, slot)))
        most = min(meter.stalls.due - meter.stalls.count, meter.link.due - meter.link.count - 1)
        batches = enumerate(arrays.full_batches(self.start + self.filled, most), first)
        for (number, rows), (last, load, refill, slot, taken) in zip(batches, itertools.cycle(cycle)):
            if self.taken != number or last.lent is not None or self.stopped or arrays.source._closed:
                return
            if span("prefetch wait"):  # a trace shows each batch
                return
            if not last.arrived.done():
                yield_core()  # to the worker threads that share it, if any has work
                if not last.arrived.done():
                    return
            asked = time.perf_counter()
            load(rows)
            queue.extend(refill)
            self.returned, self.filled = number, number + depth
            meter.add_untimed(asked)
            slot.lent, self.taken = slot.layout.lender, number + 1
            yield taken

    def stop(self) -> None:
        """Never waits."""
        self.stopped, self.failure = True, None  # whose traceback refers to the slots
        self.untouched = NOTHING

    def join(self, seconds: float) -> None:
        """Wait for the source to be left alone, after `stop`."""


class ThreadFeed(Feed):
    """The thread does not refer to the Prefetcher, so that dropping that one stops it."""

    def __init__(self, slots: Slots, start: int, previous: Feed | None) -> None:
        super().__init__(slots, start)
        self._room, self._news = WakeupEvent(), WakeupEvent()
        self._previous, self._released = previous, 0
        self._asked = -1  # the latest value of `taken` at which the consumer has waited
        self.thread: threading.Thread | None = None

    def _run(self) -> None:
        device = self.ring[0].stream.device
        this_reader.abandoned, this_reader.surroundings = lambda: self.stopped, device.current
        try:
            # An earlier thread may still be writing to a slot. A source may call CUDA, to pin a batch.
            with self.slots.filling, device.current():
                self._keep_filled()
        except BaseException as error:
            self._fail(error)
        finally:
            self._news.set()
            while self.failed and not self.stopped:
                self._room.wait(None)
            if self.last:  # here, since `close` must not wait for it
                self.slots.let_go_of_source()
            _running.discard(self)

    def _keep_filled(self) -> None:
        while not (self.ended or self.stopped):
            if self.filled < self._released + self.depth and not self._is_early():
                (slot := self.ring[self.filled % self.depth]).stream.synchronize()
                if not self.stopped:
                    with span("prefetch load"):
                        self.ended = not self.slots.fill(slot, self.start + self.filled, False)
                    self.filled += not self.ended
                self._news.set()
            else:
                self._room.wait(None)

    def _is_early(self) -> bool:
        return self._asked < self.filled and self.slots.begins_epoch(self.start + self.filled)

    def begin(self) -> None:
        self._stop_previous()
        # Anew, so as to run before the handlers of whatever library the source has imported by now.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        _running.add(self)
        thread = threading.Thread(target=self._run, name="cudabind prefetch", daemon=True)
        thread.start()
        self.thread = thread

    def _stop_previous(self) -> None:
        if (previous := self._previous) is not None:
            previous.stop()
            self._previous = None

    def release(self) -> None:
        if self._released < self.returned:
            self._released = self.returned
            self._room.set()

    def wait(self, timeout: float | None, check: Callable[[], object] | None) -> None:
        if self.thread is None and not self.stopped:
            self.begin()  # Ctrl-C cut it short. A second thread would find nothing left to do.
        self._asked = self.taken
        if not self._has_news():
            wait_until(partial(self._poll, check), timeout, what="the source")

    def _poll(self, check: Callable[[], object] | None, seconds: float) -> bool:
        self._room.set()  # for an epoch's first batch, or should Ctrl-C have cut `release` short
        if check is not None:
            check()
        self._news.wait(seconds)
        return self._has_news()

    def stop(self) -> None:
        self._stop_previous()
        super().stop()
        self._room.set()
        self._news.set()

    def join(self, seconds: float) -> None:
        if self.thread is not None and self.thread is not threading.current_thread():
            self.thread.join(seconds)


_running: set[ThreadFeed] = set()


def _stop_all() -> None:
    """Libraries such as HDF5 and torch crash if the process ends under a thread that is inside them."""
    feeds, deadline = _running.copy(), time.monotonic() + _EXIT_SECONDS
    for feed in feeds:
        feed.stop()
    for feed in feeds:
        feed.join(max(deadline - time.monotonic(), 0))
