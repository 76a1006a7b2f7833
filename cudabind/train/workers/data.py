"""Turns the data that `fit` was given into each worker's source."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from cudabind.train.checks import at_least
from cudabind.train.data.sources.arrays import ArraySource
from cudabind.train.data.sources.data_loaders import share_of
from cudabind.train.data.sources.items import has_columns, is_table
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.protocol import Source, length_of
from cudabind.train.data.sources.sharding import Shard, Sharder
from cudabind.train.workers.running import Worker

Data = (
    tuple[Any, ...]
    | Mapping[Any, Any]
    | Source
    | Iterable[object]
    | Callable[[Worker], Source | Iterable[object]]
)
_FORMS = (
    "a tuple of arrays, a mapping of columns, a source, an iterable of batches, "
    "or a function that gives a worker's own"
)


def _are_arrays(data: object) -> bool:
    if not isinstance(data, tuple):
        return has_columns(data)
    # A tuple of nothing but mappings is one of batches.
    arrays = [each for each in data if not isinstance(each, Mapping)]
    return all(hasattr(each, "shape") for each in arrays) and bool(arrays or not data)


def _share_of(data: object) -> tuple[int, int] | None:
    """The rank and size for which the data is sharded already."""
    if isinstance(data, IterableSource) and (share := share_of(data._batches)):
        return share
    if isinstance(data, Source):
        return (getattr(data, "rank", 0), size) if (size := getattr(data, "size", 1)) > 1 else None
    return None if _are_arrays(data) else share_of(data)


def is_function(data: object) -> bool:
    return not (isinstance(data, Source | Iterable) or has_columns(data))


def require_data(name: str, data: object, forms: str = _FORMS) -> None:
    if has_columns(data) or (isinstance(data, list) and all(map(is_table, data))):
        return
    if isinstance(data, str | bytes | os.PathLike) or hasattr(data, "shape"):
        problem = f"one {type(data).__name__}"
    elif isinstance(data, list) and all(hasattr(each, "shape") for each in data):
        problem = "a list of arrays, which could be either fields or batches"
    elif not (isinstance(data, Source | Iterable) or callable(data)):
        problem = f"a {type(data).__name__}"
    else:
        return
    raise TypeError(f"{name} must be {forms}, not {problem}. See NpySource, HDF5Source and DatasetSource.")


class Feeding:
    """`ranks` are this process's, of `size`."""

    def __init__(
        self,
        data: Data,
        ranks: Iterable[int],
        size: int,
        *,
        batch_size: int | None,
        epochs: int | None,
        endless: bool,
        shuffle: bool | None,
        drop_last: bool,
        seed: int,
    ) -> None:
        require_data("data", data)
        if _are_arrays(data):
            if batch_size is None:
                raise ValueError("arrays need a batch_size")
            if at_least(1, "batch_size", batch_size) % size:
                raise ValueError(
                    f"batch_size counts the rows of all workers, so it must be a multiple of {size}, "
                    f"not {batch_size}"
                )
        elif batch_size is not None or shuffle is not None or drop_last:
            raise ValueError("batch_size, shuffle and drop_last are for a tuple of arrays, or for columns")
        # Once for all workers: an .npz reads a column each time that it is asked for one.
        self._data: Any = dict(data) if isinstance(data, Mapping) else data
        self._ranks, self._size, self._seed = list(ranks), size, seed
        self._rows, self._shuffle = (batch_size or 0) // size, shuffle is not False
        self._drop_last = drop_last
        self._epochs, self._endless = None if epochs is None else at_least(0, "epochs", epochs), endless
        self._sharder: Sharder | None = None
        self._tests: list[object] = []
        self._lock = threading.Lock()
        self._is_sharded = self.is_sharded("data", data)

    def is_sharded(self, name: str, data: object) -> bool:
        """Whether it is this process's own part. One that is another's, or one of several's, is refused."""
        if self._size == 1 or (share := _share_of(data)) is None:
            return False
        if (self._ranks, self._size) == ([share[0]], share[1]):
            return True
        here = f"rank {self._ranks[0]} of" if len(self._ranks) == 1 else "all ranks of"
        raise ValueError(
            f"{name} is sharded already, for rank {share[0]} of {share[1]}, but this process runs {here} "
            f"{self._size}, so rows would be lost. Give it unsharded, or give a function that makes each "
            "worker's own from worker.rank and worker.size."
        )

    def _epochs_of(self, data: Any) -> int | None:
        if self._epochs is not None:
            return self._epochs
        # A stream of batches, which a DataLoader may be too, has no length.
        return None if self._endless and length_of(data) is not None else 1

    def _as_source(self, data: Any, rank: int, size: int) -> Source:
        if not isinstance(data, Source):
            return IterableSource(data, epochs=self._epochs_of(data), seed=self._seed, rank=rank, size=size)
        if self._epochs is not None:
            raise ValueError(f"a {type(data).__name__} has its own end: give the epochs to it, not to fit")
        return data

    def training(self, worker: Worker) -> Source:
        data, rank, size = self._data, worker.rank, self._size
        if _are_arrays(data):
            order = self._shuffle, self._seed, rank, size, self._epochs_of(data)
            return ArraySource(data, self._rows, *order, drop_last=self._drop_last)
        if is_function(data):
            return self._as_source(_own(data(worker)), rank, size)
        if size == 1 or self._is_sharded:
            return self._as_source(data, rank, size)
        with self._lock:
            self._sharder = self._sharder or Sharder(self._as_source(data, 0, 1), self._ranks, size)
        return Shard(self._sharder, rank)

    def test(self, data: Any, worker: Worker, batch_size: int) -> Source:
        """All of it, or what a function gives. Its batches are a worker's, which the model has room for."""
        if _are_arrays(data):
            return ArraySource(data, max(batch_size, 1), epochs=1)
        if is_function(data):
            data = () if (given := data(worker)) is None and worker.rank else _own(given)
            with self._lock:  # one object that it gives to several threads is read by one
                data = () if any(data is each for each in self._tests) else data
                self._tests.append(data)
        return data if isinstance(data, Source) else IterableSource(data)

    def close(self) -> None:
        """A DataLoader's workers end with the last reference to its pass, which a traceback must not hold."""
        self._tests.clear()
        if self._sharder is not None and not isinstance(self._data, Source):
            cast(IterableSource, self._sharder.source).close()


def _own(data: object) -> object:
    """Checks what a function has given for one worker."""
    if _are_arrays(data) and (has_columns(data) or data):
        raise TypeError("a worker's own data must be a source or batches: put arrays in an ArraySource")
    require_data("a worker's own data", data, "a source or an iterable of batches")
    return data
