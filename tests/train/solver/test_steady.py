"""Steps that are one call into the engine give what eager ones do, and threads do not meet for them."""

import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train import worker_group
from cudabind.train.worker_group import Barrier
from support.repeats import counting_repeats, let_uploads_arrive, with_repeats
from support.rules import samples
from support.running import PATIENCE
from support.sharing import EXCHANGES, At, Layered

SCHEDULED = train.Adam(lambda iteration: 0.01 / (1 + iteration % 5), clip_norm=3)
ONE_BUCKET = train.AverageGradients()


def trained(
    comm, stream, calls, *, rows=83, data=samples, optimizer=SCHEDULED, during=id, between=id, **settings
):
    """Each epoch ends in a short batch, which one rank has no rows of."""
    rank, size = (0, 1) if comm is None else (comm.rank, comm.size)
    model, history = Layered(stream, between=between), train.History()
    settings["callbacks"] = [history, *settings.get("callbacks", ())]
    with (
        train.Prefetcher(train.ArraySource(data(rows), 4, True, 0, rank, size), stream) as batches,
        train.Solver(model, batches, optimizer, stream=stream, comm=comm, **settings) as solver,
    ):
        for steps in calls:
            assert solver.step(steps) == steps
            during(solver)
    return model.weights(stream).tobytes(), history.steps, solver.bytes_sent


@pytest.mark.parametrize("run_ahead", [1, 2, 8])
def test_a_lone_solver_equals_an_eager_one_bit_for_bit(stream, run_ahead):
    calls = [30, 1, 1, 1, 57]
    eager = trained(None, stream, calls, graphs=False)
    assert trained(None, stream, calls, run_ahead=run_ahead) == eager


@pytest.mark.parametrize("exchange", [ONE_BUCKET, EXCHANGES["gradients"], EXCHANGES["sharded"]])
@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_equal_eager_ones_bit_for_bit(on_ranks, exchange, ranks):
    def work(comm, stream):
        return [
            trained(comm, stream, [30, 1, 1, 30], rows=81, exchange=exchange, graphs=it)
            for it in (False, True)
        ]

    for eager, repeated in on_ranks(ranks, work):
        assert repeated == eager


def test_a_prefetcher_that_is_closed_under_a_steady_step_is_named(stream, unobserved):
    def rate(iteration):
        let_uploads_arrive(batches)
        if repeats:  # so this step has an upload to enqueue, on a slot's stream
            batches.close()
        return 0.01

    with (
        counting_repeats() as repeats,
        train.Prefetcher(train.ArraySource(samples(4000), 4), stream) as batches,
        train.Solver(Layered(stream), batches, train.SGD(rate), stream=stream) as solver,
        pytest.raises(cb.Closed, match="the Prefetcher is closed"),
    ):
        solver.step(100)


def test_a_steady_step_is_one_call_of_its_sequences(stream, unobserved):
    flushes = []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("_flush", "_passes_and_update"):
            flushes.append(frame.f_code.co_name)

    def during(solver):
        meter = solver.batches._meter
        meter.stalls.due = meter.link.due = 10**9  # or they would time a sample of the batches
        sys.setprofile(profile if solver.iteration == 60 else None)

    trained(None, stream, [20, 40, 50], rows=4000, during=during)
    assert flushes == ["_flush"] * (1 + 50)  # the first has nothing to enqueue


@pytest.fixture
def meetings(monkeypatch):
    """By rank, how often it has gone to the barrier."""
    counts, wait = Counter(), Barrier.wait
    monkeypatch.setattr(Barrier, "wait", lambda it, comm: counts.update([comm.rank]) or wait(it, comm))
    return counts


@pytest.mark.crews("stand-in")
@pytest.mark.parametrize("exchange", [ONE_BUCKET, EXCHANGES["sharded"]])
def test_threads_meet_for_a_snapshot_and_not_for_steady_steps(threaded, meetings, tmp_path, exchange):
    def work(worker):
        seen = []
        settings = {
            "exchange": exchange,
            "callbacks": [train.Snapshots(tmp_path, 100), train.Log(10**6, write=len)],
        }
        settings["during"] = lambda solver: seen.append(meetings[worker.rank])
        trained(worker.comm, worker.stream, [40, 50, 20], rows=4000, **settings)
        return np.diff(seen).tolist()

    for without, with_a_snapshot in threaded(2, lambda devices: train.run_workers(devices, work)):
        assert without == 0 < with_a_snapshot


