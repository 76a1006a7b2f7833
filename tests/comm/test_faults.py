"""Each fault ends within its deadline and two seconds, over every transport."""

import gc
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import numpy as np
import pytest

import cudabind as cb
from support.collectives import check
from support.crews import DIED, free_address
from support.gate import Gate
from support.internals import backend_of
from support.running import GLANCE, PATIENCE, output_of, start_python

DEADLINE = 1.0
NCCL = ("stand-in", "processes")


@contextmanager
def ends_in_time(errors=cb.Timeout, match=None):
    start = time.monotonic()
    with pytest.raises(errors, match=match) as caught:
        yield caught
    assert time.monotonic() - start < DEADLINE + 2


def warmed_up(me, **options):
    """NCCL connects in a communicator's first call, and launches later ones whether or not peers do."""
    comm, stream = me.join(**options), me.stream()
    buffer = stream.upload(np.ones(1000))
    reduce_and_wait(comm, stream, buffer)
    comm.timeout = DEADLINE
    me.meet()
    return comm, stream, buffer


def reduce_and_wait(comm, stream, buffer):
    comm.all_reduce(buffer, stream=stream)
    stream.synchronize()


def assert_usable(stream):
    """An aborted NCCL still runs each queued kernel, and a full queue takes half a minute."""
    assert stream.download(stream.upload([5]), timeout=45) == 5


@pytest.mark.parametrize("victim", [0, 2])
def test_a_peer_is_killed_in_a_collective_and_the_survivors_go_on(crew, victim):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        with Gate(me.device) as gate:
            me.meet()
            if me.rank == victim:
                gate.stall(stream)
            comm.all_reduce(buffer, stream=stream)
            me.meet()
            if me.rank == victim:
                me.die(comm)
        # A thread cannot be killed: it ends with an exception, which aborts.
        lost = (cb.NcclError, cb.Timeout), f"all_reduce #2 on rank [0-2].*Rank {victim}: gone"
        if me.crew == "shared-memory":
            lost = cb.Aborted, f"all_reduce #2 on rank [0-2] cannot finish: rank {victim} has exited"
        if me.crew == "in-process":
            me.meet()
        with ends_in_time(*(cb.Aborted, f"by rank {victim}") if me.crew == "in-process" else lost):
            stream.synchronize()
        survivors = me.own(comm.shrink(timeout=30))
        comm.close()
        check(survivors, stream, "all_reduce")
        return survivors.rank, survivors.size

    results = crew(3, work)
    assert results.pop(victim) == DIED
    assert results == [(0, 2), (1, 2)]


@pytest.mark.parametrize("call", ["all_reduce", "receive", "checked"])
def test_a_peer_never_calls_and_is_named(crew, call):
    def work(me):
        comm, stream, buffer = warmed_up(me, check=call == "checked")
        stuck = "receive #1 from rank 1" if call == "receive" else "all_reduce #2"
        cause = f"{stuck} on rank [02] did not finish in 1 s.*: has made no call since all_reduce #1"
        if me.rank != 1:
            with ends_in_time(match=cause) as caught:
                for _ in range(3):  # the first is named, not the latest
                    comm.receive(buffer, 1, stream=stream) if call == "receive" else comm.all_reduce(
                        buffer, stream=stream
                    )
                stream.synchronize()
            assert "Rank 1: has made no call" in str(caught.value)
            with suppress(cb.Timeout):  # a stream is told once
                stream.synchronize()
            comm.timeout = None  # older versions of NCCL take seconds to drain
            assert_usable(stream)
        me.meet()
        with ends_in_time(match=cause):  # the late rank too
            reduce_and_wait(comm, stream, buffer)
        again = me.join()
        check(again, me.stream(), "all_reduce")

    crew(3, work)


