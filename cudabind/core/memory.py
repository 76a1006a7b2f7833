"""Allocates a device's memory, and keeps its statistics."""

import sys
import threading
from dataclasses import dataclass
from functools import partial

from cudabind._backends.protocol import Backend
from cudabind.core.lane import lanes
from cudabind.core.resources import Resource, Resources
from cudabind.errors import OutOfMemory

# Streams let go of operands in batches of calls. This bounds the bytes that such a batch can strand.
_SWEEP_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes that cudabind holds. Live bytes include dropped buffers that a stream still keeps."""

    device_bytes: int
    pinned_bytes: int
    cached_device_bytes: int
    cached_pinned_bytes: int
    peak_device_bytes: int
    peak_pinned_bytes: int


def _size_class(nbytes: int) -> int:
    """Round up to a page, and by at most a quarter or 2 MiB, so that near sizes share cached blocks."""
    step = min(max(1 << nbytes.bit_length() >> 3, 4096), 2 << 20)
    return -(-nbytes // step) * step


class Allocator:
    def __init__(self, backend: Backend, resources: Resources, name: str) -> None:
        self.backend = backend
        self._resources = resources
        self._name = name
        self._lock = threading.RLock()
        self._live = {"device": 0, "pinned": 0}
        self._peak = dict(self._live)
        self._locked_bytes = 0  # pinned, whether live or cached
        self._since_sweep = 0

    def statistics(self) -> Memory:
        cached = self.backend.cached_bytes()
        with self._lock:
            return Memory(
                device_bytes=self._live["device"],
                pinned_bytes=self._live["pinned"],
                cached_device_bytes=cached,
                cached_pinned_bytes=self._locked_bytes - self._live["pinned"],
                peak_device_bytes=self._peak["device"],
                peak_pinned_bytes=self._peak["pinned"],
            )

    def reclaim(self) -> None:
        """Free all that finished work was keeping. Never waits."""
        self._since_sweep = 0
        for lane in lanes(self.backend):
            lane.sweep()
        self._resources.collect()

    def allocate(self, kind: str, nbytes: int, stream: int | None) -> Resource:
        if not nbytes:
            return Resource(0)
        self._since_sweep += nbytes
        if self._since_sweep >= _SWEEP_BYTES:
            self.reclaim()
        self._resources.collect()
        address = self._try(kind, nbytes, stream)
        if address is None:
            self.reclaim()
            if kind == "pinned":
                self._resources.destroy_spares()
            self.backend.trim()
            address = self._try(kind, nbytes, stream)
        if address is None:
            raise OutOfMemory(
                f"{self._name} is out of {kind} memory: {nbytes:,} bytes were asked for, "
                f"and cudabind has {self._live[kind]:,} in use"
            )
        self._count(kind, nbytes)
        return self._resources.own(address, partial(self._free, kind, nbytes))

    def _try(self, kind: str, nbytes: int, stream: int | None) -> int | None:
        if nbytes > sys.maxsize // 2:
            return None
        try:
            if kind == "device":
                return self.backend.allocate(nbytes, stream)
            size = _size_class(nbytes)
            address: int | None = self._resources.take_spare(size)
            if address is None:
                address = self.backend.allocate_pinned(size)
                with self._lock:
                    self._locked_bytes += size
            return address
        except MemoryError:
            return None

    def _free(self, kind: str, nbytes: int, address: int) -> None:
        self._count(kind, -nbytes)
        if kind == "device":
            self.backend.free(address)
        else:
            # Unpinning waits for the whole device, so it is left to `trim`.
            size = _size_class(nbytes)
            self.backend.poison(address, size)
            self._resources.keep_spare(size, address, partial(self._unpin, size))

    def _unpin(self, size: int, address: int) -> None:
        self.backend.free_pinned(address)
        with self._lock:
            self._locked_bytes -= size

    def _count(self, kind: str, nbytes: int) -> None:
        with self._lock:
            self._live[kind] += nbytes
            self._peak[kind] = max(self._peak[kind], self._live[kind])
