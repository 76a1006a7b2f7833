"""Ranks that lag, time out or retry must not hang their peers, or pair the wrong collectives."""

import itertools
import threading
from unittest import mock

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.stepping.passes import Passes
from cudabind.train.workers import crew as crews
from support.rules import caffe, uploaded
from support.running import PATIENCE
from support.sharing import (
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


@pytest.mark.crews("stand-in", "threads")
def test_a_worker_waits_on_the_host_for_one_that_lags(threaded):
    def work(devices):
        reached, settled = [0, 0], threading.Event()

        class Lag(train.Callback):
            def on_step_end(self, solver):
                reached[solver.rank] = solver.iteration
                if solver.iteration == 22:
                    settled.set()
                if (solver.rank, solver.iteration) == (0, 21):
                    changed = crews.this_thread.crew.replays._changed
                    changed.wait = lambda timeout, wait=changed.wait: settled.set() or wait(timeout)
                if (solver.rank, solver.iteration) == (1, 20):
                    assert settled.wait(PATIENCE)
                    # This would hang if the driver held the other thread in a replay.
                    with solver.stream.device.event(timing=True) as event:
                        solver.stream.record(event)
                    assert reached == [21, 20]

        return train.run_workers(devices, lambda it: solve(it, callbacks=[Lag()], max_iter=40))

    assert threaded(2, work) == [(40, False)] * 2


@pytest.mark.crews("stand-in", "processes")
def test_a_step_goes_on_after_its_wait_for_a_late_rank_has_timed_out(crew):
    shares = shares_of([[4] * 3] * 2)

    def work(member):
        comm, stream = member.join(), member.stream()
        model, batches = Layered(stream), uploaded(stream, shares[member.rank])
        with train.Solver(model, batches, SGD, stream=stream, comm=comm) as solver:
            if member.rank == 0:
                with mock.patch.object(solver._roll, "_timeout", 0.01), pytest.raises(cb.Timeout):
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
            solver._state._peers._timeout = 0.01
            with pytest.raises(cb.Timeout):
                getattr(solver, operation)(*[tmp_path / "none"] * (operation == "restore"))
            with pytest.raises(cb.Aborted, match="Timeout"):
                solver.step()
        member.part(comm)
        solver.close()

    crew(2, work)


@pytest.mark.crews("stand-in", "threads")
@pytest.mark.parametrize(("settings", "most"), [({"iter_size": 30}, 1), ({"graphs": False}, 0)])
def test_no_more_than_one_replayed_pass_is_put_behind_a_lagging_worker(threaded, settings, most):
    def work(devices):
        passes, settled, add = [], threading.Event(), Passes.add

        def counting(self, batch):
            add(self, batch)
            passes.append(crews.this_thread.comm.rank)

        class Lag(train.Callback):
            def on_step_end(self, solver):
                if (solver.rank, solver.iteration) == (0, 10):
                    changed = crews.this_thread.crew.replays._changed
                    changed.wait = lambda timeout, wait=changed.wait: settled.set() or wait(timeout)
                if (solver.rank, solver.iteration) == (1, 10):
                    assert settled.wait(PATIENCE)
                    assert passes.count(0) - passes.count(1) <= most

        with mock.patch.object(Passes, "add", counting):
            return train.run_workers(
                devices, lambda it: solve(it, callbacks=[Lag()], max_iter=12, **settings)
            )

    assert threaded(2, work) == [(12, False)] * 2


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
