"""Decides, with the other ranks, whether there is another step, and gives it its batches."""

import math

from cudabind.core import running_time
from cudabind.train.batches import Batch, rows_of
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.solver.passes import Passes
from cudabind.train.solver.stopping import Stopped, StopRequests

_STALLED_SECONDS = 0.2  # after which a rank that is to stop goes on without its batch
_SIGNAL_LAG_SECONDS = 0.5  # by which the death of a source's workers may precede the signal's handler
_LEAST_PASSES_OF_AN_ENDLESS_RUN = 350


class Intake:
    """A step calls `begin`, `next_batch` until that gives None, `confirm`, and at its end `reset`.

    `control` is None unless there are other ranks.
    """

    def __init__(self, batches: PeekableBatches, passes: Passes, stop_requests: StopRequests) -> None:
        self._batches, self._passes, self._stop_requests = batches, passes, stop_requests
        self._peers, self.control = passes.peers, passes.control
        self._has_batch: bool | None = None  # as the other ranks have been told for this step
        self._missing = False  # whether this rank has given a batch up, and would have the step called off
        self._idle_since: float | None = None
        self._was_at_end = False
        self.stopped = False  # whether a stop has ended the call

    def join_ranks(self) -> None:
        """Collective. Agreeing on each batch keeps the host from running far ahead, so that is only for
        sources that can die."""
        if self.control is not None and any(self._peers.from_every_rank(self._batches.has_processes)):
            self.control.next_is_safe = self._batches.next_is_safe

    @property
    def stopping(self) -> bool:
        return self._stop_requests.any or (self.control is not None and self.control.stop_is_requested)

    def passes_ahead(self, done: int, max_iter: int | None, call_ends_at: int) -> float:
        """How many are likely after `done` steps. A run with no known end is taken to be half over."""
        left, iter_size = self._batches.left, self._passes.iter_size
        steps = max_iter - done if max_iter is not None and max_iter > done else math.inf
        asked = (call_ends_at - done) * iter_size
        ahead = min(max(steps * iter_size, asked), math.inf if left is None else left)
        if ahead < math.inf:
            return ahead
        least = 0 if left is None else _LEAST_PASSES_OF_AN_ENDLESS_RUN
        return max(done * iter_size, asked, least)

    def begin(self, at_end: bool) -> bool:
        """Whether there is a step. A rank that is `at_end` of its iterations has no batch for it."""
        if self.control is None:
            self.stopped = self._stop_requests.any
            self._has_batch = not self.stopped and self._peek() is not None
            return self._has_batch
        if self._has_batch is not None:  # an exception has broken off a step that all ranks agreed on
            return True
        called_off = self.control.called_off
        batch = None if at_end or called_off else self._peek()
        rows = None if self._passes.iter_size > 1 else rows_of(batch) if batch else 0
        overrun, self._was_at_end = at_end and self._was_at_end, False  # so max_iter is its alone
        requested = called_off or overrun or self._stop_requests.any
        goes_on, self.stopped = self.control.call(batch is not None, rows, requested, self._missing)
        if not goes_on:
            self._passes.reset()
            self.reset()
            return False
        self._was_at_end = at_end
        self._has_batch, self._passes.counted = self.control.has_batch, rows is not None
        return True

    def repeats(self) -> bool:
        """After a steady step: whether `begin` would do just the same, for a batch like that step's."""
        return not self._stop_requests.any and (self.control is None or self.control.repeats())

    def begin_as_before(self) -> None:
        """What `begin` would have done, where that `repeats`."""
        self._has_batch = True
        if self.control is not None:
            self.control.owed = self._passes.counted = True

    def next_batch(self) -> Batch | None:
        """For the step's next pass, if it has one. The batch stays the next until a pass has begun on it."""
        passes = self._passes
        if not self._has_batch or passes.count >= passes.iter_size or (batch := self._peek()) is None:
            return None
        self.flush()
        if self.control is not None and not self.control.agree_on(passes.count + 1, missing=False):
            return None
        return batch

    def flush(self) -> None:
        """Enqueue what the batch and the control all-reduce have left to a steady step's one call."""
        self._batches.expose()
        if self.control is not None:
            self.control.flush()

    def confirm(self) -> bool:
        """After the passes: whether the step goes on to its update. If not, their batches will come again."""
        if self.stopped:
            return False
        if self.control is not None and not self.control.agree_on(self._passes.iter_size, self._missing):
            self._give_up_step()
            return False
        return True

    def reset(self) -> None:
        """The step is over, or a snapshot has been restored."""
        self._has_batch, self._missing, self._passes.counted = None, False, False
        if self.control is not None:
            self.control.called_off = False

    def _give_up_step(self) -> None:
        self._has_batch = None
        if taken := self._passes.count:
            self._passes.discard()
            self._batches.go_back(taken)

    def _peek(self) -> Batch | None:
        batches = self._batches
        if batches.prefetcher is None and batches.held is None:  # a generator is the user's code too
            self._passes.of_model.give_control()
        try:
            batch = batches.peek(self._check_wait, self._peers.timeout)
        except Exception as error:
            # A signal to the whole process group also ends a source's workers.
            lag = _SIGNAL_LAG_SECONDS if batches.has_processes else 0
            if not isinstance(error, Stopped) and not self._stop_requests.wait_for_signal(lag):
                raise
        else:
            self._idle_since, self._missing = None, False
            return batch
        if self.control is not None:  # the step is called off, or goes without it until all ranks stop
            # Not every loader can go back to a step's first batch, which a run that goes on would need.
            self._missing = self._stop_requests.signalled or not self._passes.count
        else:
            self.stopped = True
            self._give_up_step()
        return None

    def _check_wait(self) -> None:
        if self._peers.comm is not None:
            self._peers.comm.raise_if_failed()
        if not (self.stopping or self._stop_requests.of_any_thread):
            return
        if self.control is None:
            if not self._passes.count:
                raise Stopped
        elif self._idle_since is None:  # until the stream is, it may be what the source waits for
            self._idle_since = running_time() if self._peers.stream.done() else None
        elif running_time() - self._idle_since > _STALLED_SECONDS:
            # Or going without a batch might pass for the end of the batches.
            self._stop_requests.asked |= not self.stopping
            raise Stopped

    def close(self) -> None:
        self.control = None
        del self._passes, self._batches
