"""Shards one source: its batches go to the ranks in turn."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Final

from numpy.typing import NDArray

from cudabind.errors import Closed
from cudabind.train.data.sources.forms import copy_into
from cudabind.train.data.sources.loaders import raise_if_abandoned, this_reader
from cudabind.train.data.sources.protocol import (
    Field,
    Filled,
    Internals,
    Room,
    Source,
    fill_of,
    internals_of,
    new_arrays,
    read_through,
)
from cudabind.train.data.sources.rows import for_one_reader

_ROUNDS_KEPT = 4  # behind a rank's latest, so that it can seek back to a batch that it had fetched ahead
_ROUNDS_APART = 16  # that the ranks' positions may be, after a stop while the source was stalled
_ROUNDS_AHEAD = 64  # a request past so many is a seek, and the batches in between are not wanted

_Batch = tuple[list[NDArray[Any]], Filled]


class Sharder:
    """Reads in order, on whichever prefetch thread asks first, and holds the batches of the other `ranks`.

    Those are this process's. Any other's batches are skipped.
    """

    def __init__(self, source: Source, ranks: Iterable[int], size: int) -> None:
        self.source: Final = for_one_reader(source)
        self.size: Final = size
        self._held: dict[int, dict[int, _Batch | Exception | None]] = {rank: {} for rank in ranks}
        self._fill = fill_of(self.source)
        self._next = 0
        self._failure: Exception | None = None  # which stands for all later batches too
        self._lock = threading.Lock()

    def fill(self, rank: int, index: int, room: Room) -> Filled | None:
        wanted, own = index * self.size + rank, self._held[rank]
        if len(self._held) == 1:
            return self._fill(wanted, room)
        if index not in own:  # looked at first, so that a slow read holds up no batch that is there
            with self._lock:
                if index not in own:
                    self._read_up_to(rank, index)
        batch = own[index]
        for old in [each for each in own.copy() if not index - _ROUNDS_KEPT <= each]:
            own.pop(old, None)
        if isinstance(batch, Exception):
            del own[index]
            raise batch
        if batch is None:
            return None
        arrays, filled = batch
        fields = tuple(Field(it.shape, it.dtype) for it in arrays)
        for target, array in zip(room(fields), arrays, strict=True):
            copy_into(target, array)
        return filled

    def _read_up_to(self, rank: int, index: int) -> None:
        ahead, place = index * self.size + rank - self._next, (self._next, self._failure)
        if not 0 <= ahead < _ROUNDS_AHEAD * self.size:
            self._next, self._failure = max(index - _ROUNDS_APART, 0) * self.size, None
        while index not in self._held[rank]:
            turn, taker = divmod(self._next, self.size)
            try:
                raise_if_abandoned()
                if turn not in self._held[taker]:
                    self._held[taker][turn] = self._failure or new_arrays(self._fill, self._next)
            except Exception as error:
                if ahead < 0:  # this rank may have yet to follow the others' seek, so their place stands
                    self._next, self._failure = place
                    raise
                if isinstance(error, Closed) and this_reader.abandoned():
                    raise
                self._held[taker][turn] = self._failure = error
            self._next += 1


class Shard(Internals):
    """One rank's source."""

    _changes_shape = True

    def __init__(self, sharder: Sharder, rank: int) -> None:
        self.fields: Final = sharder.source.fields
        self.seed: Final = getattr(sharder.source, "seed", 0)
        self.rank: Final = rank
        self.size: Final = sharder.size
        self._sharder = sharder
        whole = internals_of(sharder.source)
        self._total_batches = whole._total_batches and whole._total_batches / sharder.size
        self._paths, self._batch_size = whole._paths, whole._batch_size

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        return read_through(self._fill, index, out)

    def _fill(self, index: int, room: Room) -> Filled | None:
        return self._sharder.fill(self.rank, index, room)

    def _begins_epoch(self, index: int) -> bool:
        """For every rank of the round, since any of them may be the one that reads."""
        begins = internals_of(self._sharder.source)._begins_epoch
        return any(map(begins, range(index * self.size, (index + 1) * self.size)))
