"""Checksums of many named buffers, in one launch."""

import ctypes
import zlib
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream

_THREADS, _PIECE_BYTES = 256, 1 << 18

# A block for each piece: its address, its bytes, its offset in its buffer, and that buffer's number.
_SOURCE = """
typedef unsigned long long Word;

__device__ Word mixed(Word value, Word place) {
    Word x = (value + place * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    return (x ^ x >> 31) * 0x94d049bb133111eb;
}

__global__ void checksum(const long long* pieces, long long* sums, int sign) {
    const long long* piece = pieces + 4 * blockIdx.x;
    const unsigned char* bytes = (const unsigned char*)piece[0];
    int nbytes = piece[1];
    Word sum = 0;
    #pragma unroll 4
    for (int at = 8 * threadIdx.x; at < nbytes; at += 8 * blockDim.x) {
        Word value = 0;
        if (piece[0] % 8 == 0 && at + 8 <= nbytes) value = *(const Word*)(bytes + at);
        else for (int k = 0; k < 8 && at + k < nbytes; k++) value |= (Word)bytes[at + k] << 8 * k;
        sum += mixed(value, piece[2] + at);
    }
    for (int half = 16; half; half /= 2) sum += __shfl_xor_sync(~0u, sum, half);
    if (threadIdx.x % 32 == 0) atomicAdd((Word*)&sums[piece[3]], sum * (long long)sign);
}
"""


def _checksum(pieces: NDArray[Any], sums: NDArray[Any], sign: int) -> None:
    for address, nbytes, offset, number in pieces.tolist():
        sums[number] += sign * zlib.crc32((ctypes.c_char * nbytes).from_address(address), offset)


CHECKSUM = Kernel(_SOURCE, twin=_checksum)


def _keep_alive() -> None:
    """The kernel gets addresses, of which a stream knows nothing."""


class Checksums:
    """A sum for each buffer. Adding before some work and subtracting after it leaves 0 if nothing changed."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._names: list[str] = []
        self.differences: Iterable[int] = ()  # for each name, as `changed` goes by them
        self._copies: dict[str, Buffer] = {}  # of the buffers that are not contiguous
        self._places: list[tuple[int, int]] = []
        CHECKSUM.load(stream.device)

    def add(self, buffers: Mapping[str, Buffer], sign: int = 1) -> None:
        """Other names than the last time start from 0. At least one buffer must have elements."""
        stream, device = self._stream, self._stream.device
        if (names := list(buffers)) != self._names:
            self._names, self._sums = names, device.zeros(len(names), "int64", stream)
            self._pinned = device.pinned(len(names), "int64")
            self._pinned.numpy()[...] = 0
            self.differences = self._pinned.numpy().data
        buffers = {name: it if it.contiguous else self._copy_of(name, it) for name, it in buffers.items()}
        if (places := [(each.ptr, each.nbytes) for each in buffers.values()]) != self._places:
            pieces = [
                (address + offset, min(nbytes - offset, _PIECE_BYTES), offset, number)
                for number, (address, nbytes) in enumerate(places)
                for offset in range(0, nbytes, _PIECE_BYTES)
            ]
            self._places, self._pieces = places, stream.upload(np.array(pieces, np.int64))
        stream.launch(CHECKSUM, len(self._pieces), _THREADS, self._pieces, self._sums, sign)
        stream.submit(_keep_alive, reads=buffers.values())

    def _copy_of(self, name: str, buffer: Buffer) -> Buffer:
        copy = self._copies.get(name)
        if copy is None or (copy.shape, copy.dtype) != (buffer.shape, buffer.dtype):
            copy = self._copies[name] = self._stream.device.empty(buffer.shape, buffer.dtype, self._stream)
        self._stream.copy(copy, buffer)
        return copy

    def subtract(self, buffers: Mapping[str, Buffer]) -> None:
        self.add(buffers, -1)
        self._stream.copy(self._pinned, self._sums)

    def changed(self) -> str | None:
        """A buffer that differed between `add` and `subtract`, as far as the device has got. Never waits."""
        return next(compress(self._names, self.differences), None)

    def of(self, buffers: Mapping[str, Buffer], timeout: float | None) -> list[int]:
        """Waits."""
        self._names = []
        self.add(buffers)
        sums: list[int] = self._stream.download(self._sums, timeout).tolist()
        return sums
