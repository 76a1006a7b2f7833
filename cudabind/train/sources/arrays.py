"""Batches from arrays in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind.core import RowGather, as_numpy
from cudabind.train.sources.protocol import row_field
from cudabind.train.sources.rows import Order, RowSource


class ArraySource(RowSource):
    """Batches of rows from arrays in memory, in any layout or byte order. They are kept alive, not copied.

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
        self._arrays = list(map(as_numpy, arrays if isinstance(arrays, tuple | list) else [arrays]))
        if not self._arrays:
            raise ValueError("a source needs at least one array")
        rows = []
        for number, array in enumerate(self._arrays):
            rows.append(row_field(array.shape[1:], array.dtype, f"array {number}"))
            if not array.ndim:
                raise ValueError(f"array {number} is 0-d, and has no rows")
        self._gather = RowGather(self._arrays)
        order = Order(len(self._arrays[0]), batch_size, shuffle, seed, rank, size, epochs, drop_last)
        super().__init__(order, rows)

    def _load(self, rows: NDArray[np.int64], out: Sequence[NDArray[Any]], epoch: int) -> None:
        self._gather.into(out)(rows)
