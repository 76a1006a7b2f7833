"""Points in streams' work, and when their devices reached them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from cudabind.core import waits, watch
from cudabind.core.lane import Lane, pooled_event
from cudabind.core.resources import Resource
from cudabind.errors import Error

if TYPE_CHECKING:
    from cudabind.core.device import Device

_READ_EVERY = 64  # stamps of a stream, so that their events go round
_REFERENCE_SECONDS = 1.0  # the driver gives intervals as float32, which blurs long ones


class Stamp:
    __slots__ = ("clock", "enqueued", "reached")

    def __init__(self, clock: DeviceClock) -> None:
        self.clock = clock
        self.enqueued = time.perf_counter()
        self.reached: float | None = None  # by the device's clock

    @property
    def time(self) -> float | None:
        """By the host's clock, or None if the stream never got there."""
        return None if self.reached is None else self.reached + self.clock.offset


class DeviceClock:
    """One device's stamps. Any thread may stamp, but readers take turns.

    No stamp is reached before it is enqueued, and on an idle stream it is reached at once. That sets this
    clock against the host's without a wait.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._backend = device, device._backend
        self._pending: dict[Lane, deque[tuple[Stamp, Resource]]] = {}
        self._latest: dict[Lane, float] = {}
        self._reference: tuple[Resource, float] | None = None
        self.offset = 0.0

    def stamp(self, lane: Lane) -> Stamp:
        event, stamp = pooled_event(self._backend, self._device._resources, timing=True), Stamp(self)
        self._backend.record(lane.handle, event.value)
        self._pending.setdefault(lane, deque()).append((stamp, event))
        return stamp

    def read_if_due(self, lane: Lane) -> None:
        if len(self._pending.get(lane, ())) >= _READ_EVERY:
            self._read(lane)

    def read_all(self) -> None:
        """Never waits."""
        for lane in list(self._pending):
            self._read(lane)

    def _read(self, lane: Lane) -> None:
        pending = self._pending[lane]
        with suppress(Error):  # the stream's owner hears of a failure
            while pending and self._backend.poll_event(pending[0][1].value, 0, False):
                stamp, event = pending.popleft()
                if self._reference is None:
                    self._reference, self.offset = (event, 0.0), stamp.enqueued
                reference, then = self._reference
                reached = then + self._backend.seconds_between(reference.value, event.value)
                # Rounding must not put a stream's stamps out of order.
                stamp.reached = self._latest[lane] = max(reached, self._latest.get(lane, reached))
                self.offset = max(self.offset, stamp.enqueued - reached)
                if reached > then + _REFERENCE_SECONDS:
                    self._reference = event, reached

    def wait(self, left: Callable[[], float]) -> None:
        """For every stamp so far."""
        for lane in list(self._pending):
            self._wait_for(lane, left)
        with self._device.stream() as idle:  # in case no traced stream ever was
            self.stamp(idle._lane)
            self._wait_for(idle._lane, left)

    def _wait_for(self, lane: Lane, left: Callable[[], float]) -> None:
        if pending := self._pending[lane].copy():  # which keeps the event from being used again
            poll = partial(self._backend.poll_event, pending[-1][1].value, spin=True)
            waits.wait(poll, left(), partial(watch.check, lane.watches), lane)

    def close(self) -> None:
        self._pending, self._latest, self._reference = {}, {}, None
