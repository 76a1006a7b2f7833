"""Which rows make up which batch: the part that all sources with numbered rows share."""

import copy
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from cudabind.errors import Closed
from cudabind.train.checks import at_least
from cudabind.train.data.sources.protocol import Field, Internals, Source, fill_of, is_built_in, new_arrays
from cudabind.train.data.sources.shuffling import Shuffle

_BLOCK_ROWS = 8192  # looked up at a time: enough to hide NumPy's overhead, and too few to stall a step


class OrderSettings(TypedDict, total=False):
    """As `ArraySource` takes them."""

    shuffle: bool
    seed: int
    rank: int
    size: int
    epochs: int | None
    drop_last: bool


class Start(NamedTuple):
    """This `batch` begins at `place` in the order of `epoch`, where another batch size had left off."""

    batch: int
    epoch: int
    place: int


def checked_rank(rank: int, size: int) -> tuple[int, int]:
    if (rank := at_least(0, "rank", rank)) >= (size := at_least(1, "size", size)):
        raise ValueError(f"rank {rank} is outside size {size}")
    return rank, size


def total_batches(each_epoch: int | None, epochs: int | None) -> float | None:
    """None if it is not known."""
    return math.inf if epochs is None else each_epoch and each_epoch * epochs


class Order:
    """Any batch's rows follow from its number and `start`, so that resuming needs nothing else."""

    def __init__(
        self,
        rows: int,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        size: int = 1,
        epochs: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.rows, self.shuffle, self.drop_last = rows, shuffle, drop_last
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.seed = at_least(0, "seed", seed)
        self.rank, self.size = checked_rank(rank, size)
        self.epochs = None if epochs is None else at_least(0, "epochs", epochs)
        self.stride = self.batch_size * self.size
        self.batches_per_epoch = self.batches_from(0)
        self._block_batches = max(_BLOCK_ROWS // self.batch_size, 1)
        # Each is replaced whole, so that several threads may read one source.
        self._shuffle: tuple[int, Shuffle] | None = None
        self._block: tuple[tuple[int, int], NDArray[np.int64]] | None = None
        self.start: Start | None = None

    def batches_from(self, place: int) -> int:
        left = max(self.rows - place, 0)
        return left // self.stride if self.drop_last else -(-left // self.stride)

    def index_at(self, epoch: int, place: int) -> int:
        """The number for a batch that begins there, such that its epoch ends at the usual one."""
        return (epoch + 1) * self.batches_per_epoch - self.batches_from(place)

    def locate(self, index: int) -> tuple[int, int, int]:
        """A batch's epoch, the place from which that epoch is cut, and its number counted from there."""
        start = self.start
        if start is not None and index >= start.batch:
            if (step := index - start.batch) < self.batches_from(start.place):
                return start.epoch, start.place, step
            index = self.index_at(start.epoch, start.place) + step
        epoch, step = divmod(index, self.batches_per_epoch or 1)
        return epoch, 0, step

    def place_of(self, index: int) -> tuple[int, int]:
        """A batch's epoch, and how many rows of that epoch's order all ranks have had before it."""
        epoch, first, step = self.locate(index)
        return epoch, first + step * self.stride

    def full_batches_from(self, index: int) -> int:
        """How many in a row, up to the end of that epoch or `start`, have all their rows on every rank."""
        epoch, place = self.place_of(index)
        full = 0 if self.epochs is not None and epoch >= self.epochs else (self.rows - place) // self.stride
        return min(full, self.start.batch - index) if self.start and index < self.start.batch else full

    def rows_of(self, index: int, batches: int = 1) -> NDArray[np.int64] | None:
        """With those of further `batches`, as far as they have been looked up together."""
        epoch, first, step = self.locate(index)
        if not self.batches_per_epoch or (self.epochs is not None and epoch >= self.epochs):
            return None
        within = step % self._block_batches
        key, block = (epoch, first + (step - within) * self.stride), self._block
        if block is None or block[0] != key:
            block = self._block = key, self._look_up(*key)
        # Now, while steps are queued: after an epoch, many loops let the device run dry.
        if step + 1 == self.batches_per_epoch > self._block_batches:
            self._block = (epoch + 1, 0), self._look_up(epoch + 1, 0)
        return block[1][within * self.batch_size : (within + batches) * self.batch_size]

    def _look_up(self, epoch: int, place: int) -> NDArray[np.int64]:
        # Ranks take turns row by row, so that a short batch is shared evenly.
        end = min(place + self._block_batches * self.stride, self.rows)
        places = np.arange(place + self.rank, end, self.size)
        if not self.shuffle:
            return places
        shuffle = self._shuffle
        if shuffle is None or shuffle[0] != epoch:
            shuffle = self._shuffle = epoch, Shuffle(self.rows, self.seed, epoch)
        return shuffle[1].rows_at(places)


def order_of(rows: int, batch_size: int, settings: OrderSettings) -> Order:
    if unknown := settings.keys() - OrderSettings.__annotations__:
        known = ", ".join(OrderSettings.__annotations__)
        raise TypeError(f"a source has no setting {min(unknown)!r}. Those of the order are {known}.")
    return Order(rows, batch_size, **settings)


class RowSource(Internals):
    """A source whose rows can be read in any order."""

    def __init__(self, order: Order, rows: Sequence[Field]) -> None:
        self.fields: Final[tuple[Field, ...]] = tuple(
            Field((order.batch_size, *shape), dtype) for shape, dtype in rows
        )
        """The shape and dtype of each array of a full batch."""
        self.batches_per_epoch: Final[int] = order.batches_per_epoch
        """The same on every rank."""
        self.seed: Final[int] = order.seed
        """Fixes the shuffle, and a `Transform`'s draws."""
        self.rank: Final[int] = order.rank
        """Which share of each step's rows this source gives."""
        self.size: Final[int] = order.size
        """The number of ranks that share the rows."""
        self._order = order
        self._total_batches = total_batches(order.batches_per_epoch, order.epochs)
        self._closed = False
        self._copies = weakref.WeakSet[RowSource]()
        self._original: RowSource | None = None  # if this is a copy

    def _load(self, rows: NDArray[np.int64], out: Sequence[NDArray[Any]]) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        """Drop references, and no more: a read may be under way on another thread."""

    def _rows_of(self, index: int) -> NDArray[np.int64] | None:
        self._require_open()
        return self._order.rows_of(index)

    def _require_open(self) -> None:
        if self._closed:
            raise Closed(f"the {type(self).__name__} is closed")

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """Load one batch, and wait until it is there.

        Args:
            index: The batch's number, counted through all epochs.
            out: An array for each of `fields`, whose first rows are written.

        Returns:
            The number of rows, or None past the end.

        Raises:
            Closed: The source is closed.
        """
        if (rows := self._rows_of(index)) is None:
            return None
        self._load(rows, out)
        return len(rows)

    def __iter__(self) -> Iterator[Any]:
        """Every batch from the first, in new arrays."""
        fill = fill_of(self)
        for index in itertools.count():
            if (batch := new_arrays(fill, index)) is None:
                return
            arrays, (build, _) = batch
            yield tuple(arrays) if build is None else build(arrays)

    def close(self) -> None:
        """Let go of files and threads, as dropping the source does. Never waits."""
        for source in (self, *self._copies):
            source._closed = True
            source._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def for_one_reader(source: Source) -> Source:
    """A copy with its own order, since a resumed run's `Order.start` must not move other readers' rows."""
    is_ours = type(source).__module__.startswith(__package__)  # a subclass may have state of its own
    if not (isinstance(source, RowSource) and is_ours and is_built_in(source)):
        return source
    own = copy.copy(source)
    own._order, own._original = copy.copy(source._order), source._original or source
    source._copies.add(own)
    return own
