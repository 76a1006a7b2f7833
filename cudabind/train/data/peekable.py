"""A solver's batches. One that has been taken is held until it is used, so that an exception loses none."""

import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from cudabind.core import PreparedSequence, Stream
from cudabind.train.batches import Batch, require_batch
from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.data.prefetch.slots import Slot
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.protocol import Source
from cudabind.train.data.sources.rows import Order, RowSource, Start
from cudabind.train.data.sources.same_rows import has_fixed_rows
from cudabind.train.data.sources.sharding import Shard


def require_delivery(batches: object, stream: Stream) -> None:
    if isinstance(batches, Prefetcher) and batches.stream is not stream:
        raise ValueError("the Prefetcher must deliver to the solver's own stream")


def _forget(reference: weakref.ref[Order], start: Start) -> None:
    """A start belongs to one prefetcher's count of batches, and the source may outlive that."""
    if (order := reference()) is not None and order.start is start:
        order.start = None


def _has_processes(source: object) -> bool:
    """An iterable that hides a DataLoader has started that one's workers, for its first batch."""
    if not isinstance(source, IterableSource) or isinstance(source._batches, list | tuple):
        return False
    if (workers := getattr(source._batches, "num_workers", None)) is not None:
        return bool(workers)
    return "multiprocessing" in sys.modules and bool(sys.modules["multiprocessing"].active_children())


class PeekableBatches:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: Any = batches
        self._iterator = iter(batches)
        self.prefetcher = prefetcher = batches if isinstance(batches, Prefetcher) else None
        self._seekable = hasattr(batches, "seek") and hasattr(batches, "position")
        self.held: Batch | None = None
        # A prefetcher leaves the held batch's operations to `flush`, which takes other sequences along.
        self._unflushed = prefetcher._queue if prefetcher else PreparedSequence()
        self.flush = prefetcher._flush if prefetcher else self._unflushed.enqueue
        # The held batch's, as `Slot.keep_untouched` takes them, until any code but the solver's has run.
        self.slot: Slot | None = None
        self.note: Any = None
        source: Any = self.source
        self.sharded_to = source.size if isinstance(source, Shard) else 1
        source = source._sharder.source if isinstance(source, Shard) else source
        self.order = source._order if isinstance(source, RowSource | IterableSource) else None
        plain = isinstance(source, RowSource) and source._order.rows and has_fixed_rows(source)
        users = source._original if plain and source._original is not None else source  # which may outlive it
        self.arrays = weakref.ref(users) if plain else lambda: None  # a source of arrays or files
        # Weakly, so that closing the prefetcher still ends a DataLoader's workers.
        self.iterable = weakref.ref(source) if isinstance(source, IterableSource) else lambda: None
        self.has_processes = _has_processes(source)  # which a signal to the process group ends
        start = self.order.start if self.order else None
        if start is not None and (self.position or 0) * self.sharded_to < max(start.batch, 1):
            self.seek(self.position)  # the source is used again, after an earlier solver resumed it

    @property
    def source(self) -> Source | None:
        return self.prefetcher._source if self.prefetcher else None

    def peek(self, check: Callable[[], object], stream_timeout: float | None) -> Batch | None:
        """The next batch, or None at the end. `check` may raise while a prefetcher's source is late."""
        if self.held is None:
            try:
                if self.prefetcher is not None:
                    batch, self.note, self.slot = self.prefetcher._take(check, True, stream_timeout)
                else:
                    batch = next(self._iterator)
            except StopIteration:
                return None
            if self.note is None:
                require_batch(batch)
            self.held = batch
        return self.held

    def expose(self) -> None:
        """Before the user's code runs, which may use the held batch or the prefetcher."""
        self.slot = self.note = None
        if self._unflushed:
            self.flush()

    def next_is_safe(self) -> bool:
        """Whether no source's death or stall can come between this rank and the batch after the held one."""
        return self.prefetcher is None or self.prefetcher._next_is_known

    @property
    def position(self) -> int | None:
        return int(self._batches.position) - (self.held is not None) if self._seekable else None

    @property
    def left(self) -> float | None:
        """How many batches are to come, if that is known. They may be infinitely many."""
        if self.prefetcher is not None:
            if (total := self.prefetcher._total_batches) is None:
                return None
            if (order := self.order) is not None and order.start is not None:
                total += (order.start.batch - order.index_at(*order.start[1:])) / self.sharded_to
            return total - self.prefetcher.position
        return None if (left := operator.length_hint(self._iterator, -1)) < 0 else left

    def seek(self, position: int | None, start: Start | None = None) -> None:
        """`start` takes the place of the one that the source's order has."""
        if self._seekable and position is not None:
            if self.order is not None:
                if start is not None and start is not self.order.start:
                    weakref.finalize(self._batches, _forget, weakref.ref(self.order), start)
                self.order.start = start
            self._batches.seek(position)
            self._iterator, self.held = iter(self._batches), None

    def go_back(self, batches: int) -> None:
        if (position := self.position) is not None:
            self.seek(position - batches, self.order.start if self.order else None)
