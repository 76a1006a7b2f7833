"""Lets a higher layer fail the waits that stand behind its work, for as long as that work is in doubt."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from cudabind.core.clock import running_time
from cudabind.core.resources import Resource


class Watcher(Protocol):
    @property
    def timeout(self) -> float: ...

    @property
    def failed(self) -> bool: ...

    def check(self, operation: str, waited: float) -> bool:
        """Raise if `operation` has failed, or `waited` is too long for it. Return whether that is sure."""


# Each watcher, with the name of its latest operation.
Watchers = Mapping[Watcher, str]


class Trail:
    """One watcher's operations on one stream, which finish in the order of their numbers.

    Any thread may poll it. Its stream's lane adds to it.
    """

    __slots__ = (
        "__weakref__", "_finished", "_passed", "_pending", "issued", "moved", "spare_events", "succeeded",
    )  # fmt: skip
    _UNPOLLED = 64  # operations whose events pile up before `add` looks at them

    def __init__(self, passed: Callable[[Resource, float], bool]) -> None:
        self.issued = 0
        self.succeeded = 0
        self.moved = 0.0  # when an operation was last seen to finish
        self.spare_events: list[Resource] = []  # of finished operations; quicker than the device's pool
        self._finished = 0
        self._pending: dict[int, tuple[Resource, str]] = {}
        self._passed = passed

    def add(self, event: Resource, operation: str) -> int:
        """`event` has been recorded behind the operation. Returns its number."""
        number = self.issued + 1
        self._pending[number] = event, operation
        self.issued = number
        if not number % self._UNPOLLED:
            self.reach(number - 1, 0)
        return number

    def oldest(self) -> tuple[int, str] | None:
        """The first operation that has not been seen to finish. Asks nothing of the device."""
        entry = self._pending.get(number := self._finished + 1)
        return entry and (number, entry[1])

    def reach(self, number: int, seconds: float) -> bool:
        """Whether the stream has passed this operation. Takes note of the earlier ones too."""
        known = last = self._finished
        if self._has_passed(number, seconds):
            last = number
        while last < number - 1 and self._has_passed(last + 1, 0):
            last += 1
        if last > known:
            self.moved = running_time()
            if last > self._finished:  # or another thread was quicker
                self._finished = last
            pop = self._pending.pop
            self.spare_events += [entry[0] for each in range(known, last) if (entry := pop(each + 1, None))]
        return self._finished >= number

    def _has_passed(self, number: int, seconds: float) -> bool:
        entry = self._pending.get(number)
        return entry is None or self._passed(entry[0], seconds)


class Watch(NamedTuple):
    """One operation. It travels to the events and streams that are ordered after it."""

    trail: Trail
    number: int
    watcher: Watcher
    operation: str
    reported: bool = False

    @property
    def succeeded(self) -> bool:
        return self.number <= self.trail.succeeded

    def poll(self, seconds: float) -> bool:
        return self.trail.reach(self.number, seconds)

    def check(self, waited: float = 0.0) -> None:
        """The time counts against the oldest unfinished operation, from when the one before it finished."""
        if self.succeeded:
            return
        trail = self.trail
        # Polled first: an abort drains the stream too, and leaves garbage where the results should be.
        finished = self.poll(0)
        oldest = None if finished else trail.oldest()
        operation = oldest[1] if oldest else self.operation
        stalled = 0 if finished else min(waited, running_time() - trail.moved)
        if not self.reported:
            if self.watcher.check(operation, stalled) and finished:
                trail.succeeded = max(trail.succeeded, self.number)
        elif stalled > self.watcher.timeout:
            self.watcher.check(operation, stalled)


# The latest of each trail. Replaced rather than changed, so that it can be shared.
Watches = Mapping[Trail, Watch]


def check(watches: Watches, waited: float = 0.0) -> None:
    for watch in watches.values():
        watch.check(waited)


def merge(first: Watches, second: Watches) -> dict[Trail, Watch]:
    merged = {trail: watch for trail, watch in first.items() if not watch.succeeded}
    for trail, watch in second.items():
        if watch.succeeded:
            continue
        if (older := merged.get(trail)) is None:
            merged[trail] = watch
        elif older.number < watch.number:
            merged[trail] = watch._replace(reported=older.reported and watch.reported)
    return merged
