"""Finds a device's memory when it runs short, and keeps its statistics."""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from cudabind._backends.protocol import Backend
from cudabind._engine import Resource, Resources, opened_devices, streams, waits
from cudabind.core.memory.heaps import DeviceHeap, Heap, PinnedHeap
from cudabind.core.memory.registration import Registry
from cudabind.errors import Error, OutOfMemory, Timeout

# How long an allocation that has failed waits for pending work to let go of its memory.
RECLAIM_SECONDS = 5.0
_LOOK_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The bytes that cudabind holds for a device. Get it from `Device.memory`."""

    device_bytes: int
    """Device memory as it was asked for: of live buffers, and of dropped ones that a stream still keeps."""
    pinned_bytes: int
    """The same for pinned memory."""
    registered_bytes: int
    """Registered arrays that are in use."""
    cached_device_bytes: int
    """Free device memory in the cache and the pool."""
    cached_pinned_bytes: int
    """Free pinned blocks, and dropped registrations that are still locked."""
    locked_bytes: int
    """All page-locked memory, which `Device.pinned_limit` caps: pinned, registered, cached and rounding."""
    peak_device_bytes: int
    """The highest that `device_bytes` has been."""
    peak_pinned_bytes: int
    """The highest that `pinned_bytes` has been."""


class Loan:
    """Memory that a thread of cudabind's holds for a while. An allocation that fails waits for its end."""

    def __init__(self, allocator: Allocator) -> None:
        self._loans, self._over = allocator.loans, threading.Event()
        self.thread: int | None = threading.get_ident()
        self._loans.add(self)

    def end(self) -> None:
        self._over.set()
        self._loans.discard(self)

    def wait(self, timeout: float) -> None:
        waits.ends_in_time(self._over.wait, timeout)


