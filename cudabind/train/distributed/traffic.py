"""The collectives of a step, and the bytes that they send."""

from contextlib import AbstractContextManager, nullcontext

from cudabind.comm import Comm
from cudabind.core import Buffer, Stream
from cudabind.train.worker_group import guard_for


class Traffic:
    """Counts what one rank sends round a ring: all of a buffer but its own part, each way that it goes."""

    def __init__(self, comm: Comm) -> None:
        self.comm, self.guard = comm, guard_for(comm)
        self.bytes_sent = 0

    @property
    def shared(self) -> bool:
        return self.comm.size > 1

    def around(self, stream: Stream) -> AbstractContextManager[None]:
        return nullcontext() if self.guard is None or stream.capturing else self.guard

    def require_own_thread(self) -> None:
        if self.guard is not None and guard_for(self.comm) is None:
            raise ValueError("under NCCL, a worker's solver must be used on that worker's own thread")

    def count(self, whole: Buffer, rounds: int = 1) -> None:
        self.bytes_sent += rounds * whole.nbytes * (self.comm.size - 1) // self.comm.size

    def all_reduce(self, buffer: Buffer, out: Buffer, scale: Buffer | None, stream: Stream) -> None:
        with self.around(stream):
            self.comm.all_reduce(buffer, out=out, scale=scale, stream=stream)
        self.count(buffer, 2)
