"""The control channel between the ranks of a communicator, which does not go through NCCL.

It works when NCCL is stuck or aborted, and carries status queries, failures, and the control messages
of `check=True`, `split` and `shrink`. Each rank listens beside NCCL's own sockets or, with host devices, on
a Unix socket. A link is opened at first use.
"""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from cudabind._engine import waits
from cudabind.comm.control import wire
from cudabind.comm.transport import GONE, SILENT
from cudabind.errors import Unavailable

_OUR_OWN_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL


def listen_beside(unique_id: bytes) -> socket.socket:
    """Listen on the address by which this machine reaches the rank that made the id.

    An id starts with 8 random bytes and that rank's socket address, on the interface that NCCL chose.
    """
    (family,), (port,) = struct.unpack_from("H", unique_id, 8), struct.unpack_from("!H", unique_id, 10)
    root: tuple[Any, ...]
    if family == socket.AF_INET:
        root = socket.inet_ntop(family, unique_id[12:16]), port
    elif family == socket.AF_INET6:
        root = socket.inet_ntop(family, unique_id[16:32]), port, 0, *struct.unpack_from("I", unique_id, 32)
    else:
        raise ValueError("the unique id holds no address, so it did not come from Comm.unique_id for a GPU")
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(root)  # which finds the route, and sends nothing
            host, _, *scope = probe.getsockname()
        return socket.create_server((host, 0, *scope), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise Unavailable(
            f"this machine has no route to NCCL's address {root[0]}: {error.strerror}. "
            "Set NCCL_SOCKET_IFNAME to an interface that all machines share."
        ) from error


class Peers:
    """`answer(sender, topic, body)` is called on the loop's thread, and must not wait."""

    def __init__(
        self,
        rank: int,
        listener: socket.socket,
        addresses: Sequence[wire.Address],
        secret: bytes,
        answer: Callable[[int, str, Any], Any],
    ) -> None:
        self._rank, self._addresses, self._secret = rank, addresses, secret
        self._links: dict[int, wire.Link] = {}
        self._queues = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._posted: set[Future[Any]] = set()
        self._loop = wire.Loop(f"cudabind rank {rank} control")
        self._loop.start(self._serve(listener, answer))

    async def _serve(self, listener: socket.socket, answer: Callable[[int, str, Any], Any]) -> None:
        async def reply(link: wire.Link, question: Any) -> Any:
            return answer(*question)

        try:
            await wire.serve(listener, self._secret, reply)
        finally:
            for link in self._links.values():
                link.close()

    async def _ask(self, rank: int, topic: str, body: Any) -> Any:
        async with self._queues[rank]:
            try:
                if rank not in self._links:
                    self._links[rank] = await wire.dial(self._addresses[rank], self._secret)
                return await self._links[rank].ask([self._rank, topic, body])
            except (*wire.BROKEN, wire.AuthenticationError) as error:
                # Authentication fails if another program has taken over a dead rank's port.
                if link := self._links.pop(rank, None):
                    link.close()
                if isinstance(error, OSError) and error.errno in _OUR_OWN_FAULTS:
                    return f"could not be asked ({os.strerror(error.errno)})"
                return GONE

    def post(self, rank: int, topic: str, body: Any) -> None:
        self._posted.add(future := self._loop.start(self._ask(rank, topic, body)))
        future.add_done_callback(self._posted.discard)

    def flush(self, timeout: float) -> bool:
        left = waits.countdown(timeout)
        return all(wire.finishes(future, left()) for future in self._posted.copy())

    def ask_all(self, ranks: Iterable[int], topic: str, timeout: float) -> dict[int, Any]:
        answers = {rank: self._loop.start(self._ask(rank, topic, None)) for rank in ranks}
        left = waits.countdown(timeout)
        return {
            rank: answer.result() if wire.finishes(answer, left()) and not answer.cancelled() else SILENT
            for rank, answer in answers.items()
        }

    def close(self, timeout: float) -> None:
        self.flush(timeout)
        self._loop.stop()
        self._loop.join(timeout)
