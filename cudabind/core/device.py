from __future__ import annotations

import operator
import os
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, Literal, SupportsIndex, TypeVar, overload
from uuid import UUID

from cudabind import _engine as engine
from cudabind._backends.cuda import driver
from cudabind._backends.cuda.backend import CudaBackend
from cudabind._backends.cuda.facts import GpuFacts
from cudabind._backends.host.backend import HostBackend
from cudabind._backends.host.facts import HostFacts
from cudabind._backends.protocol import refuse_forked
from cudabind._engine import Buffer, DeviceState, Event, Resources, Stream, StreamState, observers, waits
from cudabind._engine.values import DTypeLike, ShapeLike
from cudabind.core.memory.allocator import Allocator, Memory
from cudabind.core.sharing import foreign_streams, host_arrays, opening, shared_buffers
from cudabind.core.sharing.handles import SharedHandle
from cudabind.core.sharing.shared_events import Signal
from cudabind.errors import Unavailable

_Key = TypeVar("_Key")
_Opened = TypeVar("_Opened")

_opening = threading.RLock()


class Device:
    """A GPU such as "cuda:0", or a host device such as "host:0". There is one object for each.

    A GPU's primary context, which torch and CuPy share, is retained at first use. The calling thread's
    current device is never changed. A GPU that is not there raises `Unavailable`.
    """

    _known: ClassVar[dict[tuple[str, int], Device]] = {}

    kind: str
    index: int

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
        device.kind, device.index = kind, index
        return cls._known.setdefault((kind, index), device)

    @cached_property
    def _state(self) -> DeviceState:
        return engine.device_state(self)

    @cached_property
    def _facts(self) -> GpuFacts | HostFacts:
        return GpuFacts(self.index) if self.kind == "cuda" else HostFacts()

    @property
    def name(self) -> str:
        """Such as "NVIDIA H100 80GB HBM3", or "host". Of a device's facts, only `free_memory` opens it."""
        return self._facts.name()

    @property
    def compute_capability(self) -> tuple[int, int]:
        """Such as (9, 0). A host device has (0, 0)."""
        return self._facts.compute_capability()

    @property
    def uuid(self) -> UUID | None:
        """The same in every process, however that numbers its GPUs. A host device has None."""
        return self._facts.uuid()

    @property
    def pci_address(self) -> str | None:
        """As in /sys/bus/pci/devices, such as "0000:3b:00.0". A host device has None."""
        return self._facts.pci_address()

    @property
    def multiprocessor_count(self) -> int:
        """A host device has the cores that this process may keep busy."""
        return self._facts.multiprocessor_count()

    @property
    def total_memory(self) -> int:
        """In bytes. A host device has the machine's, or its container's limit."""
        return self._facts.total_memory()

    @property
    def free_memory(self) -> int:
        """The bytes that no process holds. What cudabind has cached counts as held: see `memory`."""
        return self._state.backend.free_memory()

    def has_room(self, nbytes: int) -> bool:
        """Whether so many more bytes would still leave a tenth of the device's memory to other allocators."""
        free, allocator = self.free_memory, self._state.allocator
        allocator.reclaim(rings=False)
        return bool(nbytes <= free + allocator.statistics().cached_device_bytes - self.total_memory // 10)

    def attribute(self, name: str) -> int:
        """One of the driver's `CU_DEVICE_ATTRIBUTE_` values, by a name such as "l2_cache_size".

        A host device raises `Unavailable`.
        """
        if not isinstance(name := getattr(name, "name", name), str):  # or cuda.bindings' enum
            raise TypeError(f"an attribute's name must be a string, not {type(name).__name__}")
        return self._facts.attribute(name)

    def current(self) -> AbstractContextManager[None]:
        """For a block on a thread of your own: other libraries' calls there go to this device, and cannot
        break another thread's graph capture, not even one in global mode. cudabind's own never need it.
        """
        return self._state.backend.current()

    def stream(self, priority: int = 0, *, name: str | None = None) -> Stream:
        """A new stream. On a GPU, lower numbers run first, and the driver clamps them to its range.

        Errors and traces show its `name`.
        """
        if not isinstance(name, str | None):
            raise TypeError(f"a stream's name must be a string, not {type(name).__name__}")
        state = self._state
        state.resources.collect()
        return engine.adopt_stream(
            state, state.backend.create_stream(operator.index(priority)), name=name and str(name)
        )

    def wrap_stream(self, stream: object) -> Stream:
        """Another framework's stream as a `Stream`, which keeps it alive and never destroys it.

        Takes an object with `__cuda_stream__`, or a `CUstream` as an integer, which the caller must keep
        alive. 0 and 1 are the legacy default stream. A `Stream` gives another handle on itself.
        """
        own = foreign_streams.as_stream(self._state, stream)
        if own.device is not self:
            raise ValueError(f"device mismatch: {stream} is not a stream of {self}")
        return own

    def event(self, timing: bool = False, blocking: bool = False, *, shareable: bool = False) -> Event:
        """A new event. `timing` allows `seconds_since`; with `blocking`, waits sleep and never spin.

        Other processes can wait for a `shareable` one: see `Event.share`. Making that may wait for a GPU.
        """
        event = engine.new_event(self._state, timing, blocking)
        if shareable:
            engine.give_signal(event, Signal(self._state, event))
        return event

    def empty(
        self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None = None, *, shareable: bool = False
    ) -> Buffer:
        """Uninitialised device memory, ready in `stream`'s order or, without one, for any stream.

        Waits only when memory has run out: at most five seconds, for pending work to let go of some.
        Other processes can map a `shareable` buffer: see `Buffer.share`. That is an allocation of its own
        (`cuMemCreate`), which is slower to make, and on a GPU is rounded up to 2 MiB.
        """
        if not shareable:
            return self._state.empty(shape, dtype, stream)
        if stream is not None:
            self._state.require_own(stream, "allocate on")
        return shared_buffers.empty(self._state, shape, dtype)

    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None = None, *, shareable: bool = False
    ) -> Buffer:
        """As `empty`, filled with zeros. Without a stream, this waits for the fill."""
        if stream is None:
            with self.stream() as own:
                buffer = self.zeros(shape, dtype, own, shareable=shareable)
                own.synchronize()
        else:
            buffer = self.empty(shape, dtype, stream, shareable=shareable)
            stream.fill(buffer, 0)
        return buffer

    def pinned(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Uninitialised page-locked host memory, for copies that need no staging.

        Waits only at `pinned_limit`: at most five seconds for pending work, and then to unlock cached memory.
        """
        return self._state.pinned(shape, dtype, waits.forever)

    @property
    def pinned_limit(self) -> int:
        """The most bytes to page-lock for this device, cached and registered ones included. Can be set.

        At first it is half of the machine's or the container's memory, divided among a launcher's ranks on
        this machine, and all devices share it. Lowering it unlocks nothing until that is needed.
        """
        return int(self._state.allocator.pinned.limit)

    @pinned_limit.setter
    def pinned_limit(self, nbytes: int) -> None:
        if operator.index(nbytes) < 0:
            raise ValueError(f"pinned_limit cannot be negative: {nbytes}")
        self._state.allocator.pinned.limit = operator.index(nbytes)

    def register(self, array: object) -> Buffer:
        """Page-lock a C-contiguous host array in place, and return it as a pinned buffer.

        The array is kept alive until it is unlocked. That waits for the whole device, so it is left to
        `unregister`, `trim`, reaching `pinned_limit`, or registering an array that overlaps this one in part.
        """
        return host_arrays.register(self._state, array)

    def unregister(self, array: object, *, timeout: float | None = None) -> bool:
        """Unlock a registered array, unless a buffer still refers to it. Returns False if it stays locked.

        First waits for the pending work of all devices of this kind, if the array is registered.
        """
        return host_arrays.unregister(self._state, array, timeout)

    @property
    def addresses_registered(self) -> bool:
        """Whether kernels, fills and collectives take registered arrays. Under WSL2 only copies do."""
        return self._state.backend.addresses_registered

    def wrap(self, array: object, stream: Stream | None = None, *, timeout: float | None = None) -> Buffer:
        """Another framework's array, in any layout, as a buffer, which shares its memory and keeps it alive.

        It is ready in `stream`'s order. Without a stream, this waits for the work that is producing it.
        A GPU takes GPU arrays and page-locked host arrays, and a host device takes host arrays.
        """
        return engine.wrap(self._state, array, stream, timeout)

    def wrap_pointer(
        self,
        address: SupportsIndex,
        shape: ShapeLike,
        dtype: DTypeLike,
        owner: object = None,
        *,
        strides: ShapeLike | None = None,
        readonly: bool = False,
    ) -> Buffer:
        """Raw device or page-locked memory as a buffer. `strides` are in bytes. Orders nothing, never waits.

        `owner` is kept alive for as long as the memory is in use. Without one, the caller must keep the
        memory until then. A GPU refuses memory that is not its own, and a shape that leaves the allocation.
        """
        return engine.wrap_pointer(self._state, address, shape, dtype, owner, strides, readonly)

    @overload
    def open_shared(self, handle: SharedHandle[_Opened], *, timeout: float | None = None) -> _Opened: ...
    @overload
    def open_shared(
        self, handle: Mapping[_Key, SharedHandle[Any]], *, timeout: float | None = None
    ) -> dict[_Key, Any]: ...
    @overload
    def open_shared(
        self, handle: Sequence[SharedHandle[Any]], *, timeout: float | None = None
    ) -> list[Any]: ...
    def open_shared(self, handle: object, *, timeout: float | None = None) -> object:
        """Open what another process has shared, without a copy.

        It waits for a thread of the owner's to answer. Memory is mapped by `cuMemImportFromShareableHandle`,
        or by `cuIpcOpenMemHandle` if it is another framework's.

        Args:
            handle: What `Buffer.share` or `Event.share` gave, or a list or dict of those. One call for many
                handles is quicker than a call for each.
            timeout: Seconds to wait for the owner.

        Returns:
            A `Buffer` over the same memory or a `SharedEvent`, or a list or dict of those.

        Raises:
            Closed: The handle is stale, since its owner has exited or has dropped what it shared.
            PermissionError: The owner is another user's process.
            ValueError: The buffer is on another GPU.
        """
        return opening.open_shared(self._state, handle, timeout)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work of this device's streams: cudabind's own, and those that it has wrapped."""
        for stream in self._drain(timeout):
            engine.raise_reported(stream.reports)
        engine.raise_reported(self._state.reports)

    def _drain(self, timeout: float | None) -> list[StreamState]:
        self._state.refuse_forked()
        engine.refuse_in_sequence("a wait by the host")
        left, checker = waits.countdown(timeout), observers.checker()
        clocks = checker.clocks_of_device(self._state) if checker else []
        for stream in (streams := engine.streams(self._state)):
            stream.drain(left())
        if checker:
            checker.seen(*clocks)
        self._state.resources.collect()
        return streams

    def memory(self) -> Memory:
        """Live, cached and peak bytes. Never waits."""
        allocator: Allocator = self._state.allocator
        allocator.reclaim()
        return allocator.statistics()

    def trim(self, *, timeout: float | None = None, wait: bool = True) -> None:
        """Wait as `synchronize` does, then give cached memory and library handles back to the system.

        With `wait=False` it gives back only the cached device memory that can go without a wait.
        """
        if not wait:
            self._state.allocator.trim_at_once()
            return
        self._drain(timeout)
        self._state.allocator.trim()
        self._state.resources.destroy_spares()

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"


def open_device(device: Device) -> DeviceState:
    with _opening:
        for state in engine.opened_devices():
            if state.device is device:  # another thread was quicker
                return state
        backend = CudaBackend(device.index) if device.kind == "cuda" else HostBackend(device.index)
        resources = Resources()
        return DeviceState(device, backend, resources, Allocator(backend, resources, str(device)))


def _after_fork() -> None:
    """The child refuses every use of the parent's devices, and releases nothing."""
    global _opening
    _opening = threading.RLock()
    engine.forget_streams()
    for state in engine.opened_devices():
        state.disown()
        for name, member in vars(type(state.backend)).items():
            if callable(member) and not name.startswith("_"):
                setattr(state.backend, name, refuse_forked)


os.register_at_fork(after_in_child=_after_fork)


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
