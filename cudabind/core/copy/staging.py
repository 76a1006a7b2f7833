"""Copies that need a stop on the way. The driver would block on these, deaf to deadlines and Ctrl-C."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.host.memory import array_at
from cudabind._backends.threads import threads_for, touch_pages
from cudabind._engine import (
    Buffer,
    DeviceState,
    Fence,
    Stream,
    byte_view,
    copy_buffers,
    preparing,
    refuse_foreign_capture,
    scratch,
    stream_state,
    strided_view,
    waits,
)
from cudabind._native import ffi, lib

SLOTS = 4  # of the largest size, in a stream's ring
LARGEST_SLOT = 16 << 20
SMALLEST_CHUNK = 4 << 20
ALIGNMENT = 256
_BYTES_A_THREAD = 128 << 10  # less than this is copied sooner than a thread wakes
_UNCACHED_UPLOAD = lib.CB_UNCACHED_UPLOAD
_UNCACHED_DOWNLOAD = 32 << 20  # a smaller result is worth having in the cache
_LEAST_TOUCHED = 16 << 20

Left = Callable[[], float]  # gives the seconds that the caller has
Arrival = Callable[[], object]  # takes a part out of its slot
_Part = TypeVar("_Part")
_Size = TypeVar("_Size", int, NDArray[np.int64])

_BYTES = ffi.typeof("char[]")
_from_buffer, _stage, _unstage = ffi.from_buffer, lib.cb_stage, lib.cb_unstage


def largest_slot(home: DeviceState) -> int:
    """Smaller when `pinned_limit` is near. Slots are powers of two, so that few sizes are cached."""
    if home.allocator.pinned.unlocked() >= 2 * SLOTS * LARGEST_SLOT:
        return LARGEST_SLOT
    share = int(home.allocator.pinned_room()) // (2 * SLOTS)
    return min(1 << max(share, 4096).bit_length() - 1, LARGEST_SLOT)


def _chunk_bytes(nbytes: int, largest: int) -> int:
    """Several chunks, so that the threads fill one while another travels."""
    chunk = 1 << nbytes.bit_length() >> 4 if nbytes > 8 * SMALLEST_CHUNK else SMALLEST_CHUNK
    return chunk if chunk < largest else largest


def outline(array: Buffer | NDArray[Any]) -> NDArray[Any]:
    """At the same addresses, for NumPy to calculate with. It must never be read."""
    if isinstance(array, Buffer):
        return array_at(array.ptr, array.shape, array.dtype, array.strides)
    return array


def shares_memory(buffer: Buffer, array: NDArray[Any]) -> bool:
    """Then a chunk could land on one that is still to be read."""
    if not buffer.pinned and buffer.device.kind == "cuda":
        return False
    return np.may_share_memory(outline(buffer), array)


def parts_of(buffer: Buffer, most: int) -> list[tuple[int, Buffer]]:
    """Its bytes in C order, in views of at most so many, each with the number before it."""
    if buffer.contiguous:
        nbytes = buffer.nbytes
        return [(at, byte_view(buffer, at, min(most, nbytes - at))) for at in range(0, nbytes or 1, most)]
    shape, strides = (*buffer.shape, buffer.dtype.itemsize), (*buffer.strides, 1)
    whole = strided_view(buffer, buffer.ptr, shape, strides, np.uint8)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, parts, at = most // math.prod(shape[axis + 1 :]), [], 0
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            parts.append((at, part := whole[(*outer, slice(start, start + step))]))
            at += part.nbytes
    return parts


def from_array(stream: Stream, dst: Buffer, array: NDArray[Any], timeout: float | None) -> None:
    state, left = stream_state(stream), waits.countdown(timeout)
    source = _from_buffer(_BYTES, np.ascontiguousarray(array, dst.dtype))
    largest = largest_slot(state.owner)
    for start, part in parts_of(dst, _chunk_bytes(dst.nbytes, largest)):
        slot = state.ring.take(state, size := part.nbytes, largest, SLOTS * largest, left)
        threads = threads_for(size, _BYTES_A_THREAD)
        # The link reads slowly from the cores' own caches. Only the largest chunks spill out of those.
        _stage(slot.ptr, source + start, size, threads, _UNCACHED_UPLOAD <= size < LARGEST_SLOT)
        copy_buffers(stream, part, slot)


def to_array(stream: Stream, array: NDArray[Any], src: Buffer, timeout: float | None) -> None:
    state, nbytes, left = stream_state(stream), src.nbytes, waits.countdown(timeout)
    direct = array.flags.c_contiguous and array.dtype == src.dtype
    if direct and src.contiguous and (slot := state.ring.take_shared(nbytes)) is not None:
        copy_buffers(stream, slot, byte_view(src, 0, nbytes))  # without the loop, whose set-up would show
        stream.synchronize(left())
        return _land(array, 0, slot)
    landing = array if direct else np.empty(array.shape, src.dtype)
    largest = largest_slot(state.owner)

    def depart(part: tuple[int, Buffer]) -> Arrival:
        slot = state.ring.take(state, part[1].nbytes, largest, SLOTS * largest, left)
        copy_buffers(stream, slot, part[1])
        return lambda: _land(landing, part[0], slot)

    def meanwhile() -> None:
        """Threads that copy neighbouring bytes would all wait for the same new page."""
        if nbytes >= _LEAST_TOUCHED:
            touch_pages(landing.ctypes.data, nbytes)

    download_in_parts(stream, parts_of(src, _chunk_bytes(nbytes, largest)), depart, left, meanwhile)
    if not direct:
        array[...] = landing
    return None


def _land(array: NDArray[Any], start: int, slot: Buffer) -> None:
    target, threads = _from_buffer(_BYTES, array) + start, threads_for(slot.nbytes, _BYTES_A_THREAD)
    _unstage(target, slot.ptr, slot.nbytes, threads, array.nbytes >= _UNCACHED_DOWNLOAD)


def download_in_parts(
    stream: Stream,
    parts: Sequence[_Part],
    depart: Callable[[_Part], Arrival],
    left: Left,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """Keeps the ring full. `depart` enqueues a part, and its result is called once that has arrived.

    `meanwhile` is called before the first wait.
    """
    state = stream_state(stream)
    travelling: deque[tuple[Arrival, Fence | None]] = deque()
    departed = 0
    for number in range(len(parts)):
        while departed < min(number + SLOTS, len(parts)):
            departed += 1
            travelling.append(
                (depart(parts[departed - 1]), state.ring.fence(state) if departed < len(parts) else None)
            )
        if not number:
            meanwhile()
        if travelling[0][1] is None:
            stream.synchronize(left())
        else:
            state.wait_for(travelling[0][1], left())
        travelling.popleft()[0]()


def rows_a_slot(stream: Stream, row_bytes: int, count: int) -> int:
    """How many of these rows to stage at a time. It is 0 if one does not fit a slot."""
    largest = largest_slot(stream_state(stream).owner)
    return max(_chunk_bytes(count * row_bytes, largest) // row_bytes, row_bytes <= largest)


def aligned(nbytes: _Size) -> _Size:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


def groups_of(sizes: NDArray[np.int64], room: int) -> Iterator[tuple[slice, NDArray[np.int64]]]:
    """Runs of arrays that fit so many bytes together, with each one's offset there, and then the end."""
    ends, first = np.append(0, np.cumsum(aligned(sizes))), 0
    while first < len(sizes):
        stop = int(np.searchsorted(ends, ends[first] + room, side="right")) - 1
        yield slice(first, stop), ends[first : stop + 1] - ends[first]
        first = stop


