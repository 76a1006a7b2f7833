from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final

from cudabind.core import waits, watch
from cudabind.core.resources import Closeable, Resource
from cudabind.errors import CaptureError, Closed

if TYPE_CHECKING:
    from cudabind.core.device import Device
    from cudabind.core.graph import Capture


class Event(Closeable):
    """A point in a stream's work. Get one from `Device.event` or `Stream.record`.

    An event that was never recorded counts as done, so hand it to another thread only after recording it.
    """

    __slots__ = ("__weakref__", "_capture", "_resource", "_watches", "blocking", "device", "timing")

    def __init__(self, device: Device, timing: bool, blocking: bool) -> None:
        self.device: Final = device
        self.timing: Final = timing
        self.blocking: Final = blocking
        backend = device._backend
        device._resources.collect()
        self._resource: Resource | None = device._resources.own(
            backend.create_event(timing), backend.destroy_event
        )
        # Of the latest recording. There are no watches before the first.
        self._watches: watch.Watches | None = None
        self._capture: Capture | None = None

    def _open(self) -> Resource:
        if (resource := self._resource) is None:
            raise Closed(f"{self} is closed")
        return resource

    def _poll(self, seconds: float) -> bool:
        resource = self._open()
        if self._capture is not None:
            raise CaptureError(f"{self} was recorded in a capture, so the host cannot wait for it")
        return self.device._backend.poll_event(resource.value, seconds, not self.blocking)

    def done(self) -> bool:
        """Whether the work before the latest recording has finished. Never waits."""
        watches, done = self._watches, self._poll(0)
        if watches:
            watch.check(watches)
        return done

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until `done`. Raises `Timeout` after `timeout` seconds, and `Closed` if closed meanwhile."""
        watches = self._watches
        waits.wait(self._poll, timeout, partial(watch.check, watches) if watches else None, self)

    def seconds_since(self, start: Event, *, timeout: float | None = None) -> float:
        """Device time from `start` to this event. Waits for both."""
        if start.device is not self.device:
            raise ValueError(f"device mismatch: {start} and {self}")
        first, last, left = start._open(), self._open(), waits.countdown(timeout)
        if not (start.timing and self.timing):
            raise ValueError("only events made with device.event(timing=True) can be timed")
        if start._watches is None or self._watches is None:
            raise ValueError("both events must have been recorded")
        start.synchronize(left())
        self.synchronize(left())
        return self.device._backend.seconds_between(first.value, last.value)

    def close(self) -> None:
        """Release the event. Waits that streams have already enqueued still hold. Never waits."""
        self._resource = self._watches = None
        self.device._resources.collect()

    def __repr__(self) -> str:
        return f"Event(on {self.device})"
