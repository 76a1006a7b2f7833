"""Memory for host devices. It is poisoned when new and when freed, so that misuse shows."""

import ctypes
import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POISON = 0xFF  # NaN in every floating-point type
_ALIGNMENT = 256  # as on a GPU
_QUARANTINE_BYTES = 64 << 20


class _Span:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        # NumPy refuses a null pointer, which is what an empty buffer has.
        data = (address or _ALIGNMENT, False)
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": data, "version": 3}


def array_at(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: Sequence[int] | None = None,
    owner: object = None,
) -> NDArray[Any]:
    """An array over existing memory, which keeps `owner` alive and nothing else."""
    low, high = 0, math.prod(shape) * dtype.itemsize
    if strides is not None and high:
        low, high = bounds(shape, strides, dtype.itemsize)
    span = np.asarray(_Span(address + low, high - low, owner))
    return np.ndarray(shape, dtype, span, -low, strides if high else None)


def bounds(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Where the bytes of an array with elements begin and end, counted from its first element."""
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches) + itemsize


def poison(address: int, nbytes: int) -> None:
    ctypes.memset(address, _POISON, nbytes)


class HostMemory:
    def __init__(self) -> None:
        self._live: dict[int, NDArray[np.uint8]] = {}
        # Freed memory stays mapped for a while: a stale access then reads poison and does not crash.
        self._quarantine: deque[NDArray[np.uint8]] = deque()
        self.quarantined_bytes = 0
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> int:
        storage = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
        address = storage.ctypes.data + -storage.ctypes.data % _ALIGNMENT
        self._live[address] = storage
        return address

    def free(self, address: int) -> None:
        storage = self._live.pop(address)
        poison(storage.ctypes.data, storage.nbytes)
        with self._lock:
            self._quarantine.append(storage)
            self.quarantined_bytes += storage.nbytes
            self.trim(_QUARANTINE_BYTES)

    def trim(self, keep_bytes: int = 0) -> None:
        with self._lock:
            while self.quarantined_bytes > keep_bytes:
                self.quarantined_bytes -= self._quarantine.popleft().nbytes
