import gc
import threading
import weakref

import numpy as np
import pytest

import cudabind as cb
from cudabind._engine import waits
from support.collectives import check
from support.gate import Gate
from support.internals import state_of
from support.running import GLANCE, PATIENCE, all_succeed, in_threads


def reduce(comm, stream):
    comm.all_reduce(comm.device.empty(1, "int32"), stream=stream)


def reduce_all(members):
    all_succeed(lambda member: reduce(*member), members)


def test_ranks_join_from_a_unique_id(device, team):
    size = 3 if device.kind == "host" else 1  # NCCL refuses two ranks on one GPU
    unique_id = cb.Comm.unique_id(device)

    def work(rank):
        with cb.Comm(team(size)[rank], unique_id, rank, size, timeout=20) as comm:
            check(comm, comm.device.stream(), "all_reduce")
            return comm.rank

    assert all_succeed(work, range(size)) == list(range(size))


def test_joining_ends_when_a_rank_never_comes():
    with pytest.raises(cb.Timeout, match="ranks 1, 2 did not"):
        cb.Comm("host:0", cb.Comm.unique_id("host"), 0, 3, timeout=GLANCE)


def test_bad_ways_to_join_are_refused(device):
    with pytest.raises(ValueError, match="128 bytes, not 3"):
        cb.Comm(device, b"abc", 0, 1)
    with pytest.raises(ValueError, match="rank 2 is outside"):
        cb.Comm(device, bytes(128), 2, 2)
    with pytest.raises(ValueError, match="needs devices"):
        cb.Comm.init_all([])
    with pytest.raises(ValueError, match="GPU of its own"):
        cb.Comm.init_all([device, device], transport="nccl")


@pytest.mark.parametrize("size", [1, 2])
def test_the_last_copy_to_close_leaves(ranks, size):
    def work(member):
        original, stream = member
        with original.copy() as copy:
            original.close()
            original.abort()  # does nothing on a closed handle
            with pytest.raises(cb.Closed, match="Comm"):
                reduce(original, stream)
            check(copy, stream, "all_reduce")
        with pytest.raises(cb.Closed):
            copy.copy()

    all_succeed(work, ranks(size))


def test_a_collective_waits_for_every_stream_and_keeps_its_buffers(ranks, gate):
    members = ranks(3)
    outs = [comm.device.empty(100, "float32") for comm, _ in members]
    gate.stall(members[2][1])

    def reduce(member):
        comm, stream = member
        part = comm.device.empty(100, "float32")
        stream.fill(part, comm.rank + 1)
        comm.all_reduce(part, out=outs[comm.rank], stream=stream)

    all_succeed(reduce, members)
    assert sum(each.memory().device_bytes for each in {comm.device for comm, _ in members}) >= 6 * 400
    with pytest.raises(cb.Timeout):
        members[1][1].synchronize(GLANCE)
    gate.open()
    for (_, stream), out in zip(members, outs, strict=True):
        assert (stream.download(out) == 6).all()


def test_a_buffer_may_be_closed_while_its_call_waits_for_the_other_ranks(ranks):
    (comm, stream), (peer, peers_stream) = ranks(2)
    buffer, total = stream.upload(np.ones(3)), peers_stream.upload(np.ones(3))

    def close_and_join_in():
        while not comm._transport.calling:
            comm.raise_if_failed()
        buffer.close()
        peer.all_reduce(total, stream=peers_stream)

    all_succeed(lambda call: call(), [lambda: comm.all_reduce(buffer, stream=stream), close_and_join_in])
    assert (peers_stream.download(total) == 2).all()


def test_a_missing_rank_is_named_and_fails_the_communicator(ranks):
    members = ranks(2, timeout=GLANCE)
    with pytest.raises(cb.Timeout, match="all_reduce #1 on rank 0.*Rank 1: has made no call"):
        reduce(*members[0])
    with pytest.raises(cb.Timeout):
        reduce(*members[1])


@pytest.mark.parametrize(("ending", "cause"), [("abort", "aborted by rank 1"), ("close", "rank 1 closed")])
def test_a_peer_that_ends_frees_a_waiting_rank(ranks, ending, cause):
    waiting, (peer, _) = ranks(2, timeout=None)
    error, _ = in_threads(lambda call: call(), [lambda: reduce(*waiting), getattr(peer, ending)])
    assert isinstance(error, cb.Aborted)
    assert cause in str(error)


@pytest.mark.parametrize("behind", ["stream", "event", "other stream", "device"])
def test_an_abort_reaches_every_wait_behind_a_collective(device, ranks, other, gate, behind):
    members = ranks(2, timeout=None)
    comm, stream = members[0]
    gate.stall(members[1][1])
    reduce_all(members)
    if behind == "other stream":
        other.wait(stream)
    waited_for = {"stream": stream, "event": stream.record(), "other stream": other, "device": device}[behind]
    with pytest.raises(cb.Timeout):
        waited_for.synchronize(0)
    aborting = threading.Thread(target=comm.abort)
    aborting.start()
    with pytest.raises(cb.Aborted, match="rank 0"):
        waited_for.synchronize()
    aborting.join()


