"""Enqueues a step that repeats an earlier one with one call into the engine."""

import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

from cudabind.core import Graph, PreparedSequence
from cudabind.train.batches import rows_of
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
_MOST_REMEMBERED = 64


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
    soon as it knows that only these replays will come, which is one step ahead if `goes_on_quietly` says so.
    They also share a core from one such step to the next.
    """

    def __init__(
        self, passes: Passes, batches: PeekableBatches, results: Results, runner: ExchangeRunner | None
    ) -> None:
        self._passes, self._batches, self._results, self._runner = passes, batches, results, runner
        self._guard = None if runner is None else runner.traffic.guard
        group = this_thread.group
        self._core = group.core if group is not None and group.size > 1 and batches.prefetched else None
        self._preparable: tuple[Hashable, Graph] | None = None  # of the step under way
        self._repeated: set[Hashable] = set()  # slots' contents, since the last step that was not
        self._paused = False

    def repeat(self, goes_on_quietly: Callable[[], bool]) -> bool:
        """Whether it has enqueued the step, with what its batch and its control all-reduce still needed."""
        passes, runner, batches, segment = self._passes, self._runner, self._batches, self._passes.of_model
        self._preparable, paused, self._paused = None, self._paused, False
        if paused or not passes.repeats or passes.count or (batch := batches.held) is None:
            return False
        if segment.why_eager is not None:  # tracing may follow, and a peer's failure should come before that
            return False
        if not (rows := rows_of(batch)) or (runner is not None and not self._exchange_repeats(runner, rows)):
            return False
        if (step := segment.steps.get(key := (segment.key_of(batch), rows))) is None:
            if (graph := segment.graph_in_place()) is not None:
                self._preparable = key, graph
            return False
        guard, core = self._guard, self._core
        quiet = (guard is not None or core is not None) and goes_on_quietly()
        if guard is not None:
            further = step.barriers if quiet and step.fitting > 1 and self._next_repeats() else 0
            if not (step.fitting and guard.promise(step.barriers, further)):
                return False
        if core is not None and (quiet and step.is_short) != (self in core.members):
            core.leave(self) if self in core.members else core.join(self)
        batches.held = segment.judged = None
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
        if guard is not None:
            guard.keep_promise(step.barriers)
        return True

    def _exchange_repeats(self, runner: ExchangeRunner, rows: int) -> bool:
        control = runner.control
        if not (runner.repeats and (control.owed if control.shared else control.rows_told == rows)):
            return False
        return not self._passes.has_terms

    def _next_repeats(self) -> bool:
        if (contents := self._batches.this_and_next()) is None:
            return False
        state, repeated = self._passes.of_model.state, self._repeated
        if len(repeated) >= _MOST_REMEMBERED:
            repeated.clear()
        repeated.add((state, contents[0]))
        return (state, contents[1]) in repeated

    def take_as_usual(self, step: Callable[[], bool]) -> bool:
        """For one that `repeat` has not enqueued. Returns what `step` does, which is True if it is kept."""
        self.leave_core()
        self._batches.flush()
        if self._preparable is None:
            self._repeated.clear()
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

    def pause(self) -> None:
        """Before something unforeseen, which all ranks do in this step, and which may wait in the driver."""
        self._paused = True
        self.leave_core()
        self.let_others_catch_up()

    def let_others_catch_up(self) -> None:
        if self._guard is not None:
            self._guard.withdraw_promise()

    def leave_core(self) -> None:
        if self._core is not None:
            self._core.leave(self)
