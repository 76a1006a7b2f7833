# The engine's types. tests/write_stub.py copies its docstrings here.

import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from enum import IntEnum
from types import EllipsisType
from typing import Any, Final, NoReturn, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.protocol import Backend, Function, Program
from cudabind._engine.observers import Clock
from cudabind._engine.values import DTypeLike, ShapeLike

# The engine imports none of these, but users' type checkers must see what its methods take and give.
from cudabind.core import Device, Kernel, Recorder, SharedEvent, SharedHandle
from cudabind.errors import Error

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
Work: TypeAlias = Mapping[PendingCollectives, WorkHandle]

def set_policy(given: object) -> None:
    """Give the engine the Python above it, which has the routes, the captures and the slow ways to memory."""

# resources.pxi

class Closeable:
    """Gives `with` to a class that has `close`."""

    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Resource:
    """Keeps `value` from being released."""

    value: Final[Any]

class Resources:
    """The resources of one device."""

    def own(self, value: Any, release: Callable[[Any], object]) -> Resource:
        """`release(value)` must not block. It returns False to be called again later."""
    def collect(self) -> None:
        """Release what has been dropped. After a GPU's fault, what cannot be released is leaked."""
    def forget(self) -> None:
        """Never release what is owned now."""
    def reuse(self, kind: Hashable, create: Callable[[], Any], destroy: Callable[[Any], None]) -> Resource:
        """Own a spare of this kind, or else a new one. It becomes a spare again when dropped."""
    def destroy_spares(self) -> None: ...

# cache.pxi

class Cache:
    """A subclass says in `admit` whether to keep a block larger than `largest`, or one past `most` bytes."""

    live: int
    peak: int
    cached: int
    largest: int
    most: int
    pinned: Final[bool]
    def __init__(self, resources: Resources, pinned: bool) -> None: ...
    def size_class(self, nbytes: int) -> int:
        """Pinned blocks are rounded up by at most a quarter or 2 MiB, so that near sizes share them."""
    def reuse(self, nbytes: int) -> Resource | None:
        """A cached block, which is ready for any stream."""
    def lend(self, address: int, nbytes: int) -> Resource:
        """New memory, of the size class of `nbytes`."""
    def empty_into(self, give_back: Callable[[int, int], object]) -> None:
        """Call `give_back(address, size)` for each cached block."""

# device_state.pxi

class DeviceState:
    """One for each device that is in use. It lives as long as the process."""

    device: Final[Device]
    backend: Final[Backend]
    allocator: Final[Any]
    resources: Final[Resources]
    reports: Final[Mapping[RowReport, int]]
    forked: Final[bool]
    is_gpu: Final[bool]
    context: Final[int]
    def __init__(self, device: Device, backend: Backend, resources: Resources, allocator: Any) -> None: ...
    def refuse_forked(self) -> int: ...
    def event(self, timing: bool = False, collecting: bool = True) -> Resource:
        """From the pool, so it may still hold an earlier recording. `collecting` may take streams' locks."""
    def record(self, stream: int, event: Resource) -> int: ...
    def wait(self, stream: int, event: Resource) -> int: ...
    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> int: ...
    def is_capturing(self, stream: int) -> bool: ...
    def poll_stream(self, stream: int, seconds: float) -> bool:
        """Wait at most `seconds` for the stream to be idle, and say whether it is."""
    def poll_event(self, event: Resource, seconds: float, spin: bool = True) -> bool: ...
    def empty(self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None) -> Buffer:
        """As `Device.empty`."""
    def pinned(self, shape: ShapeLike, dtype: DTypeLike, left: Callable[[], float]) -> Buffer:
        """As `Device.pinned`. `left` gives the seconds that the caller has."""
    def nbytes_of(self, shape: ShapeLike, dtype: DTypeLike) -> int:
        """Raises as `empty` would for these."""
    def require_own(self, stream: Stream, to: str) -> int: ...
    def disown(self) -> None:
        """In a forked child: refuse every use, and release nothing."""

def device_state(device: Device) -> DeviceState:
    """Opens the device, if this is its first use."""

def opened_devices() -> list[DeviceState]: ...

# layout.pxi

