"""A solver's batches. One that has been taken is held until it is used, so that an exception loses none."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from cudabind.core import Stream
from cudabind.train.batches import Batch, require_batch
from cudabind.train.prefetch import Prefetcher


def require_delivery(batches: object, stream: Stream) -> None:
    if isinstance(batches, Prefetcher) and batches.stream is not stream:
        raise ValueError("the Prefetcher must deliver to the solver's own stream")


class Supply:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches: Any = batches
        self._iterator = iter(batches)
        self.prefetched = isinstance(batches, Prefetcher)
        self._seekable = hasattr(batches, "seek") and hasattr(batches, "position")
        self.held: Batch | None = None

    def peek(self, check: Callable[[], object]) -> Batch | None:
        """The next batch, or None at the end. `check` may raise while a prefetcher's source is late."""
        if self.held is None:
            try:
                batch = self._batches.take(check=check) if self.prefetched else next(self._iterator)
            except StopIteration:
                return None
            require_batch(batch)
            self.held = batch
        return self.held

    @property
    def position(self) -> int | None:
        return int(self._batches.position) - (self.held is not None) if self._seekable else None

    @property
    def left(self) -> float | None:
        """How many batches are to come, if that is known. They may be infinitely many."""
        if self.prefetched:
            total: float | None = self._batches._total_batches
            return None if total is None else total - self._batches.position
        return None if (left := operator.length_hint(self._iterator, -1)) < 0 else left

    @property
    def strides(self) -> dict[str, Any]:
        """What a position means, if the batches say."""
        return {name: getattr(self._batches, name, None) for name in ("batch_size", "batches_per_epoch")}

    def seek(self, position: int | None) -> None:
        if self._seekable and position is not None:
            self._batches.seek(position)
            self._iterator, self.held = iter(self._batches), None

    def go_back(self, batches: int) -> None:
        if (position := self.position) is not None:
            self.seek(position - batches)
