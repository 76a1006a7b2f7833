"""Decides whether a model's pass is replayed, and can say why not."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, Literal, TypeVar, cast

from cudabind.core import Buffer, Graph, Stream
from cudabind.errors import CaptureError
from cudabind.train.batches import Batch, Flat, flatten, layout_of, unflatten
from cudabind.train.checksums import Checksums
from cudabind.train.model import DEFAULT_STREAM, Capturing, FrameworkModel, Model, framework_of
from cudabind.train.segments import MOST_GRAPHS, Captured, Segment
from cudabind.train.user_code import user_line
from cudabind.train.worker_group import CollectiveGuard

_MOST_ADDRESSES, _MOST_LAYOUTS = 8, 2  # that are replayed where they lie: some slots, full and short
_MOST_REMEMBERED = 4096
_address_of = attrgetter("ptr", "strides")


class Staging:
    """Gives one kind of pass its batches at fixed addresses, where their own would need too many graphs.

    A copy on the device is cheap, but it shows in a step of 150 microseconds.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._addresses: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._copies: dict[Hashable, list[Buffer]] = {}

    def key_for(self, buffers: Sequence[Buffer]) -> tuple[Hashable, Hashable | None]:
        """Their layout, and their addresses or else None if they are to be copied."""
        layout = tuple(map(layout_of, buffers))
        if layout in self._copies:
            return layout, None
        if len(self._addresses) >= _MOST_REMEMBERED:
            self._addresses.popitem()
        known, addresses = self._addresses[layout], tuple(map(_address_of, buffers))
        if addresses not in known:
            if len(known) >= _MOST_ADDRESSES or len(self._addresses) > _MOST_LAYOUTS:
                return layout, None
            known.add(addresses)
        return layout, addresses

    def copies_of(self, layout: Hashable, buffers: Sequence[Buffer]) -> Sequence[Buffer] | None:
        """None if there is no room for another layout."""
        stream = self._stream
        if (copies := self._copies.get(layout)) is None:
            if len(self._copies) >= MOST_GRAPHS:
                return None
            copies = self._copies[layout] = [
                stream.device.empty(it.shape, it.dtype, stream) for it in buffers
            ]
        for copy, buffer in zip(copies, buffers, strict=True):
            stream.copy(copy, buffer)
        return copies


Graphs = bool | Literal["auto"]

_SWITCH = "To run every step eagerly, use Solver(..., graphs=False), or set solver.graphs = False and go on."
_LEAST_MISSES = 64  # for want of room, before graphs that are no longer used are dropped

_Result = TypeVar("_Result")


def can_capture(stream: Stream) -> bool:
    return stream.device.kind == "host" or stream.handle != DEFAULT_STREAM


