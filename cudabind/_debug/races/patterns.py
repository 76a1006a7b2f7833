"""The bytes of an operand that has gaps, so that work on different columns or rows is no race."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cudabind._engine import Buffer, layout_in_use
from cudabind.core.copy.axes import runs_between, table_of

_MOST_RUNS = 1 << 20  # with more, an operand counts as all the memory that it spans


class Pattern:
    """Runs of one length."""

    def __init__(self, starts: NDArray[np.int64], run: int) -> None:
        self._starts, self._run = np.unique(starts), run
        self.key = hash(self._starts.tobytes()), run

    @staticmethod
    def whole(start: int, end: int) -> Pattern:
        return Pattern(np.array([start]), end - start)

    @staticmethod
    def of(buffer: Buffer) -> Pattern | None:
        layout = layout_in_use(buffer)
        if layout.gaps is None or layout.rows is ...:
            return None
        shape, strides, starts = layout.shape, layout.gaps, np.array([buffer.ptr])
        if layout.rows is not None:
            shape, strides, starts = shape[1:], strides[1:], buffer.ptr + layout.rows * strides[0]
        if not layout.nbytes:
            return Pattern(starts[:0], 0)
        runs = runs_between(shape, strides, shape, strides, layout.dtype.itemsize, False)
        if runs is None or layout.nbytes > _MOST_RUNS * runs.run:
            return None
        return Pattern(table_of(runs, starts, starts)[0], runs.run)

    def shared_with(self, other: Pattern) -> int:
        """In bytes."""
        return int((other._before(self._starts + self._run) - other._before(self._starts)).sum())

    def _before(self, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many of its bytes lie before each address."""
        begun = np.searchsorted(self._starts, addresses)
        last = np.append(0, self._starts + self._run)[begun]
        return np.asarray(begun * self._run - np.maximum(last - addresses, 0))
