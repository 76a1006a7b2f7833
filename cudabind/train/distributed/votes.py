"""Small all-reduces by which ranks agree on a lost batch, and on a snapshot that one was asked for."""

from collections.abc import Callable

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.train.distributed.peers import aborting_at_timeout
from cudabind.train.worker_group import guarding


class Vote:
    """A number from every rank, of which all learn the highest.

    Casting only enqueues, so a rank that reads the result a step later seldom waits for it.
    """

    def __init__(self, comm: Comm, stream: Stream, timeout: float | None) -> None:
        self._comm, self._stream, self._timeout, device = comm, stream, timeout, stream.device
        self._votes, self._highest = device.empty(1, "int32"), device.pinned(1, "int32")
        self._counted = device.event()

    def cast(self, value: int) -> None:
        self._stream.fill(self._votes, value)
        with guarding(self._comm):
            self._comm.all_reduce(self._votes, "max", stream=self._stream)
        self._stream.copy(self._highest, self._votes)
        self._stream.record(self._counted)

    def highest(self) -> int:
        """Of the latest vote. Waits for it."""
        self._counted.synchronize(self._timeout)
        return int(self._highest.numpy()[0])


_HAS_NEXT_TOO, _HAS_THIS, _MISSING = range(3)


class BatchVotes:
    """Keeps ranks from taking a step whose batch another rank has lost with its loader's processes.

    A step cannot be taken back once it is enqueued. So ahead of each pass, the ranks vote on its batch.
    A loaded batch outlives its loader. If all ranks had this pass's batch at the last vote already, none
    waits for this vote, and the device always has a pass queued. A rank whose data has ended misses nothing.
    """

    def __init__(self, vote: Vote, next_is_safe: Callable[[], bool]) -> None:
        self._vote, self._next_is_safe = vote, next_is_safe
        self._passes = 0  # of this step, that are agreed on
        self._has_voted = self._unanswered = False
        self.called_off = False

    def agree_on(self, passes: int, missing: bool) -> bool:
        """Whether the step may go on to so many passes. A wait that was cut short is taken up again."""
        while self._passes < passes and not self.called_off:
            if not self._unanswered:
                assured = self._has_voted and self._vote.highest() == _HAS_NEXT_TOO
                own = _HAS_NEXT_TOO if self._next_is_safe() else _HAS_THIS
                self._vote.cast(_MISSING if missing else own)
                self._has_voted, self._unanswered = True, not assured
            if self._unanswered:
                self.called_off, self._unanswered = self._vote.highest() == _MISSING, False
            self._passes += 1
        return not self.called_off

    def reset(self) -> None:
        self._passes, self.called_off = 0, False


_STEPS_BETWEEN_VOTES = 8


class SnapshotVotes:
    """Tells all ranks, at the same iteration, that one of them was asked for a snapshot.

    Each must ask in every step. They vote every few steps, and read the result at the next vote, so that
    nobody waits.
    """

    def __init__(self, comm: Comm | None, stream: Stream, timeout: float | None) -> None:
        self.shared = comm is not None and comm.size > 1
        self._comm = comm
        self._vote = Vote(comm, stream, timeout) if comm is not None and self.shared else None
        self._voted_at: int | None = None

    def agreed(self, iteration: int, requested: bool) -> bool:
        if (vote := self._vote) is None:
            return requested
        if self._voted_at is None:  # at the start, or after a snapshot
            vote.cast(requested)
            self._voted_at = iteration - _STEPS_BETWEEN_VOTES
        if 0 <= iteration - self._voted_at < _STEPS_BETWEEN_VOTES:
            return False
        with aborting_at_timeout(self._comm):
            agreed = vote.highest()
        if agreed:
            self._voted_at = None
            return True
        vote.cast(requested)
        self._voted_at = iteration
        return False
