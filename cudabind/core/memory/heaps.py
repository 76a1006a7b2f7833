"""Device and pinned memory, each behind a cache of blocks that no stream uses any more."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

from cudabind._backends import limits
from cudabind._backends.host.memory import poison
from cudabind._backends.protocol import Backend
from cudabind._engine import Cache, Resource, Resources, opened_devices

# The driver's pool takes microseconds a call, so small blocks stop short of it.
LARGEST_CACHED = 32 << 20
MOST_CACHED = 128 << 20

_reserving = threading.RLock()


def _after_fork() -> None:
    global _reserving
    _reserving = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class Heap(Cache):
    """Each count changes in one statement without a call, which the GIL makes atomic."""

    kind: str
    limit: int  # no request past this can succeed

    def __init__(self, backend: Backend, resources: Resources, pinned: bool) -> None:
        super().__init__(resources, pinned)
        self._backend = backend
        self.flush_waits = pinned or not backend.pooled
        self.largest, self.most = (sys.maxsize,) * 2 if self.flush_waits else (LARGEST_CACHED, MOST_CACHED)
        self._largest = self.largest
        if backend.strict:  # so that `admit` sees every block
            self.largest = 0

    def allocate(self, nbytes: int, stream: int | None) -> Resource:
        """Raises MemoryError."""
        size = self.size_class(nbytes)
        return self.reuse(nbytes) or self.lend(self._obtain(size, stream), nbytes)

    def admit(self, address: int, size: int) -> bool:
        """Whether the cache is to keep a block. If not, it is given back."""
        if size > self._largest:
            self._give_back(address, size)
            return False
        if self.cached + size > self.most:
            self.flush()  # so that sizes which never come again cannot keep the others out
        if self._backend.strict:
            poison(address, size)
        return True

    def flush(self) -> None:
        """Give the cached blocks back. If `flush_waits`, this may wait for the whole device."""
        self.empty_into(self._give_back)

    def _obtain(self, size: int, stream: int | None) -> int:
        raise NotImplementedError

    def _give_back(self, address: int, size: int) -> None:
        raise NotImplementedError


class DeviceHeap(Heap):
    kind = "device"

    def __init__(self, backend: Backend, resources: Resources) -> None:
        super().__init__(backend, resources, False)
        self.limit = backend.capacity

    def _obtain(self, size: int, stream: int | None) -> int:
        return self._backend.allocate(size, stream)

    def _give_back(self, address: int, size: int) -> None:
        self._backend.free(address)


class PinnedHeap(Heap):
    kind = "pinned"

    def __init__(self, backend: Backend, resources: Resources) -> None:
        super().__init__(backend, resources, True)
        self.limit = self._default_limit = limits.memory() // 2 // limits.local_ranks()
        self.locked = 0  # all that counts against the limit: live, cached and registered

    def sharers(self) -> list[Any]:
        """The other devices' allocators whose pinned memory counts against this limit, as a default one."""
        alike = [it for it in opened_devices() if type(it.backend) is type(self._backend) and not it.forked]
        others = [it.allocator for it in alike if it.allocator.pinned is not self]
        return [it for it in others if it.pinned.limit == self.limit == self._default_limit]

    def unlocked(self) -> int:
        """What the limit leaves."""
        return int(self.limit - self.locked - sum(it.pinned.locked for it in self.sharers()))

    def reserve(self, size: int) -> None:
        """Count bytes that are about to be page-locked. Raises MemoryError."""
        with _reserving:
            if size > self.unlocked():
                raise MemoryError
            self.locked += size

    def _obtain(self, size: int, stream: int | None) -> int:
        self.reserve(size)
        try:
            return self._backend.allocate_pinned(size)
        except BaseException:
            self.locked -= size
            raise

    def _give_back(self, address: int, size: int) -> None:
        try:
            self._backend.free_pinned(address)
        finally:  # Ctrl-C is raised once the driver has done it
            self.locked -= size
