"""What the NCCL transport does when the library misbehaves, shown with the stand-in."""

import asyncio
import errno
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import cudabind as cb
from cudabind._backends.host.backend import HostBackend
from cudabind._engine import device_state
from cudabind.comm.control import wire
from cudabind.comm.nccl import supervisor
from support.collectives import DTYPES, Case, check, check_everything, check_in_one_group
from support.internals import state_of
from support.running import GLANCE, PATIENCE, all_succeed
from support.stand_in_nccl import REMOTE_ERROR

pytestmark = pytest.mark.only("host")


@pytest.fixture
def comm(device, stand_in):
    with cb.Comm.init_all([device], 20)[0] as comm:
        yield comm


def reduce(comm, stream):
    comm.all_reduce(comm.device.empty(1, "int32"), stream=stream)


def fail(library, code=REMOTE_ERROR):
    for each in library.comms.values():
        each.error = code


def test_a_communicator_is_finalized_and_then_destroyed(comm, stream, stand_in):
    reduce(comm, stream)
    comm.close()
    assert [name for name, _ in stand_in.calls] == ["init", "all_reduce", "finalize", "destroy"]


def test_a_join_that_never_completes_aborts_every_rank(team, stand_in):
    stand_in.hold.add("init")
    with pytest.raises(cb.Timeout, match="joining as rank 0"):
        cb.Comm.init_all(team(2), GLANCE)


def test_a_close_that_never_completes_becomes_an_abort(comm, stand_in):
    stand_in.hold.add("finalize")
    comm.timeout = GLANCE
    with pytest.raises(cb.Timeout, match="close on rank 0"):
        comm.close()
    comm._transport.wait_for_teardown(PATIENCE)
    assert stand_in.calls[-1] == ("abort", 0)


def test_a_call_that_was_cut_short_keeps_its_memory_until_nccl_is_aborted(device, comm, stream, stand_in):
    stand_in.hold.add("launch")
    comm.timeout, may_abort, abort = GLANCE, threading.Event(), stand_in.ncclCommAbort
    stand_in._lib.ncclCommAbort = lambda pointer: may_abort.wait(PATIENCE) and abort(pointer)
    with pytest.raises(cb.Timeout, match="all_reduce #1 on rank 0"):
        reduce(comm, stream)
    with pytest.raises(cb.Timeout):
        stream.synchronize()
    stream.synchronize()
    assert device.memory().device_bytes == 4
    may_abort.set()


def test_an_async_error_ends_a_wait_and_drops_graphs(comm, stream, stand_in, gate):
    with stream.capture() as graph:
        reduce(comm, stream)
    gate.stall(stream)
    stream.replay(graph)
    fail(stand_in)
    with pytest.raises(
        cb.NcclError, match=r"replay of all_reduce #1 on rank 0.*ncclRemoteError \(6\).*hung up"
    ):
        stream.synchronize()
    comm.abort()
    for use in (lambda: stream.replay(graph), lambda: reduce(comm, stream), comm.raise_if_failed):
        with pytest.raises(cb.NcclError):
            use()


def test_a_graph_is_refused_from_the_moment_that_its_communicator_fails(comm, stream, monkeypatch):
    backend, destroyed = device_state(stream.device).backend, []
    destroy = backend.destroy_graph
    monkeypatch.setattr(backend, "destroy_graph", lambda it: destroyed.append(destroy(it)))
    with stream.capture() as graph:
        reduce(comm, stream)
    monkeypatch.setattr(type(comm._transport), "drop_graphs", lambda self: None)  # a slow poller
    comm.abort(timeout=0)
    with pytest.raises(cb.Aborted) as caught:
        stream.replay(graph)
    graph.close()
    assert destroyed, f"{caught} keeps it"


def test_a_wait_that_could_not_look_for_errors_does_not_vouch_for_a_collective(comm, stream, stand_in):
    inside, leave = threading.Event(), threading.Event()

    def call_and_stay_inside():
        with comm._transport.handle.lock:
            reduce(comm, stream)
            fail(stand_in)
            inside.set()
            leave.wait(PATIENCE)

    lock_holder = threading.Thread(target=call_and_stay_inside)
    lock_holder.start()
    inside.wait(PATIENCE)
    stream.synchronize()
    leave.set()
    lock_holder.join()
    with pytest.raises(cb.NcclError):
        stream.synchronize()


def test_the_events_of_finished_calls_do_not_pile_up(device, stream, ledger):
    with cb.Comm.init_all([device], transport="in-process")[0] as comm:
        for _ in range(500):
            reduce(comm, stream)
            state_of(device).poll_stream(stream.handle, PATIENCE)
    assert len(ledger.calls("create_event")) < 100


