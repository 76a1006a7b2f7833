"""Decides whether there is another step, feeds it its batches, and passes on its result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from cudabind.core import running_time
from cudabind.train.batches import Batch, rows_of
from cudabind.train.data.peekable import Supply
from cudabind.train.distributed.exchanges.runner import Exchanging
from cudabind.train.distributed.peers import Peers
from cudabind.train.distributed.votes import BatchVotes, Vote
from cudabind.train.optim.results import Results
from cudabind.train.solver.hooks import Hooks
from cudabind.train.solver.passes import Passes
from cudabind.train.solver.skipping import Skips
from cudabind.train.solver.stopping import Stopped, Wishes

if TYPE_CHECKING:
    from cudabind.train.solver.solver import Solver

_STALLED_SECONDS = 0.2  # after which a rank that is to stop goes on without its batch
_SIGNAL_LAG_SECONDS = 0.5  # by which the death of a source's workers may precede the signal's handler
_STEPS_BETWEEN_COMPARISONS = 500  # of the ranks' weights
_LEAST_PASSES_OF_AN_ENDLESS_RUN = 350


class Loop:
    """It is given its solver in each call, since a cycle would keep a dropped solver's memory."""

    def __init__(
        self,
        solver: Solver,
        *,
        hooks: Hooks,
        supply: Supply,
        passes: Passes,
        exchanging: Exchanging | None,
        results: Results,
        wishes: Wishes,
        skips: Skips,
        spoiled_buffer: Callable[[], str | None],
    ) -> None:
        self._stream, self._comm, self._timeout = solver.stream, solver.comm, solver.timeout
        self._rate, self._iter_size = solver._update.rate, solver.iter_size
        self._hooks, self._supply, self._passes, self._results = hooks, supply, passes, results
        self._wishes, self._skips, self._spoiled_buffer = wishes, skips, spoiled_buffer
        self._exchanges = exchanging is not None
        self._roll = exchanging.roll if exchanging is not None and exchanging.roll.shared else None
        self._shared = self._roll is not None
        self.stopped = self.had_rows = self._was_at_end = False
        self._has_batch: bool | None = None  # as the other ranks have been told for this step
        self._idle_since: float | None = None
        self._in_lockstep = self._shared and exchanging is not None and exchanging.in_lockstep
        self._votes: BatchVotes | None = None
        self._missing = False  # whether this rank has given a batch up, and would have the step called off

    def join_ranks(self) -> None:
        """Collective. Votes keep the host from running far ahead, so only sources that can die get them."""
        if self._comm is not None and self._shared:
            where = self._comm, self._stream, self._timeout
            if any(Peers(*where).from_every_rank(self._supply.has_processes)):
                self._votes = BatchVotes(Vote(*where), self._supply.next_is_safe)

    @property
    def stopping(self) -> bool:
        return self._wishes.any or (self._roll is not None and self._roll.wishing)

    def passes_ahead(self, max_iter: int | None, call_ends_at: int) -> float:
        """How many are likely to come. A run with no known end is taken to be half over."""
        done, left = self._results.enqueued, self._supply.left
        steps = max_iter - done if max_iter is not None and max_iter > done else math.inf
        asked = (call_ends_at - done) * self._iter_size
        ahead = min(max(steps * self._iter_size, asked), math.inf if left is None else left)
        if ahead < math.inf:
            return ahead
        least = 0 if left is None else _LEAST_PASSES_OF_AN_ENDLESS_RUN
        return max(done * self._iter_size, asked, least)

    def step(self, solver: Solver, solving: bool) -> bool:
        """After an exception that leaves the gradient sound, the next call goes on with the same step."""
        passes, results = self._passes, self._results
        at_end = solving and solver.max_iter is not None and results.enqueued >= solver.max_iter
        if at_end and not self._shared:
            return False
        # Later on, the exchange's own calls tell.
        if self._comm is not None and (not self._exchanges or passes.of_model.caller_had_control):
            self._comm.raise_if_failed()
        if not passes.count and not self._start_step(solver, at_end):
            return False
        passes.of_model.refresh(not passes.count)  # a rank without a batch also takes in a callback's change
        while self._has_batch and passes.count < self._iter_size and (batch := self._peek()) is not None:
            if self._votes is not None and not self._votes.agree_on(passes.count + 1, missing=False):
                break
            passes.of_model.refresh(not passes.count)
            try:
                passes.add(batch)
            except BaseException:
                if passes.of_model.began:
                    self._supply.held = None
                    passes.discard(self._results.enqueued)
                raise
            self._supply.held = None
        if self.stopped:
            return False
        if self._votes is not None and not self._votes.agree_on(self._iter_size, self._missing):
            self._give_up_step()
            return self._start_step(solver, at_end)  # whose roll call ends the run
        try:
            passes.finish(partial(self._gradients_ready, solver) if self._hooks.watch_gradients else None)
            results.add()
            self.had_rows |= passes.rows > 0
        except BaseException:
            passes.discard(self._results.enqueued)
            raise
        self._begin_next()
        if self._in_lockstep and not results.enqueued % _STEPS_BETWEEN_COMPARISONS:
            solver._replicas.require_same_weights()
        self._hooks.call_all("on_step_end", solver)
        return True

    def _begin_next(self) -> None:
        self._passes.begin_next()
        self._has_batch, self._missing = None, False
        if self._votes is not None:
            self._votes.begin_next()

    def _give_up_step(self) -> None:
        self._has_batch = None
        if taken := self._passes.count:
            self._passes.discard(self._results.enqueued)
            self._supply.go_back(taken)

    def _start_step(self, solver: Solver, at_end: bool) -> bool:
        if self._shared or self._wishes.crew is not None:
            self._wishes.pace.hold_back(self._timeout)
        self.collect(solver, self._results.depth - 1)
        if self._roll is None:
            self.stopped = self.stopping
            if self.stopped or self._peek() is None:
                return False
            self._has_batch = True
        elif self._has_batch is None:
            votes = self._votes
            batch = None if at_end or (votes is not None and votes.called_off) else self._peek()
            if called_off := votes is not None and not votes.agree_on(1, self._missing):
                batch = None
            rows = None if self._iter_size > 1 else rows_of(batch) if batch else 0
            overrun, self._was_at_end = at_end and self._was_at_end, False  # so max_iter is its alone
            wish = called_off or overrun or self._wishes.any
            goes_on, self.stopped = self._roll.call(batch is not None, rows, wish)
            if not goes_on:
                self._begin_next()
                return False
            self._was_at_end = at_end
            self._has_batch, self._passes.counted = self._roll.has_batch, rows is not None
        self._hooks.call("on_step_start", solver)
        self._results.post(self._rate(self._results.enqueued))
        return True

    def _peek(self) -> Batch | None:
        if not self._supply.prefetched and self._supply.held is None:  # a generator is the user's code too
            self._passes.of_model.give_control()
        try:
            batch = self._supply.peek(self._check_wait)
        except Exception as error:
            # A signal to the whole process group also ends a source's workers.
            lag = _SIGNAL_LAG_SECONDS if self._supply.has_processes else 0
            if not isinstance(error, Stopped) and not self._wishes.wait_for_signal(lag):
                raise
        else:
            self._idle_since, self._missing = None, False
            return batch
        if self._shared:  # without votes, it goes on without the batch until all ranks stop
            # Not every loader can go back to a step's first batch, which a run that goes on would need.
            self._missing = self._wishes.signalled or not self._passes.count
        else:
            self.stopped = True
            self._give_up_step()
        return None

    def _gradients_ready(self, solver: Solver) -> None:
        with self._passes.of_model.gradients_counting():
            self._hooks.call("on_gradients_ready", solver)
        self._passes.of_model.refresh(between_steps=False)

    def _check_wait(self) -> None:
        if self._comm is not None:
            self._comm.raise_if_failed()
        if not (self.stopping or self._wishes.of_any_thread):
            return
        if not self._shared:
            if not self._passes.count:
                raise Stopped
        elif self._idle_since is None:  # until the stream is, it may be what the source waits for
            self._idle_since = running_time() if self._stream.done() else None
        elif running_time() - self._idle_since > _STALLED_SECONDS:
            self._wishes.asked |= not self.stopping  # or going without might pass for the end of the batches
            raise Stopped

    def collect(self, solver: Solver, most_pending: int) -> None:
        """Pass on results, and wait for them, until no more than so many steps are pending."""
        results, skips = self._results, self._skips
        # Ahead of a raise all are collected, so that one exception tells of them all.
        while results.enqueued - results.collected > (0 if skips.pending else most_pending):
            result = results.collect(self._timeout)
            if result.skipped:
                skips.note(result, self._spoiled_buffer)
            self._hooks.call("on_result", solver, result)
        self._passes.of_model.raise_if_work_escaped()
        if skips.pending:
            skips.raise_pending(self._spoiled_buffer)

    def start_afresh(self) -> None:
        """After a snapshot has been restored."""
        self._begin_next()
        self._skips.pending.clear()
        self.had_rows = bool(self._results.window)

    def close(self) -> None:
        self._roll = self._votes = None
        del self._passes, self._supply, self._rate, self._spoiled_buffer
