"""Holds the NCCL transport to NCCL's calling rules, with a stand-in for the library.

This reaches what one GPU cannot, several ranks in one process, but says nothing of NCCL's results.
"""

import threading

import pytest

import cudabind as cb
from cudabind._native.libraries import Library, declarations
from cudabind.comm import nccl
from cudabind.comm.transport import Collective
from support.running import GLANCE, PATIENCE

IN_PROGRESS, REMOTE_ERROR = 7, 6


class StrictNccl:
    """Every call stays in progress for three polls. A broken rule goes into `faults`."""

    def __init__(self):
        self.ffi = declarations("nccl")
        self.calls, self.faults = [], []
        self.polls_left = {}
        self.state = None  # overrides every communicator's
        self.grouped = False
        self.aborts = None  # a barrier, which real aborts amount to

    def _begin(self, name, comm, needs_group=False):
        rank = int(self.ffi.cast("int", comm)) - 1
        if self.polls_left.get(rank) != 0 or needs_group != self.grouped:
            self.faults.append(name)
        self.calls.append((name, rank))
        self.polls_left[rank] = 3
        return rank

    def ncclGroupStart(self):
        self.grouped = True
        return 0

    def ncclGroupEnd(self):
        self.grouped = False
        return IN_PROGRESS

    def ncclCommInitRankConfig(self, out, size, unique_id, rank, config):
        if config.blocking or bytes(self.ffi.buffer(unique_id.internal)) != bytes(range(128)):
            self.faults.append("config or id")
        out[0], self.polls_left[rank] = self.ffi.cast("ncclComm_t", rank + 1), 0
        self._begin("init", out[0], needs_group=True)
        return 0

    def ncclCommGetAsyncError(self, comm, out):
        rank = int(self.ffi.cast("int", comm)) - 1
        self.polls_left[rank] = max(self.polls_left[rank] - 1, 0)
        out[0] = self.state or (IN_PROGRESS if self.polls_left[rank] else 0)
        return 0

    def ncclAllReduce(self, src, dst, count, dtype, op, comm, stream):
        self._begin("all_reduce", comm)
        return IN_PROGRESS

    def ncclCommFinalize(self, comm):
        self._begin("finalize", comm, needs_group=True)
        return 0

    def ncclCommDestroy(self, comm):
        del self.polls_left[self._begin("destroy", comm)]
        return 0

    def ncclCommAbort(self, comm):
        if self.aborts is not None:
            self.aborts.wait(PATIENCE)
        rank = int(self.ffi.cast("int", comm)) - 1
        self.calls.append(("abort", rank))
        del self.polls_left[rank]
        return 0

    def ncclGetLastError(self, comm):
        return self.ffi.new("char[]", b"the peer hung up")


@pytest.fixture
def library(monkeypatch):
    strict = StrictNccl()
    monkeypatch.setattr(nccl, "load", lambda _: Library(strict.ffi, strict))
    yield strict
    assert not strict.faults


def join(device, timeout=20):
    return nccl.NcclTransport({0: device, 1: device}, bytes(range(128)), 2, timeout)


def reduce(transport, stream, rank=0):
    buffer = stream.device.empty(1, "int32")
    transport.enqueue(Collective("all_reduce", rank, stream, buffer, buffer, op="sum"))


def test_calls_are_grouped_and_complete_before_the_next(device, stream, library):
    transport = join(device)
    for rank in (0, 0, 1):
        reduce(transport, stream, rank)
    transport.leave(1)
    assert library.calls[-1] == ("all_reduce", 1)
    transport.leave(0)
    names = [name for name, _ in library.calls]
    assert names == ["init"] * 2 + ["all_reduce"] * 3 + ["finalize"] * 2 + ["destroy"] * 2


def test_a_join_that_never_completes_aborts_all_ranks_at_once(device, library):
    library.state, library.aborts = IN_PROGRESS, threading.Barrier(3)
    with pytest.raises(cb.Timeout, match="joining as rank 0"):
        join(device, GLANCE)
    library.aborts.wait(PATIENCE)


def test_an_async_error_ends_a_wait_and_drops_graphs(device, stream, library, gate):
    transport = join(device)
    with stream.capture() as graph:
        reduce(transport, stream)
    gate.stall(stream)
    stream.replay(graph)
    library.state = REMOTE_ERROR
    with pytest.raises(cb.NcclError, match=r"all_reduce on rank 0.*ncclRemoteError \(6\).*peer hung up"):
        stream.synchronize()
    transport.wait_for_teardown(PATIENCE)
    assert sorted(library.calls[-2:]) == [("abort", 0), ("abort", 1)]
    for use in (lambda: stream.replay(graph), lambda: reduce(transport, stream)):
        with pytest.raises(cb.NcclError):
            use()


def test_closing_waits_for_collectives_and_aborts_if_they_are_stuck(device, stream, library, gate):
    transport = join(device, 0.5)
    gate.stall(stream)
    reduce(transport, stream)
    with pytest.raises(cb.Timeout, match="all_reduce on rank 0"):
        transport.leave(0)
    transport.wait_for_teardown(PATIENCE)
    assert [name for name, _ in library.calls[-3:]] == ["all_reduce", "abort", "abort"]


def test_a_wait_that_could_not_look_for_errors_does_not_vouch_for_a_collective(device, stream, library):
    transport = join(device)
    reduce(transport, stream)
    library.state = REMOTE_ERROR
    with transport._ranks[0].lock, transport._ranks[1].lock:  # as calls on other threads would
        stream.synchronize()
    with pytest.raises(cb.NcclError):
        stream.synchronize()
    transport.wait_for_teardown(PATIENCE)
