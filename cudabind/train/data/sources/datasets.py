"""Batches from an indexable dataset, loaded sample by sample."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, Unpack

import numpy as np
from numpy.typing import NDArray

from cudabind.errors import Error
from cudabind.train.data.sources.data_loaders import collation_by
from cudabind.train.data.sources.fingerprints import fingerprint, names_of, probe, undoing_global_draws
from cudabind.train.data.sources.forms import BatchForm, SampleForm
from cudabind.train.data.sources.items import Parts
from cudabind.train.data.sources.loaders import Loaders
from cudabind.train.data.sources.protocol import Filled, Room, begins_epoch, read_through
from cudabind.train.data.sources.rows import OrderSettings, RowSource, order_of
from cudabind.train.data.sources.shuffling import Purpose, random_bits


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
    """The random generator of the sample that is being loaded, for a dataset's `__getitem__`. Never waits.

    It follows from the source's seed, the epoch and the row. So no two ranks, threads or epochs share one,
    and a run repeats with any number of threads.

    Raises:
        Error: No `DatasetSource` is loading a sample on this thread.
    """
    if (it := _loading.get(None)) is None:
        raise Error("sample_random() is for a dataset's __getitem__, while a DatasetSource calls it")
    it.random = it.random or np.random.Generator(random_bits(it.seed, Purpose.SAMPLE, it.epoch, it.row))
    return it.random


class DatasetSource(RowSource):
    """Batches from anything with `len` and `[row]`, such as a torch Dataset, loaded on several threads.

    A sample is an array or a number, or tuples, lists and mappings of them. Mappings keep their keys, and a
    sample without any is flattened into a tuple. Text and other objects give a list for each batch.

    Making the source waits for sample 0, or with `collate` for the first batch, which fixes the fields and
    their dtypes. When a later batch is read, a sample whose fields change raises `ValueError`, as does one
    whose shape changes without `collate`. A change of dtype raises `TypeError`.

    Args:
        dataset: It is kept alive.
        batch_size: The rows of one rank's batch.
        threads: How many call the dataset at once. By default the number is tuned as batches load, from 1 to
            16. Give 1 if the dataset is not thread-safe, as when it seeks in a shared file, or if its draws
            from a global generator must repeat.
        collate: Makes a ready batch of a list of samples, as torch's `collate_fn` does. Without it, samples
            are stacked.
        **order: `shuffle`, `seed`, `rank`, `size`, `epochs` and `drop_last`, as for `ArraySource`.

    Raises:
        TypeError: The dataset lacks `__len__` or `__getitem__`.
        ValueError: The first sample has no array or number.

    Examples:
        >>> source = train.DatasetSource([{"x": [1, 2], "name": "a"}, {"x": [3, 4], "name": "b"}], 2)
        >>> batch = next(iter(source))
        >>> batch["x"].tolist(), batch["name"]
        ([[1, 2], [3, 4]], ['a', 'b'])
    """

    _changes_shape = True

    def __init__(
        self,
        dataset: _Dataset,
        batch_size: int,
        *,
        threads: int | None = None,
        collate: Callable[[list[Any]], object] | None = None,
        **order: Unpack[OrderSettings],
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"a dataset has __len__ and __getitem__, and {type(dataset).__name__} has not. "
                "Give an iterable of ready batches to the Prefetcher itself."
            )
        self._dataset, self._loaders = dataset, Loaders(threads)
        self._collate = collate
        # `_probe` runs beside the prefetch thread, and a collate function need not be safe on several.
        self._lock, self._is_alone = threading.RLock(), threads == 1
        self._form: SampleForm | BatchForm | None = None
        self._paths = []
        rows, fields = order_of(len(dataset), batch_size, order), []
        if rows.rows and collate is None:
            self._form = SampleForm(first := self._sample(rows.seed, 0, 0, apart=True))
            self._paths, fields = list(self._form.rows), list(self._form.rows.values())
        elif rows.rows and collate is not None:
            count = min(rows.rows, rows.batch_size)
            batch = collate([self._sample(rows.seed, 0, row) for row in range(count)])
            self._form, first = BatchForm(batch, collation_by(collate, count)), Parts(batch, is_sample=False)
            self._paths = self._form.paths
            fields = [it._replace(shape=it.shape[1:]) for it in self._form.fields[: len(self._paths)]]
        self._beginning = fingerprint(first.arrays) if rows.rows else None
        self._batch_size = rows.batch_size if rows.rows else 0
        super().__init__(rows, fields)

    def _sample(self, seed: int, epoch: int, row: int, apart: bool = False) -> Any:
        token = _loading.set(_Loading(seed, epoch, row))
        try:
            sample = self._dataset[row]
            return Parts(sample, is_sample=True) if apart else sample
        except Exception as error:
            error.add_note(f"Raised while loading sample {row}, in epoch {epoch}.")
            raise
        finally:
            _loading.reset(token)

    def _names(self) -> list[str]:
        with self._lock:
            return names_of((self._dataset, self._collate))

    def _probe(self, names: list[str]) -> tuple[list[str], list[str]]:
        """With one thread, draws from global generators repeat, whenever this comes between two batches."""

        def load(epoch: int, row: int) -> object:
            sample = self._sample(self.seed, epoch, row)
            return sample if self._collate is None else self._collate([sample])

        with self._lock, undoing_global_draws() if self._is_alone else nullcontext():
            return probe(names, self._order.rows, load)

    def _fill(self, index: int, room: Room) -> Filled | None:
        with self._lock if self._is_alone else nullcontext():
            return self._load_batch(index, room)

    def _load_batch(self, index: int, room: Room) -> Filled | None:
        if (rows := self._rows_of(index)) is None or (form := self._form) is None:
            return None
        numbers, epoch = rows.tolist(), self._order.locate(index)[0]
        if isinstance(form, BatchForm):
            return form.fill(self._collated(form, numbers, epoch), index, room)
        out = room(self.fields)
        objects: list[dict[str, object]] = [{}] * len(numbers)

        def load(place: int) -> None:
            parts = self._sample(self.seed, epoch, row := numbers[place], apart=True)
            for batch, array in zip(out, form.in_order(parts, f"sample {row}"), strict=True):
                batch[place] = array
            objects[place] = parts.objects

        self._loaders.run(load, len(numbers))
        return Filled(form.builder(objects), None if len(numbers) == len(out[0]) else len(numbers))

    def _collated(self, form: BatchForm, numbers: list[int], epoch: int) -> object:
        assert self._collate is not None
        # Few collators take an empty list. So a rank without rows collates row 0, and drops it.
        wanted = numbers or [0]
        samples: list[object] = [None] * len(wanted)

        def load(place: int) -> None:
            samples[place] = self._sample(self.seed, epoch, wanted[place])

        self._loaders.run(load, len(wanted))
        with self._lock:
            batch = self._collate(samples)
        return batch if numbers else form.without_rows(batch)

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """As `ArraySource.read`. With `collate`, a batch that does not fit `out` raises `ValueError`."""
        if self._collate is not None:
            return read_through(self._fill, index, out)
        if (filled := self._fill(index, lambda fields: out)) is None:
            return None
        return len(out[0]) if filled.rows is None else filled.rows

    def _begins_epoch(self, index: int) -> bool:
        return begins_epoch(index, self._order.locate)

    def _release(self) -> None:
        self._loaders.close()
