"""Enqueues a step that repeats an earlier one with one call into the engine.

A worker thread promises such a step as soon as it knows that only its replays will come, which may be a few
steps ahead. Threads that have all done so do not meet around its collectives.
"""

import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

from cudabind.core import Graph, PreparedSequence
from cudabind.train.batches import Batch, Flat, flatten, rows_of
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.solver.passes import Passes
from cudabind.train.worker_group import StepSize, this_thread

_place_of = operator.attrgetter("shape", "dtype", "ptr", "strides")


class _Note(NamedTuple):
    """On a batch. In one state of the model, those with the same key have the same step."""

    rows: int
    flat: Flat
    key: Hashable


def _note_on(batch: Batch) -> _Note:
    rows, flat = rows_of(batch), flatten(batch)
    return _Note(rows, flat, (rows, flat.structure, *map(_place_of, flat.buffers)))


class _Step(NamedTuple):
    sequence: PreparedSequence
    bytes_sent: int
    size: StepSize


class SteadySteps:
    """`take_as_usual` keeps all that a replayed step enqueues, and `repeat` enqueues that again.

    That holds for every later batch that has the same graph and as many rows. The rate, the iteration and
    the shares are in buffers.
    """

    def __init__(
        self, passes: Passes, batches: PeekableBatches, quiet_steps: Callable[[int, float], int]
    ) -> None:
        self._passes, self._batches, self._results = passes, batches, passes.update.results
        self._peers, self._runner, self._control = passes.peers, passes.runner, passes.control
        self._segment, self._quiet_steps = passes.of_model, quiet_steps
        self._guard = self._peers.guard  # for workers that exchange by NCCL
        self._core = group.core if (group := this_thread.group) is not None and group.size > 1 else None
        self._preparable: tuple[Hashable, Graph] | None = None  # of the step under way
        self._paused = False
        self.has_repeated = False  # the latest step, and whole

    def repeat(self) -> bool:
        """Whether it has enqueued the step, with what its batch and its control all-reduce still needed."""
        is_familiar, self.has_repeated = self._batches.note is not None, False
        is_whole = self._control is None or self._control.owed  # with its control all-reduce, if any
        if (found := self._find(self._batches.held, is_whole)) is None:
            return False
        note, step = found
        if self._guard is not None and not self._guard.promise(step.size, self._further):
            return False
        if self._core is not None and is_familiar and step.size.is_short and self._quiet_steps(1, 1):
            self._core.join()
        else:
            self.leave_core()
        self._enqueue(step, note)
        self.has_repeated = is_whole
        return True

    def repeat_again(self) -> bool:
        """As `repeat`, straight after it, for a held batch that came back untouched."""
        segment, note = self._segment, self._batches.note
        if self._paused or segment.caller_had_control or note is None:
            return False
        if segment.may_change:
            segment.refresh(between_steps=True)
            segment.judge_ahead(self._batches.held, note.flat)
        step = segment.steps.get((segment.state, note.key, True))
        if step is None or (self._guard is not None and not self._guard.promise(step.size, self._further)):
            return False
        self._enqueue(step, note)
        return True

    def _enqueue(self, step: _Step, note: _Note) -> None:
        runner, batches = self._runner, self._batches
        batch, slot = batches.held, batches.slot
        batches.held = batches.note = batches.slot = self._segment.judged = None
        try:
            if runner is not None:
                runner.control.owed, runner.unsettled = False, True
                self._peers.bytes_sent += step.bytes_sent
            self._results.add_after(batches.flush, step.sequence)
        except BaseException as error:
            self._peers.abort(error)
            self._passes.discard()
            raise
        if slot is not None:
            slot.keep_untouched(batch, note)
        if self._guard is not None:
            self._guard.keep_promise()

    def _find(self, batch: Batch | None, is_whole: bool) -> tuple[_Note, _Step] | None:
        """If there is none yet, it notes whether this step can be prepared."""
        passes, runner, segment = self._passes, self._runner, self._segment
        self._preparable, paused, self._paused = None, self._paused, False
        # After an eager pass, tracing may follow, and a peer's failure should be heard of before that.
        if paused or not passes.repeats or passes.count or batch is None or segment.why_eager is not None:
            return None
        if (note := self._batches.note) is None:
            self.leave_core()  # it may be traced
            note = _note_on(batch)
        if not note.rows or (runner is not None and (not runner.repeats_with(note.rows) or passes.has_terms)):
            return None
        key = segment.judge_ahead(batch, note.flat), note.key, is_whole
        if (step := segment.steps.get(key)) is not None:
            segment.misses_in_a_row = 0
            return note, step
        if (graph := segment.graph_in_place()) is not None:
            self._preparable = key, graph
        return None

    def _further(self, size: StepSize) -> int:
        """The barriers of the steps after this one that are sure to repeat others of its size."""
        prefetcher, segment = self._batches.prefetcher, self._segment
        # A timeout would break a promise.
        if prefetcher is None or self._peers.timeout is not None or not self._quiet_steps(1, 1):
            return 0
        notes, count = prefetcher._notes_ahead()
        steps = [segment.steps.get((segment.state, note.key, True)) for note in notes]
        return (
            size.barriers * self._quiet_steps(1, count) if all(it and it.size == size for it in steps) else 0
        )

    def take_as_usual(self, step: Callable[[], bool]) -> bool:
        """For one that `repeat` has not enqueued. Returns what `step` does, which is True if it is kept."""
        self.leave_core()
        self._batches.expose()
        if self._preparable is None:
            return step()
        (key, graph), before, self._preparable = self._preparable, self._counts(), None
        sequence = PreparedSequence(step)
        sent, barriers = map(operator.sub, self._counts(), before)
        self._segment.steps[key] = _Step(sequence, sent, StepSize.of(graph, barriers))
        return True

    def _counts(self) -> tuple[int, int]:
        return self._peers.bytes_sent, 0 if self._guard is None else self._guard.barriers_passed

    @property
    def has_promised(self) -> bool:
        """Whether other workers may have enqueued this one's next collective, and so count on its step."""
        return self._guard is not None and self._guard.has_promised

    def pause(self) -> bool:
        """Whether something unforeseen may wait in the driver now. If not, it may within a few steps."""
        self._paused = True
        self.leave_core()
        return self._guard is None or self._guard.withdraw_promise()

    def break_promise(self, error: BaseException) -> None:
        """A collective that counts on this worker must not wait on its device while a handler runs."""
        if self._guard is not None and not self._guard.withdraw_promise():
            self._peers.abort(error)

    def leave_core(self) -> None:
        if self._core is not None:
            self._core.leave()
