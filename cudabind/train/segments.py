"""Runs one part of a step, as a graph once it has been seen to repeat."""

from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

from cudabind.core import Graph, Stream
from cudabind.errors import CaptureError

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# A graph keeps its batch alive, so data whose addresses never settle must not get graphs without end.
MOST_GRAPHS = 32
_MOST_REMEMBERED = 4096


class Segment(Generic[_Result]):
    """The first run for a key is eager, so that libraries warm up on a real step. The second is captured."""

    def __init__(self, stream: Stream, graphs: bool) -> None:
        self._stream = stream
        self._room = MOST_GRAPHS if graphs else 0
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Graph, _Result]] = {}

    def run(
        self, key: Hashable, enqueue: Callable[_Args, _Result], *args: _Args.args, **kwargs: _Args.kwargs
    ) -> _Result:
        if key not in self._graphs:
            if key not in self._seen or len(self._graphs) >= self._room:
                if len(self._seen) < _MOST_REMEMBERED:
                    self._seen.add(key)
                return enqueue(*args, **kwargs)
            try:
                with self._stream.capture() as graph:
                    result = enqueue(*args, **kwargs)
            except CaptureError as error:
                error.add_note("To run every step eagerly, use Solver(..., graphs=False).")
                raise
            self._graphs[key] = graph, result
        graph, result = self._graphs[key]
        self._stream.replay(graph)
        return result

    def close(self) -> None:
        for graph, _ in self._graphs.values():
            graph.close()
        self._graphs.clear()