def test_a_peer_never_joins(crew):
    address = free_address()

    def work(me):
        if me.rank != 1:
            with ends_in_time(match=f"as rank {me.rank} did not finish in 1 s: rank 1 did not arrive"):
                cb.Comm.connect(me.device, address, me.rank, 3, timeout=DEADLINE)
        if me.rank == 0:
            unique_id = cb.Comm.unique_id(me.device)
            with ends_in_time(match="joining as rank 0"):
                cb.Comm(me.device, unique_id, 0, 2, timeout=DEADLINE)
            assert_usable(me.stream())

    crew(3, work)


@pytest.mark.parametrize("how", ["killed", "closed"])
def test_a_peer_is_gone_before_close(crew, how):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        if me.rank == 1 and how == "killed":
            me.die(comm)
        if me.rank == 0 and how == "killed":
            me.meet()
        start = time.monotonic()
        with suppress(cb.Timeout if how == "killed" else ()):  # where NCCL waits for the peer
            comm.close()
        assert time.monotonic() - start < DEADLINE + 2
        if me.crew != "in-process":
            assert (stream.download(buffer) == 2).all()

    crew(2, work)


@pytest.mark.crews(*NCCL)
def test_close_ends_although_its_collective_cannot(crew):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        if me.rank == 0:
            comm.all_reduce(buffer, stream=stream)
            with ends_in_time(match="all_reduce #2 on rank 0"):
                comm.close()
        me.part(comm)

    crew(2, work)


def test_an_abort_reaches_the_other_ranks_at_once(crew):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        comm.timeout = None
        if me.rank == 1:
            return comm.abort()
        with ends_in_time(cb.Aborted, "aborted by rank 1"):
            reduce_and_wait(comm, stream, buffer)

    crew(3, work)


@pytest.mark.crews(*NCCL)
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_two_stuck_communicators_with_graphs_end_in_time(crew, ending):
    def work(me):
        stuck, graphs = [warmed_up(me) for _ in range(2)], []
        for comm, stream, buffer in stuck:
            with stream.capture() as graph:
                comm.all_reduce(buffer, stream=stream)
            graphs.append(graph)
            stream.replay(graph)
            stream.synchronize()
        me.meet()
        if me.rank == 0:
            for (_, stream, _), graph in zip(stuck, graphs, strict=True):
                stream.replay(graph)
            for comm, _, _ in stuck:
                start = time.monotonic()
                with suppress(cb.Timeout):
                    getattr(comm, ending)()
                assert time.monotonic() - start < DEADLINE + 2
            for (comm, stream, _), graph in zip(stuck, graphs, strict=True):
                with ends_in_time((cb.Aborted, cb.Timeout), "aborted by rank 0|a replay of all_reduce #2"):
                    stream.synchronize()
                with pytest.raises((cb.Aborted, cb.Timeout)):
                    stream.replay(graph)
                comm.timeout = None
                assert_usable(stream)
        me.part(*(comm for comm, _, _ in stuck))

    crew(2, work)


def wait_in_the_driver(stream, buffer):
    if stream.device.kind == "host":
        return backend_of(stream).poll_stream(stream.handle, None)
    backend_of(stream)._call("cuCtxSynchronize")


def fill_the_queue(stream, buffer):
    for _ in range(20_000 if stream.device.kind == "cuda" else 1):
        stream.fill(buffer, 0)
    wait_in_the_driver(stream, buffer)


def unlock_memory(stream, buffer):
    backend_of(stream).free_pinned(backend_of(stream).allocate_pinned(4096))
    wait_in_the_driver(stream, buffer)


@pytest.mark.crews(*NCCL)
@pytest.mark.parametrize("block", [wait_in_the_driver, fill_the_queue, unlock_memory])
def test_the_deadline_holds_while_the_program_is_stuck_elsewhere(crew, block):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        if me.rank == 0:
            comm.all_reduce(buffer, stream=stream)
            with ends_in_time(match="all_reduce #2 on rank 0.*Rank 1: has made no call"):
                block(stream, buffer)
                stream.synchronize()
        me.part(comm)

    crew(2, work)


