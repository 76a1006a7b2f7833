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
    """Batches of rows from arrays in memory, in any layout or byte order. They are kept alive, not copied.

    Each of `size` ranks gets `batch_size` rows a step. Together they get exactly the rows that one rank
    would with `size * batch_size`, so all must give the same `seed`. Every rank has the same number of
    batches; an epoch's last may be short, or have no rows, unless `drop_last` is set. With `shuffle`,
    each epoch has an order of its own. `epochs=None` is endless. Iterating yields batches of new arrays.

    A tuple of arrays gives tuples. A mapping of columns, such as a dict, an .npz, an Arrow table or a
    DataFrame, gives dicts. A column of text or other objects gives a list for each batch.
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
