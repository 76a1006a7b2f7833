"""Reads a mapped array of any layout through RowGather. NumPy would die of SIGBUS if the file shrank."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather

_MOST_PIECES = 1 << 18  # in one gather, since each takes an index


def is_plain(array: NDArray[Any]) -> bool:
    """Whether RowGather's threads can copy its rows straight into a batch."""
    return array.dtype == array.dtype.newbyteorder("=") and array.flags.c_contiguous


class MappedRows:
    """Gathers raw pieces: the rows of an array in C order, or the elements of one in Fortran order."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, elements = array, math.prod(array.shape[1:])
        self._pieces_a_row = 1 if array.flags.c_contiguous else elements
        self._piece_bytes = array.itemsize * elements // self._pieces_a_row
        pieces = array.ravel("K").view(np.uint8).reshape(len(array) * self._pieces_a_row, self._piece_bytes)
        self._gather = RowGather([pieces])

    @cached_property
    def _first_row(self) -> NDArray[np.int64]:
        """The numbers of its pieces. Each later row's are one higher."""
        if self._pieces_a_row == 1:
            return np.zeros(1, np.int64)
        return (
            len(self._array) * np.arange(self._pieces_a_row).reshape(self._array.shape[1:], order="F").ravel()
        )

    def __len__(self) -> int:
        return len(self._array)

    def tasks(
        self, rows: NDArray[np.int64], out: NDArray[Any], places: NDArray[np.int64]
    ) -> Iterator[partial[None]]:
        step = max(_MOST_PIECES // self._pieces_a_row, 1)
        for start in range(0, len(rows), step):
            yield partial(self._read, rows[start : start + step], out, places[start : start + step])

    def _read(self, rows: NDArray[np.int64], out: NDArray[Any], places: NDArray[np.int64]) -> None:
        numbers = (rows[:, None] + self._first_row).ravel()
        raw = np.empty((len(numbers), self._piece_bytes), np.uint8)
        self._gather.into([raw])(numbers)
        out[places] = np.ndarray((len(rows), *self._array.shape[1:]), self._array.dtype, raw)
