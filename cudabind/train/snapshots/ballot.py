"""The ranks' agreement on when to take a snapshot that one of them was asked for."""

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.train.peers import aborting_at_timeout
from cudabind.train.workers.crew import in_unison

_STEPS_BETWEEN_VOTES = 8


class Ballot:
    """Tells all ranks, at the same iteration, that one of them has a wish. Each must ask in every step.

    They vote every few steps, and count the votes at the next, so that nobody waits.
    """

    def __init__(self, comm: Comm | None, stream: Stream, timeout: float | None) -> None:
        self.shared = comm is not None and comm.size > 1
        self._comm, self._stream, self._timeout = comm, stream, timeout
        self._voted_at: int | None = None
        if self.shared:
            device = stream.device
            self._votes, self._count = device.empty(1, "int32"), device.pinned(1, "int32")
            self._counted = device.event()

    def carried(self, iteration: int, wish: bool) -> bool:
        if not self.shared:
            return wish
        if self._voted_at is None:  # at the start, or after a wish was carried
            self._vote(wish)
            self._voted_at = iteration - _STEPS_BETWEEN_VOTES
        if 0 <= iteration - self._voted_at < _STEPS_BETWEEN_VOTES:
            return False
        with aborting_at_timeout(self._comm):
            self._counted.synchronize(self._timeout)
        if self._count.numpy()[0]:
            self._voted_at = None
            return True
        self._vote(wish)
        self._voted_at = iteration
        return False

    def _vote(self, wish: bool) -> None:
        assert self._comm is not None
        self._stream.fill(self._votes, wish)
        with in_unison(self._comm):
            self._comm.all_reduce(self._votes, "max", stream=self._stream)
        self._stream.copy(self._count, self._votes)
        self._stream.record(self._counted)
