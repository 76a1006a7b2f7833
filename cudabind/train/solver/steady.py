"""Enqueues a step that repeats an earlier one with one call into the engine."""

import operator
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import NamedTuple

from cudabind.core import Graph, PreparedSequence
from cudabind.train.batches import Batch, Flat, flatten, rows_of
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.distributed.exchanges.runner import ExchangeRunner
from cudabind.train.optim.results import Results
from cudabind.train.solver.passes import Passes
from cudabind.train.worker_group import this_thread

# A worker's queue must not fill up behind a collective that another has yet to enqueue: a replay of NCCL's,
# which has a host node, then waits in the driver and holds up all other threads. An H100's queue takes 28 of
# those, and about 1,000 entries in all. A run of kernels takes one entry, and so does any other node.
_MOST_BARRIERS_AHEAD = 16  # at two for each replay of collectives
_MOST_ENTRIES_AHEAD, _KERNELS_AN_ENTRY = 600, 100
_MOST_NODES_ON_ONE_CORE = 500  # a larger graph may take so long to launch that it should have its own
_place_of = operator.attrgetter("shape", "dtype", "ptr")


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
    barriers: int  # that it passed, when it was prepared
    fitting: int  # how many of it a worker may be ahead of another
    is_short: bool


class SteadySteps:
    """`take_as_usual` keeps all that a replayed step enqueues, and `repeat` enqueues that again.

    That holds for every later batch that has the same graph and as many rows. The rate, the iteration and
    the shares are in buffers.

    Worker threads do not meet around such a step's collectives. Each promises the step to the others as
    soon as it knows that only these replays will come, which may be a few steps ahead. They also share a
    core from one such step to the next.
    """

    def __init__(
        self,
        passes: Passes,
        batches: PeekableBatches,
        results: Results,
        runner: ExchangeRunner | None,
        timeout: float | None,
    ) -> None:
        self._passes, self._batches, self._results, self._runner = passes, batches, results, runner
        self._guard = None if runner is None else runner.traffic.guard
        # A timeout would break a promise. Further ahead than `depth`, snapshots are not known yet.
        self._most_ahead = results.depth if timeout is None else 0
        group = this_thread.group
        self._core = group.core if group is not None and group.size > 1 else None
        self._preparable: tuple[Hashable, Graph] | None = None  # of the step under way
        self._paused = False

    def repeat(self, goes_on_quietly: Callable[[int], bool]) -> bool:
        """Whether it has enqueued the step, with what its batch and its control all-reduce still needed."""
        passes, runner, batches, segment = self._passes, self._runner, self._batches, self._passes.of_model
        self._preparable, paused, self._paused = None, self._paused, False
        if paused or not passes.repeats or passes.count or (batch := batches.held) is None:
            return False
        if segment.why_eager is not None:  # tracing may follow, and a peer's failure should come before that
            return False
        if not (is_familiar := batches.note is not None):
            self.leave_core()  # it may be traced
        rows, flat, key = note = batches.note or _note_on(batch)
        if not rows or (runner is not None and (not runner.repeats_with(rows) or passes.has_terms)):
            return False
        key = segment.judge_ahead(batch, flat), key, runner is not None and runner.control.owed
        if (step := segment.steps.get(key)) is None:
            if (graph := segment.graph_in_place()) is not None:
                self._preparable = key, graph
            return False
        guard, core = self._guard, self._core
        quiet = (guard is not None or core is not None) and goes_on_quietly(1)
        if guard is not None:
            further = self._barriers_sure_to_follow(step, goes_on_quietly) if quiet else 0
            if not (step.fitting and guard.promise(step.barriers, further)):
                return False
        if core is not None and (quiet and is_familiar and step.is_short) != (get_ident() in core.threads):
            core.leave() if get_ident() in core.threads else core.join()
        batches.held = batches.note = segment.judged = None
        segment.misses_in_a_row = 0
        try:
            if runner is not None:
                runner.control.owed, runner.unsettled = False, True
                runner.traffic.bytes_sent += step.bytes_sent
            self._results.add_after(batches.flush, step.sequence)
        except BaseException as error:
            if runner is not None:
                runner.abort_if_shared(error)
            passes.discard()
            raise
        if batches.slot is not None:
            batches.slot.keep_untouched(batch, note)
        if guard is not None:
            guard.keep_promise(step.barriers)
        return True

    def _barriers_sure_to_follow(self, step: _Step, goes_on_quietly: Callable[[int], bool]) -> int:
        segment, barriers, fitting = self._passes.of_model, 0, step.fitting
        for ahead, note in enumerate(self._batches.notes_ahead()[: self._most_ahead], 1):
            if (later := segment.steps.get((segment.state, note.key, True))) is None:
                break
            if ahead >= (fitting := min(fitting, later.fitting)) or not (
                ahead == 1 or goes_on_quietly(ahead)
            ):
                break
            barriers += later.barriers
        return barriers

    def take_as_usual(self, step: Callable[[], bool]) -> bool:
        """For one that `repeat` has not enqueued. Returns what `step` does, which is True if it is kept."""
        self.leave_core()
        self._batches.expose()
        if self._preparable is None:
            return step()
        (key, graph), (sent, barriers), self._preparable = self._preparable, self._counts(), None
        sequence = PreparedSequence(step)
        sent, barriers = map(operator.sub, self._counts(), (sent, barriers))
        nodes, kernels = sum(graph.nodes.values()), graph.nodes.get("kernel", 0)
        entries = 1 + nodes - kernels + kernels // _KERNELS_AN_ENTRY
        fitting = min(_MOST_BARRIERS_AHEAD // max(barriers, 1), _MOST_ENTRIES_AHEAD // entries)
        self._passes.of_model.steps[key] = _Step(
            sequence, sent, barriers, fitting, nodes <= _MOST_NODES_ON_ONE_CORE
        )
        return True

    def _counts(self) -> tuple[int, int]:
        sent = 0 if self._runner is None else self._runner.traffic.bytes_sent
        return sent, 0 if self._guard is None else self._guard.barriers_passed

    @property
    def has_promised(self) -> bool:
        """Whether other workers may have enqueued this one's next collective, and so count on its step."""
        return self._guard is not None and self._guard.has_promised

    def pause(self) -> None:
        """Before something unforeseen, which all ranks do in this step, and which may wait in the driver."""
        self._paused = True
        self.leave_core()
        if self._guard is not None:
            self._guard.withdraw_promise()

    def break_promise(self, error: BaseException) -> None:
        """A collective that counts on this worker must not wait on its device while a handler runs."""
        if self._runner is not None and self._guard is not None and not self._guard.withdraw_promise():
            self._runner.abort_if_shared(error)

    def leave_core(self) -> None:
        if self._core is not None:
            self._core.leave()
