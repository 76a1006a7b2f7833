"""Copies that need a stop on the way. The driver would block on these, deaf to deadlines and Ctrl-C."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import waits

if TYPE_CHECKING:
    from cudabind.core.buffer import Buffer
    from cudabind.core.event import Event
    from cudabind.core.stream import Stream

CHUNK_BYTES = 8 << 20
CHUNKS_IN_FLIGHT = 4


def _chunks(buffer: Buffer) -> Iterator[tuple[slice, Buffer]]:
    flat = buffer.view(-1, np.uint8)
    for start in range(0, buffer.nbytes, CHUNK_BYTES):
        span = slice(start, start + CHUNK_BYTES)
        yield span, flat[span]


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(array).reshape(-1).view(np.uint8)


def from_array(stream: Stream, dst: Buffer, array: NDArray[Any], timeout: float | None) -> None:
    left = waits.countdown(timeout)
    source = _bytes_of(np.ascontiguousarray(array, dst.dtype))
    in_flight: deque[tuple[Buffer, Event]] = deque()
    for span, chunk in _chunks(dst):
        if len(in_flight) < CHUNKS_IN_FLIGHT:
            slot = stream.device.pinned(chunk.nbytes, np.uint8)
        else:
            slot, copied = in_flight.popleft()
            copied.synchronize(left())
        slot.numpy()[: chunk.nbytes] = source[span]
        stream.copy(chunk, slot[: chunk.nbytes])
        if dst.nbytes > CHUNK_BYTES * CHUNKS_IN_FLIGHT:
            in_flight.append((slot, stream.record()))


def to_array(stream: Stream, array: NDArray[Any], src: Buffer, timeout: float | None) -> None:
    left = waits.countdown(timeout)
    direct = array.flags.c_contiguous and array.dtype == src.dtype
    landing = array if direct else np.empty(array.shape, src.dtype)
    slot = stream.device.pinned(min(src.nbytes, CHUNK_BYTES), np.uint8)
    for span, chunk in _chunks(src):
        stream.copy(slot[: chunk.nbytes], chunk)
        stream.synchronize(left())
        _bytes_of(landing)[span] = slot.numpy()[: chunk.nbytes]
    if not src.nbytes:
        stream.synchronize(left())
    if not direct:
        array[...] = landing


def between_pinned(stream: Stream, dst: Buffer, src: Buffer) -> None:
    """Go by way of the device, since the driver makes a host-to-host copy on the calling thread."""
    slot = stream.device.empty(min(src.nbytes, CHUNK_BYTES), np.uint8, stream)
    for (_, target), (_, source) in zip(_chunks(dst), _chunks(src), strict=True):
        stream.copy(slot[: source.nbytes], source)
        stream.copy(target, slot[: source.nbytes])
