"""Reads any source's batch with its structure, and with whatever shapes it has."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.train.data.sources.protocol import Field, Filled, Room, Source, internals_of

Fill = Callable[[int, Room], Filled | None]

_FULL_TUPLE = Filled(None)  # made once, for the hot path


def is_built_in(source: Source) -> bool:
    """A subclass with a `read` of its own must be read through that."""
    return getattr(source.read, "__module__", "").startswith(__package__)


def changes_shape(source: Source) -> bool:
    return internals_of(source)._changes_shape and is_built_in(source)


def fields_of(source: Any) -> tuple[Field, ...]:
    return tuple(Field(tuple(shape), np.dtype(dtype)) for shape, dtype in source.fields)


def fill_of(source: Any) -> Fill:
    return source._fill if changes_shape(source) else partial(_fill_fixed, source, fields_of(source))


def _fill_fixed(source: Source, fields: tuple[Field, ...], index: int, room: Room) -> Filled | None:
    return filled_by(source, index, source.read(index, room(fields)), fields[0].shape[0] if fields else 0)


def filled_by(source: Any, index: int, rows: int | None, most: int) -> Filled | None:
    """For what a source's `read` has returned."""
    if rows is None:
        return None
    if not 0 <= (rows := operator.index(rows)) <= most:
        raise ValueError(f"the source reported {rows} rows for a batch of {most}")
    build = internals_of(source)._builder(index)
    return _FULL_TUPLE if build is None and rows == most else Filled(build, None if rows == most else rows)


def new_arrays(fill: Fill, index: int) -> tuple[list[NDArray[Any]], Filled] | None:
    arrays: list[NDArray[Any]] = []

    def room(fields: Sequence[Field]) -> list[NDArray[Any]]:
        arrays.extend(np.empty(*field) for field in fields)
        return arrays

    if (filled := fill(index, room)) is None:
        return None
    return arrays if filled.rows is None else [it[: filled.rows] for it in arrays], Filled(filled.build)


def batches_of(source: Source) -> Iterator[Any]:
    fill = fill_of(source)
    for index in count():
        if (batch := new_arrays(fill, index)) is None:
            return
        arrays, (build, _) = batch
        yield tuple(arrays) if build is None else build(arrays)


def read_through(fill: Fill, index: int, out: Sequence[NDArray[Any]]) -> int | None:
    """`Source.read`, for a batch that fits the first rows of `out`."""
    lengths: list[int] = []

    def room(fields: Sequence[Field]) -> list[NDArray[Any]]:
        shapes = [shape for shape, _ in fields]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise ValueError(f"the fields of batch {index} differ in length: {shapes}")
        if [shape[1:] for shape in shapes] != [it.shape[1:] for it in out] or shapes[0][0] > len(out[0]):
            raise ValueError(
                f"batch {index} has the shapes {shapes}, but there is room for {[it.shape for it in out]}. "
                "Give the source itself to a Prefetcher, which takes any shapes."
            )
        lengths.append(shapes[0][0])
        return [it[: lengths[0]] for it in out]

    if (filled := fill(index, room)) is None:
        return None
    return lengths[0] if filled.rows is None else filled.rows
