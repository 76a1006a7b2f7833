from __future__ import annotations

import math
import re
import threading
from functools import cached_property
from typing import Any, ClassVar, Literal

from numpy.typing import DTypeLike

from cudabind._backends import driver
from cudabind._backends.cuda import CudaBackend
from cudabind._backends.host import HostBackend
from cudabind._backends.protocol import Backend
from cudabind.core import waits
from cudabind.core.buffer import Buffer
from cudabind.core.event import Event
from cudabind.core.lane import lanes
from cudabind.core.layout import ShapeLike, as_dtype, as_shape
from cudabind.core.memory import Allocator, Memory
from cudabind.core.resources import Resources
from cudabind.core.stream import Stream, require_stream
from cudabind.errors import Unavailable


class Device:
    """A GPU such as "cuda:0", or a host device such as "host:0". There is one object for each.

    A GPU's primary context, which torch and CuPy share, is retained at first use. The calling thread's
    current device is never changed. A GPU that is not there raises `Unavailable`.
    """

    _known: ClassVar[dict[tuple[str, int], Device]] = {}
    _opening: ClassVar = threading.RLock()

    kind: str
    index: int
    _resources: Resources

    def __new__(cls, name: str | Device) -> Device:
        if isinstance(name, Device):
            return name
        match = re.fullmatch(r"(cuda|host)(?::([0-9]+))?", name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f'no such device: {name!r}. Names look like "cuda:0" and "host:0".')
        kind, index = match[1], int(match[2] or 0)
        if kind == "cuda" and index >= (count := driver.device_count()):
            raise Unavailable(
                f"no such device: {name}. The driver shows {count} GPU(s); see CUDA_VISIBLE_DEVICES."
            )
        device = super().__new__(cls)
        device.kind, device.index, device._resources = kind, index, Resources()
        return cls._known.setdefault((kind, index), device)

    @cached_property
    def _allocator(self) -> Allocator:
        with self._opening:  # cached_property alone lets two threads in
            if "_allocator" not in vars(self):
                backend = CudaBackend(self.index) if self.kind == "cuda" else HostBackend(self.index)
                self._allocator = Allocator(backend, self._resources, str(self))
            return self._allocator

    @cached_property
    def _backend(self) -> Backend:
        return self._allocator.backend

    def stream(self, priority: int = 0) -> Stream:
        """A new stream. On a GPU, lower numbers run first, and the driver clamps them to its range."""
        return Stream(self, priority)

    def event(self, timing: bool = False, blocking: bool = False) -> Event:
        """A new event. `timing` allows `seconds_since`; with `blocking`, waits sleep and never spin."""
        return Event(self, timing, blocking)

    def _allocate(self, kind: str, shape: ShapeLike, dtype: DTypeLike, stream: int | None) -> Buffer:
        shape, dtype = as_shape(shape), as_dtype(dtype)
        block = self._allocator.allocate(kind, math.prod(shape) * dtype.itemsize, stream)
        return Buffer(self, block, block.value, shape, dtype, kind == "pinned")

    def empty(self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None = None) -> Buffer:
        """Uninitialised device memory, ready in `stream`'s order or, without one, for any stream."""
        if stream is not None:
            require_stream(stream)
            if stream.device is not self:
                raise ValueError(f"device mismatch: {stream} cannot allocate on {self}")
        # In a capture, the driver would make the allocation part of the graph.
        if stream is None or self._backend.is_capturing(stream.handle):
            return self._allocate("device", shape, dtype, None)
        resource = stream._open()
        buffer = self._allocate("device", shape, dtype, resource.value)
        stream._enqueue(lambda _: None, (), (), (buffer,))  # not to be freed before the stream gets here
        return buffer

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None = None) -> Buffer:
        """As `empty`, filled with zeros. Without a stream, this waits for the fill."""
        if stream is None:
            with self.stream() as own:
                buffer = self.zeros(shape, dtype, own)
                own.synchronize()
        else:
            buffer = self.empty(shape, dtype, stream)
            stream.fill(buffer, 0)
        return buffer

    def pinned(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Uninitialised page-locked host memory, for copies that need no staging."""
        return self._allocate("pinned", shape, dtype, None)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work of all cudabind's streams on this device. Other frameworks' is not covered."""
        left = waits.countdown(timeout)
        for lane in lanes(self._backend):
            lane.drain(left())
        self._resources.collect()

    def memory(self) -> Memory:
        """Live, cached and peak bytes. Never waits."""
        self._allocator.reclaim()
        return self._allocator.statistics()

    def trim(self, *, timeout: float | None = None) -> None:
        """Wait as `synchronize` does, then give cached memory and library handles back to the system."""
        self.synchronize(timeout)
        self._resources.destroy_spares()
        self._backend.trim()

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"


def devices(kind: Literal["cuda", "host"] = "cuda", count: int | None = None) -> list[Device]:
    """The first `count` devices of a kind. By default every GPU, which may be none, or one host device.

    Creates no context. Asking for more GPUs than there are raises `Unavailable`.
    """
    if kind not in ("cuda", "host"):
        raise ValueError(f'kind must be "cuda" or "host", not {kind!r}')
    if count is None:
        try:
            count = driver.device_count() if kind == "cuda" else 1
        except Unavailable:
            count = 0
    if count < 0:
        raise ValueError(f"count cannot be negative: {count}")
    return [Device(f"{kind}:{index}") for index in range(count)]
