"""Where batches come from."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind.core import gather_rows


class Field(NamedTuple):
    """One array of a full batch. Rows are on the first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@runtime_checkable
class Source(Protocol):
    """What a `Prefetcher` reads. It asks for batches 0, 1, 2 and so on, from its own thread."""

    @property
    def fields(self) -> Sequence[Field]: ...

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """Write a batch into the first rows of `out`, and return how many. Past the end, return None."""


class ArraySource:
    """Batches of rows from arrays in memory, which are not copied and may have any layout or byte order.

    Each of `size` ranks gets `batch_size` rows a step. Together they get exactly the rows that one rank
    would with `size * batch_size`, so all must give the same `seed`. Every rank has the same number of
    batches; an epoch's last may be short, or have no rows, unless `drop_last` is set. With `shuffle`,
    each epoch has an order of its own. `epochs=None` is endless. Iterating yields tuples of new arrays.
    """

    def __init__(
        self,
        arrays: Sequence[ArrayLike] | NDArray[Any],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        size: int = 1,
        epochs: int | None = None,
        *,
        drop_last: bool = False,
    ) -> None:
        given = arrays if isinstance(arrays, tuple | list) else [arrays]
        self._arrays = [np.asarray(array) for array in given]
        if not self._arrays:
            raise ValueError("a source needs at least one array")
        for number, array in enumerate(self._arrays):
            if array.dtype.hasobject:
                raise TypeError(f"array {number} holds Python objects: convert it to a numeric dtype")
            if not array.ndim:
                raise ValueError(f"array {number} is 0-d, and has no rows")
        lengths = [len(array) for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ValueError(f"size mismatch: the arrays differ in length: {lengths}")
        for name, value, least in (
            ("batch_size", batch_size, 1),
            ("size", size, 1),
            ("seed", seed, 0),
            ("epochs", epochs or 0, 0),
        ):
            if operator.index(value) < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        if not 0 <= operator.index(rank) < size:
            raise ValueError(f"rank {rank} is outside size {size}")

        self._rows, self._stride = lengths[0], batch_size * size
        self._shuffle, self._seed, self._rank, self._size, self._epochs = shuffle, seed, rank, size, epochs
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None
        self.batches_per_epoch = self._rows // self._stride if drop_last else -(-self._rows // self._stride)
        self.fields = tuple(
            Field(
                (batch_size, *array.shape[1:]),
                array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="),
            )
            for array in self._arrays
        )

    def _rows_of(self, index: int) -> NDArray[np.int64] | None:
        if not self.batches_per_epoch:
            return None
        epoch, step = divmod(index, self.batches_per_epoch)
        if self._epochs is not None and epoch >= self._epochs:
            return None
        # Ranks take turns row by row, so that a short batch is shared evenly.
        start, stop = step * self._stride + self._rank, min((step + 1) * self._stride, self._rows)
        if not self._shuffle:
            return np.arange(start, stop, self._size)
        shuffled = self._shuffled
        if shuffled is None or shuffled[0] != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
            shuffled = self._shuffled = (epoch, order)
        return shuffled[1][start : stop : self._size]

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        if (rows := self._rows_of(index)) is None:
            return None
        gather_rows(out, self._arrays, rows)
        return len(rows)

    def __iter__(self) -> Iterator[tuple[NDArray[Any], ...]]:
        for index in itertools.count():
            out = [np.empty(*field) for field in self.fields]
            if (rows := self.read(index, out)) is None:
                return
            yield tuple(array[:rows] for array in out)
