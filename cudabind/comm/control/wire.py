"""Small authenticated messages over TCP or Unix sockets, for ranks to find and question each other.

The server greets with a random challenge and the client answers with its own. After that, each message
is a length, an HMAC and JSON. The HMAC covers both challenges, the direction and the message's number,
so nothing can be replayed. Nothing is encrypted, as in NCCL's own traffic. Without a secret, both ends
must be one user's.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import socket
import struct
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from cudabind._engine import waits
from cudabind.core.sharing import sockets

_T = TypeVar("_T")

Address = tuple[str, int] | str  # a host and a port, or a Unix socket's name

GREETING = b"cudabind ranks 2"
LARGEST_MESSAGE = 256 << 10
AUTHENTICATION_SECONDS = 5.0  # that a client has to prove the secret
_CHALLENGE_BYTES = 16
_HEADER = struct.Struct("!I32s")

# All the ways in which the other end can vanish.
BROKEN = (OSError, EOFError)


class AuthenticationError(ValueError):
    """The other end is not cudabind, has another secret, or is another user's."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._keys = b"", b""  # for sending and for receiving
        self._sent = self._received = 0

    async def greet(self, secret: bytes, serving: bool) -> None:
        if not (secret or sockets.is_same_user(self._writer.get_extra_info("socket"))):
            raise AuthenticationError("is another user's. Ranks of several users need a secret.")
        own = os.urandom(_CHALLENGE_BYTES)
        self._writer.write(GREETING + own)
        if await self._reader.readexactly(len(GREETING)) != GREETING:
            raise AuthenticationError("is not a cudabind rank")
        other = await self._reader.readexactly(_CHALLENGE_BYTES)
        challenges = own + other if serving else other + own
        down, up = (hmac.digest(secret, way + challenges, "sha256") for way in (b"down", b"up"))
        self._keys = (down, up) if serving else (up, down)

    @property
    def ended(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    async def send(self, message: Any) -> None:
        body = json.dumps(message).encode()
        self._sent += 1
        self._writer.write(_HEADER.pack(len(body), _signature(self._keys[0], self._sent, body)) + body)
        await self._writer.drain()

    async def receive(self) -> Any:
        length, signature = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        if length > LARGEST_MESSAGE:
            raise AuthenticationError(f"sent a message of {length} bytes")
        body = await self._reader.readexactly(length)
        self._received += 1
        if not hmac.compare_digest(signature, _signature(self._keys[1], self._received, body)):
            self._writer.write(bytes(_HEADER.size))  # which tells the other end as much, and reveals nothing
            raise AuthenticationError("has another secret, or only one end has a secret")
        return json.loads(body)

    async def ask(self, question: Any) -> Any:
        await self.send(question)
        return await self.receive()

    def close(self) -> None:
        self._writer.close()


def _signature(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, "sha256")


def address_of(socket_address: Any) -> tuple[str, int]:
    host, port = socket.getnameinfo(socket_address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return host, int(port)


async def dial(address: Address, secret: bytes) -> Link:
    if isinstance(address, str):
        reader, writer = await asyncio.open_unix_connection(f"\0{address}")
    else:
        reader, writer = await asyncio.open_connection(*address)
    link = Link(reader, writer)
    try:
        # With no server there, TCP can connect a port to itself.
        if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
            raise ConnectionRefusedError
        await link.greet(secret, serving=False)
    except BaseException:
        link.close()
        raise
    return link


class _Listener(socket.socket):
    """Hangs up on its clients when it closes. asyncio leaves one open that it has only just accepted."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._accepted = weakref.WeakSet[socket.socket]()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._accepted.add(connection)
        return connection, address

    def close(self) -> None:
        for connection in list(self._accepted):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().close()


async def serve(
    listener: socket.socket, secret: bytes, answer: Callable[[Link, Any], Awaitable[Any]]
) -> None:
    """Answer every client's questions until cancelled. Whatever a client does wrong ends only its link."""
    clients: set[asyncio.Task[Any] | None] = set()  # the loop holds tasks weakly

    async def serve_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        clients.add(asyncio.current_task())
        try:
            with suppress(Exception, asyncio.CancelledError):
                async with asyncio.timeout(AUTHENTICATION_SECONDS):
                    await link.greet(secret, serving=True)
                    question = await link.receive()
                while True:
                    await link.send(await answer(link, question))
                    question = await link.receive()
        finally:
            link.close()
            clients.discard(asyncio.current_task())

    server = await asyncio.start_server(serve_client, sock=_Listener(listener), backlog=socket.SOMAXCONN)
    try:
        await asyncio.Future()
    finally:
        server.close()


def _report_unless_broken(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio may log a broken link's error a second time, when its stream is collected."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


class Loop:
    """An event loop on a thread of its own, so that the caller's waits obey Ctrl-C."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(_report_unless_broken)
        self._stopping = asyncio.Event()
        self._tasks: set[futures.Future[Any]] = set()
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        loop = self._loop
        loop.run_until_complete(self._stopping.wait())
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(asyncio.sleep(0))  # for the sockets to close
        loop.close()

    def start(self, coroutine: Coroutine[Any, Any, _T]) -> futures.Future[_T]:
        """The future is cancelled when the loop stops."""
        with self._lock:
            if self._closed:
                coroutine.close()
                future = futures.Future[_T]()
                future.cancel()
                return future
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            self._tasks.add(future)
        future.add_done_callback(self._tasks.discard)
        return future

    def stop(self) -> None:
        """Cancel everything. Never waits."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)


def finishes(future: futures.Future[Any], timeout: float) -> bool:
    """Waits in slices, since Ctrl-C may come to another thread, and would not wake this one."""

    def poll(seconds: float) -> bool:
        with suppress(TimeoutError, futures.CancelledError):
            future.exception(seconds)
        return future.done()

    return waits.ends_in_time(poll, timeout)
