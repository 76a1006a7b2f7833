"""Routes for the copies that take more than one plain call. The engine has checked them."""

from typing import Any

from numpy.typing import NDArray

from cudabind._engine import Buffer, Stream, device_state, enqueue_call, observers, storage_of, stream_state
from cudabind.core.copy import staging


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
    own = not (storage_of(dst).foreign or storage_of(src).foreign)
    args = (
        dst.ptr,
        device_state(dst.device).backend,
        src.ptr,
        device_state(src.device).backend,
        dst.nbytes,
        own,
    )
    enqueue_call(stream, state.owner.backend.copy_between, args, (src,), (dst,), ("copy", "copy"))
