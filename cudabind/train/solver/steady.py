"""Enqueues a step that repeats an earlier one with one call into the engine."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from cudabind.core import PreparedSequence
from cudabind.train.batches import rows_of
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.distributed.exchanges.runner import ExchangeRunner
from cudabind.train.optim.results import Results
from cudabind.train.solver.passes import Passes

# Barriers that a worker may be ahead of another, at two for each replay of collectives. NCCL's graphs have
# host nodes, and behind 28 of those an H100's driver waits for the device and holds up all other threads.
_MOST_BARRIERS_AHEAD = 16
_MOST_REMEMBERED = 64


class _Step(NamedTuple):
    sequence: PreparedSequence
    bytes_sent: int
    barriers: int  # that it passed, when it was prepared


class SteadySteps:
    """`take_as_usual` keeps all that a replayed step enqueues, and `repeat` enqueues that again.

    That holds for every later batch that has the same graph and as many rows. The rate, the iteration and
    the shares are in buffers.

    Worker threads do not meet around such a step's collectives. Each promises the step to the others as
    soon as it knows that only these replays will come, which is one step ahead if `goes_on_quietly` says so.
    """

    def __init__(
        self, passes: Passes, batches: PeekableBatches, results: Results, runner: ExchangeRunner | None
    ) -> None:
        self._passes, self._batches, self._results, self._runner = passes, batches, results, runner
        self._guard = None if runner is None else runner.traffic.guard
        self._key: Hashable | None = None  # of the step under way, if it can be prepared
        self._repeated: set[Hashable] = set()  # slots' contents, since the last step that was not
        self._paused = False

    def repeat(self, goes_on_quietly: Callable[[], bool]) -> bool:
        """Whether it has enqueued the step, with what its batch and its control all-reduce still needed."""
        passes, runner, batches, segment = self._passes, self._runner, self._batches, self._passes.of_model
        self._key, paused, self._paused = None, self._paused, False
        if paused or not passes.repeats or passes.count or (batch := batches.held) is None:
            return False
        if not (rows := rows_of(batch)) or (runner is not None and not self._exchange_repeats(runner, rows)):
            return False
        if (graph := segment.graph_of(batch)) is None:
            return False
        if (step := segment.steps.get(key := (graph, rows))) is None:
            self._key = key
            return False
        if (guard := self._guard) is not None:
            if step.barriers > _MOST_BARRIERS_AHEAD:
                return False
            ahead = 2 * step.barriers <= _MOST_BARRIERS_AHEAD and self._next_repeats() and goes_on_quietly()
            if not guard.promise(step.barriers, step.barriers * ahead):
                return False
        batches.held = segment.judged = segment.why_eager = None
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
        self._batches.flush()
        if (key := self._key) is None:
            self._repeated.clear()
            return step()
        sent, barriers = self._counts()
        sequence = PreparedSequence(step)
        now_sent, now_barriers = self._counts()
        self._passes.of_model.steps[key] = _Step(sequence, now_sent - sent, now_barriers - barriers)
        return True

    def _counts(self) -> tuple[int, int]:
        sent = 0 if self._runner is None else self._runner.traffic.bytes_sent
        return sent, 0 if self._guard is None else self._guard.barriers_passed

    def pause(self) -> None:
        """Before something unforeseen, which all ranks do in this step, and which may wait in the driver."""
        self._paused = True
        self.let_others_catch_up()

    def let_others_catch_up(self) -> None:
        if self._guard is not None:
            self._guard.withdraw_promise()