class Layout:
    """An array's shape, strides and dtype."""

    shape: Final[tuple[int, ...]]
    strides: Final[tuple[int, ...]]
    dtype: Final[np.dtype[Any]]
    size: Final[int]
    nbytes: Final[int]
    gaps: Final[tuple[int, ...] | None]
    low: Final[int]
    high: Final[int]
    rows: Final[NDArray[np.int64] | EllipsisType | None]

def layout_of(shape: ShapeLike, dtype: DTypeLike) -> Layout:
    """Checks what a user has given."""

# storage.pxi

class Storage:
    """Streams and graphs hold this. The memory lives as long as `owner`."""

    owner: Final[object]
    fault: Final[str | None]
    addressable: Final[bool]
    foreign: Final[bool]
    array: Final[Callable[[], object] | None]
    def __init__(self, home: DeviceState, owner: object) -> None: ...
    def anchor(self) -> object:
        """For arrays that leave cudabind, which cannot be revoked."""
    def another(self) -> Storage:
        """Of the same memory, which keeps it whatever becomes of this one, and can be revoked by itself."""
    def users(self, declared: bool = False) -> list[StreamState]:
        """The streams with pending work on this memory and, if asked, those that were declared for it."""
    def revoke(self, fault: str, users: list[StreamState]) -> None:
        """Make every buffer over this storage unusable. Its `users` keep the memory for their work."""

class Lease:
    """Memory that is lent out for a time, and so must know of every storage that comes to lie over it.

    A buffer that is exported and then wrapped again has a storage of its own.
    """

    storages: Final[list[Storage]]
    start: Final[int]
    end: Final[int]
    def __init__(self, storage: Storage, start: int, end: int) -> None: ...

# buffer.pxi

class Buffer(Closeable):
    """An array in device or pinned memory. Get one from `Device`, `Stream` or `Workspace`.

    The memory is freed once no buffer, view, exported array, graph or pending operation refers to it.
    """

    device: Final[Device]
    shape: Final[tuple[int, ...]]
    dtype: Final[np.dtype[Any]]
    pinned: Final[bool]
    size: Final[int]
    nbytes: Final[int]
    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
    @property
    def contiguous(self) -> bool:
        """Whether the elements lie end to end in C order, as in every new buffer. A view's may not."""
    @property
    def readonly(self) -> bool:
        """Whether the memory was wrapped or registered from an array that must not be written."""
    @property
    def ptr(self) -> int:
        """The address of the first element. The integer keeps nothing alive."""
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Buffer]: ...
    def __bool__(self) -> bool: ...
    def __getitem__(self, index: Index | tuple[Index, ...]) -> Buffer:
        """A view, by NumPy's rules for integers, slices, None and `...`."""
    def transpose(self, *axes: ShapeLike) -> Buffer:
        """A view with its axes in this order, or without any in reverse, as in NumPy."""
    @property
    def T(self) -> Buffer:
        """The view with its axes reversed."""
    def view(
        self, shape: ShapeLike | None = None, dtype: DTypeLike | None = None, *, keep: object = None
    ) -> Buffer:
        """The same bytes under another shape or dtype. One extent may be -1.

        A buffer that is not contiguous can only take another dtype of the same size.
        The view keeps the object `keep` alive, as its own views and exports do. Pending work and graphs do
        not, so whoever lends memory out can tell by that object when the borrower has let go.
        """
    def numpy(self) -> NDArray[Any]:
        """Pinned or mapped memory as an array, which keeps it alive. Does not wait for copies in flight.

        Under the race checker, work that is not known to have finished with the memory raises `RaceError`.
        """
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]: ...
    def share(self, *, timeout: float | None = None) -> SharedHandle[Buffer]:
        """A handle that pickles, for `Device.open_shared` in the same user's other processes.

        It waits for the work that streams have pending on this buffer. Keep a buffer from
        `device.empty(..., shareable=True)` until the handle has been opened. Its memory then lasts until all
        processes have let go. For another framework's GPU array (`cuIpcGetMemHandle`), keep the handle until
        then, and keep this process alive for as long as the readers use the memory.

        Args:
            timeout: Seconds to wait for the pending work.

        Raises:
            ValueError: The memory is of neither kind.
        """
    def used_on(self, stream: object) -> None:
        """Declare a stream on which another framework uses this memory. Takes what `wrap_stream` takes.

        Once nothing else refers to the memory, it is kept until that stream has done its work so far.
        """
    def __reduce__(self) -> NoReturn: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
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
        The consumer's stream is declared as by `used_on`, if cudabind, torch or CuPy knows it.
        """
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3, with a stream that is behind all pending work on this memory. Never waits."""
    def close(self) -> None:
        """Give up this buffer's share of the memory. Views and pending work keep theirs. Never waits."""

