"""What the NCCL transport does when the library misbehaves, shown with the stand-in."""

import threading

import pytest

import cudabind as cb
from cudabind._backends.host import HostBackend
from support.collectives import DTYPES, check
from support.running import GLANCE, PATIENCE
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


def test_a_wait_that_could_not_look_for_errors_does_not_vouch_for_a_collective(comm, stream, stand_in):
    inside, leave = threading.Event(), threading.Event()

    def call_and_stay_inside():
        with comm._transport.handle.lock:
            reduce(comm, stream)
            fail(stand_in)
            inside.set()
            leave.wait(PATIENCE)

    gatekeeper = threading.Thread(target=call_and_stay_inside)
    gatekeeper.start()
    inside.wait(PATIENCE)
    stream.synchronize()
    leave.set()
    gatekeeper.join()
    with pytest.raises(cb.NcclError):
        stream.synchronize()


def test_the_events_of_finished_calls_do_not_pile_up(device, stream, ledger):
    with cb.Comm.init_all([device], transport="in-process")[0] as comm:
        for _ in range(500):
            reduce(comm, stream)
            device._backend.poll_stream(stream.handle, PATIENCE)
    assert len(ledger.calls("create_event")) < 100


def test_the_oldest_nccl_does_all_but_reduce_8_bit_floats(device, stream, stand_in):
    stand_in.version = 21801
    with cb.Comm.init_all([device])[0] as comm:
        assert comm.nccl_version == (2, 18, 1)
        with pytest.raises(cb.Unavailable, match="8-bit floats needs NCCL 2.24 or newer, but .* is 2.18.1"):
            check(comm, stream, "all_reduce", DTYPES[-1])
        check(comm, stream, "all_to_all", DTYPES[-1])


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
