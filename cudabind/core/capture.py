"""Captures a stream's work into a graph, which the back end or another framework records."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from cudabind._engine import Capture, Graph, Stream, StreamState, observers, stream_state
from cudabind.errors import Error


class Recorder(Protocol):
    """One graph of a framework that must capture by itself, for `Stream.capture(by=recorder)`.

    torch must, for the sake of its allocator and its generator. If all that `replay` does is to launch a
    `CUgraphExec`, the recorder may set an attribute `executable` to that handle. Later replays then launch it
    without any Python.
    """

    def begin(self) -> None:
        """Start capturing the stream."""

    def end(self) -> None:
        """Finish the capture. After a failure it is called too, on a capture that is sound but empty."""

    def replay(self, stream: int) -> None:
        """Enqueue the graph on the stream with this handle."""

    def close(self) -> None:
        """Release the graph, without waiting. It is called once, on any thread; replays may be in flight."""


class OwnCapture:
    def __init__(self, stream: StreamState) -> None:
        self._state, self._stream = stream, stream.handle
        self._backend, self._resources = stream.owner.backend, stream.owner.resources

    def begin(self) -> None:
        self._backend.begin_capture(self._stream)

    def finish(self, captured: Capture) -> None:
        backend = self._backend
        owner = self._resources.own(backend.end_capture(self._stream), backend.destroy_graph)
        captured.finish(owner, backend.take_graph(owner.value))

    def abandon(self) -> None:
        with suppress(Error):  # it would only hide the cause
            if self._state.capturing:
                self._backend.destroy_graph(self._backend.end_capture(self._stream))


class ForeignCapture(OwnCapture):
    def __init__(self, stream: StreamState, recorder: Recorder) -> None:
        super().__init__(stream)
        self._recorder, backend = recorder, self._backend

        def release(recorder: Recorder) -> None:
            with backend.current():  # or destroying it would break a capture that this thread is in
                recorder.close()

        self._owner = self._resources.own(recorder, release)

    def begin(self) -> None:
        self._recorder.begin()

    def finish(self, captured: Capture) -> None:
        self._recorder.end()
        captured.finish(self._owner, None, partial(_replay, self._recorder))

    def abandon(self) -> None:
        # torch cleans up only after a capture that ends well. Otherwise its generator stays unusable.
        super().abandon()
        with suppress(Exception):
            super().begin()
            self._recorder.end()
        super().abandon()
        del self._owner  # which a traceback would otherwise keep


def _replay(recorder: Recorder, stream: int) -> int | None:
    recorder.replay(stream)
    return getattr(recorder, "executable", None)


@contextmanager
def capture(stream: Stream, by: Recorder | None, strict: bool) -> Iterator[Graph]:
    state = stream_state(stream)
    state.refuse_capture("another capture")
    maker = OwnCapture(state) if by is None else ForeignCapture(state, by)
    captured = Capture(graph := Graph(stream.device))
    try:
        state.join_capture(captured, maker.begin)
        with observers.capturing_strictly(state) if strict else observers.NOTHING:
            yield graph
        graph.nodes.update(state.owner.backend.captured_nodes(state.handle))
        maker.finish(captured)
    except BaseException:
        maker.abandon()
        raise
    finally:
        captured.end()
