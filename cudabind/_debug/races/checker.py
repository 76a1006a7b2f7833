"""Turns what streams, events and the host do into a history, and refuses an operation that would race.

Only waits that the program itself makes count. cudabind's own polls, which free memory sooner or later as
timing has it, tell the checker nothing. So a program gets the same verdict on any device.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudabind._debug.races import report, sites
from cudabind._debug.races.history import Clock, History, Track, Use, see
from cudabind._debug.races.patterns import Pattern
from cudabind._engine import Buffer, DeviceState, StreamState, span_of, storage_of
from cudabind._engine.observers import Operands
from cudabind.errors import WorkFailed

Side: TypeAlias = "Buffer | NDArray[Any]"


class Captured(History):
    def __init__(self) -> None:
        super().__init__()
        self.marks: list[Clock] = []

    @cached_property  # only replays ask, and by then the capture is over
    def stages(self) -> list[list[Use]]:
        """The graph's uses: those before its first mark, then up to each further one, and then the rest."""
        stages: list[list[Use]] = [[] for _ in range(len(self.marks) + 1)]
        for track in self.tracks:
            patterned = [(it.use.start, it.use.end, it) for it in track.patterned.values()]
            for start, end, (operation, use) in (*track.reads, *track.writes, *patterned):
                behind = (at for at, mark in enumerate(self.marks) if mark.get(track, 0) >= operation.number)
                stages[next(behind, -1)].append(use._replace(start=start, end=end, captured=operation))
        return stages


class Checker:
    """Events and graphs carry its notes, since a weak dictionary's callback would swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._history = History()

    def _history_of(self, stream: StreamState) -> History:
        if (capture := stream.capture) is None or capture.graph is None:
            return self._history
        captured: Captured = capture.history or Captured()
        capture.history = captured
        return captured

    def _track(self, stream: StreamState) -> Track:
        return self._history_of(stream).track(stream)

    def _use(self, buffer: Buffer, writes: bool) -> Use:
        storage, (start, end) = storage_of(buffer), span_of(buffer)
        operand = _describe(buffer.shape, buffer.dtype, buffer.pinned)
        use = Use(start, end, writes, operand, weakref.ref(storage), pattern=Pattern.of(buffer))
        return use._replace(array=array) if (array := storage.array) else use

    def _refuse_races(self, name: str, stream: StreamState, uses: Iterable[Use]) -> None:
        history = self._history_of(stream)
        track = history.track(stream)
        clock = track.clock
        for use in uses:
            for earlier in history.conflicts(use, clock):
                raise report.race(earlier, name, sites.here(), track, use)

    def _refuse_on_host(self, name: str, use: Use, after: Clock) -> None:
        for earlier in self._history.conflicts(use, after):
            raise report.race(earlier, name, sites.here(), None, use)

    # Operations

    def enqueue(self, name: str, operands: Mapping[StreamState, Operands]) -> None:
        """One operation of one or more streams, which is about to be enqueued."""
        site = sites.here()
        with self._lock:
            uses = {
                stream: [*(self._use(it, False) for it in reads), *(self._use(it, True) for it in writes)]
                for stream, (reads, writes) in operands.items()
                if not _in_foreign_capture(stream)
            }
            for stream, own in uses.items():
                self._refuse_races(name, stream, own)
            for stream, own in uses.items():
                self._history_of(stream).add(self._track(stream), name, site, own)

    def replay(
        self, stream: StreamState, operands: Sequence[Buffer], captured: Captured | None, marks: int
    ) -> list[Clock]:
        """Returns the clocks of the graph's marks."""
        site, clocks = sites.here(), []
        for buffer in operands:  # so that a replay which is refused leaves no trace
            storage_of(buffer)
        with self._lock:
            track = self._track(stream)
            stages = captured.stages if captured and not _in_foreign_capture(stream) else []
            self._refuse_races("replay", stream, (use for stage in stages for use in stage))
            for number in range(marks + 1):
                self._history.add(track, "replay", site, stages[number] if number < len(stages) else [])
                clocks.append(track.clock)
        return clocks[:marks]

    def ahead(self, name: str, stream: StreamState, dst: Side, src: Side | None) -> None:
        """For an operation in parts, so that it is refused whole. An array is touched by the host."""
        with self._lock:
            for side, writes in ((src, False), (dst, True)):
                if not isinstance(side, np.ndarray):
                    if side is not None and not _in_foreign_capture(stream):
                        self._refuse_races(name, stream, [self._use(side, writes)])
                elif side.flags.forc:
                    start, operand = side.ctypes.data, f"an array of {side.dtype} with shape {side.shape}"
                    after = self._track(stream).clock if writes else {}
                    self._refuse_on_host(name, Use(start, start + side.nbytes, writes, operand), after)

    def on_host(self, buffer: Buffer) -> None:
        with self._lock:
            self._refuse_on_host(".numpy()", self._use(buffer, not buffer.readonly), {})

    # Memory that changes hands

    def renew(self, buffer: Buffer) -> None:
        """Its owner has ordered the memory after all earlier uses."""
        with self._lock:
            self._history.forget(*span_of(buffer))

    def after_users(self, buffer: Buffer, stream: StreamState | None) -> None:
        with self._lock:
            for access in list(self._history.conflicts(self._use(buffer, True), {})):
                # Of another wrap's work, only the host waits, and only for writes to pinned memory.
                awaited = stream is None and buffer.pinned and access.use.writes
                if awaited or access.use.storage() is storage_of(buffer):
                    (see if stream is None else self._history.track(stream).follow)(access.operation.clock)

    # Order

    def marked(self, stream: StreamState) -> None:
        with self._lock:
            if isinstance(history := self._history_of(stream), Captured):
                history.marks.append(history.track(stream).clock)

    def clock_of(self, stream: StreamState) -> Clock:
        with self._lock:
            return self._track(stream).clock

    def follow(self, stream: StreamState, clock: Clock) -> None:
        with self._lock:
            self._track(stream).follow(clock)

    def clocks_of_device(self, device: DeviceState) -> list[Clock]:
        """Of streams that are gone too, since those left only once their work was done."""
        with self._lock:
            return [track.clock for track in self._history.tracks if track.device is device]

    def seen(self, *clocks: Clock) -> None:
        with self._lock:
            for clock in clocks:
                see(clock)

    def telling(self, poll: Callable[[float], bool], clock: Clock) -> Callable[[float], bool]:
        def told(seconds: float) -> bool:
            try:
                done = poll(seconds)
            except WorkFailed:
                self.seen(clock)
                raise
            if done:
                self.seen(clock)
            return done

        return told


def _in_foreign_capture(stream: StreamState) -> bool:
    """Then nothing runs now, and the replays will be out of sight."""
    return stream.capture is None and stream.capturing


@lru_cache(1024)  # a dtype's name is slow to get
def _describe(shape: tuple[int, ...], dtype: np.dtype[Any], pinned: bool) -> str:
    return f"a {'pinned ' * pinned}buffer of {dtype} with shape {shape}"