def buffer_in(storage: Storage, address: int, layout: Layout, pinned: bool) -> Buffer:
    """Nothing checks that it lies inside the storage."""

def storage_in_place(buffer: Buffer) -> Storage:
    """As `storage_of`, and raises if `resize_` has freed the memory, as it does whoever holds it."""

def storage_of(buffer: Buffer) -> Storage:
    """Raises if the buffer can no longer be used."""

def byte_view(buffer: Buffer, start: int, nbytes: int) -> Buffer:
    """Nothing checks the bounds."""

# strides.pxi

def strided_view(
    buffer: Buffer,
    address: int,
    shape: tuple[int, ...],
    strides: Sequence[int],
    dtype: DTypeLike | None = None,
) -> Buffer:
    """Nothing checks the bounds."""

def rows_of(buffer: Buffer, count: int, rows: NDArray[np.int64] | None) -> Buffer:
    """Stands for some rows of a buffer, as an operand and for nothing else. Unknown `rows` are None."""

def layout_in_use(buffer: Buffer) -> Layout: ...
def span_of(buffer: Buffer) -> tuple[int, int]:
    """The lowest address of its elements, and the one past the highest."""

def overlap(first: Buffer, second: Buffer) -> bool: ...

# pending.pxi

class PendingCollectives:
    """One issuer's collectives on one stream, which finish in the order of their numbers.

    Any thread may poll it. Its stream adds to it.
    """

    def oldest(self) -> tuple[int, str] | None:
        """The number and name of the first that has not been seen to finish. Asks nothing of the device."""

class WorkHandle:
    """One collective. It travels to the events and streams that are ordered after it."""

    pending: Final[PendingCollectives]
    issuer: Final[Issuer]
    operation: Final[str]
    def poll(self, seconds: float) -> bool: ...
    def check(self, waited: float = 0.0) -> None:
        """The time counts against the oldest unfinished collective, from when the one before it finished."""

def check_work(work: Work, waited: float = 0.0) -> None:
    """Raise if any of it has failed, or has taken too long."""

# reports.pxi

class RowReport:
    """Host memory that the kernels of one stream, or of one graph, write."""

    address: Final[int]

class ReportWriter:
    """Whatever may still write the report keeps this: the stream, its pending work, graphs and sequences."""

    report: Final[RowReport]

def report_writer(state: StreamState) -> tuple[ReportWriter, int]:
    """For an operation to keep, and the number that its kernel is to report."""

def raise_reported(reports: Mapping[RowReport, int]) -> int:
    """For a wait of the program's own that has succeeded. It hears only of the uses that it is behind."""

# stream_state.pxi

class Fence:
    """An event behind a stream's work up to a sequence number."""

class StreamState:
    """What all handles on one stream share. Only another framework's stream has `owners`.

    Operations are added to `held` after they are enqueued, without the lock. So whatever is in `held` at
    some moment is covered by any event recorded later. Sequence numbers count those operations.
    """

    owner: Final[DeviceState]
    handle: Final[int]
    number: Final[int]
    owners: Final[Any]
    name: Final[str]
    held: Final[list[tuple[object, ...]]]
    work: Final[Work]
    reports: Final[Mapping[RowReport, int]]
    capture: Final[Capture | None]
    ring: Final[Ring]
    @property
    def capturing(self) -> bool: ...
    def refuse_capture(self, what: str) -> int: ...
    def another_handle(self) -> Stream | None:
        """A `Stream` that keeps this one alive whatever becomes of the others, unless all are closed."""
    def hold(self, kept: tuple[object, ...]) -> None:
        """Keep storages, and anything else, until the work so far is done."""
    def reclaim(self) -> None:
        """Let go of finished work, and mark the rest for a later call. Never waits."""
    def fence(self) -> Fence | None:
        """A point behind all pending work. Safe on any thread, even during a capture."""
    def passed(self, fence: Fence) -> bool:
        """Never waits, and never reports a failure."""
    def wait_for(self, fence: Fence, timeout: float | None) -> None: ...
    def drain(self, timeout: float | None, fence: Fence | None = None) -> None:
        """Wait for `fence` or all pending work, for an outsider. The owner is still told of a failure."""
    def outlast(self, timeout: float | None) -> None:
        """As `drain`, but waits for work that has failed too, and reports no failure."""
    def join_capture(self, capture: Capture, begin: Callable[[], object]) -> None: ...

