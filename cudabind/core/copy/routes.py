"""Routes for the copies that take more than one plain call. The engine has checked them."""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from cudabind._engine import (
    Buffer,
    Stream,
    byte_view,
    device_state,
    enqueue_call,
    observers,
    refuse_foreign_capture,
    stream_state,
)
from cudabind.core.copy import staging, strided

_COPY = "copy", "copy"


def upload(stream: Stream, dst: Buffer, array: NDArray[Any], timeout: float | None) -> None:
    staging.from_array(stream, dst, array.copy() if staging.shares_memory(dst, array) else array, timeout)


def download(stream: Stream, array: NDArray[Any], src: Buffer, timeout: float | None) -> None:
    if staging.shares_memory(src, array):
        array[...] = stream.download(src, timeout).reshape(array.shape)
    else:
        staging.to_array(stream, array, src, timeout)


def copy_indirectly(stream: Stream, dst: Buffer, src: Buffer) -> None:
    """Between two pinned buffers, or with a side on another device."""
    state = stream_state(stream)
    if dst.pinned or src.pinned:
        observers.check_ahead("copy", state, dst, src)
        return staging.through_device(stream, dst, src)
    target, source = (device_state(each.device).backend for each in (dst, src))
    if not (peers := target.peers_reaching(dst.ptr)):
        args = dst.ptr, target, src.ptr, source, dst.nbytes
        return enqueue_call(stream, state.owner.backend.copy_between, args, (src,), (dst,), _COPY)
    # Some drivers lose a peer copy into a pool that is open to peers. A plain copy must reach both sides.
    reaching_dst = {dst.device.index, *peers}
    if stream.device.index in reaching_dst & {src.device.index, *source.peers_reaching(src.ptr)}:
        return _copy_plainly(dst, src, stream)
    refuse_foreign_capture(stream)
    observers.check_ahead("copy", state, dst, src)
    if src.device.index in reaching_dst:
        return strided.beside(stream, src, partial(_copy_plainly, dst, src))
    stop = stream.device.pinned(min(src.nbytes, staging.LARGEST_SLOT), "uint8")
    for start in range(0, src.nbytes, stop.nbytes):
        part = stop[: src.nbytes - start]
        strided.beside(stream, src, partial(_copy_plainly, part, byte_view(src, start, part.nbytes)))
        strided.beside(stream, dst, partial(_copy_plainly, byte_view(dst, start, part.nbytes), part))
    return None


def _copy_plainly(dst: Buffer, src: Buffer, stream: Stream) -> None:
    call = stream_state(stream).owner.copy
    enqueue_call(stream, call, (dst.ptr, src.ptr, dst.nbytes), (src,), (dst,), _COPY)
