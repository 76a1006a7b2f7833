"""What the transports between processes share: control messages, statuses and failures go by `Peers`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cudabind.comm.transport import Transport
from cudabind.errors import Aborted, CudaError, Error, NcclError, Timeout

if TYPE_CHECKING:
    from cudabind.comm.control.peers import Peers

FLUSH_SECONDS = 0.25  # for the other ranks to receive this one's last control messages
GRACE_SECONDS = 1.0  # that a program's exit allows its unfinished calls
_FAILURES: dict[str, type[Error]] = {each.__name__: each for each in (Aborted, NcclError, Timeout)}


class LinkedTransport(Transport):
    peers: Peers | None = None  # a lone rank and a plain one have none

    def post(self, rank: int, topic: str, body: Any) -> None:
        if rank == self.rank:
            self.deliver(rank, topic, body)
        elif self.peers is not None:
            self.peers.post(rank, topic, body)

    def post_to_others(self, topic: str, body: Any) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self.post(rank, topic, body)

    def flush(self, timeout: float) -> bool:
        return self.peers is None or self.peers.flush(timeout)

    def query_statuses(self, timeout: float) -> dict[int, str]:
        if self.peers is None:
            return {}
        statuses = {rank: self.known_status(rank) for rank in range(self.size) if rank != self.rank}
        unknown = [rank for rank, status in statuses.items() if not status]
        return statuses | self.peers.ask_all(unknown, "status", timeout)

    def known_status(self, rank: int) -> str:
        """Of a rank that need not be asked. Otherwise empty."""
        return ""

    def answer(self, sender: int, topic: str, body: Any) -> str | None:
        if topic == "status":
            return self.status()
        if topic == "failure":
            self.abort(_FAILURES[body[0]](*body[1]), spread=False)
        else:
            self.deliver(sender, topic, body)
        return None

    def spread(self, failure: Error) -> None:
        if isinstance(failure, CudaError):  # the other processes are sound, and may go on
            failure = Aborted(f"the communicator was aborted by a fault on rank {self.rank}: {failure}")
        if type(failure).__name__ in _FAILURES:
            self.post_to_others("failure", [type(failure).__name__, failure.args])
