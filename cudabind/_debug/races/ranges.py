"""A map from ranges of addresses."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Generic, TypeVar

_T = TypeVar("_T")
_START, _END = itemgetter(0), itemgetter(1)


class Ranges(Generic[_T]):
    """The value that was last put over each byte. A signal handler may use it in the middle of any call."""

    def __init__(self) -> None:
        self._pieces: list[tuple[int, int, _T]] = []  # sorted and apart
        self._changes = 0

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[tuple[int, int, _T]]:
        return iter(self._pieces.copy())

    def _reach(self, start: int, end: int) -> slice:
        return slice(bisect_right(self._pieces, start, key=_END), bisect_left(self._pieces, end, key=_START))

    def over(self, start: int, end: int) -> list[tuple[int, int, _T]]:
        pieces = self._pieces[self._reach(start, end)]
        return [piece for piece in pieces if max(piece[0], start) < min(piece[1], end)]

    def put(self, start: int, end: int, value: _T | None) -> None:
        """None clears the range."""
        while start < end:
            changes, pieces = self._changes, [] if value is None else [(start, end, value)]
            if covered := self._pieces[reach := self._reach(start, end)]:
                (first, _, left), (_, last, right) = covered[0], covered[-1]
                pieces = (
                    [(first, start, left)] * (first < start) + pieces + [(end, last, right)] * (end < last)
                )
            if changes == self._changes:
                self._pieces[reach], self._changes = pieces, changes + 1
                return

    def keep(self, wanted: Callable[[_T], bool]) -> None:
        """Drop the other values, unless a change comes between."""
        changes = self._changes
        pieces = [piece for piece in self if wanted(piece[2])]
        if changes == self._changes:
            self._pieces, self._changes = pieces, changes + 1