@pytest.mark.crews("processes")
def test_a_loop_that_runs_ahead_of_a_missing_peer_fills_the_queue_and_still_ends(crew):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        if me.rank == 0:
            with ends_in_time(match="all_reduce #2 on rank 0.*Rank 1: has made no call"):
                for _ in range(100_000):
                    comm.all_reduce(buffer, stream=stream)
            with suppress(cb.Timeout):
                stream.synchronize()
            comm.timeout = None
            assert_usable(stream)
        me.part(comm)

    crew(2, work)


def test_the_deadline_is_for_each_call_and_not_for_a_queue_that_moves(crew):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        gates = [me.own(Gate(me.device)) for _ in range(3)]
        me.meet()
        for gate in gates:
            if me.rank == 1:
                gate.stall(stream)
            comm.all_reduce(buffer, stream=stream)
        timers = [threading.Timer(DEADLINE / 2 * n, gate.open) for n, gate in enumerate(gates, 1)]
        for timer in timers:
            timer.start()
        assert (stream.download(buffer) == 16).all()
        for timer in timers:
            timer.join()

    crew(2, work)


def test_one_thread_drops_buffers_while_another_waits_in_a_collective(crew):
    def work(me):
        comm, stream, out = warmed_up(me)
        comm.timeout, side = 20, me.stream()
        with Gate(me.device) as gate:
            held = [stream.upload(np.full(1000, me.rank + 1.0))]
            litter = [me.device.empty(40 << 20, "uint8"), me.device.pinned(1 << 20, "uint8")]
            stream.synchronize()
            me.meet()
            if me.rank == 1:
                gate.stall(stream)
            comm.all_reduce(held[0], out=out, stream=stream)
            waiter = threading.Thread(target=stream.synchronize)
            waiter.start()
            held.pop().close()
            litter.clear()
            gc.collect()
            for _ in range(4):  # which would take over the dropped memory
                side.fill(me.device.empty(1000, "float64"), -1)
            side.synchronize(10)
            waiter.join(GLANCE)
            assert waiter.is_alive()
            me.meet()
        waiter.join()
        assert (stream.download(out) == 3).all()

    crew(2, work)


WAITS = ["connect", "join", "first call", "wait", "check", "split", "shrink", "close"]


