"""Runs one part of a step, as a graph once it has been seen to repeat."""

import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from cudabind.core import Graph, Stream
from cudabind.errors import CaptureError
from cudabind.train.model import Batch, Capturing
from cudabind.train.workers.meetings import Unison

# A graph keeps its batch alive, so data whose addresses never settle must not get graphs without end.
MOST_GRAPHS = 32
_MOST_REMEMBERED = 4096
_SWITCH = "To run every step eagerly, use Solver(..., graphs=False), or set solver.graphs = False and go on."

_Result = TypeVar("_Result")


class Segment:
    """The first run for a key is eager, so that libraries warm up on a real step. The second is captured.

    `model` captures, if it is `Capturing`. Each `kind` of work has room for as many graphs.
    A replay returns what the captured call did. Unless it is a model's, worker threads make it in `unison`.
    """

    def __init__(self, stream: Stream, model: object = None, *, unison: Unison | None = None) -> None:
        self.enabled = self.caller_had_control = True
        self.began = False  # whether the latest run has enqueued anything, as a failed capture has not
        self._stream, self._unison = stream, unison
        self._model = cast(Capturing, model) if hasattr(model, "needs_room") else None
        self._is_models = model is not None
        self._seen: set[Hashable] = set()
        self._graphs: dict[tuple[Hashable, Hashable], tuple[Graph, Any]] = {}
        self._counts = Counter[Hashable]()

    def refresh(self, between_steps: bool, timeout: float | None) -> None:
        if self._model is not None:
            thorough = self.caller_had_control
            if self._model.refresh(thorough=thorough, between_steps=between_steps, timeout=timeout):
                self.clear()
        self.caller_had_control = False

    def run(
        self, kind: Hashable, batch_key: Hashable, enqueue: Callable[..., _Result], *args: Any
    ) -> _Result:
        self.began = False
        if (made := self._graphs.get(key := (kind, batch_key))) is None:
            if not self.enabled or key not in self._seen or self._counts[kind] >= MOST_GRAPHS:
                return self._run_eagerly(key, enqueue, args)
            made = self._graphs[key] = self._capture(enqueue, args)
            self._counts[kind] += 1
        self.began = True
        if self._unison is None or self._is_models:
            self._stream.replay(made[0])
        else:
            with self._unison:
                self._stream.replay(made[0])
        result: _Result = made[1]
        return result

    def _run_eagerly(self, key: Hashable, enqueue: Callable[..., _Result], args: tuple[Any, ...]) -> _Result:
        if self._graphs and self._model is not None and self._model.needs_room():
            self._close_graphs()
        self.began = True
        result = enqueue(*args)
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen.add(key)
        return result

    def _capture(self, enqueue: Callable[..., object], args: tuple[Any, ...]) -> tuple[Graph, Any]:
        if self._unison is not None:  # the end of a capture can hold up the threads that a collective needs
            self._stream.synchronize(self._unison.comm.timeout)
        try:
            with self._model.capture(self._stream) if self._model else self._stream.capture() as graph:
                result = enqueue(*args)
        except Exception as error:
            # Frameworks have no common type for a refused capture, but each of them says the word.
            if isinstance(error, CaptureError) or "captur" in str(error).lower():
                raise CaptureError(f"the step cannot be captured: {_cause(error)}\n{_SWITCH}") from error
            error.add_note(f"Raised while the step was being captured. {_SWITCH}")
            raise
        return graph, result

    def _close_graphs(self) -> None:
        self._counts.clear()
        while self._graphs:
            self._graphs.popitem()[1][0].close()

    def clear(self) -> None:
        self._close_graphs()
        self._seen.clear()


def _cause(error: Exception) -> str:
    """The error, and the last line of the user's own that led to it."""
    summary = str(error).strip().partition("\n")[0]
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("cudabind", "torch", "cupy", "cupyx", "cupy_backends", "contextlib"):
            place = traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
            return f"{summary}\n  at {place.filename}:{line}: {place.line}"
    return summary


def key_of(batch: Batch) -> tuple[object, ...]:
    """All that a graph freezes of a batch."""
    return tuple([(field.ptr, field.shape, field.dtype) for field in batch])
