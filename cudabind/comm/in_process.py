"""Collectives among threads, made of streams, events, copies and one kernel.

The ranks' threads meet on the host, and the last to arrive enqueues the work for all. So a call waits
for the other ranks to call, but never for the device. Ranks are folded in order, so results repeat.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from cudabind.comm.reduction import FOLD, fold
from cudabind.comm.transport import UNIQUE_ID_BYTES, Collective, Transport
from cudabind.core import waits
from cudabind.core.device import Device
from cudabind.errors import Aborted


class _Meeting:
    def __init__(self) -> None:
        self.calls: dict[int, Collective | None] = {}  # None is a rank that is joining
        self.mismatch: str | None = None
        self.over = threading.Event()


class InProcessTransport(Transport):
    name = "in-process"
    capturable = False  # a graph cannot wait for other ranks' events

    def __init__(self, size: int, timeout: float, devices: Iterable[Device] = ()) -> None:
        super().__init__(size, timeout)
        self._meeting = _Meeting()
        self._turns = [threading.Lock() for _ in range(size)]  # for threads that share a rank
        self._joined: set[int] = set()
        self._left: set[int] = set()
        for device in devices if size > 1 else ():
            FOLD.load(device)

    def enqueue(self, collective: Collective) -> None:
        with self._turns[collective.rank]:
            self._meet(collective.rank, collective, str(collective))

    def _meet(self, rank: int, call: Collective | None, operation: str) -> None:
        self.check(operation, 0)
        try:
            with self._lock:
                meeting = self._meeting
                meeting.calls[rank] = call
                if last := len(meeting.calls) == self.size:
                    self._meeting = _Meeting()
            if last:
                calls = [each for _, each in sorted(meeting.calls.items()) if each is not None]
                meeting.mismatch = _mismatch(calls)
                if calls and meeting.mismatch is None:
                    self._perform(calls)
                meeting.over.set()
            else:
                waits.wait(meeting.over.wait, None, partial(self.check, operation), operation)
        except BaseException as error:
            self.abort_after(operation, error)
            raise
        if meeting.mismatch is not None:
            raise ValueError(meeting.mismatch)

    def _perform(self, calls: list[Collective]) -> None:
        leader = calls[calls[0].root or 0]
        stream, total = leader.stream, leader.dst
        others = [call for call in calls if call is not leader]
        for call in others:
            stream.wait(call.stream)
        if total._ptr != leader.src._ptr:
            stream.copy(total, leader.src)
        if leader.op is not None:
            scratch = None
            for call in others:
                part = call.src
                if part.device is not stream.device:
                    scratch = scratch or stream.device.empty(total.shape, total.dtype, stream)
                    stream.copy(scratch, part)
                    part = scratch
                fold(stream, total, part, leader.op, call.rank, self.size)
        for call in others:
            stream.copy(call.dst, total)
        finished = stream.record()
        for call in others:
            call.stream.wait(finished)
        for call in calls:
            lane = call.stream._lane
            lane.put_under_watch({self: str(call)}, lane.watch_event())

    def leave(self, rank: int) -> None:
        with self._lock:
            self._left.add(rank)

    def wait_for_teardown(self, timeout: float) -> None:
        pass  # the streams own all that is pending

    def _start_abort(self) -> None:
        self._meeting = _Meeting()  # lets go of the callers' buffers

    def _look_for_failure(self, operation: str) -> bool:
        with self._lock:
            if self._left and (waiting := self._meeting.calls):
                call = next(iter(waiting.values()))
                self.abort(
                    Aborted(f"{call} cannot finish: rank {min(self._left)} has closed its communicator")
                )
        return True

    def _explain_delay(self) -> str:
        if not (arrived := self._meeting.calls):
            return "every rank made the call, but a stream is stalled"
        missing = ", ".join(str(rank) for rank in range(self.size) if rank not in arrived)
        return f"rank {missing} did not make the call. Each rank needs a thread of its own."


def _mismatch(calls: list[Collective]) -> str | None:
    def summary(call: Collective) -> tuple[Any, ...]:
        return call.name, call.src.size, call.src.dtype, call.op, call.root

    for call in calls[1:]:
        if summary(call) != summary(calls[0]):
            return "the ranks disagree: " + "; ".join(
                "rank {} called {} with size {}, dtype {}, op {} and root {}".format(
                    each.rank, *summary(each)
                )
                for each in (calls[0], call)
            )
    return None


_gathering: dict[bytes, InProcessTransport] = {}


def _process_tag() -> bytes:
    return f"cudabind host {os.getpid()} ".encode()


def is_host_id(unique_id: bytes) -> bool:
    return unique_id.startswith(b"cudabind host ")


def unique_id() -> bytes:
    return (_process_tag() + os.urandom(UNIQUE_ID_BYTES))[:UNIQUE_ID_BYTES]


def join(key: bytes, rank: int, size: int, timeout: float) -> InProcessTransport:
    """Wait until every rank's thread has come with the same id."""
    if not key.startswith(_process_tag()):
        raise ValueError(
            "host devices can join only with an id that was made for a host device in this process"
        )
    transport = _gathering.setdefault(key, InProcessTransport(size, timeout))
    with transport._lock:
        if size != transport.size:
            raise ValueError(
                f"size mismatch: rank {rank} gave size {size}, and another gave {transport.size}"
            )
        if rank in transport._joined:
            raise ValueError(f"rank {rank} has joined already")
        transport._joined.add(rank)
    try:
        transport._meet(rank, None, f"joining as rank {rank}")
    finally:
        _gathering.pop(key, None)
    return transport
