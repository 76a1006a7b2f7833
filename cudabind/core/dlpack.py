"""Exports buffers through DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cudabind._native import lib
from cudabind.core.lane import lanes

if TYPE_CHECKING:
    from cudabind.core.buffer import Buffer

_CPU, _CUDA, _CUDA_PINNED = 1, 2, 3
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4
_LEGACY_STREAM, _NO_ORDERING = 1, -1


def device_of(buffer: Buffer) -> tuple[int, int]:
    if buffer.device.kind == "host":
        return _CPU, 0
    return (_CUDA_PINNED, 0) if buffer.pinned else (_CUDA, buffer.device.index)


def export(
    buffer: Buffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    block, dtype, place = buffer._open(), buffer.dtype, device_of(buffer)
    if copy:
        raise BufferError("cudabind exports without copying: use stream.copy to make a copy")
    if dl_device is not None and tuple(dl_device) != place:
        if not (buffer.pinned and tuple(dl_device) == (_CPU, 0)):
            raise BufferError(f"{buffer} cannot be exported to DLPack device {dl_device} without a copy")
        place = (_CPU, 0)
    type_code = _BFLOAT if dtype.name == "bfloat16" else _TYPE_CODES.get(dtype.kind)
    if type_code is None or dtype.char in "gG" or dtype.name.startswith("float8"):
        raise BufferError(f"dtype {dtype} cannot be exported through DLPack")
    if stream is not None and stream != _NO_ORDERING and stream <= 0:
        raise ValueError(f"DLPack forbids stream {stream}: the legacy default stream is 1")
    if stream != _NO_ORDERING:
        _order(buffer, (stream or _LEGACY_STREAM) if place[0] == _CUDA else None)

    capsules: list[object] = []
    versioned = max_version is not None and max_version[0] >= 1
    bits, shape = dtype.itemsize * 8, buffer.shape
    if lib.cb_export(
        id(capsules), id(block), versioned, buffer._ptr, *place, type_code, bits, len(shape), shape
    ):
        raise MemoryError
    return capsules[0]


def _order(buffer: Buffer, consumer: int | None) -> None:
    """Put the consumer's stream, or else the host, behind every stream that is using the buffer."""
    backend, block = buffer.device._backend, buffer._open()
    # Submitted work has its place in the order already, and a graph cannot wait for outside work.
    if backend.inside_stream() or (consumer is not None and backend.is_capturing(consumer)):
        return
    for lane in lanes():
        if lane.handle == consumer or not lane.uses(block):
            continue
        if consumer is None:
            lane.drain(None)
        elif (fence := lane.fence()) is not None:
            backend.wait(consumer, fence[0].value)
