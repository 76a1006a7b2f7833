"""The memory of one batch, on both sides of the link."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Stream
from cudabind.train.prefetch import in_place
from cudabind.train.prefetch.lending import Lender, Wrap
from cudabind.train.prefetch.transforming import FittedTransform
from cudabind.train.sources.protocol import Field, Filled, bytes_of

_ALIGNMENT = 256
_MOST_LAYOUTS = 64  # that a slot remembers
_FIRST = -100  # a priority, so that a batch's kernels do not queue behind the model's


def _starts(fields: Sequence[Field]) -> list[int]:
    return [0, *itertools.accumulate(-(-bytes_of(it) // _ALIGNMENT) * _ALIGNMENT for it in fields)]


def bytes_for(fields: Sequence[Field]) -> int:
    return _starts(fields)[-1]


def _split(whole: Buffer, fields: Sequence[Field]) -> list[Buffer]:
    parts = zip(_starts(fields), fields, strict=False)
    return [whole[start : start + bytes_of(field)].view(*field) for start, field in parts]


class Layout:
    """Views of a slot's memory, for one set of shapes. The fields lie end to end, so one copy moves them."""

    def __init__(self, pinned: Buffer, on_device: Buffer, fields: Sequence[Field]) -> None:
        used = bytes_for(fields)
        self.pinned, self.on_device = pinned[:used], on_device[:used]
        self.loaded, self.raw = _split(pinned, fields), _split(on_device, fields)
        self.arrays = tuple(field.numpy() for field in self.loaded)
        self.buffers = self.raw  # which the consumer gets
        self.transforms: dict[int, FittedTransform] = {}
        self.lender: Lender | None = None  # made on the consumer's thread, where its framework is at home


class Slot:
    """It has a stream of its own. A transform then overlaps the next upload, and an export of the batch,
    which is ordered behind the streams that use its memory, does not wait for later batches.

    `fields` are those that the CPU loads. With a `reader`, they never change.
    """

    def __init__(
        self,
        consumer: Stream,
        fields: tuple[Field, ...],
        reader: in_place.ArrayReader | None,
        transforms: dict[int, FittedTransform],
        wrap: Wrap | None,
    ) -> None:
        self._consumer, self._transforms, self._wrap = consumer, transforms, wrap
        self.reader, self._fields = reader, fields
        self._device = device = consumer.device
        self.stream = device.stream(_FIRST, name="prefetch slot")
        self.ready, self.consumed = device.event(), device.event()
        self.arrived = device.event() if transforms else self.ready
        self.pinned = device.pinned(bytes_for(fields), np.uint8)
        self.gathers: list[Callable[[int], None]] = []
        self.detour: in_place.Detour | None = None
        self.filled = Filled(None)
        self._lent: Lender | None = None
        self.renew()
        self.read = reader.into(self.layout.arrays) if reader else None
        self.layout.lender = Lender(self.layout.buffers, wrap)

    def renew(self) -> None:
        """Leave the device memory to whoever holds it, and take new."""
        self._on_device, self._layouts = self._empty(self.pinned.nbytes), dict[object, Layout]()
        self._outputs: dict[int, Buffer] = {}
        self._lay_out(self._fields)
        if self.detour is not None and self.reader is not None:
            pairs = zip(self.reader.placed, self.detour.copies, strict=True)
            copies = [(self.layout.raw[number], pinned) for number, (_, pinned) in pairs]
            self.detour = self.detour._replace(copies=copies)
        self._lent = None  # last, so that a renewal which was cut short is done again

    def _empty(self, nbytes: int) -> Buffer:
        buffer = self._device.empty(nbytes, np.uint8)
        buffer.used_on(self._consumer)  # where another framework's kernels may outlast the slot's use of it
        return buffer

    def grow(self, nbytes: int) -> None:
        """The old memory goes first, since both may not fit the pinned cap."""
        self._fields, self._lent, self.pinned = (), None, self._device.pinned(0, np.uint8)
        self.renew()
        pinned = self._device.pinned(nbytes, np.uint8)
        self._on_device, self.pinned, self._layouts = self._empty(nbytes), pinned, {}

    def room(self, fields: tuple[Field, ...]) -> Sequence[NDArray[Any]]:
        """Pinned arrays for the next batch, which must fit."""
        if (layout := self._layouts.get(fields)) is None:
            self._lay_out(fields)
        else:
            self._fields, self.layout = fields, layout
        return self.layout.arrays

    def _lay_out(self, fields: tuple[Field, ...]) -> None:
        layout = Layout(self.pinned, self._on_device, fields)
        if (reader := self.reader) is not None:
            layout.raw = reader.complete(self._device, layout.raw)
            for buffer in layout.raw:
                buffer.used_on(self._consumer)
            landing = layout.loaded[0], layout.on_device, layout.pinned
            self.gathers = reader.launches(self.stream, layout.raw, *landing)
        layout.buffers = list(layout.raw)
        for number, first in self._transforms.items() if fields else ():
            raw = layout.raw[number]
            transform = layout.transforms[number] = first.for_field(Field(raw.shape, raw.dtype))
            layout.buffers[number] = self._output(number, transform)
        if len(self._layouts) >= _MOST_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        self._fields, self.layout, self._layouts[fields] = fields, layout, layout

    def _output(self, number: int, transform: FittedTransform) -> Buffer:
        old, needed = self._outputs.get(number), transform.nbytes
        if old is None or old.nbytes < needed:
            self._outputs[number] = self._empty(max(needed, 2 * old.nbytes) if old else needed)
            self._layouts.clear()  # which would keep the old memory
        return self._outputs[number][:needed].view(transform.shape, transform.dtype)

    def batch(self) -> Any:
        layout, (build, rows) = self.layout, self.filled
        self._lent = layout.lender = lender = layout.lender or Lender(layout.buffers, self._wrap)
        views = lender.views() if rows is None else tuple(view[:rows] for view in lender.views())
        return views if build is None else build(views)

    def is_held(self) -> bool:
        """Whether anything of the consumer's refers to the latest batch. Pending work and graphs do not."""
        return self._lent is not None and self._lent.is_held()
