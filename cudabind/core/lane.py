"""A stream's bookkeeping: what its pending work keeps alive, and who watches that work."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from cudabind._backends.protocol import Backend, WorkFailed
from cudabind.core import waits, watch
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


def _passed(backend: Backend, event: Resource, seconds: float) -> bool:
    return _reached(backend.poll_event, event.value, seconds, True)


class Lane:
    """Operations are added to `held` after they are enqueued, without the lock. So whatever is in
    `held` at some moment is covered by any event recorded later. A ticket counts those operations."""

    def __init__(self, backend: Backend, resources: Resources, handle: int, name: str) -> None:
        self.backend = backend
        self.handle = handle
        self.name = name
        self.held: list[Operation] = []
        self.until_sweep = BATCH
        self.watches: watch.Watches = {}
        self.capture: Capture | None = None
        self._resources = resources
        self._lock = threading.RLock()
        self._released = 0
        self._trails = weakref.WeakKeyDictionary[watch.Watcher, watch.Trail]()
        self._told = weakref.WeakKeyDictionary[watch.Trail, int]()  # the last number reported as failed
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
            self.watches = {}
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

    def watch_event(self) -> Resource | None:
        """For `put_under_watch`. Got before the work is enqueued, since getting it can be slow or fail."""
        backend = self.backend
        if backend.is_capturing(self.handle):
            return None
        return self._resources.reuse("watch", partial(backend.create_event, False), backend.destroy_event)

    def put_under_watch(self, watchers: watch.Watchers, event: Resource | None) -> None:
        """Have the waits behind the work so far check these watchers."""
        with self._lock:
            if self.capture is not None:
                self.capture.watchers = {**self.capture.watchers, **watchers}
            elif event is not None:  # or another framework is capturing, and nothing runs
                self.backend.record(self.handle, event.value)
                poll = partial(_passed, self.backend, event)
                for watcher, operation in watchers.items():
                    trail = self._trails.setdefault(watcher, watch.Trail())
                    trail.issued += 1
                    self.inherit({trail: watch.Watch(trail, trail.issued, watcher, operation, poll)})

    def inherit(self, watches: watch.Watches) -> None:
        with self._lock:
            news = {trail: each for trail, each in watches.items() if each.number > self._told.get(trail, 0)}
            self.watches = watch.merge(self.watches, news)

    def done(self, poll: Callable[[float], bool]) -> bool:
        ticket, watches = self.ticket(), self.watches
        done = poll(0)
        if watches:
            self._report(watches, 0)
        if done:
            self.release(ticket)
        return done

    def wait(self, poll: Callable[[float], bool], timeout: float | None) -> None:
        """Wait until `poll` says that the whole stream is idle."""
        ticket, watches = self.ticket(), self.watches
        waits.wait(poll, timeout, partial(self._report, watches), self.name)
        self.release(ticket)

    def drain(self, timeout: float | None) -> None:
        """Wait for the work that is pending now, for an outsider. The owner is still told of a failure."""
        if (fence := self.fence()) is not None:
            event, ticket = fence
            poll = partial(self.backend.poll_event, event.value, spin=True)
            waits.wait(poll, timeout, partial(watch.check, self.watches), self.name)
            self.release(ticket)

    def _report(self, at_start: watch.Watches, waited: float) -> None:
        """A stream tells its owner of a failed collective once, and is usable afterwards."""
        # Another thread may have added a collective since the wait began, or been told of one.
        if not (watches := watch.merge(at_start, self.watches) if self.watches is not at_start else at_start):
            return
        failed = None
        try:
            for each in watches.values():
                each.check(waited)
        except Error:
            failed = each.watcher
            raise
        finally:
            self._prune(failed)

    def _prune(self, failed: watch.Watcher | None) -> None:
        with self._lock:
            kept = {}
            for trail, each in self.watches.items():
                if each.watcher is failed:
                    self._told[trail], each = each.number, each._replace(reported=True)
                if not (each.succeeded or (each.reported and each.poll(0))):
                    kept[trail] = each
            self.watches = kept
