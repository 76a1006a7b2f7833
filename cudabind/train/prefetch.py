"""The prefetch thread."""

import itertools
import math
import operator
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

import numpy as np

from cudabind.core import Buffer, Device, Stream
from cudabind.errors import CaptureError, Closed, Timeout
from cudabind.train.sources import Field, Source

_ALIGNMENT = 256
_STOP_SECONDS = 1.0  # after which a thread that is stuck in its source is abandoned
_SLICE_SECONDS = 0.05


class _Slot:
    """One batch's pinned and device memory. The fields lie end to end, so that one copy moves them."""

    def __init__(self, device: Device, fields: Sequence[Field]) -> None:
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields]
        starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]

        def split(whole: Buffer) -> tuple[Buffer, ...]:
            parts = zip(starts, sizes, fields, strict=False)
            return tuple(whole[start : start + size].view(*field) for start, size, field in parts)

        self.pinned = device.pinned(starts[-1], np.uint8)
        self.on_device = device.empty(starts[-1], np.uint8)
        self.arrays = tuple(field.numpy() for field in split(self.pinned))
        self.buffers = split(self.on_device)
        self.copied = device.event()
        self.consumed = device.event()


# A slot and its rows; or the source's exception; or None at the end.
_Delivery = tuple[_Slot, int] | BaseException | None


class _Producer:
    """The thread's side. It does not refer to the Prefetcher, so that dropping that one stops it."""

    def __init__(self, source: Source, device: Device, depth: int) -> None:
        self.source = source
        self.slots = [_Slot(device, source.fields) for _ in range(depth)]
        self.stream = device.stream()
        self.free: SimpleQueue[_Slot | None] = SimpleQueue()
        self.full: SimpleQueue[_Delivery] = SimpleQueue()
        for slot in self.slots:
            self.free.put(slot)

    def run(self) -> None:
        seen_copied = None
        try:
            for index, slot in enumerate(iter(self.free.get, None)):
                if slot is not seen_copied:
                    # The last copy out of the pinned side may still be waiting its turn.
                    slot.copied.synchronize()
                if (rows := self._fill(slot, index)) is None:
                    break
                # Asking after the delivery would hand the GIL to the consumer while this thread has
                # work to do. This way the consumer's step overlaps the next read.
                following = self.slots[(index + 1) % len(self.slots)]
                seen_copied = following if following.copied.done() else None
                self.full.put((slot, rows))
            self.full.put(None)
        except BaseException as error:
            self.full.put(error)
        finally:
            self.stream.close()

    def _fill(self, slot: _Slot, index: int) -> int | None:
        rows = self.source.read(index, slot.arrays)
        if rows is not None:
            if not 0 <= operator.index(rows) <= len(slot.arrays[0]):
                raise ValueError(f"the source reported {rows} rows for a batch of {len(slot.arrays[0])}")
            self.stream.wait(slot.consumed)
            self.stream.copy(slot.on_device, slot.pinned)
            self.stream.record(slot.copied)
        return rows


class Prefetcher:
    """Reads batches on a thread of its own, and uploads them on a stream of its own, ahead of `stream`.

    Iterating yields tuples of device buffers. Each is ready in `stream`'s order, and is valid for work
    enqueued there before the next one is taken. All `depth` slots are allocated here.

    Taking a batch waits until the thread has one, at most `timeout` seconds. An exception from the
    source is raised in its batch's place, and ends the iteration.
    """

    def __init__(
        self, source: Source, stream: Stream, depth: int = 3, *, timeout: float | None = None
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(
                f"a source has `fields` and `read`, as ArraySource does; {type(source).__name__} has not"
            )
        if len({shape[:1] for shape, _ in source.fields}) != 1 or not source.fields[0][0]:
            raise ValueError(f"a source's fields must all have the same number of rows: {source.fields}")
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
        if operator.index(depth) < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        self.stream = stream
        self._timeout = math.inf if timeout is None else timeout
        self._producer: _Producer | None = _Producer(source, stream.device, depth)
        self._current: _Slot | None = None
        self._ended = False
        self._thread = threading.Thread(target=self._producer.run, name="cudabind prefetch", daemon=True)
        self._stop = weakref.finalize(self, self._producer.free.put, None)
        self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Buffer, ...]:
        producer = self._open()
        if self.stream.capturing:
            raise CaptureError(
                "a batch cannot be taken during a capture: take it first, then capture its use"
            )
        if self._ended:
            raise StopIteration
        if (previous := self._current) is not None:
            self.stream.record(previous.consumed)
            self._current = None
            producer.free.put(previous)
        delivery = self._take(producer)
        if not isinstance(delivery, tuple):
            self._ended = True
            if isinstance(delivery, StopIteration):  # which would pass for a clean end
                raise RuntimeError("the source raised StopIteration") from delivery
            raise StopIteration if delivery is None else delivery
        slot, rows = delivery
        self._current = slot
        self.stream.wait(slot.copied)
        return tuple(buffer[:rows] for buffer in slot.buffers)

    def _open(self) -> _Producer:
        if (producer := self._producer) is None:
            raise Closed("the Prefetcher is closed")
        return producer

    def _take(self, producer: _Producer) -> _Delivery:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                delivery = producer.full.get(timeout=min(_SLICE_SECONDS, max(deadline - time.monotonic(), 0)))
            except Empty:
                self._open()
                if time.monotonic() >= deadline:
                    raise Timeout(
                        f"no batch came in {self._timeout:g} s: the source or the stream is stalled"
                    ) from None
            else:
                self._open()
                return delivery

    def close(self) -> None:
        """Stop the thread, waiting for it at most a second. Pending work keeps its batches."""
        producer, self._producer, self._current = self._producer, None, None
        if producer is None:
            return
        self._stop()
        for slot in producer.slots:
            slot.copied.close()  # ends the thread's wait, should the stream be stalled
        self._thread.join(_STOP_SECONDS)
        while not producer.full.empty():  # an exception in there refers back to the slots
            with suppress(Empty):
                producer.full.get_nowait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
