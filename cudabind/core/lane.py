"""A stream's bookkeeping: what its pending work keeps alive, and who watches that work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cudabind._backends.protocol import Backend, WorkFailed
from cudabind.core import waits
from cudabind.core.resources import Resource, Resources
from cudabind.errors import Error

if TYPE_CHECKING:
    from cudabind.core.buffer import Buffer
    from cudabind.core.graph import Capture

# The memory of the operands; the operands, as read and as written; anything else to keep alive.
Operation = tuple[Sequence[Resource | None], Sequence["Buffer"], Sequence["Buffer"], object]

BATCH = 64  # operations that one marker event covers

# Rooted here rather than in the Stream, so that dropping a busy stream frees nothing early.
_lanes: set[Lane] = set()


def lanes(backend: Backend | None = None) -> list[Lane]:
    return [lane for lane in _lanes.copy() if backend is None or lane.backend is backend]


def _reached(poll: Callable[..., bool], *args: object) -> bool:
    try:
        return poll(*args)
    except WorkFailed:
        return True  # the user's own waits report it


class Lane:
    """Operations are added to `held` after they are enqueued, without the lock. So whatever is in
    `held` at some moment is covered by any event recorded later. A ticket counts those operations."""

    def __init__(self, backend: Backend, resources: Resources, handle: int, name: str) -> None:
        self.backend = backend
        self.handle = handle
        self.name = name
        self.held: list[Operation] = []
        self.until_sweep = BATCH
        self.watchers: waits.Watchers = {}
        self.capture: Capture | None = None
        self._resources = resources
        self._lock = threading.RLock()
        self._released = 0
        self._markers: deque[tuple[int, int]] = deque()  # event, ticket
        self._spare_events: list[int] = []
        self._before_capture: tuple[Resource, int] | None = None
        _lanes.add(self)

    def ticket(self) -> int:
        with self._lock:
            return self._released + len(self.held)

    def release(self, ticket: int) -> None:
        with self._lock:
            count = ticket - self._released
            if count <= 0:
                return
            finished = self.held[:count]
            self._released = ticket
            del self.held[:count]
        del finished  # users' destructors run outside the lock

    def sweep(self) -> None:
        """Let go of finished work, and mark the rest for a later sweep. Never waits."""
        self.until_sweep = BATCH
        backend, markers = self.backend, self._markers
        with self._lock:
            if not self.held or self not in _lanes or backend.is_capturing(self.handle):
                return
            ticket, finished = self.ticket(), 0
            idle = _reached(backend.poll_stream, self.handle, 0)
            while markers and (idle or _reached(backend.poll_event, markers[0][0], 0, False)):
                event, finished = markers.popleft()
                self._spare_events.append(event)
            if not idle and (not markers or markers[-1][1] < ticket):
                event = self._spare_events.pop() if self._spare_events else backend.create_event(False)
                backend.record(self.handle, event)
                markers.append((event, ticket))
        self.release(ticket if idle else finished)

    def retire(self) -> bool:
        """Destroy the stream if its work is done, and say whether it was."""
        with self._lock:
            if not _reached(self.backend.poll_stream, self.handle, 0):
                return False
            _lanes.discard(self)
        for event in [*self._spare_events, *(event for event, _ in self._markers)]:
            self.backend.destroy_event(event)
        self.backend.destroy_stream(self.handle)
        self.release(self.ticket())
        return True

    def uses(self, block: Resource) -> bool:
        return any(block in operation[0] for operation in self.held.copy())

    def fence(self) -> tuple[Resource, int] | None:
        """An event behind all pending work, and its ticket. Safe on any thread, even during a capture."""
        with self._lock:
            if self._before_capture or self not in _lanes or self.backend.is_capturing(self.handle):
                return self._before_capture
            event = self._resources.own(self.backend.create_event(False), self.backend.destroy_event)
            ticket = self.ticket()
            self.backend.record(self.handle, event.value)
            return event, ticket

    def join_capture(self, capture: Capture, begin: Callable[[], None]) -> None:
        with self._lock:
            self._before_capture = self.fence()
            self.capture = capture
            capture.lanes.append(self)
            begin()

    def leave_capture(self) -> None:
        with self._lock:
            self.capture = self._before_capture = None

    def watch(self, watchers: waits.Watchers) -> None:
        with self._lock:
            target = self.capture or self
            target.watchers = {**target.watchers, **watchers}

    def done(self, poll: Callable[[float], bool]) -> bool:
        ticket, watchers = self.ticket(), self.watchers
        done = poll(0)
        if watchers:
            self._report(watchers, waits.check, watchers)
        if done:
            self._finished(ticket, watchers)
        return done

    def wait(self, poll: Callable[[float], bool], timeout: float | None) -> None:
        """Wait until `poll` says that the whole stream is idle."""
        ticket, watchers = self.ticket(), self.watchers
        self._report(watchers, waits.wait, poll, timeout, watchers, self.name)
        self._finished(ticket, watchers)

    def drain(self, timeout: float | None) -> None:
        """Wait for the work that is pending now, on behalf of someone who does not own the stream."""
        watchers = self.watchers
        if (fence := self.fence()) is not None:
            event, ticket = fence
            poll = partial(self.backend.poll_event, event.value, spin=True)
            self._report(watchers, waits.wait, poll, timeout, watchers, self.name)
            self._finished(ticket, watchers)

    def _report(self, watchers: waits.Watchers, call: Callable[..., None], *args: object) -> None:
        """A stream reports a failed collective once, and is usable afterwards."""
        try:
            call(*args)
        except Error:
            with self._lock:
                if gone := {watcher for watcher in watchers if watcher.failed}:
                    self.watchers = {key: name for key, name in self.watchers.items() if key not in gone}
            raise

    def _finished(self, ticket: int, watchers: waits.Watchers) -> None:
        self.release(ticket)
        if watchers:
            with self._lock:
                if self.watchers is watchers:
                    self.watchers = {}
