"""Hands the unique id from rank 0 to the others over a socket, with no launcher.

Each rank keeps asking over one link, and counts as arrived while that link lasts. Rank 0 stops serving
before NCCL starts to join, so the address is free again by the time any rank has a communicator.

Without a secret it is a Unix socket, since only that tells which user is at the other end.
"""

from __future__ import annotations

import asyncio
import ipaddress
import json
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from typing import Any

from cudabind._engine import waits
from cudabind.comm.bootstrap.applicants import ANYONE, TELLING_SECONDS, Applicant, refusing
from cudabind.comm.control import wire
from cudabind.comm.ranks import name_ranks
from cudabind.core.sharing import sockets
from cudabind.errors import Aborted, Timeout, Unavailable

SECRET_VARIABLE = "CUDABIND_SECRET"
_RETRY_SECONDS = 0.05
_STOP_SECONDS = 0.1


def share_id(
    address: str,
    rank: int,
    size: int,
    secret: str | bytes | None,
    new_id: Callable[[], bytes],
    timeout: float,
    applicant: Applicant = ANYONE,
    several_machines: bool = False,
) -> bytes:
    """Return rank 0's id once all ranks have arrived."""
    host, port = _parse(address)
    secret = os.environ.get(SECRET_VARIABLE, "") if secret is None else secret
    key = secret.encode() if isinstance(secret, str) else bytes(memoryview(secret))
    if several_machines and not key:
        raise _needs_secret("the job has several machines")
    role = (_Server if rank == 0 else _Client)(host, port, rank, size, key, applicant)
    return _run(role, lambda _: new_id(), timeout, f"joining at {address} as rank {rank}", timeout)


def gather(name: str, rank: int, size: int, own: Any, seconds: float, timeout: float) -> list[Any]:
    """What each rank has to say, among one user's processes that know a name. `timeout` is for the error."""
    role = (_Server if rank == 0 else _Client)(name, None, rank, size, b"", ANYONE, own)
    answer = _run(role, lambda said: json.dumps(said).encode(), seconds, f"joining as rank {rank}", timeout)
    return list(json.loads(answer))


def _run(
    role: _Server | _Client, conclude: Callable[[list[Any]], bytes], seconds: float, what: str, timeout: float
) -> bytes:
    loop = wire.Loop("cudabind rendezvous")
    try:
        if not wire.finishes(outcome := loop.start(role.run(conclude)), seconds):
            raise role.failure or Timeout(f"{what} did not finish in {timeout:g} s: {role.delay}")
        return outcome.result()
    finally:
        loop.stop()
        loop.join(_STOP_SECONDS)


def _parse(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f'the address must be a string like "host:port", not {type(address).__name__}')
    host, _, port = address.strip().rpartition(":")
    if "://" in host or not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f'the address must be "host:port" with a port from 1 to 65535, not {address!r}')
    return host.removeprefix("[").removesuffix("]"), int(port)


def _needs_secret(cause: str) -> ValueError:
    return ValueError(f"{cause}, so all ranks need the same secret: pass secret=, or set {SECRET_VARIABLE}")


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


class _Role:
    def __init__(
        self,
        host: str,
        port: int | None,
        rank: int,
        size: int,
        secret: bytes,
        applicant: Applicant,
        own: Any = None,
    ) -> None:
        """Without a port, `host` is a Unix socket's name."""
        self.host, self.port, self.rank, self.size, self.secret = host, port, rank, size, secret
        self.applicant, self.own = applicant, own
        self.delay = f"the name {host} was not resolved"  # what is being waited for
        self.failure: Exception | None = None  # which is being told to the others

    async def resolve(self) -> list[wire.Address]:
        """Where rank 0 may be. On loopback that is a Unix socket too, so that a missing secret is named."""
        if self.port is None:
            return [self.host]
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                self.host, self.port, type=socket.SOCK_STREAM
            )
        except (socket.gaierror, UnicodeError) as error:
            raise Unavailable(f"the name {self.host} cannot be resolved: {error}") from None
        found.sort(key=lambda each: each[0] != socket.AF_INET)  # every machine has IPv4
        hosts = [wire.address_of(each[4])[0] for each in found]
        if not self.secret and not all(map(_is_loopback, hosts)):
            raise _needs_secret(f"{self.host} is not a loopback address")
        over_tcp: list[wire.Address] = [(host, self.port) for host in hosts if self.secret]
        return over_tcp + [f"cudabind {hosts[0]} {self.port}"] * _is_loopback(hosts[0])