def streams(owner: DeviceState | None = None) -> list[StreamState]:
    """The states of all streams, or of one device's."""

def forget_streams() -> None:
    """In a forked child, where no stream works and none may be released."""

def adopt_stream(
    owner: DeviceState, handle: int, *, name: str | None = None, owners: object = None
) -> Stream:
    """The first handle on a stream. Unless it has `owners`, it is destroyed after the last."""

def find_stream(owner: DeviceState, handle: int) -> Stream | None:
    """Another handle on an open stream that cudabind knows by this number."""

# enqueue.pxi

def touch(
    stream: Stream,
    reads: tuple[Buffer, ...],
    writes: tuple[Buffer, ...],
    issuers: dict[Issuer, str] | None = None,
) -> int:
    """Keep operands as an operation would."""

def enqueue_call(
    stream: Stream,
    call: Callable[..., object],
    args: Sequence[object],
    reads: Sequence[Buffer] = (),
    writes: Sequence[Buffer] = (),
    label: tuple[str, str] | None = None,
    keep: object = None,
    issuers: dict[Issuer, str] | None = None,
) -> None:
    """For an operation that Python makes, as `call(handle, *args)`. Its operands are buffers.

    `label` is its name and kind, for the observers. `issuers` has the name of each one's collective.
    """

