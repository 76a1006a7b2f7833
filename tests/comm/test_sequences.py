"""Collectives in prepared sequences."""

from functools import partial

import numpy as np
import pytest

import cudabind as cb
from support.running import PATIENCE


def test_they_are_made_again_alone_and_in_groups(crew):
    def work(member):
        comm, stream = member.join(), member.stream()
        own = stream.upload(np.full(2, comm.rank + 1, "float32"))
        first, gathered = comm.device.empty(2, "float32"), comm.device.empty((2, 2), "float32")

        def calls():
            comm.all_reduce(own, scale=2, stream=stream)
            with comm.group():
                comm.all_gather(own, out=gathered, stream=stream)
                comm.all_reduce(own, "max", out=first, stream=stream)

        sequence = cb.PreparedSequence(calls)
        if comm.rank:  # the ranks need not both use one
            sequence.enqueue(sequence)
        else:
            calls()
            calls()
        return {*stream.download(gathered).ravel(), *stream.download(first)}

    assert crew(2, work) == [{2 * 3 * 4 * 4}] * 2


@pytest.mark.crews("stand-in", "processes")
@pytest.mark.parametrize("replayed", [False, True])
def test_the_deadline_reaches_a_wait_on_another_stream(crew, replayed):
    def work(member):
        comm, stream, other = member.join(), member.stream(), member.stream()
        buffer, event = comm.device.zeros(2, "float32"), comm.device.event()
        comm.all_reduce(buffer, stream=stream)
        stream.synchronize()
        with stream.capture() as graph:
            comm.all_reduce(buffer, stream=stream)

        def calls():
            stream.replay(graph) if replayed else comm.all_reduce(buffer, stream=stream)
            other.wait(stream)
            other.record(event)

        sequence = cb.PreparedSequence(calls)
        event.synchronize()
        member.meet()
        if comm.rank == 0:
            comm.timeout = 0.3
            sequence.enqueue(poll=[event])
            with pytest.raises(cb.Timeout, match=r"all_reduce #\d on rank 0 did not finish"):
                event.synchronize()
            with pytest.raises(cb.Timeout):
                sequence.enqueue()
        member.meet()

    crew(2, work)


def test_a_group_around_a_sequence_is_refused(device, stream):
    buffer = device.zeros(1, "float32")
    with cb.Comm.init_all([device], transport="in-process")[0] as comm:
        prepare = partial(cb.PreparedSequence, lambda: comm.all_reduce(buffer, stream=stream))
        for call in (prepare, prepare().enqueue):
            with comm.group(), pytest.raises(cb.CaptureError, match="put the group in it"):
                call()


@pytest.mark.crews("stand-in", "processes")
@pytest.mark.parametrize("followed", [False, True])
def test_polling_an_event_behind_a_mark_leaves_the_graphs_later_collective_its_deadline(crew, followed):
    def work(member):
        comm, stream, other = member.join(), member.stream(), member.stream()
        buffer = comm.device.zeros(2, "float32")
        comm.all_reduce(buffer, stream=stream)
        stream.synchronize()
        with stream.capture() as graph:
            mark = stream.mark()
            comm.all_reduce(buffer, stream=stream)
        member.meet()
        if comm.rank == 0:
            comm.timeout = 0.3
            stream.replay(graph)
            other.wait(mark)
            event = other.record()
            event.synchronize()
            if followed:
                stream.replay(graph)
            cb.PreparedSequence().enqueue(poll=[event])
            assert event.done()
            with pytest.raises(cb.Timeout, match="on rank 0 did not finish"):
                stream.synchronize(PATIENCE)
        member.meet()

    crew(2, work)


@pytest.mark.crews("stand-in", "processes")
def test_a_polled_event_that_an_abort_has_let_pass_reports_the_abort(crew):
    """Also if its collective is not the stream's latest, and so is not asked after."""

    def work(member):
        comm, stream = member.join(), member.stream()
        buffer = comm.device.zeros(2, "float32")
        comm.all_reduce(buffer, stream=stream)
        stream.synchronize()
        member.meet()
        if comm.rank == 0:
            comm.all_reduce(buffer, stream=stream)
            event = stream.record()
            comm.all_reduce(buffer, stream=stream)
            comm.abort()
            with pytest.raises(cb.Aborted):
                stream.synchronize(PATIENCE)
            cb.PreparedSequence().enqueue(poll=[event])
            with pytest.raises(cb.Aborted):
                event.done()
        member.part(comm)

    crew(2, work)