def slot_for(
    stream: Stream, shape: tuple[int, ...], dtype: np.dtype[Any], left: Left, largest: int = 0
) -> tuple[Buffer, NDArray[Any]]:
    """Room in the ring, and the same as an array. Each keeps it from being reused."""
    state = stream_state(stream)
    largest = largest or largest_slot(state.owner)
    slot = state.ring.take(state, int(math.prod(shape)) * dtype.itemsize, largest, SLOTS * largest, left)
    return slot.view(shape, dtype), array_at(slot.ptr, shape, dtype, None, slot)


def move_many(table: NDArray[np.int64]) -> None:
    """Copy host memory on the helper threads. The table's rows are the destinations, sources and sizes."""
    threads = threads_for(int(table[2].sum()), _BYTES_A_THREAD)
    lib.cb_move_many(_from_buffer("int64_t[]", np.ascontiguousarray(table)), table.shape[1], threads)


def for_kernels(stream: Stream, numbers: NDArray[np.int64], on_device: bool) -> Buffer:
    """A copy that kernels can read, in pinned memory or else `on_device`. A graph may keep it."""
    state, nbytes = stream_state(stream), numbers.nbytes
    refuse_foreign_capture(stream)
    pinned: Buffer | None
    if state.capture is not None or preparing:
        pinned = stream.device.pinned(nbytes, np.uint8)
    elif (pinned := state.ring.take_shared(nbytes)) is None:
        pinned = state.ring.take(state, nbytes, largest_slot(state.owner), sys.maxsize, waits.forever)
    _stage(
        pinned.ptr, _from_buffer(_BYTES, np.ascontiguousarray(numbers)), nbytes, 1, nbytes >= _UNCACHED_UPLOAD
    )
    return stream.upload(pinned) if on_device else pinned


def through_device(stream: Stream, dst: Buffer, src: Buffer) -> None:
    """The driver makes a host-to-host copy on the calling thread, and a peer copy takes no host memory."""
    stop = scratch(stream, min(src.nbytes, LARGEST_SLOT), np.uint8)
    for start in range(0, src.nbytes, stop.nbytes):
        size = min(stop.nbytes, src.nbytes - start)
        copy_buffers(stream, stop[:size], byte_view(src, start, size))
        copy_buffers(stream, byte_view(dst, start, size), stop[:size])
