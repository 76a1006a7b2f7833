import pytest

import cudabind as cb
from support.collectives import Case, check
from support.running import all_succeed, in_threads


def test_each_kind_of_mismatch_is_raised_on_all_ranks_and_they_go_on(crew):
    def work(me):
        comm, stream, odd = me.join(check=True), me.stream(), me.rank == 1
        buffer = stream.upload([1.0, 2.0, 3.0])
        mismatches = {
            "Rank 1: operation broadcast. Ranks 0, 2: operation all_reduce": lambda: (
                comm.broadcast if odd else comm.all_reduce
            )(buffer, stream=stream),
            "Rank 1: count 2. Ranks 0, 2: count 3": lambda: comm.all_reduce(buffer[odd:], stream=stream),
            "Rank 1: dtype int64. Ranks 0, 2: dtype float64": lambda: comm.all_reduce(
                buffer.view(3, "int64" if odd else "float64"), stream=stream
            ),
            "Rank 1: root 1. Ranks 0, 2: root 0": lambda: comm.broadcast(buffer, int(odd), stream=stream),
            "Rank 1: op max. Ranks 0, 2: op sum": lambda: comm.all_reduce(
                buffer, "max" if odd else "sum", stream=stream
            ),
            "Rank 1: op scaled sum": lambda: comm.all_reduce(buffer, scale=2 if odd else None, stream=stream),
            "Rank 1: operation split. Ranks 0, 2: operation barrier": comm.duplicate if odd else comm.barrier,
        }
        for number, (difference, call) in enumerate(mismatches.items(), 1):
            with pytest.raises(
                ValueError, match=f"disagree on .* #{number}, so it was not run. {difference}"
            ):
                call()
        if me.rank < 2:
            with pytest.raises(ValueError, match="Rank 0: count 3. Rank 1: count 2"):
                (comm.receive if odd else comm.send)(buffer[odd:], 1 - me.rank, stream=stream)
        assert stream.download(buffer).tolist() == [1, 2, 3]
        check(comm, stream, "all_reduce")

    crew(3, work)


def test_the_calls_of_a_group_on_which_the_ranks_agree_are_run(crew):
    def work(me):
        comm, stream = me.join(check=True), me.stream()
        agreed, odd = Case(comm, stream, "all_gather"), me.device.empty(1 + me.rank, "int8")
        with pytest.raises(ValueError, match="disagree on all_reduce #1"), comm.group():  # noqa: PT012
            comm.all_reduce(odd, stream=stream)
            agreed.enqueue()
        agreed.verify()

    crew(2, work)


def test_a_transfer_against_a_collective_is_named_at_the_deadline(crew):
    def work(me):
        comm, stream, buffer = me.join(1, check=True), me.stream(), me.device.empty(1, "int8")
        me.meet()
        with pytest.raises(cb.Timeout) as caught:
            comm.send(buffer, 0, stream=stream) if me.rank else comm.all_reduce(buffer, stream=stream)
        me.meet()
        return str(caught.value)

    for message in crew(2, work):
        assert "send #1 to rank 0" in message
        assert "all_reduce #1" in message


@pytest.mark.crews("stand-in", "processes")
def test_calls_are_compared_as_they_are_captured(crew):
    def work(me):
        comm, stream = me.join(check=True), me.stream()
        case = Case(comm, stream, "all_reduce")
        with stream.capture() as graph:
            with pytest.raises(ValueError, match="count"):
                comm.all_reduce(case.buffer[me.rank :], stream=stream)
            case.enqueue()
        stream.replay(graph)
        case.verify()

    crew(2, work)


@pytest.mark.crews("stand-in", "processes")
def test_all_ranks_check_or_none(crew):
    def work(me):
        with pytest.raises(ValueError, match="Rank 0: check=False. Rank 1: check=True"):
            me.join(check=me.rank == 1)

    crew(2, work)


def test_the_in_process_transport_always_checks(ranks):
    def reduce(member, count):
        comm, stream = member
        comm.all_reduce(comm.device.empty(count, "int8"), stream=stream)

    members = ranks(2)
    for error in in_threads(lambda member: reduce(member, 1 + member[0].rank), members):
        assert "Rank 0: count 1. Rank 1: count 2" in str(error)
    all_succeed(lambda member: reduce(member, 1), members)
