"""A prefetcher's slots, and the work that fills them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from cudabind.core import Event, PreparedSequence, Stream
from cudabind.train.data.prefetch import in_place
from cudabind.train.data.prefetch.lending import Wrap
from cudabind.train.data.prefetch.slot import Slot, bytes_for
from cudabind.train.data.prefetch.statistics import Meter, Stopwatch
from cudabind.train.data.prefetch.transforming import FittedTransform
from cudabind.train.data.sources import Field, Source
from cudabind.train.data.sources.filling import fields_of, fill_of
from cudabind.train.data.sources.protocol import internals_of

_MOST_QUICK_BYTES = 64 << 10  # gathering this much takes about as long as waking a thread
_MOST_DETOUR_BYTES = 1 << 20  # gathering this much takes about as long as the shortest steps
_LEAST_ORDERED_BYTES = 1 << 20  # a shorter upload is over before the next could get in its way
_SHARE_OF_ROOM = 0.75  # of what the pinned cap leaves, since blocks are rounded up by as much as a quarter


class Slots:
    """One thread at a time loads and uploads.

    A loop still holds its batch when it asks for the next. So there is a spare slot, which takes the place of
    that batch's in the ring.

    The consumer's thread puts a batch's operations in `queue`, so that they are enqueued in one call.
    """

    def __init__(
        self,
        source: Source,
        consumer: Stream,
        depth: int,
        transforms: dict[int, FittedTransform],
        wanted_in_place: bool | None,
        wrap: Wrap | None,
    ) -> None:
        arrays = in_place.reader_for(source, consumer.device, depth, wanted_in_place)
        try:
            self._source: Source | None = source
            self._fill, self._device, self._consumer = fill_of(source), consumer.device, consumer
            self.queue = PreparedSequence()
            self.begins_epoch: Callable[[int], bool] = internals_of(source)._begins_epoch
            self.arrays = arrays
            self._most_rows = source.fields[0][0][0] if arrays else 0
            fields = fields_of(arrays or source)
            sizes: dict[object, int] = {}
            self._all = [Slot(consumer, fields, arrays, transforms, wrap, sizes) for _ in range(depth + 1)]
            *self.ring, self._spare = self._all
            self._capacity = bytes_for(fields)
            for transform in transforms.values():
                transform.load(self.ring[0].stream)
                for slot in self._all[1:]:
                    slot.stream.wait(self.ring[0].stream)
            batch_bytes = sum(field.nbytes for field in self.ring[0].layout.raw)
            self._ordered = batch_bytes >= _LEAST_ORDERED_BYTES
            self._latest: Event | None = None
            self.filling = threading.Lock()  # held by a prefetch thread for as long as it runs
            self.meter = Meter(consumer.device, depth, bool(arrays and arrays.placed))
            self.quick = (
                arrays is not None and not arrays.mapped and self.ring[0].pinned.nbytes <= _MOST_QUICK_BYTES
            )
            small = batch_bytes <= _MOST_DETOUR_BYTES
            if arrays and arrays.placed and self.quick and small and wanted_in_place is None and depth > 2:
                for slot in self._all:
                    slot.detour = arrays.detour(consumer.device, slot.pinned, slot.layout.raw)
        except BaseException:  # there will be no prefetcher to close
            if arrays is not None:
                arrays.close()
            raise

    def prepare(
        self, slot: Slot, key: str, call: Callable[[Event], object], event: Event
    ) -> PreparedSequence:
        """Make a call on the consumer's stream now, and keep it for the next time. Returns what is left."""
        self._flush()
        slot.sequences[key] = PreparedSequence(call, event)
        return PreparedSequence()

    def _flush(self) -> None:
        self.queue.enqueue()
        self.queue.clear()

    def take_back(self, returned: int, taken: int) -> int:
        """Let these batches' slots be refilled behind the consumer's work so far, or the spare instead."""
        ring = self.ring
        for number in range(returned, taken):
            if ring[place := number % len(ring)].is_held():
                if self._spare.is_held():
                    self._spare.renew()
                ring[place], self._spare = self._spare, ring[place]
            # Only now, since work on a batch may be enqueued for as long as it is held.
            slot, record = ring[place], self._consumer.record
            self.queue.extend(slot.sequences.get("give") or self.prepare(slot, "give", record, slot.consumed))
        return taken

    def _room(self, slot: Slot, fields: tuple[Field, ...]) -> Sequence[NDArray[Any]]:
        """All slots follow the largest batch, so that they have soon done growing."""
        if (needed := bytes_for(fields)) > self._capacity:
            memory = self._device.memory()
            own = sum(each.pinned.nbytes for each in self._all)
            free = self._device.pinned_limit - memory.locked_bytes + memory.cached_pinned_bytes + own
            capacity = max(needed, min(2 * self._capacity, int(free * _SHARE_OF_ROOM) // len(self._all)))
            slot.grow(capacity)
            self._capacity = capacity  # only now, so that a batch which does not fit spoils no other
            self._ordered = capacity >= _LEAST_ORDERED_BYTES
        elif slot.pinned.nbytes < self._capacity:
            slot.grow(self._capacity)
        return slot.room(fields)

    def fill(self, slot: Slot, index: int, time_to_spare: bool) -> bool:
        """Load and upload, and say whether there is such a batch. The slot's last upload must be over."""
        meter, began = self.meter, perf_counter()
        filled = self._fill(index, partial(self._room, slot)) if slot.read is None else slot.read(index)
        if filled is None:
            return False
        slot.filled, layout = filled, slot.layout
        rows = self._most_rows if filled.rows is None else filled.rows
        if detour := slot.detour if time_to_spare else None:
            detour.gather(rows)
        meter.loading += perf_counter() - began
        meter.link.count += 1
        key, timed = (rows, detour is None, self._latest), meter.link.count >= meter.link.due
        upload = None if timed else layout.uploads.get(key)
        if upload is not None and self.quick and slot.ready is slot.arrived:
            self.queue.extend(upload)
        else:
            if self.quick:
                self._flush()
            if upload is not None:
                upload.enqueue()
            elif timed:
                self._upload(slot, rows, detour, meter.link)
            else:
                layout.uploads[key] = PreparedSequence(self._upload, slot, rows, detour, None)
        if self._ordered:  # or uploads would share the link, and the next batch be late
            self._latest = slot.arrived
        if slot.ready is not slot.arrived:
            for number, transform in layout.transforms.items():
                raw = layout.raw[number]
                count = len(raw) if filled.rows is None else filled.rows
                transform.launch(slot.stream, layout.buffers[number], raw, index, count)
            slot.stream.record(slot.ready)
        return True

    def _upload(
        self, slot: Slot, rows: int, detour: in_place.Detour | None, stopwatch: Stopwatch | None
    ) -> None:
        stream, layout = slot.stream, slot.layout
        stream.wait(slot.consumed)
        if self._latest is not None:
            stream.wait(self._latest)
        if stopwatch is not None:
            stopwatch.start(stream)
        for target, pinned in layout.copies + detour.copies if detour else layout.copies:
            stream.copy(target, pinned)
        if slot.reader is not None and slot.reader.placed and not detour:
            slot.reader.gather(stream, layout.raw, layout.landed[0][:rows])
        if stopwatch is not None:
            stopwatch.stop(stream)
        stream.record(slot.arrived)

    def let_go_of_source(self) -> None:
        """Which may block: the end of a DataLoader waits for its workers."""
        self._source, self._fill = None, lambda index, room: None
        self.begins_epoch = internals_of(None)._begins_epoch
        for slot in self._all:
            slot.read = slot.reader = slot.detour = None

    def close(self) -> None:
        """Ends a wait for a slot, and any further upload. Pending work keeps its memory."""
        self.meter.close()
        for slot in self._all:
            slot.close()
