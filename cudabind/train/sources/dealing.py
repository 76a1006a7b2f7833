"""Deals one source's batches to the ranks in turn, as cards are."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from cudabind.errors import Closed
from cudabind.train.sources.loaders import raise_if_abandoned, this_reader
from cudabind.train.sources.protocol import Source

_ROUNDS_KEPT = 4  # behind a rank's latest, so that it can seek back to a batch that it had fetched ahead
_ROUNDS_APART = 16  # that the ranks' positions may be, after a stop while the source was stalled
_ROUNDS_AHEAD = 64  # a request past so many is a seek, and the batches in between are not wanted


class Dealer:
    """Reads in order, on whichever prefetch thread asks first, and holds the batches of the other `ranks`.

    Those are this process's. Any other's batches are skipped.
    """

    def __init__(self, source: Source, ranks: Iterable[int], size: int) -> None:
        self.source: Final = source
        self.size: Final = size
        self._held: dict[int, dict[int, list[NDArray[Any]] | Exception | None]] = {rank: {} for rank in ranks}
        self._next = 0
        self._failure: Exception | None = None  # which stands for all later batches too
        self._lock = threading.Lock()

    def read(self, rank: int, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        wanted, own = index * self.size + rank, self._held[rank]
        if len(self._held) == 1:
            return self.source.read(wanted, out)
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
        for target, array in zip(out, batch, strict=True):
            target[: len(array)] = array
        return len(batch[0])

    def _read_up_to(self, rank: int, index: int) -> None:
        ahead, place = index * self.size + rank - self._next, (self._next, self._failure)
        if not 0 <= ahead < _ROUNDS_AHEAD * self.size:
            self._next, self._failure = max(index - _ROUNDS_APART, 0) * self.size, None
        while index not in self._held[rank]:
            turn, taker = divmod(self._next, self.size)
            try:
                raise_if_abandoned()
                if turn not in self._held[taker]:
                    self._held[taker][turn] = self._failure or self._batch(self._next)
            except Exception as error:
                if ahead < 0:  # this rank may have yet to follow the others' seek, so their place stands
                    self._next, self._failure = place
                    raise
                if isinstance(error, Closed) and this_reader.abandoned():
                    raise
                self._held[taker][turn] = self._failure = error
            self._next += 1

    def _batch(self, number: int) -> list[NDArray[Any]] | None:
        arrays = [np.empty(*field) for field in self.source.fields]
        rows = self.source.read(number, arrays)
        return None if rows is None else [array[:rows] for array in arrays]


class Hand:
    """One rank's source."""

    def __init__(self, dealer: Dealer, rank: int) -> None:
        self.fields: Final = dealer.source.fields
        self.seed: Final = getattr(dealer.source, "seed", 0)
        self.rank: Final = rank
        self.size: Final = dealer.size
        self._dealer = dealer
        total = getattr(dealer.source, "_total_batches", None)
        self._total_batches = total and total / dealer.size

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        return self._dealer.read(self.rank, index, out)
