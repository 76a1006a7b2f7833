"""What a prefetcher asks of a source, and how any source's batch is read, whatever its structure."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


class Field(NamedTuple):
    """One array of a full batch.

    Attributes:
        shape: Its shape, with the rows on the first axis.
        dtype: Its dtype.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Build = Callable[[Sequence[Any]], Any]  # makes a batch of its arrays
Room = Callable[[tuple[Field, ...]], Sequence[NDArray[Any]]]  # gives the arrays to write a batch into


class Filled(NamedTuple):
    """What `Internals._fill` says of the batch that it has written."""

    build: Build | None  # None for a flat tuple
    rows: int | None = None  # if only the arrays' first rows are the batch


@runtime_checkable
class Source(Protocol):
    """What a `Prefetcher` reads. It asks for batches in turn from its position on, from its own thread.

    A source may also have `seed`, `rank` and `size`, which a `Transform` draws by, and `batches_per_epoch`.
    """

    @property
    def fields(self) -> Sequence[Field]:
        """The shape and dtype of each array of a full batch."""

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """Load one batch, and return once it is there. An exception is raised in the batch's place.

        Args:
            index: The batch's number, counted through all epochs.
            out: A pinned array for each of `fields`, whose first rows are to be written.

        Returns:
            The number of rows, or None past the end.
        """


class Internals:
    """What a built-in source tells a prefetcher beyond `Source`. Any other source has these defaults."""

    _paths: Sequence[str] | None = None  # of the fields that keep their numbers, as in `Parts`
    _batch_size: int | None = None  # where that may not be the first field's length
    _total_batches: float | None = None  # by which a solver tells a short run
    _changes_shape = False  # so that it is read through `_fill`, not `read` and `_builder`

    def _fill(self, index: int, room: Room) -> Filled | None:
        """Writes a batch into the arrays that `room` gives for its shapes. Past the end, None."""
        raise NotImplementedError

    def _builder(self, index: int) -> Build | None:
        return None

    def _begins_epoch(self, index: int) -> bool:
        """Such a batch is not read ahead, as the user may change the dataset."""
        return False


_DEFAULTS = Internals()


def internals_of(source: object) -> Internals:
    return source if isinstance(source, Internals) else _DEFAULTS


def row_field(shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Field:
    """Describes one row, in this machine's byte order."""
    if dtype.hasobject:
        raise TypeError(f"{what} holds Python objects: convert it to a dtype of fixed size")
    return Field(shape, dtype if dtype.isnative else dtype.newbyteorder("="))


def bytes_of(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize


def length_of(it: Any, measure: Callable[[Any], int] = len) -> int | None:
    """None if it does not tell, as a DataLoader does not when its sampler or stream cannot."""
    try:
        return measure(it)
    except (TypeError, NotImplementedError):
        return None


def begins_epoch(index: int, locate: Callable[[int], tuple[int, int, int]]) -> bool:
    """Whether a batch is a later epoch's first, by `Order.locate` or its like."""
    return index > 0 and locate(index)[0] != locate(index - 1)[0]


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