def scratch(stream: Stream, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
    """Device memory for the inside of an operation."""

def refuse_foreign_capture(stream: Stream) -> int:
    """For an operation with memory of its own, which the caller could not keep alive for the replays."""

# graph.pxi

class Capture:
    """What has gone into a graph so far. It holds operands in place of the capturing streams."""

    graph: Final[Graph | None]
    thread: Final[int]
    reads: Final[dict[object, Buffer]]
    writes: Final[dict[object, Buffer]]
    marks: Final[list[Event]]
    history: Any
    def __init__(self, graph: Graph) -> None: ...
    def finish(self, owner: Resource, body: object, launch: Callable[[int], object] | None = None) -> None:
        """Make the graph replayable: by the back end from `body`, or else as `launch(stream_handle)`."""
    def end(self) -> None: ...

class Graph(Closeable):
    """Work captured by `Stream.capture`, for `Stream.replay`. Keeps alive all that it captured.

    `nodes` counts its nodes by CUDA's type, such as "kernel" and "memcpy". A host device's are all "kernel".
    """

    device: Final[Device]
    nodes: Final[dict[str, int]]
    def __init__(self, device: Device) -> None: ...
    @property
    def handle(self) -> int | None:
        """The `CUgraphExec`, valid until the graph is closed or dropped. None if another framework has it.

        A launch through the handle keeps nothing alive, so keep the graph until that work is done.
        """
    def close(self) -> None:
        """Release the graph. Replays in flight finish, and keep their memory. Never waits."""

# event.pxi

class Event(Closeable):
    """A point in a stream's work. Get one from `Device.event` or `Stream.record`.

    An event that was never recorded counts as done, so hand it to another thread only after recording it.
    """

    device: Final[Device]
    timing: Final[bool]
    blocking: Final[bool]
    @property
    def handle(self) -> int:
        """The `CUevent`, for other libraries to wait for or to record. Valid until it is closed or dropped.

        Once it has been read, a `future` of this event may wait for later recordings too.
        """
    def done(self) -> bool:
        """Whether the work before the latest recording has finished. Never waits."""
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until `done`. Raises `Timeout` after `timeout` seconds, and `Closed` if closed meanwhile."""
    def future(self) -> Future[None]:
        """A future for the latest recording, whatever becomes of the event afterwards. Never waits.

        It fails as `synchronize` would. Its callbacks run on the completion thread, and must not wait
        for another such future.
        """
    def __await__(self) -> Generator[Any]: ...
    def share(self) -> SharedHandle[SharedEvent]:
        """A handle that pickles, for `Device.open_shared` in the same user's other processes. Never waits.

        Keep the event until the handle has been opened. Its recordings (`cuStreamWriteValue64`) finish in the
        order in which they were made, and cannot be captured in a graph.

        Raises:
            ValueError: The event is not from `device.event(shareable=True)`.
        """
    def seconds_since(self, start: Event, *, timeout: float | None = None) -> float:
        """Device time from `start` to this event. Waits for both."""
    def close(self) -> None:
        """Release the event. Waits that streams have already enqueued still hold. Never waits."""

def give_signal(event: Event, signal: object) -> None: ...
def new_event(home: DeviceState, timing: bool, blocking: bool) -> Event: ...

# stream.pxi

class Stream(Closeable):
    """An ordered queue of device work. Get one from `Device.stream` or `Device.wrap_stream`.

    Methods enqueue and return, unless they say that they wait. A stream keeps the operands of its work
    alive until that work is done. It has no ordering with any other stream, but for what `wait` adds.

    An operand is a buffer, or any array that `Device.wrap` takes. With a GPU array, the operation comes
    after the work that its framework's current stream has so far.
    """

    device: Final[Device]
    @property
    def name(self) -> str:
        """As given to `Device.stream`, or else numbered. Errors and traces show it."""
    @property
    def handle(self) -> int:
        """The `CUstream`, for other libraries. Valid until the stream is closed or dropped."""
    def __cuda_stream__(self) -> tuple[int, int]: ...
    @property
    def capturing(self) -> bool:
        """Whether work goes into a graph now, cudabind's or another framework's, and not to the device."""
    def copy(self, dst: object, src: object, *, timeout: float | None = None) -> None:
        """Copy between two arrays with the same dtype and number of elements, in any direction.

        Either may have any strides. Elements go in C order, and the two must not share memory.
        A copy between buffers, or GPU arrays that `Device.wrap` takes, never waits. Other host arrays
        go through a ring of pinned memory. Such a source may be changed once the call returns. It waits
        while the ring is full, or while queued work writes its memory. Such a destination
        always waits. `timeout` bounds those waits. On a host device, a CPU tensor counts as a GPU array
        if neither side is a buffer.
        """
    def copy_rows(
        self,
        dst: object,
        src: object,
        dst_rows: object = None,
        src_rows: object = None,
        axis: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """`dst[dst_rows] = src[src_rows]` along an axis, in any direction. None stands for all rows.

        Rows count from 0, and are a list, an array, or int32 or int64 in a buffer or GPU array. One that is
        out of range raises IndexError, and one that is written twice ValueError. Rows in a buffer or on the
        GPU are read in the stream's order, and the first wait behind the copy raises for them. It waits as
        `copy` does, and for such rows if a side is pageable. `dst` and `src` may be the same array.
        """
    def copy_many(self, pairs: Iterable[tuple[object, object]], *, timeout: float | None = None) -> None:
        """As `copy(dst, src)` for each pair in turn, but in a few calls of the driver.

        All pairs are collected and checked before any is read, so a generator cannot refill one array.
        """
    def upload(self, array: object, *, timeout: float | None = None) -> Buffer:
        """Copy an array into a new contiguous device buffer, ready in this stream's order. See `copy`."""
    def download(self, buffer: object, timeout: float | None = None) -> NDArray[Any]:
        """Wait for this stream's work, and return the contents of a buffer or GPU array as a new array."""
    def fill(self, dst: object, value: complex | np.generic) -> None:
        """Set every element. A value that an integer dtype cannot hold exactly is refused."""
    def launch(
        self,
        kernel: Kernel,
        grid: ShapeLike,
        block: ShapeLike,
        *args: object,
        shared_bytes: int = 0,
        cluster: ShapeLike | None = None,
        cooperative: bool = False,
    ) -> None:
        """Launch a kernel; on a host device, its twin. An empty grid does nothing.

        `shared_bytes` may go up to the device's limit. `cluster` has the blocks of a thread block cluster
        along each axis. The blocks of a `cooperative` launch all run at once, and may wait for each other.
        The first launch on a GPU compiles and loads the kernel, which waits: see `Kernel.load`.
        """
    def submit(
        self,
        fn: Callable[..., object],
        *args: object,
        reads: Iterable[object] = (),
        writes: Iterable[object] = (),
    ) -> None:
        """Put another framework's work in this stream's order, and keep `fn` and `args` alive for it.

        On a GPU, `fn(*args)` is called at once and must enqueue on `handle`. On a host device it is
        called later, on the stream's thread, and cannot use this stream. Buffers in `args`, or in tuples,
        lists and dicts there, count as written unless in `reads`. Name others in `reads` or `writes`.
        """
    def record(self, event: Event | None = None) -> Event:
        """Mark the point after all work so far with `event`, or with a new one, and return it."""
    def mark(self) -> Event:
        """As `record()`, but in a capture the event stays outside the graph, and each replay records it.

        So a stream that is no part of the graph can wait for the middle of the latest replay. Unlike any
        other event's, its `future` may wait for later replays too.
        """
    def wait(self, other: Event | Stream | SharedEvent) -> None:
        """Hold back later work until an event's latest recording, or a stream's work so far, is done.

        The device waits, not the host. It also takes a `SharedEvent`.
        """
    def done(self) -> bool:
        """Whether all work has finished. Never waits."""
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until `done`. Raises `Timeout` after `timeout` seconds; the work itself goes on."""
    def capture(self, *, by: Recorder | None = None, strict: bool = False) -> AbstractContextManager[Graph]:
        """Put the work that the block enqueues into a graph, rather than run it.

        Another stream joins the capture by waiting for this one, which must wait for it before the end.
        With `by`, another framework captures and replays, and the graph still keeps its operands alive.
        With `strict`, this thread's operations on, and exports to, other streams raise `CaptureError`.
        """
    def replay(self, graph: Graph) -> None:
        """Run a graph's work, on the addresses and with the scalars that it captured."""
    def close(self) -> None:
        """Release the stream once its pending work is done. Never waits."""

def stream_state(stream: Stream) -> StreamState:
    """Raises for anything but an open stream."""

def is_open(stream: Stream) -> bool: ...
def is_open_graph(graph: Graph) -> bool: ...
def follow(stream: Stream, other: StreamState, fence: Fence) -> None:
    """As `Stream.wait`, for a point in another stream's work."""

# ring.pxi and copy.pxi

class Ring:
    """Slots go round through the pinned cache, and the stream keeps them alive like any operand.

    So this only bounds how much is in flight, and a race between threads in here cannot spoil data.
    """

    def take_shared(self, nbytes: int) -> Buffer | None:
        """Room in the slot that small copies share, if it has that much left."""
    def take(
        self, state: StreamState, nbytes: int, largest: int, most: int, left: Callable[[], float]
    ) -> Buffer:
        """Room for one copy. Waits while that would make `most` bytes. Small ones share up to `largest`."""
    def fence(self, state: StreamState) -> Fence | None:
        """The point behind the copies so far."""
    def rest(self, state: StreamState) -> None:
        """Hold nothing, if the stream has finished its work."""

class Place(IntEnum):
    ELSEWHERE = 0
    ON_DEVICE = 1
    PINNED = 2
    PAGEABLE = 3

def admit_sides(stream: Stream | None, dst: Buffer | NDArray[Any], src: Buffer | NDArray[Any] | None) -> int:
    """What any kind of copy asks of each side by itself."""

def admit_pageable(
    stream: Stream, dst: Buffer | NDArray[Any], src: Buffer | NDArray[Any], timeout: float | None
) -> None:
    """One side is a NumPy array. If that is the source, this waits for the work that writes it."""

def as_side(stream: Stream, array: object, writing: bool, timeout: float | None) -> Buffer | NDArray[Any]:
    """A buffer that the stream can address, or else pageable memory as a NumPy array."""

def await_array(stream: Stream | None, array: NDArray[Any], timeout: float | None) -> None: ...
def take_rows(stream: Stream, rows: object, timeout: float | None) -> Buffer | NDArray[Any]:
    """As `take_source`. A repeat on a host device reads a CPU tensor anew, as it would a GPU's."""

def take_source(stream: Stream, array: object, timeout: float | None) -> Buffer | NDArray[Any]:
    """A buffer, or else a NumPy array that no pending work writes."""

def copy_buffers(stream: Stream, dst: Buffer, src: Buffer) -> int: ...

# gather.pxi

class ShortGather:
    """Takes the arguments of `cb_gather`. `otherwise(rows)` serves longer calls, and raises for bad ones."""

    def __init__(
        self, otherwise: Callable[[Any], None], fields: Any, outs: Any, length: int, room: int, row_bytes: int
    ) -> None: ...
    def __call__(self, rows: Any) -> None: ...

def find_bad_row(array: NDArray[np.int64], length: int, distinct: bool) -> int:
    """The position of a row that is out of range or, if they must be `distinct`, comes again. Or else -1.

    The array is contiguous int64.
    """

# launch.pxi

class Launchable:
    """What a launch needs of a kernel. A subclass has `load(device)`, which adds to `_functions`."""

    _program: Final[Program]
    _functions: Final[dict[Device, Function]]
    def __init__(self, program: Program) -> None: ...

def launch_over(
    stream: Stream,
    kernel: Launchable,
    blocks: int,
    threads: int,
    struct: bytes,
    reads: tuple[Buffer, ...],
    writes: tuple[Buffer, ...],
    label: tuple[str, str],
    keep: object,
) -> None:
    """For a kernel whose one argument is a struct with bare addresses, which are these operands'."""

# collective.pxi

class Issuer:
    """One rank of a communicator, as far as each of its calls needs it.

    A subclass has a `name`, `launch(calls)`, `prepare_float8(call, src)` and `abort_after(label, error)`.
    The waits behind its collectives use its `timeout` and `check`.
    """

    device: Final[Device]
    rank: Final[int]
    size: Final[int]
    issue_lock: Final[threading.RLock]
    failure: Error | None
    handle: Any
    latest: str | None
    leaving: bool
    calling: bool
    collectives: int
    def __init__(self, device: Device, rank: int, size: int) -> None: ...
    @property
    def capturable(self) -> bool:
        """Only NCCL's calls are, since a graph cannot wait for other ranks' events."""
    @property
    def failed(self) -> bool: ...
    def admit(self) -> None:
        """Raise if this rank takes no more calls."""
    def begin(self, call: Collective) -> None:
        """Number a call. The caller holds the issue lock, and clears `calling` afterwards."""
    def issue(self, call: Collective) -> list[str | None]:
        """Admit, number and launch a call that is in no group. Returns what `launch` does."""
    def check(self, operation: str, waited: float) -> bool:
        """Raise if `operation` has failed, or `waited` is too long for it. Return whether that is sure."""

class Collective:
    """`src` or `dst` is None where this rank reads or writes nothing.

    They are views of its own, so that closing the caller's buffers takes nothing from it. NCCL takes only
    contiguous memory, so for any other they are scratch buffers, copied from `packed` and to `unpacked`.
    """

    transport: Any
    name: Final[str]
    stream: Final[Stream]
    state: Final[StreamState]
    src: Buffer | None
    dst: Buffer | None
    scale: Buffer | None
    packed: Final[Buffer | None]
    unpacked: Final[Buffer | None]
    factor: Final[bytes | None]
    count: int
    dtype: Final[np.dtype[Any] | None]
    reads: Final[tuple[Buffer, ...]]
    writes: Final[tuple[Buffer, ...]]
    op: str | None
    root: int | None
    peer: int | None
    timeout: float | None
    number: int
    label: str
    after: Clock | None
    def __init__(self, transport: Issuer, name: str, stream: Stream) -> None: ...
    def storages(self) -> tuple[Storage, ...]: ...
    def again(self) -> Self:
        """The same call, without a number yet."""
    def require_capturable(self) -> None: ...
    def read(self, array: object) -> Buffer: ...
    def read_from_copy(self) -> None: ...
    def write(self, array: object) -> Buffer: ...
    def reduce_by(self, op: str, scale: object) -> None:
        """Once it has its operands."""
    def write_alike(self, out: object) -> Buffer:
        """To an array like the one that it reads, or else in place."""
    def require_share(self, share: Buffer, whole: Buffer) -> None:
        """One is this rank's part of the other."""

# nccl.pxi

class NcclCalls:
    """One communicator's. A subclass has `transfers(call)`, the steps of a call that is of no kind."""

    lock: Final[threading.RLock]
    make: Callable[[bytes], int]
    def __init__(self, functions: int, threaded: int, cell: int, kinds: dict[str, int]) -> None: ...
    def enqueue(self, call: Collective) -> None:
        """Its transport has `finish` for a call that NCCL has not launched at once, and `cut_short`."""
    def transfer(self, call: Collective, kind: int, piece: Buffer, peer: int) -> bytes:
        """The step that sends or receives a piece."""
    def steps(self, call: Collective) -> list[bytes]:
        """The caller holds the lock."""
    def issue(self, steps: list[bytes]) -> int:
        """The steps may be of other communicators of this library too. Returns an `ncclResult_t`."""

# importer.pxi

class Described:
    """Another library's array, whose memory lives as long as this."""

    address: Final[int]
    layout: Final[Layout]
    readonly: Final[bool]

def is_on_gpu(array: object) -> bool: ...
def host_view(array: object) -> NDArray[Any]:
    """The very memory of a host array, in whatever layout it has."""

def as_numpy(array: object) -> NDArray[Any]:
    """As `np.asarray`, but also for CPU tensors of dtypes that NumPy cannot ask for, such as bfloat16.

    A tensor that torch has lazily negated or conjugated gives a copy, with its values.
    """

def take_host_array(
    home: DeviceState,
    array: object,
    place: Callable[[DeviceState, Described], tuple[object, bool, bool]] | None = None,
) -> Buffer:
    """`place(home, described)` stands in for the policy's."""

def operand(stream: Stream, array: object, role: str, of: str = "", strided: bool = False) -> Buffer:
    """Any array as a buffer that the stream can address, ready in its order. Errors name `of + role`."""

def wrap(home: DeviceState, array: object, stream: Stream | None, timeout: float | None) -> Buffer:
    """As `Device.wrap`."""

def buffer_at(
    home: DeviceState,
    address: int,
    shape: ShapeLike,
    dtype: DTypeLike,
    owner: object,
    strides: Sequence[int] | None,
    readonly: bool,
) -> Buffer:
    """Over device memory that cudabind has mapped itself, and so need not ask the driver about."""

def wrap_pointer(
    home: DeviceState,
    address: SupportsIndex,
    shape: ShapeLike,
    dtype: DTypeLike,
    owner: object,
    strides: ShapeLike | None,
    readonly: bool,
) -> Buffer:
    """As `Device.wrap_pointer`."""

# sequence.pxi

preparing: Mapping[int, PreparedSequence]

class PreparedSequence(Closeable):
    """Operations that were checked once, and are enqueued again in one call that gives up the GIL once.

    It calls `work(*args)`. The waits, records, copies, fills, launches, replays, collectives and submitted
    functions of that call run as usual, on any streams, and the sequence keeps them. It keeps their streams,
    events, graphs and operands alive. What it could not repeat raises `CaptureError`: a wait by the host,
    a copy of a host array, a capture, and another sequence. Without `work`, it is empty.
    """

    def __init__(self, work: Callable[..., object] = ..., *args: object) -> None: ...
    def extend(self, other: PreparedSequence) -> None:
        """Add another's operations to the end, and enqueue nothing."""
    def clear(self) -> None:
        """Let go of all operations. Pending work keeps its memory. Never waits."""
    def close(self) -> None:
        """As `clear`, and refuse any further use."""
    def __len__(self) -> int: ...
    def enqueue(self, *others: PreparedSequence, poll: Event | Iterable[Event] = ()) -> None:
        """Enqueue the operations again, with the same operands and scalars, and then other sequences'.

        Nothing is enqueued if a stream, event or graph is closed, or a stream is capturing. It waits only
        where the single calls would. The events in `poll` are queried afterwards, so that `done` can answer
        for a finished one without the driver. Library calls, submitted functions, collectives outside a
        graph, and another framework's graphs run their Python, and so give up the GIL again.
        """

def refuse_in_sequence(what: str, remedy: str = "") -> int: ...
def as_one_operation(
    stream: Stream,
    call: Callable[..., object],
    *args: object,
    require_open: Callable[[], object] | None = None,
) -> None:
    """Call a function that enqueues work. A sequence calls it again, and keeps none of its own calls.

    Before the sequence enqueues anything, it checks the buffers in `args` and calls `require_open()`.
    """

# spans.pxi

def span(name: str, stream: Stream | None = None) -> AbstractContextManager[None]:
    """Name a block in the trace: on this thread's track, and on `stream`'s for what the block enqueues there.

    Outside `trace` it does nothing, and is false. Never waits.
    """