class _Server(_Role):
    async def run(self, conclude: Callable[[list[Any]], bytes]) -> bytes:
        self._links: dict[int, wire.Link] = {}
        self._said = {0: self.own}
        self._refused = ""
        self._outcome: dict[str, str] = {}  # the id, or why there will be none
        self._decided = asyncio.Event()
        self._object(self.applicant.objection(0, self.applicant))
        first, *others = await self.resolve()
        with ExitStack() as stack:
            addresses = [first, *(each for each in others if isinstance(each, str))]
            listeners = [stack.enter_context(self._listen(each)) for each in addresses]
            serving = [asyncio.create_task(wire.serve(each, self.secret, self._answer)) for each in listeners]
            try:
                await self._decide(conclude, f" at {self.host}" * (self.port is not None))
                await self._tell_all()
            finally:
                for task in serving:
                    task.cancel()
                await asyncio.wait(serving)
        if self.failure is not None:
            raise self.failure
        return bytes.fromhex(self._outcome["id"])

    async def _decide(self, conclude: Callable[[list[Any]], bytes], where: str) -> None:
        while not self._outcome and (missing := self._missing()):
            self.delay = f"{name_ranks(missing)} did not arrive{where}{self._refused}"
            await asyncio.sleep(_RETRY_SECONDS / 5)
        if not self._outcome:  # not before, since NCCL cannot take an unused id back
            try:
                self._outcome = {"id": conclude([self._said[rank] for rank in range(self.size)]).hex()}
            except Exception as error:
                self._object(refusing(error).objection(0, self.applicant))
                self.failure = error
            self._decided.set()

    async def _tell_all(self) -> None:
        """A rank disconnects once it has the outcome."""
        left = waits.countdown(TELLING_SECONDS) if self.failure else waits.forever
        while left() and (
            untold := [
                rank for rank in range(1, self.size) if not ((link := self._links.get(rank)) and link.ended)
            ]
        ):
            self.delay = f"{name_ranks(untold)} arrived, but stopped answering"
            await asyncio.sleep(_RETRY_SECONDS / 5)

    def _object(self, objection: str) -> None:
        if objection and not self._outcome:
            self._outcome, self.failure = {"aborted": objection}, Aborted(objection)
            self._decided.set()

    def _listen(self, address: wire.Address) -> socket.socket:
        try:
            if isinstance(address, str):
                return sockets.listen(address)
            host, port = address
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            # Debian gives a machine's own name the address 127.0.1.1, where no other machine reaches it.
            if _is_loopback(host) and host != self.host and "localhost" not in self.host.lower():
                host = ""
            place = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
            return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if self.port is None:
                raise ValueError("rank 0 has joined already") from None
            raise Unavailable(
                f"rank 0 cannot listen at {self.host} on port {self.port}: {os.strerror(error.errno or 0)}. "
                "The address must be this machine's, and not be taken by a second rank 0 or another program."
            ) from None

    def _missing(self) -> list[int]:
        """Those that never came, if any, since the others may have given up on them."""
        never_came = [rank for rank in range(1, self.size) if rank not in self._links]
        return never_came or sorted(rank for rank, link in self._links.items() if link.ended)

    async def _answer(self, link: wire.Link, question: Any) -> dict[str, str]:
        rank, size, applicant, said = question
        earlier = self._links.get(rank)
        if size != self.size:
            return self._refuse(f"size mismatch: rank {rank} gave size {size}, and rank 0 gave {self.size}")
        if type(rank) is not int or not 0 < rank < size:
            return self._refuse(f"rank {rank} is outside a communicator of size {size}")
        if earlier is link:
            with suppress(TimeoutError):  # the more ranks there are, the less often each may ask
                await asyncio.wait_for(self._decided.wait(), min(max(size / 1000, _RETRY_SECONDS), 1))
        elif earlier is not None and self.failure is not None:
            raise ConnectionError  # it has heard, and is trying anew: it finds rank 0's next try
        elif earlier is not None and (self._outcome or not earlier.ended):
            return self._refuse(f"rank {rank} has joined already")
        else:
            self._links[rank], self._said[rank] = link, said
            self._object(Applicant(*applicant).objection(rank, self.applicant))
        if self._outcome and self._links[rank] is link:
            return self._outcome
        return {"missing": name_ranks(missing)} if (missing := self._missing()) else {}

    def _refuse(self, cause: str) -> dict[str, str]:
        self._refused = f". A rank was refused: {cause}"
        return {"refused": cause}


class _Client(_Role):
    async def run(self, conclude: object) -> bytes:
        addresses, question = cycle(await self.resolve()), [self.rank, self.size, self.applicant, self.own]
        self.delay = "rank 0 did not arrive"
        while True:
            try:
                with closing(await wire.dial(next(addresses), self.secret)) as link:
                    while "id" not in (answer := await link.ask(question)):
                        if "refused" in answer:
                            raise ValueError(answer["refused"])
                        if "aborted" in answer:
                            raise Aborted(answer["aborted"])
                        if "missing" in answer:
                            self.delay = f"{answer['missing']} did not arrive"
                    return bytes.fromhex(answer["id"])
            except wire.AuthenticationError as error:
                at = "" if self.port is None else f" at {self.host}:{self.port}"
                raise ValueError(f"the server{at} {error}") from None
            except wire.BROKEN:
                await asyncio.sleep(_RETRY_SECONDS / 5 if self.port is None else _RETRY_SECONDS)
