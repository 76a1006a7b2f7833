"""Batches that something else has put together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.errors import Closed
from cudabind.train.sources.items import Form, arrays_in
from cudabind.train.sources.loaders import raise_if_abandoned
from cudabind.train.sources.protocol import at_least, batched

_END = object()
_LEAST_THREADED = 1 << 20


class IterableSource:
    """One pass over an iterable of ready batches, such as a torch DataLoader. For one prefetcher at a time.

    A batch is an array, or tuples, lists and dicts of them, which are flattened into fields. The first is
    taken here, for its shapes and dtypes. Later ones may have fewer rows, or up to `batch_size` if that is
    given. `seed` is what a `Transform` draws by. To reach a position, batches are read and thrown away.
    """

    def __init__(self, batches: Iterable[object], batch_size: int | None = None, *, seed: int = 0) -> None:
        self.seed: Final = at_least(0, "seed", seed)
        most = None if batch_size is None else at_least(1, "batch_size", batch_size)
        self._batches: Iterable[object] | None = batches
        self._iterator: Iterator[object] = iter(batches)
        self._given = 0  # how many batches have left, which the one that is taken here has not
        self._first = next(self._iterator, _END)
        self._form = None
        if self._first is not _END:
            self._form = Form(arrays := arrays_in(self._first), "batch 0", axis=1)
            most = most or max(len(array) for array in arrays.values())
        self.fields: Final = batched(self._form.rows if self._form else (), most or 0)

    def _take(self) -> object:
        batch, self._first = self._first, _END
        self._given += 1  # first, so that a batch which raises has had its turn
        return next(self._iterator, _END) if batch is _END else batch

    def _go_to(self, index: int, batches: Iterable[object]) -> None:
        if index < self._given:
            if isinstance(batches, Iterator):
                raise ValueError(
                    f"cannot go back to batch {index}: a {type(batches).__name__} can be read only once, "
                    f"and is at batch {self._given}"
                )
            self._iterator, self._given = iter(batches), 0
        while self._given < index and self._take() is not _END:
            raise_if_abandoned()

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """Write batch `index` into the first rows of `out`, and return how many. Past the end, None."""
        if (batches := self._batches) is None:
            raise Closed("the IterableSource is closed")
        if self._form is None:
            return None
        self._go_to(index, batches)
        if (batch := self._take()) is _END:
            return None
        arrays = self._form.in_order(arrays_in(batch), f"batch {index}")
        rows = len(arrays[0])
        if len({len(array) for array in arrays}) > 1:
            raise ValueError(f"the fields of batch {index} differ in length: {list(map(len, arrays))}")
        if rows > len(out[0]):
            raise ValueError(
                f"batch {index} has {rows} rows, but there is room for {len(out[0])}. "
                "Give the largest size with IterableSource(batches, batch_size)."
            )
        for array, target in zip(arrays, out, strict=True):
            if array.nbytes >= _LEAST_THREADED and array.flags.c_contiguous and array.dtype.isnative:
                RowGather([array]).into([target])(np.arange(rows))
            else:
                target[:rows] = array
        return rows

    def close(self) -> None:
        """Let go of the iterable, as dropping the source does."""
        self._batches, self._iterator, self._first = None, iter(()), _END

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
