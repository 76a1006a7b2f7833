"""Seeded random streams and shuffles. A saved position relies on them, so they must never change.

They use PCG64's raw output alone, which NumPy keeps the same in every version, unlike its `permutation`.
"""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

_MOST_SORTED = 4096  # the network below needs a few dozen values a side to mix well
_ROUNDS = 3  # on each side


class Purpose(IntEnum):
    SHUFFLE = 0
    SAMPLE = 1
    TRANSFORM = 2
    DATA_LOADER = 3


def random_bits(seed: int, purpose: Purpose, *numbers: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(purpose), *numbers)))


class Shuffle:
    """A permutation of `range(rows)` that can be looked up in parts, and takes memory as its square root.

    So an epoch of billions of rows starts at once. It is a Feistel network on a grid of at least `rows`
    cells: each round shifts one coordinate by a random amount that the other picks.
    """

    def __init__(self, rows: int, seed: int, epoch: int) -> None:
        bits = random_bits(seed, Purpose.SHUFFLE, epoch)
        self._rows = rows
        self._sorted = np.argsort(bits.random_raw(rows), kind="stable") if rows <= _MOST_SORTED else None
        if self._sorted is None:
            self._side = side = math.isqrt(rows - 1) + 1
            shifts = (bits.random_raw((_ROUNDS, 2, side)) % side).astype(np.int64)
            self._shifts = np.tile(shifts, _ROUNDS + 1)  # so that the rounds need no division

    def rows_at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._sorted is not None:
            return self._sorted[places]
        rows = self._scramble(places)
        # A cell past the end is sent on until it lands inside, which keeps the whole a permutation.
        while len(outside := np.flatnonzero(rows >= self._rows)):
            rows[outside] = self._scramble(rows[outside])
        return rows

    def _scramble(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        side = self._side
        y = cells // side
        x = cells - y * side
        for by_x, by_y in self._shifts:
            y += by_x.take(x)
            x += by_y.take(y)
        y -= y // side * side  # NumPy's % is several times slower
        x -= x // side * side
        return y * side + x
