"""Batches from arrays in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind.core import RowGather
from cudabind.train.data.sources.items import Columns, builder
from cudabind.train.data.sources.protocol import Build, row_field
from cudabind.train.data.sources.rows import Order, RowSource


class ArraySource(RowSource):
    """Batches of rows from arrays in memory, which are kept alive and not copied.

    A tuple of arrays gives tuples. A mapping of columns, such as a dict, an `.npz`, an Arrow table or a
    DataFrame, gives dicts. Iterating yields the batches as new NumPy arrays.

    Each column keeps its dtype, and a column of equally long vectors is a matrix. Text, other objects and
    vectors of several lengths come as lists on the host. Nullable columns, such as pandas' `Int64`, `Float64`
    and `boolean` or Arrow's, get the matching NumPy dtype, and a missing float is NaN.

    A table inside a tuple, as in `(frame[features], frame["label"])`, is one matrix. A table inside a dict
    stays a mapping, so give `frame[features].to_numpy("float32")` for a matrix there.

    Args:
        arrays: Arrays or CPU tensors with one number of rows, or a mapping of columns. Any layout works, but
            Fortran order and the other byte order are read on one thread.
        batch_size: The rows of one rank's batch.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes those orders, and a `Transform`'s draws. All ranks must give the same.
        rank: Which share of each step's rows this source gives.
        size: The number of ranks. Together they get the rows that one would with `size * batch_size`.
        epochs: How often to go through the rows. None is endless, unless an epoch has no batch.
        drop_last: Whether to leave out an epoch's last batch if it is short. Otherwise that batch may even
            have no rows on some ranks.

    Raises:
        ValueError: The fields differ in length, or none is an array. Or a column of integers or booleans,
            categorical ones too, has a missing value: fill it, drop its row, or cast the column to floats.

    Examples:
        >>> source = train.ArraySource((np.arange(5), np.arange(5) % 2), 3, epochs=1)
        >>> [(x.tolist(), y.tolist()) for x, y in source]
        [([0, 1, 2], [0, 1, 0]), ([3, 4], [1, 0])]
    """

    def __init__(
        self,
        arrays: Sequence[ArrayLike | Mapping[Any, Any]] | Mapping[Any, Any] | ArrayLike,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        size: int = 1,
        epochs: int | None = None,
        *,
        drop_last: bool = False,
    ) -> None:
        columns = Columns(arrays)
        self._arrays = list(columns.arrays.values())
        self._paths: Sequence[str] = list(columns.arrays)
        self._objects, self._outline = columns.objects, columns.outline
        self._build = builder(self._outline, self._paths, {})
        rows, lengths = [], {}
        for path, array in (columns.arrays | columns.objects).items():
            what = f"array {path[1:-1]}" if path[1:-1].isdigit() else f"column {path}"
            if path in columns.arrays or not self._arrays:
                rows.append(row_field(array.shape[1:], array.dtype, what))
            if not array.ndim:
                raise ValueError(f"{what} is 0-d, and has no rows")
            lengths[what] = len(array)
        if not self._arrays:
            raise ValueError("a source needs at least one array")
        if self._build is not None and len(set(lengths.values())) > 1:
            raise ValueError(f"size mismatch: the fields differ in length: {lengths}")
        self._gather = RowGather(self._arrays)
        order = Order(len(self._arrays[0]), batch_size, shuffle, seed, rank, size, epochs, drop_last)
        super().__init__(order, rows)

    def _load(self, rows: NDArray[np.int64], out: Sequence[NDArray[Any]]) -> None:
        self._gather.into(out)(rows)

    def _builder(self, index: int) -> Build | None:
        if not self._objects:
            return self._build
        rows = self._rows_of(index)
        lists = {path: column[rows].tolist() for path, column in self._objects.items()}
        return builder(self._outline, self._paths, lists)
