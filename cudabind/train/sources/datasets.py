"""Batches from an indexable dataset, loaded sample by sample."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol, Unpack

import numpy as np
from numpy.typing import NDArray

from cudabind.errors import Error
from cudabind.train.sources.items import Form, arrays_in
from cudabind.train.sources.loaders import Loaders
from cudabind.train.sources.rows import OrderSettings, RowSource, order_of
from cudabind.train.sources.shuffling import Purpose, random_bits


class _Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> object: ...


class _Loading:
    """One sample's. Most datasets draw nothing, so the generator is made on demand."""

    def __init__(self, seed: int, epoch: int, row: int) -> None:
        self.seed, self.epoch, self.row = seed, epoch, row
        self.random: np.random.Generator | None = None


_loading: ContextVar[_Loading] = ContextVar("loading")


def sample_random() -> np.random.Generator:
    """Inside a dataset's `__getitem__`: this sample's own random stream.

    It follows from the source's seed, the epoch and the row. So no two ranks, threads or epochs share one,
    and a run repeats whatever the number of threads.
    """
    if (it := _loading.get(None)) is None:
        raise Error("sample_random() is for a dataset's __getitem__, while a DatasetSource calls it")
    it.random = it.random or np.random.Generator(random_bits(it.seed, Purpose.SAMPLE, it.epoch, it.row))
    return it.random


class DatasetSource(RowSource):
    """Batches from anything with `len` and `[row]`, such as a torch Dataset. Keeps it alive.

    A sample is an array or number, or tuples, lists and dicts of them, which are flattened into fields.
    Sample 0 is loaded here, for its shapes and dtypes. Then `threads` threads call the dataset at once, and
    write each sample straight to its place in the batch. By default their number, from 1 to 16, is tuned.

    A dataset that is not safe on several threads, such as one that seeks in a shared file, needs `threads=1`.
    So does one whose draws from a global generator are to repeat; `sample_random` repeats on any number.
    The other keywords are as for `ArraySource`.
    """

    def __init__(
        self,
        dataset: _Dataset,
        batch_size: int,
        *,
        threads: int | None = None,
        **order: Unpack[OrderSettings],
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"a dataset has __len__ and __getitem__, and {type(dataset).__name__} has not. "
                "Give an iterable of ready batches to the Prefetcher itself."
            )
        self._dataset, self._loaders = dataset, Loaders(threads)
        rows = order_of(len(dataset), batch_size, order)
        if rows.rows:
            self._form = Form(self._sample(rows.seed, 0, 0), "sample 0", axis=0)
        super().__init__(rows, self._form.rows if rows.rows else ())

    def _sample(self, seed: int, epoch: int, row: int) -> dict[str, NDArray[Any]]:
        token = _loading.set(_Loading(seed, epoch, row))
        try:
            return arrays_in(self._dataset[row])
        except Exception as error:
            error.add_note(f"Raised while loading sample {row}, in epoch {epoch}.")
            raise
        finally:
            _loading.reset(token)

    def _load(self, rows: NDArray[np.int64], out: Sequence[NDArray[Any]], epoch: int) -> None:
        numbers = rows.tolist()

        def load(place: int) -> None:
            row = numbers[place]
            arrays = self._form.in_order(self._sample(self.seed, epoch, row), f"sample {row}")
            for batch, array in zip(out, arrays, strict=True):
                batch[place] = array

        self._loaders.run(load, len(numbers))

    def _release(self) -> None:
        self._loaders.close()
