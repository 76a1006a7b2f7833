"""One rank on a GPU is NCCL. The other cases here are the in-process transport."""

import numpy as np
import pytest

import cudabind as cb
from support.collectives import check_everything
from support.running import GLANCE, all_succeed, in_threads


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_match_numpy(device, ranks, size):
    members = ranks(size)
    transport = "nccl" if (device.kind, size) == ("cuda", 1) else "in-process"
    described = [(comm.rank, comm.size, comm.transport, comm.capturable) for comm, _ in members]
    assert described == [(rank, size, transport, transport == "nccl") for rank in range(size)]
    all_succeed(lambda member: check_everything(*member), members)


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


def test_ranks_that_disagree_are_told_and_can_go_on(ranks):
    def reduce(member, count):
        comm, stream = member
        buffer = stream.upload(np.ones(count))
        comm.all_reduce(buffer, stream=stream)
        return stream.download(buffer).tolist()

    members = ranks(2)
    for error in in_threads(lambda member: reduce(member, 1 + member[0].rank), members):
        assert isinstance(error, ValueError)
        assert "rank 1 called all_reduce with size 2" in str(error)
    assert all_succeed(lambda member: reduce(member, 1), members) == [[2], [2]]


def test_bad_calls_are_refused_and_leave_the_communicator_usable(device, ranks):
    [(comm, stream)] = ranks(1)
    buffer = stream.upload(np.ones(4, "float32"))
    for error, cause, arguments in [
        (ValueError, "op must be one of", (buffer, "mean")),
        (TypeError, "cannot reduce dtype int16", (buffer.view(8, "int16"),)),
        (ValueError, "size mismatch", (buffer, "sum", device.empty(5, "float32"))),
        (TypeError, "dtype mismatch", (buffer, "sum", device.empty(4, "int32"))),
        (ValueError, "overlaps", (buffer[:3], "sum", buffer[1:])),
        (ValueError, "takes device memory", (device.pinned(4, "float32"),)),
        (TypeError, "must be a Buffer", (np.ones(4),)),
    ]:
        with pytest.raises(error, match=cause):
            comm.all_reduce(*arguments, stream=stream)
    with pytest.raises(ValueError, match="root 1 is outside"):
        comm.broadcast(buffer, 1, stream=stream)
    comm.all_reduce(buffer, stream=stream)
    assert (stream.download(buffer) == 1).all()


def test_the_in_process_transport_refuses_capture(ranks):
    comm, stream = ranks(2)[0]
    with pytest.raises(cb.CaptureError, match="in-process transport"), stream.capture():
        comm.all_reduce(comm.device.empty(1, "int32"), stream=stream)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("ending", ["close", "abort"])
def test_nccl_is_captured_and_closes_its_graphs_first(device, ranks, ending):
    [(comm, stream)] = ranks(1)
    buffer, out = stream.upload([3]), device.zeros(1, "int64")
    with stream.capture() as graph:
        comm.all_reduce(buffer, out=out, stream=stream)
    stream.replay(graph)
    assert stream.download(out) == 3
    getattr(comm, ending)()
    with pytest.raises(cb.Closed if ending == "close" else cb.Aborted):
        stream.replay(graph)