def test_the_oldest_nccl_does_all_but_reduce_8_bit_floats(device, stream, stand_in):
    stand_in.version = 21801
    with cb.Comm.init_all([device])[0] as comm:
        assert comm.nccl_version == (2, 18, 1)
        with pytest.raises(cb.Unavailable, match="8-bit floats needs NCCL 2.24 or newer, but .* is 2.18.1"):
            check(comm, stream, "all_reduce", DTYPES[-1])
        check(comm, stream, "all_to_all", DTYPES[-1])


@pytest.mark.crews("stand-in")
def test_the_oldest_nccl_is_polled_after_every_call_and_never_sends_to_itself(crew, stand_in):
    stand_in.version = 21801
    crew(2, lambda me: check_everything(me.join(), me.stream()))


@pytest.mark.crews("stand-in")
def test_the_oldest_nccl_gets_a_groups_collectives_and_transfers_apart(crew, stand_in):
    stand_in.version = 21801

    def work(me):
        comm, stream = me.join(), me.stream()
        cases = [Case(comm, stream, name) for name in ("ring", "all_reduce", "all_to_all", "broadcast")]
        check_in_one_group(cases)

    crew(3, work)


def test_8_bit_floats_need_a_recent_gpu(comm, stream, monkeypatch):
    monkeypatch.setattr(HostBackend, "capability", (8, 9))
    with pytest.raises(cb.Unavailable, match="compute capability 9.0"):
        check(comm, stream, "all_reduce", DTYPES[-1])


