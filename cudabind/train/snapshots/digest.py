"""A snapshot's checksum, and whether it is sound, from pieces of its tensors that come in any order."""

import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # as CRC-32 has them, with the highest power in the lowest bit


def _product(first: int, second: int) -> int:
    product = 0
    while first:
        if first & _ONE:
            product ^= second
        first, second = first << 1 & 0xFFFFFFFF, second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product


@lru_cache(4096)
def _shift(nbytes: int) -> int:
    """The factor by which a CRC is carried past so many bytes."""
    if nbytes <= 1:
        return _ONE >> 8 * nbytes
    square = _product(half := _shift(nbytes // 2), half)
    return _product(square, _shift(1)) if nbytes % 2 else square


class Digest:
    """`add` is the `inspect` of `load_tensors` and `save_tensors`."""

    def __init__(self, tensors: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        self._tensors = tensors
        self._pieces: dict[str, list[tuple[int, int, int]]] = {name: [] for name in tensors}
        self.must_be_finite: set[str] = set()
        self.must_be_numbers: set[str] = set()
        self.sound = True

    def add(self, name: str, offset: int, data: NDArray[np.uint8]) -> None:
        self._pieces[name].append((offset, len(data), zlib.crc32(data.data)))
        if name in self.must_be_finite or name in self.must_be_numbers:
            values = data.view(self._tensors[name][1])
            if not (np.isfinite(values) if name in self.must_be_finite else values == values).all():
                self.sound = False

    def checksum(self, header: str) -> str:
        crc = zlib.crc32(header.encode())
        for name, (shape, dtype) in sorted(self._tensors.items()):
            crc = zlib.crc32(f"{name} {name_of(dtype)} {list(shape)}".encode(), crc)
            for _, nbytes, own in sorted(self._pieces[name]):
                crc = _product(_shift(nbytes), crc) ^ own
        return f"{crc:08x}"


@lru_cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which is slow to get
