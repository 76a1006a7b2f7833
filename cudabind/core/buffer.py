from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, Final, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudabind._backends.host_memory import array_at
from cudabind.core import dlpack
from cudabind.core.layout import ShapeLike, as_dtype, as_extents, as_shape
from cudabind.core.resources import Closeable, Resource
from cudabind.errors import Closed

if TYPE_CHECKING:
    from cudabind.core.device import Device


class Buffer(Closeable):
    """A C-contiguous array in device or pinned memory. Get one from `Device` or `Stream.upload`.

    The memory is freed once no buffer, view, exported array, graph or pending operation refers to it.
    """

    __slots__ = ("__weakref__", "_block", "_ptr", "device", "dtype", "nbytes", "pinned", "shape", "size")

    def __init__(
        self,
        device: Device,
        block: Resource,
        ptr: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        pinned: bool,
    ) -> None:
        self._block: Resource | None = block
        self._ptr: Final = ptr
        self.device: Final = device
        self.shape: Final = shape
        self.dtype: Final = dtype
        self.pinned: Final = pinned
        self.size: Final = math.prod(shape)
        self.nbytes: Final = self.size * dtype.itemsize

    def _open(self) -> Resource:
        if (block := self._block) is None:
            raise Closed(f"{self} is closed")
        return block

    @property
    def ptr(self) -> int:
        """The address of the first element. The integer keeps nothing alive."""
        self._open()
        return self._ptr

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d buffer has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: slice | SupportsIndex) -> Buffer:
        """A view of one row, or of consecutive rows."""
        rows, rest = range(len(self)), self.shape[1:]
        if isinstance(index, slice):
            chosen = rows[index]
            if chosen.step != 1:
                raise ValueError(f"a buffer is contiguous, so a slice cannot have step {chosen.step}")
            first, shape = chosen.start, (len(chosen), *rest)
        elif -len(rows) <= operator.index(index) < len(rows):
            first, shape = rows[index], rest
        else:
            raise IndexError(f"row {index} is outside {self}")
        ptr = self._ptr + first * math.prod(rest) * self.dtype.itemsize
        return Buffer(self.device, self._open(), ptr, shape, self.dtype, self.pinned)

    def view(self, shape: ShapeLike | None = None, dtype: DTypeLike | None = None) -> Buffer:
        """The same bytes under another shape or dtype. One extent may be -1."""
        dtype = self.dtype if dtype is None else as_dtype(dtype)
        extents = self.shape if shape is None else as_extents(shape)
        if extents.count(-1) == 1 and 0 not in extents:
            inferred = self.nbytes // dtype.itemsize // -math.prod(extents)
            extents = tuple(inferred if extent == -1 else extent for extent in extents)
        view = Buffer(self.device, self._open(), self._ptr, as_shape(extents), dtype, self.pinned)
        if view.nbytes != self.nbytes:
            raise ValueError(f"size mismatch: {self} has {self.nbytes} bytes, but {view} needs {view.nbytes}")
        if self._ptr % dtype.alignment:
            raise ValueError(f"{self} is not aligned for dtype {dtype}")
        return view

    def numpy(self) -> NDArray[Any]:
        """Pinned memory as an array, which keeps it alive. Does not wait for copies in flight."""
        if not self.pinned:
            raise TypeError(f"{self} is in device memory: use stream.download(buffer)")
        return array_at(self._ptr, self.shape, self.dtype, self.nbytes, self._open())

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        # Without this, NumPy would take a buffer for a sequence and walk it element by element.
        raise TypeError(f"{self} is not a NumPy array: use stream.download(buffer) or buffer.numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be pickled or copied: use stream.download or stream.copy")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export without a copy, ordered after the work that streams have pending on this memory.

        A GPU consumer's stream waits on the device. For pinned memory and host devices this call waits.
        """
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def close(self) -> None:
        """Give up this buffer's share of the memory. Views and pending work keep theirs. Never waits."""
        self._block = None
        self.device._resources.collect()

    def __repr__(self) -> str:
        return f"Buffer({self.shape}, {self.dtype}, {'pinned for' if self.pinned else 'on'} {self.device})"


def require_operand(buffer: Buffer, device: Device, role: str) -> None:
    """Refuse anything but a buffer that code running on `device` can address."""
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{role} must be a Buffer, not {type(buffer).__name__}")
    if buffer.device is not device and not (buffer.pinned and buffer.device.kind == device.kind):
        raise ValueError(f"device mismatch: {role} is {buffer}, but the stream is on {device}")
    buffer._open()


def require_alike(first: Buffer, second: Buffer | NDArray[Any], dtype: np.dtype[Any] | None = None) -> None:
    """Refuse two arrays that differ in dtype or in number of elements. `dtype` stands for the second's."""
    dtype = second.dtype if dtype is None else dtype
    if first.dtype != dtype:
        raise TypeError(
            f"dtype mismatch: {first.dtype} and {dtype}. Nothing is converted: cast one side first."
        )
    if first.size != second.size:
        raise ValueError(
            f"size mismatch: shape {first.shape} has {first.size} elements, "
            f"and shape {second.shape} has {second.size}"
        )


def overlap(first: Buffer, second: Buffer) -> bool:
    return max(first._ptr, second._ptr) < min(first._ptr + first.nbytes, second._ptr + second.nbytes)
