"""A prefetcher's slots: the memory of a batch on both sides of the link, and the work that fills it."""

import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Event, PreparedSequence, Stream
from cudabind.train.data.prefetch import in_place
from cudabind.train.data.prefetch.lending import Lender, Wrap
from cudabind.train.data.prefetch.statistics import Meter, Stopwatch
from cudabind.train.data.sources.protocol import (
    Field,
    Filled,
    Source,
    bytes_of,
    fields_of,
    fill_of,
    internals_of,
)
from cudabind.train.data.transform import FittedTransform

_ALIGNMENT = 256
_LEAST_APART_BYTES = 256 << 10  # beside a copy of this much, a further call does not show
_MOST_LAYOUTS = 64  # that a slot remembers
_FIRST = -100  # a priority, so that a batch's kernels do not queue behind the model's
_MOST_QUICK_BYTES = 64 << 10  # gathering this much takes about as long as waking a thread
_MOST_DETOUR_BYTES = 1 << 20  # gathering this much takes about as long as the shortest steps
_LEAST_ORDERED_BYTES = 1 << 20  # a shorter upload is over before the next could get in its way
_SHARE_OF_ROOM = 0.75  # of what the pinned cap leaves, since blocks are rounded up by as much as a quarter


def _starts(fields: Iterable[Field]) -> list[int]:
    return [0, *itertools.accumulate(-(-bytes_of(it) // _ALIGNMENT) * _ALIGNMENT for it in fields)]


def _bytes_for(fields: Iterable[Field]) -> int:
    return _starts(fields)[-1]


def _split(whole: Buffer, fields: dict[int, Field]) -> dict[int, Buffer]:
    parts = zip(_starts(fields.values()), fields.items(), strict=False)
    return {number: whole[start : start + bytes_of(it)].view(*it) for start, (number, it) in parts}


class Layout:
    """Views of a slot's memory, for one set of shapes.

    Small fields lie end to end, so that one copy moves them. Those that are `apart` have device memory of
    their own, or whoever keeps the labels would keep the images too.
    """

    def __init__(self, slot: "Slot", fields: Sequence[Field]) -> None:
        def own(name: object, field: Field) -> Buffer:
            return slot.part(name, bytes_of(field)).view(*field)

        pinned, reader, numbered = slot.pinned, slot.reader, dict(enumerate(fields))
        # Beside a gather, all that the CPU has loaded travels in one piece.
        placed = reader.placed if reader else {}
        small = {n: it for n, it in numbered.items() if placed or bytes_of(it) < _LEAST_APART_BYTES}
        large = {n: it for n, it in numbered.items() if n not in small}
        loaded = _split(pinned, small | large)  # which stays as it is when the device's memory is renewed
        together, apart = ({}, small | large) if slot.is_kept and not placed else (small, large)
        whole = slot.part("small", _bytes_for(together.values()))
        landed = _split(whole, together) | {n: own(n, it) for n, it in apart.items()}
        self.copies = [(whole, pinned[: whole.nbytes])] if together else []
        self.copies += [(landed[n], loaded[n]) for n in apart]
        # Not through `numpy`, since a slot may be renewed while its upload is pending.
        views = (loaded[n] for n in numbered)
        self.arrays = tuple(np.ndarray(it.shape, it.dtype, slot.on_host, it.ptr - pinned.ptr) for it in views)
        self.raw = [landed[n] for n in numbered]  # the source's fields, on the device
        if reader and placed:  # the CPU has loaded the rows' numbers in place of these fields
            self.row_numbers = self.raw.pop(0)
            for number in sorted(placed):
                self.raw.insert(number, own(("placed", number), reader.source.fields[number]))
        self.buffers = list(self.raw)  # which the consumer gets
        self.transforms: dict[int, FittedTransform] = {}
        for number, first in slot.transforms.items() if fields else ():
            raw = self.raw[number]
            transform = self.transforms[number] = first.for_field(Field(raw.shape, raw.dtype))
            output = slot.part(("transformed", number), transform.nbytes)
            self.buffers[number] = output.view(transform.shape, transform.dtype)
        self.uploads: dict[Hashable, PreparedSequence] = {}
        self.lender: Lender | None = None  # made on the consumer's thread, where its framework is at home


@dataclass(slots=True)
class Views:
    """A batch as its consumer got it, with what it was made for. It has a note once it is back untouched."""

    layout: Layout
    filled: Filled
    batch: Any
    note: Any = None


@dataclass(eq=False)
class Slot:
    """It has a stream of its own. A transform then overlaps the next upload, and an export of the batch,
    which is ordered behind the streams that use its memory, does not wait for later batches.

    `fields` are those that the CPU loads. With a `reader`, they never change. All slots share `sizes`, the
    bytes that each part of their device memory has grown to.
    """

    consumer: Stream
    fields: tuple[Field, ...]
    reader: in_place.ArrayReader | None
    transforms: dict[int, FittedTransform]
    wrap: Wrap | None
    sizes: dict[object, int]

    def __post_init__(self) -> None:
        self._device = device = self.consumer.device
        self.stream = device.stream(_FIRST, name="prefetch slot")
        self.ready, self.consumed = device.event(), device.event()
        self.arrived = device.event() if self.transforms else self.ready
        self.sequences: dict[str, PreparedSequence] = {}  # of the consumer's stream
        self._pin(_bytes_for(self.fields))
        self.detour: in_place.Detour | None = None
        self.filled = Filled(None)
        self.lent: Lender | None = None
        self.views: Views | None = None
        self.is_kept = False  # whether the consumer has been seen to keep a batch
        self.renew()
        self.load = self.reader.into(self.layout.arrays) if self.reader else None
        self.layout.lender = Lender(self.layout.buffers, self.wrap)

    def _pin(self, nbytes: int) -> None:
        self.pinned = self._device.pinned(nbytes, np.uint8)
        self.on_host = self.pinned.numpy()

    def renew(self) -> None:
        """Leave the device memory to whoever holds it, and take new."""
        self._renewing = True  # so that a renewal which Ctrl-C cuts short is done again
        if self.lent is not None:  # so what it keeps should be no larger than it needs to be
            self.is_kept, self.sizes = True, {}
        self._parts, self._layouts, self.views = dict[object, Buffer](), dict[object, Layout](), None
        self.room(self.fields)
        self.lent, self._renewing = None, False

    def part(self, name: object, nbytes: int) -> Buffer:
        if (part := self._parts.get(name)) is None or part.nbytes < nbytes:
            size = self.sizes.get(name, 0)
            size = size if size >= nbytes else max(nbytes, 2 * size)
            part = self._device.empty(size, np.uint8)
            part.used_on(self.consumer)  # where another framework's kernels may outlast the slot's use of it
            self._layouts.clear()  # which would keep the old memory
            self._parts[name], self.sizes[name] = part, size
        return part[:nbytes]

    def grow(self, nbytes: int) -> None:
        """The old memory goes first, since both may not fit the pinned cap."""
        self._pin(0)
        self.views = None
        self._layouts.clear()
        self.room(())
        self._pin(nbytes)

    def room(self, fields: tuple[Field, ...]) -> Sequence[NDArray[Any]]:
        """Pinned arrays for the next batch, which must fit."""
        if (layout := self._layouts.get(fields)) is None:
            layout = self._layouts[fields] = Layout(self, fields)
            if len(self._layouts) > _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        self.fields, self.layout = fields, layout
        return layout.arrays

    def batch(self) -> tuple[Any, Any]:
        """And the consumer's note, if it has had this very batch of views before."""
        layout, known = self.layout, self.views
        self.lent = layout.lender = lender = layout.lender or Lender(layout.buffers, self.wrap)
        if known is None or known.layout is not layout or known.filled is not self.filled:
            build, rows = self.filled
            views = tuple(map(operator.call, lender.viewers))
            if rows is not None:
                views = tuple(view[:rows] for view in views)
            self.views = known = Views(layout, self.filled, views if build is None else build(views))
        return known.batch, known.note

    def keep_untouched(self, batch: Any, note: Any) -> None:
        """Nothing else refers to the batch. If it is still the latest, it serves the next like it."""
        if (known := self.views) is not None and known.batch is batch:
            known.note, self.lent = note, None

    def untouched_and_full(self) -> Views | None:
        """The latest batch, if it serves every full one of arrays."""
        known = self.views
        return known if known and known.note and self.reader and known.filled is self.reader.full else None

    def is_held(self) -> bool:
        """Whether anything of the consumer's refers to the latest batch. Pending work and graphs do not."""
        if (lent := self.lent) is not None:  # so it has not come back untouched
            self.views = None
        return self._renewing or (lent is not None and sum(map(operator.call, lent.counters)) != lent.idle)

    def close(self) -> None:
        """Its prepared uploads would keep an array locked that is read in place."""
        self.stream.close()
        self.views = None
        for layout in (self.layout, *self._layouts.copy().values()):
            layout.uploads.clear()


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
            self._fill, self._device, self._consumer = fill_of(source), consumer.device, consumer
            self.queue = PreparedSequence()
            self.begins_epoch: Callable[[int], bool] = internals_of(source)._begins_epoch
            self.arrays = arrays
            fields = fields_of(arrays or source)
            sizes: dict[object, int] = {}
            self._all = [Slot(consumer, fields, arrays, transforms, wrap, sizes) for _ in range(depth + 1)]
            *self.ring, self._spare = self._all
            self._capacity = _bytes_for(fields)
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
                    slot.detour = arrays.detour(consumer.device, slot.layout.arrays[0])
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
        if (needed := _bytes_for(fields)) > self._capacity:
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
        if slot.reader is None or slot.load is None:
            filled, rows = self._fill(index, partial(self._room, slot)), 0
        else:
            filled, rows = slot.reader.read(index, slot.load), slot.reader.most_rows
        if filled is None:
            return False
        slot.filled, layout = filled, slot.layout
        rows = rows if filled.rows is None else filled.rows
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

    def refill(self, slot: Slot, following: Slot) -> PreparedSequence | None:
        """All that is enqueued as a full batch replaces another, and the following one is taken."""
        upload = slot.layout.uploads.get((slot.reader and slot.reader.most_rows, True, None))
        parts = slot.sequences.get("give"), upload, following.sequences.get("take")
        if self._ordered or slot.ready is not slot.arrived or None in parts:
            return None
        whole = PreparedSequence()
        for part in filter(None, parts):
            whole.extend(part)
        return whole

    def _upload(
        self, slot: Slot, rows: int, detour: in_place.Detour | None, stopwatch: Stopwatch | None
    ) -> None:
        stream, layout = slot.stream, slot.layout
        stream.wait(slot.consumed)
        if self._latest is not None:
            stream.wait(self._latest)
        if stopwatch is not None:
            stopwatch.start(stream)
        for target, pinned in layout.copies:
            stream.copy(target, pinned)
        if detour is not None:
            for number, pinned in detour.pinned.items():
                stream.copy(layout.raw[number], pinned)
        elif slot.reader is not None and slot.reader.placed:
            slot.reader.gather(stream, layout.raw, layout.row_numbers[:rows])
        if stopwatch is not None:
            stopwatch.stop(stream)
        stream.record(slot.arrived)

    def let_go_of_source(self) -> None:
        """Which may block: the end of a DataLoader waits for its workers."""
        self._fill = lambda index, room: None
        self.begins_epoch = internals_of(None)._begins_epoch
        for slot in self._all:
            slot.load = slot.reader = slot.detour = None

    def close(self) -> None:
        """Ends a wait for a slot, and any further upload. Pending work keeps its memory."""
        self.meter.close()
        for slot in self._all:
            slot.close()
