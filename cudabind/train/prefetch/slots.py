"""The memory that batches pass through, and the work that fills it."""

import itertools
import operator
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from cudabind.core import Buffer, Event, Stream
from cudabind.train.prefetch import in_place
from cudabind.train.prefetch.statistics import Meter
from cudabind.train.prefetch.transforming import FittedTransform
from cudabind.train.sources import Field, Source
from cudabind.train.sources.protocol import bytes_of

_ALIGNMENT = 256
_MOST_QUICK_BYTES = 64 << 10  # gathering this much takes about as long as waking a thread
_MOST_DETOUR_BYTES = 1 << 20  # gathering this much takes about as long as the shortest steps
_LEAST_ORDERED_BYTES = 1 << 20  # a shorter upload is over before the next could get in its way
_FIRST = -100  # a priority, so that a batch's kernels do not queue behind the model's

Wrap = Callable[[Buffer], Any]


class Slot:
    """One batch's memory. What the CPU loads lies end to end, so that one copy moves it.

    It has a stream of its own. A transform then overlaps the next upload, and an export of the batch, which
    is ordered behind the streams that use its memory, does not wait for later batches.
    """

    def __init__(
        self,
        consumer: Stream,
        reader: Source | in_place.ArrayReader,
        transforms: dict[int, FittedTransform],
        wrap: Wrap | None,
    ) -> None:
        staged = [Field(tuple(shape), np.dtype(dtype)) for shape, dtype in reader.fields]
        device, sizes = consumer.device, list(map(bytes_of, staged))
        starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]

        def split(whole: Buffer) -> list[Buffer]:
            parts = zip(starts, sizes, staged, strict=False)
            return [whole[start : start + size].view(*field) for start, size, field in parts]

        self.pinned = device.pinned(starts[-1], np.uint8)
        self.on_device = device.empty(starts[-1], np.uint8)
        self.stream = device.stream(_FIRST, name="prefetch slot")
        loaded, self.raw = split(self.pinned), split(self.on_device)
        arrays = tuple(field.numpy() for field in loaded)
        self.gathers: list[Callable[[int], None]] = []
        self.detour: in_place.Detour | None = None
        if isinstance(reader, in_place.ArrayReader):
            self.read = reader.into(arrays)
            self.raw = reader.complete(device, self.raw)
            self.gathers = reader.launches(self.stream, self.raw, loaded[0], self.on_device, self.pinned)
        else:
            self.read = lambda index: reader.read(index, arrays)
        self.buffers = list(self.raw)
        for number, transform in transforms.items():
            self.buffers[number] = device.empty(transform.shape, transform.dtype)
        for buffer in self.buffers:
            buffer.used_on(consumer)  # where another framework's kernels may outlast the prefetcher
        self._views = [_viewer(buffer, wrap) for buffer in self.buffers]
        self.ready, self.consumed = device.event(), device.event()
        self.arrived = device.event() if transforms else self.ready
        self.rows, self.most_rows = 0, staged[0].shape[0] if staged else 0

    def batch(self) -> tuple[Any, ...]:
        """New views, which the consumer may close or reshape."""
        if self.rows == self.most_rows:
            return tuple(map(operator.call, self._views))
        return tuple(view()[: self.rows] for view in self._views)


def _viewer(buffer: Buffer, wrap: Wrap | None) -> Callable[[], Any]:
    if wrap is None:
        return buffer.view
    theirs = wrap(buffer.view())
    if (buffer.nbytes and _address_of(theirs) != buffer.ptr) or len(theirs) != len(buffer):
        raise ValueError(
            "wrap must return an array with the same memory and rows, as torch.from_dlpack does: it is "
            "called once, and a copy would never see a batch. Cast or move each batch in the loop."
        )
    # Through a slice, torch would tie the slot to the graph of whatever was done to a batch in place.
    return getattr(theirs, "detach", None) or partial(operator.getitem, theirs, slice(None))


def _address_of(array: Any) -> object:
    if isinstance(array, Buffer):
        return array.ptr
    if hasattr(array, "data_ptr"):
        return array.data_ptr()
    interface = getattr(array, "__cuda_array_interface__", None) or getattr(
        array, "__array_interface__", None
    )
    return interface and interface["data"][0]


class Slots:
    """All of a prefetcher's memory, which is allocated here. One thread at a time loads and uploads."""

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
        self._transforms = transforms
        self.ring = [Slot(consumer, arrays or source, transforms, wrap) for _ in range(depth)]
        for transform in transforms.values():
            transform.load(self.ring[0].stream)
            for slot in self.ring[1:]:
                slot.stream.wait(self.ring[0].stream)
        batch_bytes = sum(field.nbytes for field in self.ring[0].raw)
        self._ordered = batch_bytes >= _LEAST_ORDERED_BYTES
        self._latest: Event | None = None
        self.filling = threading.Lock()  # held by a prefetch thread for as long as it runs
        self.meter = Meter(consumer.device, depth, bool(arrays and arrays.placed))
        self.quick = (
            arrays is not None and not arrays.mapped and self.ring[0].pinned.nbytes <= _MOST_QUICK_BYTES
        )
        small = batch_bytes <= _MOST_DETOUR_BYTES
        if arrays and arrays.placed and self.quick and small and wanted_in_place is None and depth > 2:
            for slot in self.ring:
                slot.detour = arrays.detour(consumer.device, slot.pinned, slot.raw)

    def fill(self, slot: Slot, index: int, time_to_spare: bool = False) -> bool:
        """Load and upload, and say whether there is such a batch. The slot's last upload must be over."""
        meter, stream, began = self.meter, slot.stream, perf_counter()
        if (rows := slot.read(index)) is None:
            return False
        if not 0 <= (rows := operator.index(rows)) <= slot.most_rows:
            raise ValueError(f"the source reported {rows} rows for a batch of {slot.most_rows}")
        slot.rows = rows
        if detour := slot.detour if time_to_spare else None:
            detour.gather(rows)
        meter.loading += perf_counter() - began
        meter.link.count += 1
        stream.wait(slot.consumed)
        if self._latest is not None:
            stream.wait(self._latest)
        if timed := meter.link.count >= meter.link.due:
            meter.link.start(stream)
        if slot.gathers and not detour:
            for gather in slot.gathers:
                gather(rows)
        else:
            stream.copy(slot.on_device, slot.pinned)
            for target, pinned in detour.copies if detour else ():
                stream.copy(target, pinned)
        if timed:
            meter.link.stop(stream)
        stream.record(slot.arrived)
        if self._ordered:  # or uploads would share the link, and the next batch be late
            self._latest = slot.arrived
        if self._transforms:
            for number, transform in self._transforms.items():
                transform.launch(stream, slot.buffers[number], slot.raw[number], index, rows)
            stream.record(slot.ready)
        return True

    def let_go_of_source(self) -> None:
        """Which may block: the end of a DataLoader waits for its workers."""
        for slot in self.ring:
            slot.read, slot.detour = lambda index: None, None

    def close(self) -> None:
        """Ends a wait for a slot, and any further upload. Pending work keeps its memory."""
        self.meter.close()
        for slot in self.ring:
            slot.stream.close()