def test_the_deadline_holds_for_a_wait_without_one_and_the_stream_recovers(ranks, gate):
    members = ranks(2, timeout=0.5)
    streams = [stream for _, stream in members]
    gate.stall(streams[1])
    reduce_all(members)
    for _ in range(2):
        with pytest.raises(cb.Timeout, match="all_reduce #1 on rank 0 did not finish in 0.5 s"):
            streams[0].synchronize()
    gate.open()
    assert streams[0].download(streams[0].upload([1])) == 1


def test_a_stream_that_drained_after_an_abort_tells_its_owner_once(device, ranks, other, gate):
    members = ranks(2)
    comm, stream = members[0]
    gate.stall(stream)
    reduce_all(members)
    behind = stream.record()
    comm.abort()
    gate.open()
    while not state_of(device).poll_stream(stream.handle, 1):
        pass
    other.wait(behind)
    for wait in (device.synchronize, device.synchronize, behind.done, stream.synchronize, other.synchronize):
        with pytest.raises(cb.Aborted):
            wait()
    stream.wait(behind)
    stream.synchronize()


def test_a_finished_collective_puts_no_deadline_on_later_work(ranks, gate):
    members = ranks(2, timeout=0.5)
    comms, streams = zip(*members, strict=True)
    reduce_all(members)
    gate.stall(streams[0])
    with pytest.raises(cb.Timeout, match="still busy"):
        streams[0].synchronize(0.7)
    comms[1].raise_if_failed()


def test_an_abort_spares_what_stands_behind_collectives_that_succeeded(ranks, other):
    members = ranks(2)
    comm, stream = members[0]
    reduce_all(members)
    other.wait(stream)
    reduce_all(members)
    stream.synchronize()
    comm.abort()
    assert other.download(other.upload([1])) == 1


def test_an_older_event_does_not_hide_a_pending_collective(ranks, gate):
    members = ranks(2)
    comm, stream = members[0]
    reduce_all(members)
    older = stream.record()
    gate.stall(stream)
    reduce_all(members)
    stream.wait(older)
    older.synchronize()
    comm.abort()
    with pytest.raises(cb.Aborted):
        stream.synchronize(5)


def test_a_stream_is_told_of_a_failure_though_another_was_told_first(ranks, other, gate):
    members = ranks(2)
    comm, stream = members[0]
    gate.stall(stream)
    reduce_all(members)
    other.wait(stream)
    reduce_all(members)
    comm.abort()
    with pytest.raises(cb.Aborted):
        stream.synchronize()
    other.wait(stream)
    gate.open()
    with pytest.raises(cb.Aborted):
        other.synchronize()


def test_a_wait_notices_a_collective_that_came_after_it_began(device, ranks, gate, monkeypatch):
    members = ranks(2, timeout=0.5)
    stream, waiting, wait = members[0][1], threading.Event(), waits.wait
    gate.stall(stream)
    monkeypatch.setattr(waits, "wait", lambda *args: waiting.set() or wait(*args))

    def join_in():
        waiting.wait(PATIENCE)
        reduce_all(members)

    error, _ = in_threads(lambda call: call(), [lambda: stream.synchronize(5), join_in])
    assert "did not" in str(error)


def test_a_stream_lets_go_of_a_failure_that_it_has_reported(device, stream):
    [comm] = cb.Comm.init_all([device], transport="in-process")
    transport = weakref.ref(comm._transport)
    reduce(comm, stream)
    comm.abort()
    with pytest.raises(cb.Aborted):
        stream.synchronize()
    stream.synchronize()
    del comm
    gc.collect()
    assert transport() is None


@pytest.mark.only("host")
@pytest.mark.parametrize("allocations", range(8))
def test_a_finalizer_may_poll_collectives_in_the_middle_of_a_poll(device, stream, gate, allocations):
    """The collector runs after so many allocations of the outer poll."""

    class Garbage:
        def __del__(self):
            last.done()

    with cb.Comm.init_all([device], transport="in-process")[0] as comm, Gate(device) as later:
        value, events = stream.upload([1.0]), []
        for each in (gate, later):
            each.stall(stream)
            comm.all_reduce(value, stream=stream)
            stream.submit((passed := threading.Event()).set)
            events.append(passed)
        last, usual = stream.record(), gc.get_threshold()
        gate.open()
        assert events[0].wait(PATIENCE)
        gc.collect()
        cycle, _kept = [Garbage()], slice(1)  # which uses up Python's spare slice
        cycle.append(cycle)
        del cycle
        gc.set_threshold(gc.get_count()[0] + allocations)
        try:
            assert not last.done()
        finally:
            gc.set_threshold(*usual)
        gc.collect()
        later.open()
        last.synchronize(PATIENCE)
