"""What a prefetcher asks of a source."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cudabind.train.checks import at_least


class Field(NamedTuple):
    """One array of a full batch. Rows are on the first axis."""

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
        """Write a batch into the first rows of `out`, and return how many. Past the end, return None."""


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


def batched(rows: Sequence[Field], batch_size: int) -> tuple[Field, ...]:
    return tuple(Field((batch_size, *shape), dtype) for shape, dtype in rows)


def bytes_of(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize


def length_of(it: Any, measure: Callable[[Any], int] = len) -> int | None:
    """None if it does not tell, as a DataLoader does not when its sampler or stream cannot."""
    try:
        return measure(it)
    except (TypeError, NotImplementedError):
        return None


def total_batches(each_epoch: int | None, epochs: int | None) -> float | None:
    """None if it is not known."""
    return math.inf if epochs is None else each_epoch and each_epoch * epochs


def begins_epoch(index: int, locate: Callable[[int], tuple[int, int, int]]) -> bool:
    """Whether a batch is a later epoch's first, by `Order.locate` or its like."""
    return index > 0 and locate(index)[0] != locate(index - 1)[0]


def checked_rank(rank: int, size: int) -> tuple[int, int]:
    if (rank := at_least(0, "rank", rank)) >= (size := at_least(1, "size", size)):
        raise ValueError(f"rank {rank} is outside size {size}")
    return rank, size