@pytest.mark.crews("stand-in", "threads")
def test_a_worker_runs_ahead_of_another_by_four_steps_at_most(threaded):
    """Rank 1 stands still before its 41st step, and rank 0 before its own until then."""
    iterations, solvers = {}, {}

    def rate(iteration):
        barrier = worker_group.this_thread.group.barrier
        iterations[rank := worker_group.this_thread.comm.rank] = iteration
        if iteration <= 40:
            let_uploads_arrive(solvers[rank].batches)
        if rank and iteration == 40:
            cb.wait_until(
                lambda s: time.sleep(s) or (iterations[0] > 43 and 0 in barrier.counts._waiting), PATIENCE
            )
            assert (iterations[0], barrier.counts[0] - barrier.counts[1]) == (44, 4 * 4)
        elif iteration == 40:
            cb.wait_until(lambda s: time.sleep(s) or iterations[1] == 40, PATIENCE)
        return 0.01

    def work(worker):
        settings = {"optimizer": train.SGD(rate), "during": partial(solvers.__setitem__, worker.rank)}
        return trained(worker.comm, worker.stream, [0, 60], rows=4000, **settings)[0]

    (first, second), _ = threaded(2, partial(with_repeats, work))
    assert first == second


@pytest.mark.crews("stand-in", "threads")
@pytest.mark.parametrize("how", ["callback", "return", "evaluation", "bad gradient"])
def test_no_collective_waits_for_a_thread_while_other_code_runs(threaded, how):
    """Whenever a worker leaves its steady steps, every collective that any has enqueued is on all ranks."""
    looks = []

    def look(*_):
        barrier, rank = worker_group.this_thread.group.barrier, worker_group.this_thread.comm.rank
        own, counts = barrier.counts[rank], barrier.counts.values()
        looks.append(barrier.promises[rank] == own == min(counts) >= max(counts) - 1)

    class Looking(train.Callback):
        on_step_end = look

    def spoiled(rows):
        x, y = samples(rows)
        y[::300] = np.nan
        return x, y

    def work(worker):
        settings = {"rows": 800, "during": look if how == "return" else id}
        if how == "callback":
            settings["callbacks"] = [Looking()] * worker.rank
        elif how == "evaluation":
            settings["callbacks"] = [evaluate := train.Evaluate([], 9)]
            evaluate._evaluate = look
        elif how == "bad gradient":
            settings |= {"data": spoiled, "nonfinite": "warn"}
            settings["during"] = lambda solver: setattr(solver._skips, "note", look)
        trained(worker.comm, worker.stream, [0, 30, 7, 7, 50], **settings)

    seen = threaded(2, lambda devices: train.run_workers(devices, work) and looks)
    assert len(seen) > 3
    assert all(seen)


@pytest.mark.parametrize("run_ahead", [1, 3, 50])
def test_one_ranks_request_gives_one_snapshot_in_its_own_folder(on_ranks, tmp_path, run_ahead):
    def work(comm, stream):
        idle, asked = (train.Snapshots(tmp_path / name, keep=None) for name in ("idle", "asked"))

        def during(solver):
            if comm.rank and solver.iteration in (20, 40):
                asked.request()

        trained(comm, stream, [20] * 3, during=during, callbacks=[idle, asked], run_ahead=run_ahead)
        return [[train.Snapshot.read(path).iteration for path in each.paths] for each in (idle, asked)]

    lag = 1 + min(run_ahead, 8)
    assert on_ranks(2, work)[0] == [[], [20 + lag, 40 + lag]]


@pytest.mark.crews("stand-in")
def test_threads_meet_around_the_collectives_of_a_step_that_could_fill_their_queue(
    threaded, meetings, monkeypatch
):
    # A host device counts its fills as kernels.
    monkeypatch.setattr("cudabind.train.worker_group._KERNELS_AN_ENTRY", 1)

    def work(worker):
        seen, flag = [], worker.device.empty(1, "int32")
        settings = {"during": lambda solver: seen.append(meetings[worker.rank]), "exchange": ONE_BUCKET}
        settings["between"] = lambda stream: [stream.fill(flag, 0) for _ in range(600)]
        trained(worker.comm, worker.stream, [20, 3], rows=400, **settings)
        return seen[1] - seen[0]

    assert threaded(2, lambda devices: train.run_workers(devices, work)) == [3 * 4] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("workers", [1, 2])
def test_threads_share_a_core_in_steady_steps_and_never_in_other_code(team, workers, tmp_path):
    usual, elsewhere = os.sched_getaffinity(0), []

    def look(*_):
        elsewhere.append(os.sched_getaffinity(0))

    def work(worker):
        def rate(iteration):
            if iteration == 35:
                together.wait()
                cores.append(os.sched_getaffinity(0))
            return 0.01 / (iteration != 45)

        (evaluate := train.Evaluate([], 20))._evaluate = look
        log = train.Log(22, write=look)
        settings = {
            "optimizer": train.SGD(rate),
            "during": look,
            "between": look,
            "callbacks": [evaluate, log, train.Snapshots(tmp_path / str(worker.rank))],
        }
        with pytest.raises(ZeroDivisionError):
            trained(None, worker.stream, [30, 30], rows=400, **settings)
        look()

    together, cores = threading.Barrier(workers, timeout=PATIENCE), []
    train.run_workers(team(workers), work)
    assert len(set().union(*cores)) == (1 if workers > 1 else len(usual))
    assert elsewhere == [usual] * len(elsewhere)