def seconds_to_obey_ctrl_c(comm, stream, buffer, where):
    """The other rank makes no call."""
    device, sent = comm.device, []
    waits = {
        "connect": lambda: cb.Comm.connect(device, free_address(), 0, 2),
        "join": lambda: cb.Comm(device, cb.Comm.unique_id(device), 0, 2),
        "first call": lambda: comm.receive(buffer, 1, stream=stream) or stream.synchronize(),
        "split": comm.duplicate,
        "shrink": lambda: comm.shrink([]),
        "close": lambda: comm.all_reduce(buffer, stream=stream) or comm.close(),
    }
    comm.timeout = 20
    timer = threading.Timer(0.3, lambda: sent.append(time.monotonic()) or os.kill(os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt), comm:
            waits.get(where, lambda: reduce_and_wait(comm, stream, buffer))()
    finally:
        timer.cancel()
    return time.monotonic() - sent[0]


@pytest.mark.crews("processes")
@pytest.mark.parametrize("where", WAITS)
def test_ctrl_c_ends_a_wait_on_real_nccl(crew, where):
    def work(me):
        comm, stream, buffer = warmed_up(me, check=where == "check")
        delay = me.rank or seconds_to_obey_ctrl_c(comm, stream, buffer, where)
        me.part(comm)
        return delay

    delay, _ = crew(2, work)
    print(f"Ctrl-C in {where}: {delay * 1000:.0f} ms")
    assert delay < 0.2


@pytest.mark.parametrize("transport", ["in-process", pytest.param("nccl", marks=pytest.mark.only("host"))])
@pytest.mark.parametrize("where", WAITS)
def test_ctrl_c_ends_a_wait_for_another_thread(request, team, transport, where):
    if transport == "nccl":
        request.getfixturevalue("stand_in")
    comm, idle = cb.Comm.init_all(team(2), transport=transport, check=where == "check")
    with comm.device.stream() as stream:
        assert seconds_to_obey_ctrl_c(comm, stream, stream.upload([1]), where) < 2
    idle.abort()
    idle.close()


@pytest.mark.only("cuda")
def test_a_program_ends_although_it_closed_nothing_and_its_collective_is_stuck():
    code = """if True:
        import sys
        import cudabind as cb
        comm = cb.Comm.connect("cuda:0", sys.argv[1], int(sys.argv[2]), 2)
        comm.barrier()
        if comm.rank:
            sys.stdin.read()
        else:
            comm.barrier(stream=comm.device.stream())
        print("ending")
    """
    address = free_address()
    with (
        start_python("-c", code, address, 0, NCCL_HOSTID="stuck") as stuck,
        start_python("-c", code, address, 1, NCCL_HOSTID="idle") as idle,
    ):
        assert [output_of(stuck), output_of(idle)] == ["ending"] * 2


def test_a_program_keeps_its_status_and_output_although_nccl_is_still_being_aborted(device):
    code = """if True:
        import ctypes, sys, threading
        import cudabind as cb
        from cudabind.comm import communicator
        from cudabind.comm.nccl import handle
        from cudabind.comm.nccl import loader
        from cudabind.comm.nccl import supervisor
        if sys.argv[1].startswith("host"):
            from support.stand_in_nccl import StandIn
            communicator._takes_nccl, loader.load = lambda device: True, StandIn().load
            handle.Handle.free = lambda *_: threading.Event().wait()
            libc = ctypes.CDLL(None)
            libc.on_exit(libc.abort, None)  # a library that crashes under the thread
        supervisor._EXIT_SECONDS = 0.05  # a tenth of what NCCL takes
        comm = cb.Comm.init_all([sys.argv[1]])[0]
        sys.stdout.reconfigure(write_through=False)
        print("kept", end="")
        sys.exit(3)
    """
    with start_python("-c", code, device) as process:
        assert (process.communicate(timeout=PATIENCE)[0], process.returncode) == ("kept", 3)


@pytest.mark.crews("shared-memory")
@pytest.mark.parametrize("fate", ["its stream fails", "it dies, and its child lives on"])
def test_a_host_process_that_cannot_do_its_part_is_noticed_at_once(crew, fate):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        comm.timeout = PATIENCE / 2
        if me.rank == 0:
            with pytest.raises(cb.Aborted, match="on rank 1 cannot run|rank 1 has exited"):
                reduce_and_wait(comm, stream, buffer)
            assert "child" not in fate or comm._transport.query_statuses(0) == {1: "gone"}
        elif "stream" in fate:
            stream.submit(divmod, 1, 0)
            with pytest.raises(cb.Error):
                reduce_and_wait(comm, stream, buffer)
        else:
            if not os.fork():
                for connection in (each for each in gc.get_objects() if isinstance(each, Connection)):
                    connection.close()  # the crew's own
                while me._meetings[0] == 1:  # until rank 0 has noticed
                    time.sleep(GLANCE)
                os._exit(0)
            me.die(comm)
        me.part(comm)

    crew(2, work)


@pytest.mark.crews("shared-memory")
def test_a_host_process_that_dies_inside_a_call_is_noticed_although_another_is_late(crew):
    def work(me):
        comm, stream, buffer = warmed_up(me)
        comm.timeout = PATIENCE / 2
        if me.rank == 2:
            comm._transport._hear = lambda use: comm._transport.flush(PATIENCE) and me.die(comm)
        if me.rank:
            with pytest.raises(cb.Aborted, match="rank 2 has exited"):
                reduce_and_wait(comm, stream, buffer)
        me.part(comm)

    assert crew(3, work) == [None, None, DIED]
