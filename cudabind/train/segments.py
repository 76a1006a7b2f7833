"""Runs one part of a step, as a graph once it has been seen to repeat."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

from cudabind.core import Graph, Stream
from cudabind.train.worker_group import CollectiveGuard

# A graph keeps its batch alive, so data whose addresses never settle must not get graphs without end.
MOST_GRAPHS = 32
STEPS_TO_CAPTURE = 2
_MOST_REMEMBERED = 4096

_Result = TypeVar("_Result")
Captured = tuple[Graph, Any]  # with what the captured call returned


class Segment:
    """The first run for a key is eager, so that libraries warm up on a real step. The second is captured.

    Each `kind` of work has room for as many graphs. A replay returns what the captured call did, and worker
    threads make it in `guard`.
    """

    def __init__(self, stream: Stream, *, guard: CollectiveGuard | None = None) -> None:
        self.enabled = True
        self._stream, self._guard = stream, guard
        self._seen: set[Hashable] = set()
        self._graphs: dict[tuple[Hashable, Any], Captured] = {}
        self._counts = Counter[Hashable]()

    def run(self, kind: Hashable, enqueue: Callable[[], _Result]) -> _Result:
        if not self.enabled or (made := self._graph_for(kind, None, enqueue)) is None:
            return enqueue()
        with self._guard or nullcontext():
            self._stream.replay(made[0])
        return cast(_Result, made[1])

    def _will_replay(self, kind: Hashable, detail: Hashable) -> bool:
        key = kind, detail
        return key in self._graphs or (key in self._seen and self._counts[kind] < MOST_GRAPHS)

    def _graph_for(self, kind: Hashable, detail: Hashable, enqueue: Callable[[], object]) -> Captured | None:
        if (made := self._graphs.get(key := (kind, detail))) is not None:
            return made
        if not self._will_replay(kind, detail):
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
            return None
        if self._guard is not None:  # the end of a capture can hold up the threads that a collective needs
            self._stream.synchronize(self._guard.comm.timeout)
        made = self._graphs[key] = self._capture(kind, enqueue)
        self._counts[kind] += 1
        return made

    def _capture(self, kind: Hashable, enqueue: Callable[[], object]) -> Captured:
        with self._stream.capture() as graph:
            result = enqueue()
        return graph, result

    def _close_graphs(self) -> None:
        self._counts.clear()
        while self._graphs:
            self._graphs.popitem()[1][0].close()

    def clear(self) -> None:
        self._close_graphs()
        self._seen.clear()