class Allocator:
    def __init__(self, backend: Backend, resources: Resources, name: str) -> None:
        self.backend = backend
        self.device = DeviceHeap(backend, resources)
        self.pinned = PinnedHeap(backend, resources)
        self.registry = Registry(backend, resources, self.pinned)
        self._resources = resources
        self._name = name
        self.loans: set[Loan] = set()

    def statistics(self) -> Memory:
        return Memory(
            device_bytes=self.device.live,
            pinned_bytes=self.pinned.live,
            registered_bytes=self.registry.nbytes(used=True),
            cached_device_bytes=self.device.cached + self.backend.cached_bytes(),
            cached_pinned_bytes=self.pinned.cached + self.registry.nbytes(used=False),
            locked_bytes=self.pinned.locked,
            peak_device_bytes=self.device.peak,
            peak_pinned_bytes=self.pinned.peak,
        )

    def pinned_room(self) -> int:
        """The bytes that could be page-locked, once what is cached has been given back."""
        sharing = (self, *self.pinned.sharers())
        return self.pinned.unlocked() + sum(
            it.pinned.cached + it.registry.nbytes(used=False) for it in sharing
        )

    def reclaim(self, everywhere: bool = False, *, rings: bool = True) -> None:
        """Free what finished work was keeping: this device's work, or every device's. Never waits.

        `rings` has idle streams give up their staging slots too, which is of no use for device memory.
        """
        concerned = [each for each in opened_devices() if everywhere or each.allocator is self]
        for device in concerned:  # first too, since that hands memory to the streams declared for it
            device.resources.collect()
        for stream in streams():
            if stream.owner in concerned:
                stream.reclaim()
                if rings:
                    stream.ring.rest(stream)
        for device in concerned:
            device.resources.collect()

    def allocate(
        self, heap: Heap, nbytes: int, stream: int | None = None, left: Callable[[], float] = waits.forever
    ) -> Resource:
        """For a request that the cache could not serve. `left` gives the seconds that the caller has."""
        return self._persist(
            heap, nbytes, heap.size_class(nbytes), lambda: heap.allocate(nbytes, stream), left
        )

    def allocate_apart(
        self,
        nbytes: int,
        obtain: Callable[[int], Any],
        free: Callable[[Any], object],
        free_waits: bool = False,
    ) -> Resource:
        """Device memory that no cache takes, but that counts. Its value is what `obtain` gave."""
        heap = self.device

        def release(value: object) -> None:
            heap.live -= nbytes
            free(value)

        def attempt() -> Resource:
            resource = (self.own_until_idle if free_waits else self._resources.own)(
                obtain(max(nbytes, 1)), release
            )
            heap.live += nbytes
            heap.peak = max(heap.peak, heap.live)
            return resource

        self.reclaim(rings=False)
        return self._persist(heap, nbytes, nbytes, attempt, waits.forever)

    def own_until_idle(self, value: Any, release: Callable[[Any], object]) -> Resource:
        """For a release that may wait for the GPUs: it is put off while any of their streams has work."""
        next_look = 0.0

        def release_if_idle(value: Any) -> bool:
            nonlocal next_look
            alike = [each for each in streams() if type(each.owner.backend) is type(self.backend)]
            if time.monotonic() >= next_look:  # since each allocation tries again
                next_look = time.monotonic() + _LOOK_SECONDS
                for stream in alike:
                    stream.reclaim()
            if idle := not any(stream.held for stream in alike):
                release(value)
            return idle

        return self._resources.own(value, release_if_idle)

    def register(self, array: object, address: int, nbytes: int, readonly: bool) -> Resource:
        self.reclaim(everywhere=True)  # any device may hold a claim on a range that is in the way
        add = partial(self.registry.add, array, address, nbytes, readonly)
        return self.registry.share(address, nbytes, readonly) or self._persist(
            self.pinned, nbytes, nbytes, add, waits.forever
        )

    def unregister(self, address: int, nbytes: int, timeout: float | None) -> bool:
        left = waits.countdown(timeout)
        if self.registry.overlaps(address, nbytes):
            # The driver would wait for every GPU, with no deadline, and hold up all other threads meanwhile.
            for stream in streams():
                if type(stream.owner.backend) is type(self.backend):
                    stream.outlast(left())
            self.reclaim(everywhere=True)
            self.registry.unlock_unused(address, nbytes)
        return not self.registry.overlaps(address, nbytes)

    def trim(self) -> None:
        """May wait for the whole device."""
        self.reclaim(everywhere=True)
        self.registry.flush()
        self.pinned.flush()
        self.device.flush()
        self.backend.trim()

    def trim_at_once(self) -> None:
        self.reclaim(rings=False)
        if not self.device.flush_waits:
            self.device.flush()
            self.backend.trim()

    def _persist(
        self, heap: Heap, nbytes: int, size: int, attempt: Callable[[], Resource], left: Callable[[], float]
    ) -> Resource:
        notes = f" Rounded up, the block takes {size:,}." if size != nbytes else ""
        if size <= heap.limit:
            with suppress(MemoryError):
                return attempt()
            loans = list(self.loans)
            if all(
                loan.thread != threading.get_ident() for loan in loans
            ):  # or two could wait for each other
                for loan in loans:
                    loan.wait(left())
            drained = self._make_room(heap, min(RECLAIM_SECONDS, left()))
            with suppress(MemoryError):
                return attempt()
            if not drained:
                notes += " A stream is still busy, and more may be freed once it has finished."
                if not left():
                    raise Timeout(self.shortage(heap, nbytes) + notes)
        raise OutOfMemory(self.shortage(heap, nbytes) + notes)

    def _make_room(self, heap: Heap, seconds: float) -> bool:
        """Says whether all pending work has finished. If not, a cache whose emptying would wait is kept."""
        gc.collect()  # for buffers in cycles
        self.reclaim(everywhere=True)
        left, drained = waits.countdown(seconds), True
        for stream in streams():
            try:
                if stream.held:
                    stream.drain(left())
            except Error:  # the stream's owner hears of it
                drained = False
        self.reclaim(everywhere=True)
        if drained or not heap.flush_waits:
            heap.flush()
            if heap is self.pinned:
                self.registry.flush()
                for other in self.pinned.sharers():
                    other.pinned.flush()
                    other.registry.flush()
            else:
                self.backend.trim()
        return drained

    def shortage(self, heap: Heap, nbytes: int) -> str:
        now = self.statistics()
        if heap is self.device:
            used, cached, bound = now.device_bytes, now.cached_device_bytes, "The device has"
        else:
            used, cached = now.pinned_bytes + now.registered_bytes, now.cached_pinned_bytes
            others = sum(each.pinned.locked for each in self.pinned.sharers())
            bound = f"Other devices have locked {others:,}, and " * bool(others) + "device.pinned_limit is"
        return (
            f"{self._name} is out of {heap.kind} memory: {nbytes:,} bytes were asked for, and cudabind has "
            f"{used:,} in use and {cached:,} cached. {bound} {heap.limit:,}."
        )
