"""Results, over every transport."""

import numpy as np
import pytest

import cudabind as cb
from support.collectives import (
    DTYPES,
    MOVES,
    REDUCTIONS,
    Case,
    check,
    check_everything,
    check_in_one_group,
    enqueue,
    expected,
    reducible_dtypes,
)
from support.gate import Gate
from support.least_squares import combined_reference, train_share
from support.running import GLANCE, all_succeed

NCCL = ("stand-in", "processes")


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_operation_matches_numpy(crew, size):
    def work(me):
        comm = me.join()
        check_everything(comm, me.stream())
        nccl = me.crew in NCCL
        assert nccl or comm.transport == (me.crew if size > 1 else "in-process")
        assert (comm.transport == "nccl", comm.capturable, comm.nccl_version is not None) == (nccl,) * 3
        return comm.rank, comm.size

    assert crew(size, work) == [(rank, size) for rank in range(size)]


@pytest.mark.crews("threads")
def test_two_threads_match_numpy_through_nccl(crew):
    def work(me):
        comm = me.join()
        check_everything(comm, me.stream(), me.meet)
        return comm.transport

    assert crew(2, work) == ["nccl"] * 2


@pytest.mark.only("cuda")
def test_a_buffer_may_have_more_than_2_to_the_31_elements(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        period, rows = 61, 2**31 // 61 + 1000
        pattern = np.arange(period, dtype="uint8")
        buffer = stream.upload(np.tile(pattern * (me.rank + 1), rows))
        assert buffer.size > 2**31
        comm.all_reduce(buffer, stream=stream)
        assert (stream.download(buffer).reshape(rows, period) == 3 * pattern).all()
        if me.rank:
            stream.fill(buffer, 0)
        (comm.receive if me.rank else comm.send)(buffer, 1 - me.rank, stream=stream)
        assert (stream.download(buffer).reshape(rows, period) == 3 * pattern).all()

    crew(2, work)


@pytest.mark.parametrize("size", [1, 2])
def test_a_sum_scales_each_ranks_values_by_its_own_number_or_array(crew, size):
    def work(me):
        comm, stream, scales = me.join(), me.stream(), np.array([[2], [1]])[:size]
        for number, dtype in enumerate(reducible_dtypes(comm)):
            for name in REDUCTIONS:
                case = Case(comm, stream, name, dtype, in_place=number % 2, root=size - 1)
                scale = scales[me.rank]
                case.enqueue(scale=stream.upload(scale.astype(dtype)) if number % 3 else scale.item())
                case.verify(case.rows * scales)

    crew(size, work)


@pytest.mark.parametrize("dtype", DTYPES[-2:])
def test_the_in_process_sum_of_every_pair_of_8_bit_floats_rounds_and_saturates(ranks, dtype):
    pairs = np.indices((256, 256), "uint8").reshape(2, -1).view(dtype)
    with np.errstate(invalid="ignore"):
        every = np.arange(256, dtype="uint8").view(dtype).astype("float64")
        largest = every[np.isfinite(every)].max()
        want = np.clip(pairs.astype("float64").sum(0), -largest, largest).astype(dtype).astype("float64")

    def work(member):
        comm, stream = member
        comm.all_reduce(buffer := stream.upload(pairs[comm.rank]), stream=stream)
        np.testing.assert_array_equal(stream.download(buffer).astype("float64"), want)

    all_succeed(work, ranks(2))


def test_pinned_registered_and_read_only_arrays_are_operands(crew):
    def work(me):
        comm, stream, device = me.join(), me.stream(), me.device
        rows = np.arange(16, dtype="float32").reshape(2, 8)
        source = device.pinned(8, "float32").numpy()  # a NumPy array, which `wrap` takes
        source[:] = rows[me.rank]
        source.flags.writeable = False
        for name in REDUCTIONS + MOVES:
            want = expected(name, rows, me.rank, 0, "sum")
            out = device.pinned(1 if want is None else want.size, "float32")
            enqueue(comm, stream, name, source, out.numpy())
            stream.synchronize()
            assert want is None or (out.numpy() == want).all(), name
        comm.broadcast(source if me.rank == 0 else (copy := device.register(np.zeros(8, "f"))), stream=stream)
        stream.synchronize()
        assert me.rank == 0 or (copy.numpy() == rows[0]).all()

    crew(2, work)


def test_ranks_that_only_receive_or_only_send_need_no_other_buffer(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        whole, share = stream.upload([5, 6]) if me.rank else None, me.device.empty(1, "int64")
        comm.scatter(whole, 1, out=share, stream=stream)
        comm.all_reduce(share, "max", stream=stream)
        comm.gather(share, 1, out=whole, stream=stream)
        comm.broadcast(whole, 1, out=(copy := me.device.empty(2, "int64")), stream=stream)
        return stream.download(copy).tolist()

    assert crew(2, work) == [[6, 6]] * 2


def test_transfers_arrive_in_order_and_leave_other_ranks_alone(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        values = stream.upload(np.arange(4) * (me.rank == 2))
        for index in range(4) if me.rank != 1 else ():
            if me.rank == 2:
                comm.send(values[index], 0, stream=stream)
            else:
                comm.receive(values[3 - index], 2, stream=stream)
        check(comm, stream, "all_reduce")  # which is the first collective on every rank
        return stream.download(values).tolist()

    assert crew(3, work) == [[3, 2, 1, 0], [0, 0, 0, 0], [0, 1, 2, 3]]


def test_a_barrier_holds_back_every_stream_and_without_one_the_host(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        comm.barrier()
        with Gate(me.device) as gate:
            me.meet()
            if me.rank == 1:
                gate.stall(stream)
            comm.barrier(stream=stream)
            with pytest.raises(cb.Timeout, match="still busy"):
                stream.synchronize(GLANCE)
            me.meet()
        stream.synchronize()
        comm.timeout = 0.3
        if me.rank == 0:
            with pytest.raises(cb.Timeout, match="barrier #3 on rank 0"):
                comm.barrier()
        me.part(comm)

    crew(2, work)


def test_a_group_mixes_operations_streams_and_communicators(crew):
    def work(me):
        first, streams = me.join(), [me.stream(), me.stream()]
        comms = [first, me.own(first.duplicate())]
        names = enumerate(REDUCTIONS + MOVES)
        cases = [
            Case(comms[index % 3 == 0], streams[index % 2], name, in_place=True) for index, name in names
        ]
        check_in_one_group(cases)

    crew(3, work)


def test_a_group_may_be_met_by_single_calls(crew):
    def work(me):
        comm, stream = me.join(check=True), me.stream()
        mine, theirs = stream.upload([me.rank + 1]), me.device.empty(1, "int64")
        for _ in range(me.crew == "processes"):  # NCCL connects a group's transfers all at once
            enqueue(comm, stream, "ring", mine, theirs)
        if me.rank == 0:
            enqueue(comm, stream, "ring", mine, theirs)
        else:
            comm.receive(theirs, 0, stream=stream)
            comm.send(mine, 0, stream=stream)
        return stream.download(theirs).item()

    assert crew(2, work) == [2, 1]


def test_a_group_that_raises_enqueues_nothing_and_one_that_ends_keeps_its_operands(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        out = me.device.empty(1, "int64")
        with comm.group():
            comm.all_reduce(value := stream.upload([me.rank + 1]), out=out, stream=stream)
            value.close()
            with pytest.raises(KeyError), comm.group():  # noqa: PT012
                for _ in range(me.rank):
                    comm.broadcast(out, stream=stream)
                raise KeyError
        return stream.download(out).item()

    assert crew(2, work) == [3, 3]


@pytest.mark.crews(*NCCL)
def test_every_operation_is_captured_and_replayed_on_new_data(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        for name in REDUCTIONS + MOVES:
            check(comm, stream, name, root=1)
        cases = [
            Case(comm, stream, name, in_place=name == "all_to_all", root=1) for name in REDUCTIONS + MOVES
        ]
        with stream.capture() as graph:
            for case in cases:
                case.enqueue(**{"scale": 1} if case.name == "reduce" else {})
            comm.barrier(stream=stream)
        for _ in range(2):
            for case in cases:
                case.rows = case.rows + 1
                case.mine = case.rows[me.rank].astype(case.dtype)
                stream.copy(case.buffer, case.mine)
            stream.replay(graph)
            for case in cases:
                case.verify()
        comm.close()  # with the graph alive
        with pytest.raises(cb.Closed):
            stream.replay(graph)

    crew(2, work)


@pytest.mark.crews(*NCCL)
def test_ranks_train_as_one_through_nccl(crew):
    # Each epoch ends with one row for rank 0, and none for rank 1.
    for weights in crew(2, lambda me: train_share(me.join(), me.stream(), 33, 4, 6)):
        np.testing.assert_allclose(weights, combined_reference(33, 8, 6), atol=1e-5)


def test_threads_that_share_a_rank_issue_one_call_at_a_time(crew):
    def work(me):
        comm = me.join(check=True)

        def reduce_many(handle):
            with handle, me.device.stream() as stream:
                totals = stream.upload(np.ones((20, 5)))
                for row in range(20):
                    handle.all_reduce(totals[row], stream=stream)
                return np.unique(stream.download(totals)).tolist()

        return all_succeed(reduce_many, [comm.copy() for _ in range(3)])

    assert crew(2, work) == [[[2]] * 3] * 2


@pytest.mark.parametrize("transport", ["in-process", pytest.param("nccl", marks=pytest.mark.only("host"))])
def test_one_thread_drives_all_ranks_in_groups_and_closes_them_in_turn(request, team, transport):
    if transport == "nccl":
        request.getfixturevalue("stand_in")
    comms = cb.Comm.init_all(team(3), 20, transport=transport, check=True)
    for name in REDUCTIONS + MOVES:
        check_in_one_group([Case(comm, comm.device.stream(), name) for comm in comms])
    for comm in comms:
        comm.close()
