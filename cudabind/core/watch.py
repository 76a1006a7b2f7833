"""Lets a higher layer fail the waits that stand behind its work, for as long as that work is in doubt."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol


class Watcher(Protocol):
    @property
    def timeout(self) -> float: ...

    def check(self, operation: str, waited: float) -> bool:
        """Raise if `operation` has failed, or `waited` is too long for it. Return whether that is sure."""


# Each watcher, with the name of its latest operation.
Watchers = Mapping[Watcher, str]


class Trail:
    """One watcher's operations on one stream, which finish in the order of their numbers."""

    def __init__(self) -> None:
        self.issued = 0
        self.succeeded = 0


class Watch(NamedTuple):
    """One operation. It travels to the events and streams that are ordered after it."""

    trail: Trail
    number: int
    watcher: Watcher
    operation: str
    poll: Callable[[float], bool]  # whether its stream has passed it
    reported: bool = False

    @property
    def succeeded(self) -> bool:
        return self.number <= self.trail.succeeded

    def check(self, waited: float = 0.0) -> None:
        if self.succeeded:
            return
        # Polled first: an abort drains the stream too, and leaves garbage where the results should be.
        finished = self.poll(0)
        if not self.reported:
            if self.watcher.check(self.operation, 0 if finished else waited) and finished:
                self.trail.succeeded = max(self.trail.succeeded, self.number)
        elif not finished and waited > self.watcher.timeout:
            self.watcher.check(self.operation, waited)


# The latest of each trail. Replaced rather than changed, so that it can be shared.
Watches = Mapping[Trail, Watch]


def check(watches: Watches, waited: float = 0.0) -> None:
    for watch in watches.values():
        watch.check(waited)


def merge(first: Watches, second: Watches) -> Watches:
    merged = {trail: watch for trail, watch in first.items() if not watch.succeeded}
    for trail, watch in second.items():
        if watch.succeeded:
            continue
        if (older := merged.get(trail)) is None:
            merged[trail] = watch
        elif older.number < watch.number:
            merged[trail] = watch._replace(reported=older.reported and watch.reported)
    return merged