def test_a_setting_that_would_take_the_deadlines_away_is_refused(device, stand_in, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.raises(cb.Unavailable, match="NCCL_COMM_BLOCKING=1"):
        cb.Comm.init_all([device])


def test_an_id_of_other_bytes_is_refused(device, stand_in):
    with pytest.raises(ValueError, match="did not come from Comm.unique_id"):
        cb.Comm(device, bytes(128), 0, 2)


@pytest.mark.usefixtures("unobserved")
def test_an_old_nccl_is_aborted_under_a_caller_that_is_stuck_in_a_launch(team, stand_in):
    stand_in.version, aborted, abort = 22005, threading.Event(), stand_in.ncclCommAbort
    stand_in._lib.ncclCommAbort = lambda pointer: abort(pointer) or aborted.set() or 0
    comm, idle = cb.Comm.init_all(team(2), 20)
    comm.timeout, stream = 0.3, comm.device.stream()
    reduce(comm, stream)
    comm._transport.handle.make = lambda _: not aborted.wait(PATIENCE)
    idle._transport.abort = lambda *args, **options: None  # so that only the stuck rank can set `aborted`
    reduce(comm, stream)
    assert aborted.is_set()
    with pytest.raises(cb.Timeout, match="all_reduce #1 on rank 0"):
        stream.synchronize()
    del idle._transport.abort
    idle.abort()
    comm.close()
    idle.close()


@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_caller_that_an_abort_sets_free_leaves_the_communicator_alone(device, stream, stand_in, scale):
    stand_in.version, freed, abort = 22005, threading.Event(), stand_in.ncclCommAbort
    stand_in._lib.ncclCommAbort = lambda pointer: abort(pointer) or freed.set() or 0
    comm, buffer = cb.Comm.init_all([device], 20)[0], stream.upload([1.0])
    stand_in._call = lambda *args: comm.abort(timeout=0) or not freed.wait(PATIENCE)
    with pytest.raises(cb.Aborted, match="aborted by rank 0"):
        comm.all_reduce(buffer, scale=scale, stream=stream)
    with pytest.raises(cb.Aborted):
        stream.synchronize()
    comm.close()
    del stand_in._call  # which holds the communicator


def test_a_thread_whose_call_failed_outlives_an_old_nccls_abort(device, stream, stand_in):
    stand_in.version, abort = 22005, stand_in.ncclCommAbort
    stand_in._lib.ncclCommAbort = lambda pointer: threading.Event().wait(GLANCE) or abort(pointer)
    comm = cb.Comm.init_all([device], 20)[0]
    stand_in._call = lambda *args: REMOTE_ERROR
    with pytest.raises(cb.NcclError):
        reduce(comm, stream)
    assert ("abort", 0) in stand_in.calls
    with pytest.raises(cb.NcclError):
        stream.synchronize()
    comm.close()


def reduce_in_one_group(comms, stream):
    with cb.Comm.group():
        for comm in comms:
            reduce(comm, stream)


@pytest.fixture
def two_old_communicators(device, stand_in):
    stand_in.version = 22304
    with cb.Comm.init_all([device], 20)[0] as first, cb.Comm.init_all([device], 20)[0] as second:
        yield first, second
    vars(stand_in).pop("_call", None)  # a test's own, which holds them


@pytest.mark.parametrize("victim", [0, 1])
def test_an_abort_in_the_midst_of_a_group_is_its_error_on_every_communicator(
    device, stand_in, two_old_communicators, victim
):
    comms = two_old_communicators
    stand_in._call = lambda *args: comms[victim].abort(timeout=PATIENCE) or 0
    with device.stream() as stream, pytest.raises(cb.Aborted, match="aborted by rank 0"):
        reduce_in_one_group(comms, stream)
    with pytest.raises(cb.Aborted, match="aborted by rank 0"):
        comms[1 - victim].raise_if_failed()


@pytest.mark.parametrize("hasty", [0, 1])
def test_a_groups_launch_ends_at_the_first_of_its_deadlines(device, stand_in, two_old_communicators, hasty):
    stand_in.hold.add("launch")
    two_old_communicators[hasty].timeout = GLANCE
    with device.stream() as stream, pytest.raises(cb.Timeout, match=f"did not finish in {GLANCE} s"):
        reduce_in_one_group(two_old_communicators, stream)


def test_a_thread_whose_group_failed_outlives_all_its_aborts(device, stand_in, two_old_communicators):
    abort = stand_in.ncclCommAbort
    stand_in._lib.ncclCommAbort = lambda pointer: threading.Event().wait(GLANCE) or abort(pointer)
    stand_in._call = lambda *args: REMOTE_ERROR
    with device.stream() as stream:
        with pytest.raises(cb.NcclError):
            reduce_in_one_group(two_old_communicators, stream)
        assert stand_in.calls.count(("abort", 0)) == 2


@pytest.fixture
def pair(team, stand_in):
    comms = cb.Comm.init_all(team(2), 20)
    yield comms
    for each in comms:
        each.abort()
        each.close()


def test_an_abort_that_ctrl_c_cuts_short_still_reaches_nccl(pair, stand_in, monkeypatch):
    monkeypatch.setattr(pair[0]._transport, "post", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        pair[0].abort()
    pair[0].abort(timeout=PATIENCE)
    assert ("abort", 0) in stand_in.calls


def test_an_abort_ends_a_close_that_is_stuck(pair, monkeypatch):
    comm, transport = pair[0], pair[0]._transport
    reduce(comm, comm.device.stream())
    drain = transport.drain
    monkeypatch.setattr(transport, "drain", lambda: all_succeed(cb.Comm.abort, [comm]) and drain())
    with pytest.raises(cb.Aborted, match="aborted by rank 0"):
        comm.close()


def test_a_close_that_times_out_aborts_the_ranks_that_were_closed_before(pair, stand_in):
    stand_in.hold.add("finalize")
    pair[0].close()
    pair[1].timeout = GLANCE
    with pytest.raises(cb.Timeout, match="close on rank 1"):
        pair[1].close()
    pair[0]._transport.wait_for_teardown(PATIENCE)
    assert ("abort", 0) in stand_in.calls


def test_an_abort_ends_a_split_whose_control_message_is_not_taken(pair, monkeypatch):
    async def abort_and_stay_silent(*address):
        pair[1].abort(timeout=0)
        await asyncio.Event().wait()

    monkeypatch.setattr(wire, "dial", abort_and_stay_silent)
    with pytest.raises(cb.Aborted, match="aborted by rank 1"):
        pair[1].split(None, timeout=PATIENCE)


@pytest.mark.parametrize("ctrl_c", [False, True])
def test_an_exit_tells_the_other_ranks_of_its_unfinished_call(pair, monkeypatch, ctrl_c):
    reduce(pair[0], pair[0].device.stream())
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", GLANCE)
    with monkeypatch.context() as patch:
        if ctrl_c:
            nap = Mock(side_effect=KeyboardInterrupt)
            patch.setattr(supervisor, "time", SimpleNamespace(monotonic=time.monotonic, sleep=nap))
        patch.setattr(supervisor, "supervisors", lambda: {pair[0]._transport.supervisor})
        supervisor._abort_all()
    with pytest.raises(cb.Aborted, match="rank 0 has exited before all_reduce #1 finished"):
        pair[1].barrier(stream=(stream := pair[1].device.stream())) or stream.synchronize()


@pytest.mark.parametrize("status", [0, None, 1])
def test_an_exit_from_a_with_block_aborts_only_with_a_failing_status(comm, stand_in, status):
    with pytest.raises(SystemExit), comm:
        raise SystemExit(status)
    comm._transport.wait_for_teardown(PATIENCE)
    assert stand_in.calls[-1] == ("abort" if status else "destroy", 0)


def test_a_rank_that_is_out_of_descriptors_does_not_take_its_peers_for_dead(pair, monkeypatch):
    monkeypatch.setattr(wire, "dial", Mock(side_effect=OSError(errno.EMFILE, "")))
    with pytest.raises(cb.Timeout, match=r"without any rank.*could not be asked \(Too many open files"):
        pair[0].shrink(timeout=0.5)
