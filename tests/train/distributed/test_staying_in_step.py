"""Ranks that lag, time out or retry must not hang their peers, or pair the wrong collectives."""

import itertools
import threading
from unittest import mock

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.worker_group import this_thread
from support.rules import caffe, samples, uploaded
from support.running import PATIENCE, in_threads
from support.sharing import (
    EXCHANGES,
    MOMENTUM,
    RATE,
    SGD,
    Layered,
    joined,
    resident,
    shares_of,
    solve,
    steps_of,
)


def until_rank_0_is_held():
    held, barrier = threading.Event(), this_thread.group.barrier
    wakeup, counts = barrier._wakeups[0], barrier.counts

    def wait(seconds, wait=wakeup.wait):
        if barrier.promises[0] > counts[1]:
            held.set()
        wait(seconds)

    with mock.patch.object(wakeup, "wait", wait):
        wakeup.set()
        assert held.wait(PATIENCE / 10)


@pytest.mark.crews("stand-in")
def test_no_worker_goes_on_until_all_have_ended_their_group(threaded):
    ended = []

    class Grouped(train.Sharing):
        def start(self, replica):
            self.replica = replica
            return self

        def step(self):
            replica = self.replica
            with replica.together(), replica.comm.group():
                replica.all_reduce(replica.parameters.grads)
                if replica.comm.rank:
                    until_rank_0_is_held()
                    assert not ended
            ended.append(replica.comm.rank)
            replica.update()

    threaded(2, lambda on: train.run_workers(on, lambda it: solve(it, exchange=Grouped(), max_iter=1)))
    assert sorted(ended) == [0, 1]


@pytest.mark.crews("stand-in", "threads")
@pytest.mark.parametrize("name", EXCHANGES)
@pytest.mark.parametrize("graphs", [True, False])
def test_no_collective_waits_on_the_device_for_a_worker_that_lags(threaded, tmp_path, name, graphs):
    """So that worker may make calls that wait for the whole device: in a pass, and between two steps."""

    def work(devices):
        streams, lags = {}, []

        def lag():
            until_rank_0_is_held()
            streams[0].synchronize(PATIENCE / 20)
            lags.append(True)

        class Lag(train.Callback):
            def on_step_end(self, solver):
                lag()

        def build(worker):
            streams[worker.rank] = worker.stream
            return Layered(worker.stream, between=lambda on: worker.rank and not on.capturing and lag())

        def callbacks(worker):
            return [Lag()] * worker.rank + [train.Snapshots(tmp_path, 9)]

        settings = {"exchange": EXCHANGES[name], "graphs": graphs, "callbacks": callbacks}
        train.fit(build, samples(8), SGD, devices, batch_size=8, max_iter=12, **settings).close()
        return len(lags)

    assert threaded(2, work) > 12


@pytest.mark.crews("stand-in", "processes")
def test_a_step_goes_on_after_its_wait_for_a_late_rank_has_timed_out(crew):
    shares = shares_of([[4] * 3] * 2)

    def work(member):
        comm, stream = member.join(), member.stream()
        model, batches = Layered(stream), uploaded(stream, shares[member.rank])
        with train.Solver(model, batches, SGD, stream=stream, comm=comm) as solver:
            if member.rank == 0:
                with mock.patch.object(solver._runner.control, "_timeout", 0.01), pytest.raises(cb.Timeout):
                    solver.step()
            member.meet()
            solver.solve()
        return model.weights(stream)

    expected = caffe(map(joined, steps_of(shares)), "SGD", RATE, mu=MOMENTUM)[0]
    for weights in crew(2, work):
        np.testing.assert_allclose(weights, expected, rtol=1e-9)


@pytest.mark.crews("stand-in")
@pytest.mark.parametrize("operation", ["snapshot", "restore", "settle"])
def test_a_timeout_within_an_operation_of_all_ranks_aborts_them(crew, tmp_path, operation):
    def work(member):
        comm, stream = member.join(), member.stream()
        model = Layered(stream)
        model.buffers = {"scratch": model.scratch}
        solver = train.Solver(model, resident(stream), SGD, stream=stream, comm=comm)
        solver.step()
        solver.synchronize()
        member.meet()
        if member.rank == 0:
            solver._peers.timeout = 0.01
            with pytest.raises(cb.Timeout):
                getattr(solver, operation)(*[tmp_path / "none"] * (operation == "restore"))
            with pytest.raises(cb.Aborted, match="Timeout"):
                solver.step()
        member.part(comm)
        solver.close()

    crew(2, work)


@pytest.mark.parametrize("rows", [12, 1])
def test_a_step_that_is_tried_again_must_have_the_rows_that_were_told(team, rows):
    shares = shares_of([[4], [12, rows]])

    def work(worker):
        passes, stream = itertools.count(), worker.stream
        model = Layered(stream, between=lambda _: worker.rank and 1 / next(passes))
        batches = uploaded(stream, shares[worker.rank])
        with train.Solver(model, batches, SGD, stream=stream, comm=worker.comm) as solver:
            if worker.rank:
                with pytest.raises(ZeroDivisionError):
                    solver.solve()
            solver.solve()
        return model.weights(stream)

    if rows == 1:
        with pytest.raises(ValueError, match="had 12 rows, and cannot go on with 1"):
            train.run_workers(team(2), work)
    else:
        expected = caffe([joined([shares[0][0], shares[1][1]])], "SGD", RATE, mu=MOMENTUM)[0]
        np.testing.assert_allclose(train.run_workers(team(2), work), [expected] * 2, rtol=1e-9)


@pytest.mark.crews("stand-in")
def test_a_missed_meeting_aborts_and_another_thread_is_refused(threaded):
    released = threading.Event()

    def work(worker):
        stream, comm = worker.stream, worker.comm
        solver = train.Solver(Layered(stream), resident(stream), SGD, stream=stream, comm=comm)
        if worker.rank:
            released.wait(PATIENCE)
        else:
            [refusal] = in_threads(solver.step, [1])
            assert "that worker's own thread" in str(refusal)
            comm.timeout = 0.05
            with pytest.raises(cb.Timeout, match="worker 1 was not ready"):
                solver.step()
            released.set()
        solver.close()
        comm.raise_if_failed()

    with pytest.raises(cb.Aborted, match="worker 1 was not ready"):
        threaded(2, lambda devices: train.run_workers(devices, work))