class Starting(train.Callback):
    def on_step_start(self, solver):
        pass


@pytest.mark.crews("stand-in")
@pytest.mark.parametrize("callback", [Starting(), At(0, None)])
def test_threads_do_not_meet_around_each_collective_for_a_callback(threaded, meetings, tmp_path, callback):
    """Only a call of `on_step_start` comes after the control all-reduce, and so needs a meeting."""

    def work(worker):
        seen, callbacks = [], [callback, train.Snapshots(tmp_path)]
        settings = {"during": lambda solver: seen.append(meetings[worker.rank]), "exchange": ONE_BUCKET}
        return trained(worker.comm, worker.stream, [20, 10], rows=400, callbacks=callbacks, **settings)[
            0
        ], seen

    def eager(worker):
        return trained(worker.comm, worker.stream, [30], rows=400, graphs=False)[0]

    expected = threaded(2, lambda devices: train.run_workers(devices, eager))[0]
    for weights, (before, after) in threaded(2, lambda devices: train.run_workers(devices, work)):
        assert (weights, after - before) == (expected, 2 * 10 * isinstance(callback, Starting))


@pytest.mark.crews("stand-in", "threads")
@pytest.mark.parametrize("failing", [{1}, {0, 1}])
def test_an_exception_in_a_promised_step_aborts_only_if_another_worker_has_taken_it(threaded, failing):
    def run(devices):
        overtaken = threading.Event()

        def work(worker):
            def rate(iteration):
                if iteration < 40:
                    worker.stream.synchronize()  # so that the next batches are loaded
                elif iteration == 41:
                    overtaken.set()
                elif iteration == 40 and worker.rank in failing:
                    assert len(failing) == 2 or overtaken.wait(PATIENCE)
                    raise ZeroDivisionError
                return 0.01

            try:
                trained(worker.comm, worker.stream, [60], rows=4000, optimizer=train.SGD(rate))
            except ZeroDivisionError:
                try:
                    worker.comm.raise_if_failed()
                except cb.Aborted as error:
                    outcomes.append(str(error))
                    raise
                worker.comm.barrier()
                outcomes.append("sound")

        outcomes = []
        with suppress(cb.Aborted, cb.NcclError):
            train.run_workers(devices, work)
        return outcomes

    if len(failing) == 2:
        assert threaded(2, run) == ["sound"] * 2
    else:
        [cause] = threaded(2, run)
        assert "aborted by rank 1: ZeroDivisionError" in cause


@pytest.mark.crews("stand-in", "threads")
def test_workers_go_on_after_a_snapshot_could_not_be_written(threaded, tmp_path):
    def work(worker):
        stream, snapshots, failures = worker.stream, train.Snapshots(tmp_path, 50), 0
        snapshots._files.add = lambda iteration, saving: (saving.result(), 1 / 0)
        with train.Prefetcher(
            train.ArraySource(samples(4000), 4, rank=worker.rank, size=2), stream
        ) as batches:
            settings = {"stream": stream, "comm": worker.comm, "callbacks": [snapshots]}
            solver = train.Solver(Layered(stream), batches, SCHEDULED, **settings)
            while solver.iteration < 190:
                try:
                    solver.step(190 - solver.iteration)
                except ZeroDivisionError:
                    failures += 1
                    assert not solver._steady.has_promised
            solver.synchronize()
            with suppress(ZeroDivisionError):
                solver.close()
        return failures

    first, second = threaded(2, lambda devices: train.run_workers(devices, work))
    assert (first >= 2, second) == (True, 0)


def test_a_request_after_going_back_to_the_first_step_reaches_all_ranks_in_one_step(on_ranks, tmp_path):
    def work(comm, stream):
        snapshots = train.Snapshots(tmp_path / "asked")

        def during(solver):
            if not solver.iteration:
                solver.save(tmp_path / "start")
            elif solver.iteration == 30:
                solver.restore(tmp_path / "start")
                if comm.rank:
                    snapshots.request()

        trained(comm, stream, [0, 30, 12], during=during, callbacks=[snapshots])
        return [train.Snapshot.read(path).iteration for path in snapshots.paths]

    assert on_ranks(2, work)[0] == [9]


def test_batches_that_are_taken_after_ctrl_c_in_a_step_change_no_later_one(stream):
    def weights(graphs):
        interrupts, model = [KeyboardInterrupt()], Layered(stream)

        def rate(iteration):
            if iteration == 20 and interrupts:
                raise interrupts.pop()
            return 0.01

        settings = {"stream": stream, "graphs": graphs, "signals": False}
        with (
            train.Prefetcher(train.ArraySource(samples(400), 4), stream) as batches,
            train.Solver(model, batches, train.SGD(rate), **settings) as solver,
        ):
            with pytest.raises(KeyboardInterrupt):
                solver.step(30)
            kept = next(batches), next(batches)
            solver.step(30)
        return model.weights(stream).tobytes(), stream.download(kept[0][0]).tobytes()

    assert weights(True) == weights(False)
