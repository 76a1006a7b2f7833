"""A stream's pinned memory for copies to and from pageable memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudabind.core.buffer import Buffer
    from cudabind.core.device import Device
    from cudabind.core.lane import Fence, Lane

SLOTS = 4  # of the largest size
LARGEST_SLOT = 16 << 20
_SMALLEST_SLOT = 1 << 20  # small copies share one


def largest_slot(device: Device) -> int:
    """Smaller when `pinned_limit` is near. Slots are powers of two, so that few sizes are cached."""
    allocator = device._allocator
    heap = allocator.pinned
    if (room := heap.limit - heap.locked + heap.cached) >= 2 * SLOTS * LARGEST_SLOT:
        return LARGEST_SLOT
    share = (room + allocator.registry.nbytes(used=False)) // (2 * SLOTS)
    return min(1 << max(share, 4096).bit_length() - 1, LARGEST_SLOT)


class Ring:
    """Slots go round through the pinned cache, and the stream keeps them alive like any operand.

    So this only bounds how much is in flight, and a race between threads in here cannot spoil data.
    """

    __slots__ = ("_fenced", "_fenced_bytes", "_shared", "_unfenced_bytes", "_used")

    def __init__(self) -> None:
        self._shared: Buffer | None = None
        self._used = 0
        self._fenced: deque[tuple[Fence | None, int]] = deque()
        self._fenced_bytes = self._unfenced_bytes = 0

    def take_shared(self, nbytes: int) -> Buffer | None:
        """Room in the slot that small copies share, if it has that much left."""
        slot, start = self._shared, self._used
        if slot is None or start + nbytes > slot.nbytes:
            return None
        self._used = (start + nbytes + 255) & -256
        return slot._bytes(start, nbytes)

    def take(
        self, device: Device, lane: Lane, nbytes: int, largest: int, left: Callable[[], float]
    ) -> Buffer:
        """Room for one copy. Waits while the ring is full."""
        if (room := self.take_shared(nbytes)) is not None:
            return room
        size = min(max(1 << (nbytes - 1).bit_length(), _SMALLEST_SLOT), largest)
        self._wait_for_room(lane, SLOTS * largest - size, left)
        slot = device._pinned(size, "uint8", left)
        self._unfenced_bytes += size
        if 2 * nbytes <= size:
            self._shared, self._used = slot, (nbytes + 255) & -256
        return slot if nbytes == size else slot._bytes(0, nbytes)

    def fence(self, lane: Lane) -> Fence | None:
        """The point behind the copies so far."""
        fence = lane.fence()
        nbytes, self._unfenced_bytes = self._unfenced_bytes, 0
        self._fenced_bytes += nbytes
        self._fenced.append((fence, nbytes))
        return fence

    def _wait_for_room(self, lane: Lane, allowed: int, left: Callable[[], float]) -> None:
        if not lane.held:
            self._clear()
        elif self._unfenced_bytes:
            self.fence(lane)
        while oldest := next(iter(self._fenced.copy()), None):  # a copy, since other threads change it
            fence, nbytes = oldest
            if fence is not None:
                if self._fenced_bytes > allowed:
                    lane.wait_for(fence, left())
                elif not lane.passed(fence):
                    break
            if self._fenced and self._fenced[0] is oldest:
                self._fenced_bytes -= nbytes
                self._fenced.popleft()

    def _clear(self) -> None:
        self._fenced_bytes = self._unfenced_bytes = 0
        self._fenced.clear()

    def rest(self, lane: Lane) -> None:
        """Hold nothing, if the stream has finished its work."""
        if not lane.held:
            self._shared = None
            self._clear()
