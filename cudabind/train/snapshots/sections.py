"""A solver's buffers, under the names and in the order of axes that a snapshot has them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer
from cudabind.train.parameters import Parameters


class Piece(NamedTuple):
    """A stored array, of which `buffer` has the elements in `cut`, or all. `shape` is as in memory."""

    buffer: Buffer
    shape: tuple[int, ...]
    axes: Sequence[int]
    cut: slice | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(self.shape).transpose(self.axes)

    def contents_from(self, stored: NDArray[Any]) -> NDArray[Any]:
        values = stored.transpose(np.argsort(self.axes))
        return values if self.cut is None else values.reshape(-1)[self.cut]


Section = dict[str, Piece]
Axes = Mapping[str, Sequence[int]]


def whole(buffers: Mapping[str, Buffer], axes: Axes) -> Section:
    return {name: Piece(it, it.shape, axes.get(name, range(len(it.shape)))) for name, it in buffers.items()}


def by_parameter(prefix: str, flat: Buffer, parameters: Parameters, axes: Axes, start: int = 0) -> Section:
    """`flat` is laid out as the weights are from element `start` on, and may end before they do."""
    section = {}
    for name, shape in parameters.shapes.items():
        span, order = parameters.span(name), axes.get(name, range(len(shape)))
        first, last = (min(max(edge - start, 0), flat.size) for edge in (span.start, span.stop))
        skipped = first + start - span.start
        cut = None if last - first == span.stop - span.start else slice(skipped, skipped + last - first)
        section[prefix + name] = Piece(flat[first:last], shape, order, cut)
    return section
