from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind.core import staging
from cudabind.core.buffer import Buffer, overlap, require_alike, require_operand
from cudabind.core.event import Event
from cudabind.core.graph import Capture, Graph
from cudabind.core.kernel import Kernel, as_geometry
from cudabind.core.lane import Lane
from cudabind.core.layout import ShapeLike, fill_pattern, native
from cudabind.core.resources import Closeable, Resource
from cudabind.core.watch import Watchers
from cudabind.errors import CaptureError, Closed, Error

if TYPE_CHECKING:
    from cudabind.core.device import Device


class Stream(Closeable):
    """An ordered queue of device work. Get one from `Device.stream`.

    Methods enqueue and return, unless they say that they wait. A stream keeps the operands of its work
    alive until that work is done. It has no ordering with any other stream, but for what `wait` adds.
    """

    __slots__ = ("__weakref__", "_backend", "_lane", "_resource", "device")

    def __init__(self, device: Device, priority: int) -> None:
        self.device: Final = device
        self._backend = backend = device._backend
        device._resources.collect()
        handle = backend.create_stream(operator.index(priority))
        self._lane = lane = Lane(backend, device._resources, handle, repr(self))
        self._resource: Resource | None = device._resources.own(handle, lambda _: lane.retire())

    def _open(self) -> Resource:
        if (resource := self._resource) is None:
            raise Closed(f"{self} is closed")
        return resource

    def _refuse_capture(self, what: str) -> None:
        if self._lane.capture is not None:
            raise CaptureError(f"{what} cannot be captured in a graph")

    def _enqueue(
        self,
        call: Callable[..., object],
        args: Sequence[object],
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
        keep: object = None,
        watchers: Watchers | None = None,
    ) -> None:
        """The one door for operations: make `call(handle, *args)`, and keep its operands alive."""
        resource, lane = self._open(), self._lane
        blocks = [buffer._open() for buffer in (*reads, *writes)]
        event = lane.watch_event() if watchers else None
        try:
            call(resource.value, *args)
        finally:  # a call that Ctrl-C or an error cut short may have enqueued something
            (lane.capture or lane).held.append((blocks, reads, writes, keep))
            if watchers:
                lane.put_under_watch(watchers, event)
        lane.until_sweep -= 1
        if lane.until_sweep <= 0:
            lane.sweep()

    @property
    def handle(self) -> int:
        """The `CUstream`, for other libraries. Valid until the stream is closed or dropped."""
        return int(self._open().value)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device.kind != "cuda":
            raise TypeError(f"{self} is not a CUDA stream")
        return 0, self.handle

    @property
    def capturing(self) -> bool:
        """Whether work goes into a graph now, rather than to the device."""
        return self._lane.capture is not None

    def copy(
        self, dst: Buffer | NDArray[Any], src: Buffer | ArrayLike, *, timeout: float | None = None
    ) -> None:
        """Copy between two arrays with the same dtype and number of elements, in any direction.

        A copy between buffers never waits. A NumPy source may be changed once the call returns; past
        32 MiB it waits for the stream. A NumPy destination always waits. `timeout` bounds those waits.
        """
        if not (isinstance(dst, Buffer) and isinstance(src, Buffer)):
            return self._copy_array(dst, src, timeout)
        require_alike(dst, src)
        device = self.device
        if dst.device.kind != device.kind or src.device.kind != device.kind:
            raise ValueError(f"device mismatch: {self} cannot copy {src} to {dst}")
        if dst._block is src._block and overlap(dst, src):
            raise ValueError("the source and the destination of a copy overlap")
        if not dst.nbytes:
            self._enqueue(_nothing, (), (src,), (dst,))
        elif dst.pinned and src.pinned:
            staging.between_pinned(self, dst, src)
        elif dst.device is device is src.device:
            self._enqueue(self._backend.copy, (dst._ptr, src._ptr, dst.nbytes), (src,), (dst,))
        else:
            args = (dst._ptr, dst.device._backend, src._ptr, src.device._backend, dst.nbytes)
            self._enqueue(self._backend.copy_between, args, (src,), (dst,))

    def _copy_array(self, dst: object, src: Buffer | ArrayLike, timeout: float | None) -> None:
        self._open()
        self._refuse_capture("a copy to or from pageable memory")
        if isinstance(dst, Buffer):
            array = np.asarray(src)
            require_alike(dst, array, native(array.dtype))
            staging.from_array(self, dst, array, timeout)
        elif isinstance(dst, np.ndarray) and isinstance(src, Buffer):
            require_alike(src, dst, native(dst.dtype))
            if not dst.flags.writeable:
                raise ValueError("the destination array is read-only")
            staging.to_array(self, dst, src, timeout)
        else:
            raise TypeError(
                "copy needs a Buffer on one side, and a Buffer or a NumPy array as its destination, "
                f"not {type(dst).__name__} and {type(src).__name__}"
            )

    def upload(self, array: ArrayLike, *, timeout: float | None = None) -> Buffer:
        """Copy an array into a new device buffer, which is ready in this stream's order. See `copy`."""
        array = np.asarray(array)
        buffer = self.device.empty(array.shape, native(array.dtype), self)
        self.copy(buffer, array, timeout=timeout)
        return buffer

    def download(self, buffer: Buffer, timeout: float | None = None) -> NDArray[Any]:
        """Wait for this stream's work, and return the buffer's contents as a new array."""
        if not isinstance(buffer, Buffer):
            raise TypeError(f"download takes a Buffer, not {type(buffer).__name__}")
        array = np.empty(buffer.shape, buffer.dtype)
        self.copy(array, buffer, timeout=timeout)
        return array

    def fill(self, dst: Buffer, value: complex | np.generic) -> None:
        """Set every element. A value that an integer dtype cannot hold exactly is refused."""
        require_operand(dst, self.device, "fill's destination")
        pattern = fill_pattern(value, dst.dtype)
        call = self._backend.fill if dst.nbytes else _nothing
        self._enqueue(call, (dst._ptr, pattern, dst.nbytes // len(pattern)), (), (dst,))

    def launch(
        self, kernel: Kernel, grid: ShapeLike, block: ShapeLike, *args: object, shared_bytes: int = 0
    ) -> None:
        """Launch a kernel; on a host device, its twin. An empty grid does nothing.

        The first launch on a GPU compiles and loads the kernel, which waits: see `Kernel.load`.
        """
        geometry = as_geometry(grid, block, shared_bytes)
        function, packed, reads, writes = kernel._bind(self.device, args)
        call = _nothing if 0 in geometry[:3] else self._backend.launch
        self._enqueue(call, (function, geometry, packed, args), reads, writes)

    def submit(
        self,
        fn: Callable[..., object],
        *args: object,
        reads: Iterable[Buffer] = (),
        writes: Iterable[Buffer] = (),
    ) -> None:
        """Put another framework's work in this stream's order, and keep `fn` and `args` alive for it.

        On a GPU, `fn(*args)` is called at once and must enqueue on `handle`. On a host device it is
        called later, on the stream's thread, and cannot use this stream. Buffers in `args`, or in tuples,
        lists and dicts there, count as written unless in `reads`. Name others in `reads` or `writes`.
        """
        if not callable(fn):
            raise TypeError(f"submit takes a function, not {type(fn).__name__}")
        reads = list(reads)
        writes = [*writes, *(buffer for buffer in _buffers_in(args, set()) if buffer not in reads)]
        for buffer in (*reads, *writes):
            require_operand(buffer, self.device, "an operand of submit")
        work = partial(fn, *map(_own_views, args))
        self._enqueue(self._backend.submit, (work,), reads, writes, work)

    def record(self, event: Event | None = None) -> Event:
        """Mark the point after all work so far with `event`, or with a new one, and return it."""
        resource, lane = self._open(), self._lane
        if event is None:
            event = self.device.event()
        elif not isinstance(event, Event):
            raise TypeError(f"record takes an Event, not {type(event).__name__}")
        elif event.device is not self.device:
            raise ValueError(f"device mismatch: {self} cannot record {event}")
        target = event._open()
        self._backend.record(resource.value, target.value)
        event._watches = lane.watches
        event._capture = lane.capture
        return event

    def wait(self, other: Event | Stream) -> None:
        """Hold back later work until an event's latest recording, or a stream's work so far, is done.

        The device waits, not the host.
        """
        if not isinstance(other, Event | Stream):
            raise TypeError(f"wait takes an Event or a Stream, not {type(other).__name__}")
        if other.device.kind != self.device.kind:
            raise ValueError(f"device mismatch: {self} cannot wait for {other}")
        resource, lane = self._open(), self._lane
        event = other if isinstance(other, Event) else other.record()
        target, capture = event._open(), event._capture
        if capture is lane.capture:
            self._backend.wait(resource.value, target.value)
            if (watches := event._watches) and capture is None:
                lane.inherit(watches)
        elif capture is not None and capture.graph is not None and lane.capture is None:
            capture.streams.append(resource)
            lane.join_capture(capture, partial(self._backend.wait, resource.value, target.value))
        else:
            raise CaptureError(
                "a wait cannot cross the edge of a capture: record and wait on the same side of it"
            )

    def _poll(self, seconds: float) -> bool:
        resource = self._open()
        self._refuse_capture("a wait by the host")
        return self._backend.poll_stream(resource.value, seconds)

    def done(self) -> bool:
        """Whether all work has finished. Never waits."""
        return self._lane.done(self._poll)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until `done`. Raises `Timeout` after `timeout` seconds; the work itself goes on."""
        self._lane.wait(self._poll, timeout)
        self.device._resources.collect()

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Put the work that the block enqueues into a graph, rather than run it.

        Another stream joins the capture by waiting for this one, which must wait for it before the end.
        """
        resource, backend = self._open(), self._backend
        self._refuse_capture("another capture")
        graph = Graph(self.device)
        capture = Capture(graph)
        capture.streams.append(resource)
        try:
            self._lane.join_capture(capture, partial(backend.begin_capture, resource.value))
            yield graph
        except BaseException:
            with suppress(Error):  # it would only hide the cause
                if backend.is_capturing(resource.value):
                    backend.destroy_graph(backend.end_capture(resource.value))
            raise
        else:
            executable = backend.end_capture(resource.value)
            graph._finish(self.device._resources.own(executable, backend.destroy_graph), capture)
        finally:
            capture.end()

    def replay(self, graph: Graph) -> None:
        """Run a graph's work, on the addresses and with the scalars that it captured."""
        if not isinstance(graph, Graph):
            raise TypeError(f"replay takes a Graph, not {type(graph).__name__}")
        if graph.device is not self.device:
            raise ValueError(f"device mismatch: {self} cannot replay {graph}")
        self._refuse_capture("a replay")
        _executable, body, reads, writes, kept = graph._open()
        # The executable is not kept: the driver lets replays finish, and NCCL cannot abort until it is gone.
        self._enqueue(self._backend.replay, (body,), reads, writes, kept, graph._watchers)

    def close(self) -> None:
        """Release the stream once its pending work is done. Never waits."""
        self._resource = None
        self.device._resources.collect()

    def __repr__(self) -> str:
        return f"Stream(on {self.device})"


def _nothing(*args: object) -> None:
    """Stands in for an operation on no elements, which is checked like any other."""


def _buffers_in(arg: object, seen: set[int]) -> Iterator[Buffer]:
    if isinstance(arg, Buffer):
        yield arg
    elif isinstance(arg, tuple | list | dict) and id(arg) not in seen:
        seen.add(id(arg))
        for item in arg.values() if isinstance(arg, dict) else arg:
            yield from _buffers_in(item, seen)


def _own_views(arg: object) -> object:
    """So that closing a buffer before a host stream gets to it is as harmless as on a GPU.

    Lists and dicts go through as they are, since the function may mean to change them.
    """
    if type(arg) is tuple:
        return tuple(map(_own_views, arg))
    return arg.view() if isinstance(arg, Buffer) else arg


def require_stream(stream: Stream) -> None:
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
    stream._open()