class ModelSegment(Segment):
    """A key is the model's state, which only guards tell apart, and the batch's addresses and shapes."""

    def __init__(
        self, stream: Stream, model: Model, guard: CollectiveGuard | None, timeout: float | None
    ) -> None:
        super().__init__(stream, guard=guard)
        self._model, self._timeout = model, timeout
        self._capturing = cast(Capturing, model) if hasattr(model, "needs_room") else None
        self.framework, self._has_framework = framework_of(model), isinstance(model, FrameworkModel)
        self.is_quiet = self._capturing is None or self._has_framework  # no `refresh` of the user's
        self._escapes = Checksums(stream) if stream.device.kind == "cuda" else None
        self._graphs_wanted: Graphs = False
        self.may_change = True  # between two steps, without the solver's caller having had control
        self._can_capture = can_capture(stream)
        self._staging = Staging(stream), Staging(stream)  # for evaluation, and for training
        self._refusals: dict[Hashable, str] = {}
        self._misses, self.misses_in_a_row, self._most_misses = 0, 0, _LEAST_MISSES
        self.began = False  # whether the latest pass has enqueued anything, as a failed capture has not
        self.caller_had_control = True
        self.passes_ahead: Callable[[], float] = float
        self.judged: tuple[Batch, Flat] | None = None  # a training pass that has its `state`, and is to come
        self.state: Hashable = None
        self.steps: dict[Hashable, Any] = {}  # that were prepared with its graphs, and so end with them
        self.why_eager: str | None = ""  # of the latest training pass

    def use_graphs(self, wanted: Graphs) -> None:
        self.clear()
        self._graphs_wanted, self.may_change = wanted, wanted is not True or self._has_framework
        self._refusals.clear()
        self.framework._use_graphs(promised=wanted is True)

    def give_control(self) -> None:
        """The user's code is about to run, and may use the model."""
        self.caller_had_control = True
        if self._has_framework:
            self.framework._give_control(self._timeout)

    def refresh(self, between_steps: bool) -> None:
        model, thorough = self._capturing, self.caller_had_control
        if model is not None and model.refresh(
            thorough=thorough, between_steps=between_steps, timeout=self._timeout
        ):
            self.clear()
        if thorough:
            self.caller_had_control, self.judged = False, None

    def judge_ahead(self, batch: Batch, flat: Flat) -> Hashable:
        """The state of the training pass that is to come."""
        if self.judged is None or self.judged[0] is not batch:  # guards count each time they are asked
            self.state = self._judge(True, flat)
            self.judged = batch, flat
        return self.state

    def graph_in_place(self) -> Graph | None:
        """The one that the pass which was just judged is going to replay, on its batch where that lies."""
        if self.judged is None or isinstance(self.state, str) or (True, self.state) in self._refusals:
            return None
        flat = self.judged[1]
        layout, addresses = self._staging[True].key_for(flat.buffers)
        made = self._graphs.get((True, (self.state, (flat.structure, layout, addresses))))
        return None if made is None or addresses is None else made[0]

    def run_pass(self, training: bool, batch: Batch, enqueue: Callable[[Batch], _Result]) -> _Result:
        self.began, judged, self.judged = False, self.judged, None
        if training and judged is not None and judged[0] is batch:
            flat, state = judged[1], self.state
        else:
            state = self._judge(training, flat := flatten(batch))
        why = state if isinstance(state, str) else self._refusals.get((training, state))
        made = None
        if why is None:
            try:
                made = self._graph_of(training, state, batch, flat, enqueue)
                why = None if made else self._note_miss(training, state)
            except _Refused as refusal:
                why = self._refusals[training, state] = str(refusal)
        if training:
            self.why_eager = why
        if made:  # it holds no collective, so worker threads need no guard
            self.began, self.misses_in_a_row = True, 0
            self._stream.replay(made[0])
            return cast(_Result, made[1])
        if self._graphs and self._capturing is not None and self._capturing.needs_room():
            self._close_graphs()
        self.began = True
        return enqueue(batch)

    def _judge(self, training: bool, flat: Flat) -> Hashable:
        """The state that a graph would be for, or as a string why there may be none."""
        if not self._graphs_wanted:
            return "graphs is False"
        if not training and self.framework._has_own_metrics:
            return "a metric keeps its own state"
        if self._graphs_wanted == "auto":
            if not self._can_capture:
                return "CUDA cannot capture the default stream"
            if self._has_framework:
                self.framework._give_control(self._timeout)  # an earlier pass may change what guards read
                return self.framework._judge(training, flat, self.passes_ahead)
            if not getattr(self._model, "replayable", False):
                return f"{type(self._model).__name__} does not declare `replayable = True`"
        return "the batch holds Python objects, which a graph would freeze" if flat.objects else None

    def _graph_of(
        self, training: bool, state: Hashable, batch: Batch, flat: Flat, enqueue: Callable[[Batch], object]
    ) -> Captured | None:
        staging = self._staging[training]
        layout, addresses = staging.key_for(flat.buffers)
        detail = state, (flat.structure, layout, addresses)
        if addresses is None and self._will_replay(training, detail):
            if (copies := staging.copies_of(layout, flat.buffers)) is None:
                return None
            batch = unflatten(flat.structure, copies, flat.objects)
        return self._graph_for(training, detail, lambda: enqueue(batch))

    def _close_graphs(self) -> None:
        super()._close_graphs()
        self.steps.clear()
        self.judged = self.state = None
        self._staging = Staging(self._stream), Staging(self._stream)

    def _note_miss(self, training: bool, state: Hashable) -> str:
        """Return why a pass that may be replayed has no graph."""
        if self._counts[training] < MOST_GRAPHS:
            return "a batch at these addresses and of these shapes has not come before"
        self._misses, self.misses_in_a_row = self._misses + 1, self.misses_in_a_row + 1
        stale = any(kind == training and theirs != state for kind, (theirs, _) in self._graphs)
        if (self._misses if stale else self.misses_in_a_row) >= self._most_misses:
            self.clear()
            self._misses, self.misses_in_a_row, self._most_misses = 0, 0, 2 * self._most_misses
        return f"there are {MOST_GRAPHS} graphs already, for batches of other shapes"

    def _capture(self, training: Hashable, enqueue: Callable[[], object]) -> Captured:
        promised = self._graphs_wanted is True or not self._has_framework
        grads = {"": self._model.parameters.grads}
        if not (promised and training) or self._escapes is None or self._counts[True]:
            return self._try_capture(enqueue)
        # A capture runs nothing. So a gradient that changes meanwhile was written from outside it.
        with self._stream.device.wrap_stream(DEFAULT_STREAM) as default:
            self._escapes.add(grads)
            default.wait(self._stream)
            try:
                return self._try_capture(enqueue)
            finally:
                self._stream.wait(default)
                self._escapes.subtract(grads)

    def raise_if_work_escaped(self) -> None:
        if self._escapes is not None and any(self._escapes.differences):
            raise CaptureError(
                "the model computed its gradient outside the capture, so replays have left that out. "
                "Put all its work on the stream that `forward_backward` is given, and train anew."
            )

    def _try_capture(self, enqueue: Callable[[], object]) -> Captured:
        try:
            model, stream = self._capturing, self._stream
            with stream.capture(strict=True) if model is None else model.capture(stream) as graph:
                result = enqueue()
            return graph, result
        except Exception as error:
            # Frameworks have no common type for a refused capture, but most of them say the word.
            refused = isinstance(error, CaptureError) or "captur" in str(error).lower()
            # A guarded pass has no state, so a fault that is not the capture's comes again at once.
            if self._graphs_wanted == "auto" and (refused or self._has_framework):
                raise _Refused(f"it cannot be captured: {_cause(error, ', ')}") from None
            if refused:
                cause = _cause(error, "\n  ")
                raise CaptureError(f"the step cannot be captured: {cause}\n{_SWITCH}") from error
            error.add_note(f"Raised while the step was being captured. {_SWITCH}")
            raise


class _Refused(Exception):
    pass


def _cause(error: Exception, separator: str) -> str:
    summary = str(error).strip().partition("\n")[0]
    line = user_line(traceback.extract_tb(error.__traceback__))
    return f"{summary}{separator}at {line}" if line else summary
