"""Which operations have used which memory, and what each is known to come after.

The order is kept in vector clocks. The host counts as one observer, whatever its threads: what any of them
has seen finish comes before all that is enqueued later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from cudabind._debug.races.patterns import Pattern
from cudabind._debug.races.ranges import Ranges
from cudabind._debug.races.sites import Site

if TYPE_CHECKING:
    from cudabind._engine import Storage, StreamState

_LEAST_BETWEEN_PRUNES = 256

# For each track, how many of its operations come first. Replaced rather than changed, so it can be shared.
Clock = Mapping["Track", int]


class Use(NamedTuple):
    """One operand. It keeps nothing alive, or checking would change when memory is freed."""

    start: int
    end: int
    writes: bool
    operand: str
    storage: Callable[[], Storage | None] = lambda: None
    array: Callable[[], object] = lambda: None  # a wrapped array outlives its storages
    captured: Operation | None = None  # in a replay, the call that put it into the graph
    pattern: Pattern | None = None  # unless it has every byte from start to end

    def shared_with(self, other: Use) -> int:
        """In bytes."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return 0
        first, second = (each.pattern or Pattern.whole(each.start, each.end) for each in (self, other))
        return first.shared_with(second)

    def has_lapsed(self) -> bool:
        """Memory is freed only after its work, so what has the address next starts afresh."""
        storage = self.storage()
        return self.array() is None if storage is None else storage.fault is not None


class Operation(NamedTuple):
    name: str
    site: Site
    track: Track
    number: int
    after: Clock

    @property
    def clock(self) -> Clock:
        return {**self.after, self.track: self.number}


class Access(NamedTuple):
    operation: Operation
    use: Use


class Track:
    """One stream's operations. A later access hides an earlier one, since any wait for it covers both."""

    def __init__(self, stream: StreamState) -> None:
        self.number, self.stream, self.device = stream.number, str(stream), stream.owner
        self.count = 0
        self.seen = 0  # how many of them the host has seen finish
        self.after: Clock = {}
        self.reads, self.writes = Ranges[Access](), Ranges[Access]()
        self.patterned: dict[object, Access] = {}  # those with gaps, which hide only their like

    @property
    def clock(self) -> Clock:
        return {**self.after, self: self.count}

    def follow(self, clock: Clock) -> None:
        joined = {track: max(count, self.after.get(track, 0)) for track, count in clock.items()}
        self.after = {track: count for track, count in {**self.after, **joined}.items() if count > track.seen}

    def meeting(self, use: Use) -> Iterator[Access]:
        """The accesses that share memory with a use, where either writes."""
        for ranges in (self.writes, self.reads) if use.writes else (self.writes,):
            for start, end, access in ranges.over(use.start, use.end):
                if use.pattern is None or use.pattern.shared_with(Pattern.whole(start, end)):
                    yield access
        for access in list(self.patterned.values()):
            if (use.writes or access.use.writes) and self.is_open(access) and use.shared_with(access.use):
                yield access

    def keep_patterned(self, wanted: Callable[[Access], bool]) -> None:
        for key, access in list(self.patterned.items()):
            if not wanted(access):
                self.patterned.pop(key, None)

    def is_open(self, access: Access) -> bool:
        return access.operation.number > self.seen and not access.use.has_lapsed()


def see(clock: Clock) -> None:
    """The host has seen all this finish."""
    for track, count in clock.items():
        track.seen = max(track.seen, count)


class History:
    """Of all streams, or of the streams inside one capture."""

    def __init__(self) -> None:
        self._tracks: dict[int, Track] = {}  # by the stream's number, which all wraps of it share
        self._until_prune = _LEAST_BETWEEN_PRUNES

    @property
    def tracks(self) -> list[Track]:
        return list(self._tracks.values())

    def track(self, stream: StreamState) -> Track:
        return self._tracks.get(stream.number) or self._tracks.setdefault(stream.number, Track(stream))

    def conflicts(self, use: Use, after: Clock) -> Iterator[Access]:
        """The accesses that a use would race with, if it came after `after` and what the host has seen."""
        for track in self.tracks:
            if (known := max(track.seen, after.get(track, 0))) < track.count:
                for access in track.meeting(use):
                    if access.operation.number > known and track.is_open(access):
                        yield access

    def add(self, track: Track, name: str, site: Site, uses: list[Use]) -> None:
        self._tracks[track.number] = track
        track.count += 1
        operation = Operation(name, site, track, track.count, track.after)
        for use in uses:
            if use.pattern is None:
                (track.writes if use.writes else track.reads).put(use.start, use.end, Access(operation, use))
            else:
                track.patterned[use.pattern.key, use.writes] = Access(operation, use)
        self._until_prune -= 1
        if self._until_prune <= 0:
            self._prune()

    def forget(self, start: int, end: int) -> None:
        for track in self.tracks:
            track.reads.put(start, end, None)
            track.writes.put(start, end, None)
            track.keep_patterned(lambda access: access.use.end <= start or end <= access.use.start)

    def _prune(self) -> None:
        left = 0
        for track in self.tracks:
            track.reads.keep(track.is_open)
            track.writes.keep(track.is_open)
            track.keep_patterned(track.is_open)
            left += (own := len(track.reads) + len(track.writes) + len(track.patterned))
            if not own:
                track.seen = track.count  # nothing can race with it, so clocks may leave it out
                track.follow({})
                if not track.after:
                    self._tracks.pop(track.number, None)
        self._until_prune = max(left + len(self._tracks), _LEAST_BETWEEN_PRUNES)
