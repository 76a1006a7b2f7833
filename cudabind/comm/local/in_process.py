"""Communicators among the threads of one process.

The ranks' threads wait at a host barrier, and the last to arrive enqueues the work for all. So a call
waits for the other ranks to call, but never for the device.
"""

from __future__ import annotations

import hashlib
import os
import socket
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from cudabind._backends.cuda import driver
from cudabind._engine import Buffer, waits
from cudabind.comm.calls import Call, difference
from cudabind.comm.local.moves import perform
from cudabind.comm.ranks import name_ranks
from cudabind.comm.reduction import FOLD
from cudabind.comm.transport import GONE, UNIQUE_ID_BYTES, Settings, Transport
from cudabind.core.device import Device
from cudabind.errors import Aborted, Error, Timeout


class _HostBarrier:
    """Collects all ranks' calls of a collective, or a send and its receive."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.calls: list[Call] = []
        self.signatures: dict[int, dict[str, str]] = {}
        self.over = threading.Event()


class _SharedState:
    """What the ranks of one communicator share."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.lock = threading.RLock()
        self.members = weakref.WeakValueDictionary[int, InProcessTransport]()
        self.joined: set[int] = set()
        self.left: set[int] = set()
        self.complete = threading.Event()
        self.barriers: dict[str, _HostBarrier] = {}

    def present(self) -> dict[int, InProcessTransport]:
        with self.lock:
            return dict(self.members)


class InProcessTransport(Transport):
    name = "in-process"

    def __init__(self, device: Device, rank: int, shared: _SharedState, settings: Settings) -> None:
        if shared.size > 1:
            FOLD.load(device)  # now, since loading waits for the device
        super().__init__(device, rank, shared.size, settings)
        self.shared = shared
        with shared.lock:
            if rank in shared.joined:
                raise ValueError(f"rank {rank} has joined already")
            shared.joined.add(rank)
            shared.members[rank] = self
            if len(shared.joined) == shared.size:
                shared.complete.set()

    @staticmethod
    def launch(calls: Sequence[Call]) -> list[str | None]:
        barriers = [_arrive(call) for call in calls]
        for call, barrier in zip(calls, barriers, strict=True):
            waits.wait(barrier.over.wait, None, partial(_check_barrier, call, barrier), call.label)
        return [difference(call, barrier.signatures) for call, barrier in zip(calls, barriers, strict=True)]

    def prepare_float8(self, call: Call, src: Buffer) -> None:
        pass

    def post(self, rank: int, topic: str, body: Any) -> None:
        if (member := self.shared.present().get(rank)) is not None:
            member.deliver(self.rank, topic, body)

    def flush(self, timeout: float) -> bool:
        return True  # control messages arrive at once

    def query_statuses(self, timeout: float) -> dict[int, str]:
        members = self.shared.present()
        for member in members.values():
            for work in member.work():
                work.poll(0)
        others = (rank for rank in range(self.size) if rank != self.rank)
        return {rank: members[rank].status() if rank in members else GONE for rank in others}

    def new_id(self) -> bytes:
        return unique_id()

    def join_new(self, unique_id: bytes, rank: int, size: int, timeout: float, seconds: float) -> Transport:
        return join(self.device, unique_id, rank, size, self.settings._replace(timeout=timeout), seconds)

    def leave(self) -> None:
        with self.issue_lock, self.shared.lock:
            self.leaving = True
            self.shared.left.add(self.rank)

    def wait_for_teardown(self, timeout: float) -> None:
        pass  # the streams own all that is pending

    def _stop(self, failure: Error, spread: bool) -> None:
        self.shared.barriers.clear()  # lets go of the callers' buffers
        for member in self.shared.present().values() if spread else ():
            member.abort(failure, spread=False)

    def _look_for_failure(self, operation: str) -> bool:
        if self.device.kind == "cuda" and (fault := driver.fault()):  # its rank may never call again
            self.abort(fault)
        return True  # whoever else fails tells all the others


def _shared_of(call: Call) -> _SharedState:
    assert isinstance(call.transport, InProcessTransport)
    return call.transport.shared


def _arrive(call: Call) -> _HostBarrier:
    shared, topic = _shared_of(call), call.topic
    with shared.lock:
        barrier = shared.barriers.setdefault(topic, _HostBarrier(call.route or range(shared.size)))
        barrier.calls.append(call)
        barrier.signatures[call.transport.rank] = call.signature()
        if len(barrier.calls) < len(barrier.ranks):
            return barrier
        shared.barriers.pop(topic, None)
    if difference(call, barrier.signatures) is None:
        perform(sorted(barrier.calls, key=lambda each: each.transport.rank))
    barrier.calls.clear()
    barrier.over.set()
    return barrier


def _check_barrier(call: Call, barrier: _HostBarrier, waited: float) -> None:
    if barrier.over.is_set():
        return
    transport, shared = call.transport, _shared_of(call)
    with shared.lock:
        closed = shared.left.intersection(barrier.ranks).difference(barrier.signatures)
    if closed:
        cause = f"{name_ranks(closed)} closed the communicator"
        transport.abort(Aborted(f"{call.label} on rank {transport.rank} cannot finish: {cause}"))
    transport.check(call.label, waited, call.timeout)


def join_all(devices: Sequence[Device], settings: Settings) -> list[Transport]:
    shared = _SharedState(len(devices))
    return [InProcessTransport(device, rank, shared, settings) for rank, device in enumerate(devices)]


_joining: dict[bytes, _SharedState] = {}


_HOST_ID = b"cudabind host "


def machine() -> str:
    """Host devices join by Unix sockets, which reach only this far."""
    return f"{socket.gethostname()} in network namespace {os.stat('/proc/self/ns/net').st_ino}"


def _machine_tag() -> bytes:
    return _HOST_ID + hashlib.sha256(os.fsencode(machine())).digest()


def is_host_id(unique_id: bytes) -> bool:
    return unique_id.startswith(_HOST_ID)


def unique_id() -> bytes:
    return (_machine_tag() + os.urandom(UNIQUE_ID_BYTES))[:UNIQUE_ID_BYTES]


def require_host_id(key: bytes) -> None:
    if not is_host_id(key):
        raise ValueError("a host device can join only with an id that Comm.unique_id made for a host device")
    if not key.startswith(_machine_tag()):
        raise ValueError("this id was made on another machine: ranks on several machines need GPUs")


def join(device: Device, key: bytes, rank: int, size: int, settings: Settings, seconds: float) -> Transport:
    """Wait until every rank's thread has come with the same id."""
    shared = _joining.setdefault(key, _SharedState(size))
    if size != shared.size:
        raise ValueError(f"size mismatch: rank {rank} gave size {size}, and another gave {shared.size}")
    transport = InProcessTransport(device, rank, shared, settings)

    def check(waited: float) -> None:
        with shared.lock:
            missing = set(range(size)) - shared.joined
        if missing and waited > seconds:
            cause = f"{name_ranks(missing)} did not arrive"
            transport.abort(
                Timeout(f"joining as rank {rank} did not finish in {settings.timeout:g} s: {cause}")
            )
        if missing:
            transport.admit()

    try:
        waits.wait(shared.complete.wait, None, check, "joining")
    except BaseException as error:
        transport.abort_after("joining", error)
        transport.release()
        raise
    finally:
        _joining.pop(key, None)
    return transport
