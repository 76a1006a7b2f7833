"""Cancels, stops and signals among workers."""

import itertools
import os
import signal
import threading
import time

import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data import peekable
from cudabind.train.worker_group import WorkerGroup, this_thread
from cudabind.train.workers import running
from support.rules import samples
from support.running import PATIENCE
from support.sharing import EXCHANGES, SGD, At, Layered, solve
from support.stages import PROMISE, STAGES, fit_with, workers_alive


@pytest.mark.parametrize("way", ["cancel", "Ctrl-C"])
def test_a_stop_at_any_stage_leaves_one_iteration_and_its_snapshot(threaded, tmp_path, way):
    def work(devices):
        # Ctrl-C ends workers that have no solver yet without a snapshot.
        for stage, exchange in zip(
            STAGES[0 if way == "cancel" else 2 :], itertools.cycle(EXCHANGES.values())
        ):
            cancel, asked_at, solvers = threading.Event(), [], []

            def act(now, worker, stage=stage, cancel=cancel, asked_at=asked_at):
                if (now, worker.rank) == (stage, 1) and not asked_at:
                    asked_at.append(time.monotonic())
                    cancel.set() if way == "cancel" else os.kill(os.getpid(), signal.SIGINT)

            if way == "cancel":
                with fit_with(devices, act, tmp_path / stage, exchange, cancel=cancel) as fitted:
                    assert fitted.stopped
                    solvers.append(fitted.iteration)
            else:
                with pytest.raises(KeyboardInterrupt):
                    fit_with(devices, act, tmp_path / stage, exchange)
            assert time.monotonic() - asked_at[0] < PROMISE, stage
            assert not workers_alive(), stage
            snapshot = train.Snapshot.read(train.Snapshots(tmp_path / stage).paths[-1])
            assert {own.position for own in snapshot.ranks} == {snapshot.iteration, *solvers}

    threaded(3, work)


def test_a_cancel_ends_the_wait_for_a_stalled_source_with_a_snapshot(threaded, tmp_path):
    def work(devices):
        released = threading.Event()

        def batches(worker):
            yield from [samples(8)] * (5 if worker.rank else 10**4)
            worker.cancel.set()
            released.wait(PATIENCE)

        settings = {"callbacks": [train.Snapshots(tmp_path)]}
        with train.fit(lambda it: Layered(it.stream), batches, SGD, devices, **settings) as fitted:
            released.set()
            return fitted.stopped, fitted.iteration

    stopped, iteration = threaded(2, work)
    assert (stopped, iteration) == (True, train.Snapshot.read(*tmp_path.iterdir()).iteration)


@pytest.mark.parametrize("way", ["stop", "its own cancel", "after its last control all-reduce"])
@pytest.mark.parametrize("voting", [False, True])
def test_one_solvers_stop_ends_the_wait_for_anothers_stalled_source(threaded, monkeypatch, way, voting):
    monkeypatch.setattr(peekable, "_has_processes", lambda _: voting)  # or other tests' children decide

    def run(devices):
        released = threading.Event()

        def stalling():
            yield from [samples(8)] * 5
            released.wait(PATIENCE)

        def work(worker):
            cancel, stream = threading.Event(), worker.stream

            def ask():
                if way == "after its last control all-reduce":
                    make_call = solver._runner.control._make_call
                    solver._runner.control._make_call = lambda: solver.stop() or make_call()
                else:
                    solver.stop() if way == "stop" else cancel.set()

            source = stalling() if worker.rank else [samples(8)] * (5 if "last" in way else 1000)
            settings = {"comm": worker.comm, "cancel": cancel, "callbacks": [At(5, ask)] * (1 - worker.rank)}
            with (
                train.Prefetcher(source, stream) as batches,
                train.Solver(Layered(stream), batches, SGD, stream=stream, **settings) as solver,
            ):
                solver.solve()
                released.set()
            return solver.iteration, solver.stopped

        return train.run_workers(devices, work, timeout=PATIENCE / 10)

    first, second = threaded(2, run)
    assert (first, first[1]) == (second, True)


def test_a_stop_is_not_taken_for_that_of_another_solver(team):
    def work(worker):
        def build():
            return train.Solver(Layered(worker.stream), [], SGD, stream=worker.stream, comm=worker.comm)

        with build() as first, build() as second:
            if not worker.rank:
                first.stop()
            worker.comm.barrier()
            heard = [solver._stop_requests.of_any_thread for solver in (first, second)]
            worker.comm.barrier()
        return heard

    assert train.run_workers(team(2), work) == [[True, False]] * 2


@pytest.mark.parametrize("every", [None, 5])
def test_a_cancel_aborts_workers_that_cannot_agree(team, tmp_path, every):
    released, asked_at = threading.Event(), []

    def work(worker):
        def stick():
            asked_at.append(time.monotonic())
            worker.cancel.set()
            released.wait(PATIENCE)

        return solve(worker, callbacks=[At(5, stick)] * worker.rank + [train.Snapshots(tmp_path, every)])

    with pytest.raises(cb.Aborted, match="told to stop"):
        train.run_workers(team(2), work)
    assert time.monotonic() - asked_at[0] < PROMISE
    released.set()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_stop_waits_for_a_slow_snapshot(team, tmp_path, monkeypatch, by_hand):
    """The disk takes until the root has looked ten times whether the stop is overdue."""
    looks, write, is_overdue = (
        threading.Semaphore(0),
        os.pwrite,
        WorkerGroup.is_overdue,
    )

    def slowly(*args):
        # The write begins a moment before a worker waits for it, and the usual grace covers that moment.
        cb.wait_until(lambda seconds: time.sleep(seconds) or bool(groups[0].writing), PATIENCE)
        monkeypatch.setattr(running, "_SECONDS_FOR_A_CANCEL", -100)
        monkeypatch.setattr(WorkerGroup, "is_overdue", lambda *args: looks.release() or is_overdue(*args))
        assert all(looks.acquire(timeout=PATIENCE) for _ in range(10))
        monkeypatch.undo()
        return write(*args)

    class Saving(train.Callback):
        def on_finish(self, solver):
            solver.save(tmp_path / "last.safetensors")

    def saving():
        groups.append(this_thread.group)
        return Saving() if by_hand else train.Snapshots(tmp_path)

    groups = []
    monkeypatch.setattr(os, "pwrite", slowly)
    [(iteration, stopped), _] = train.run_workers(
        team(2), lambda it: solve(it, callbacks=[At(5, it.cancel.set), saving()])
    )
    assert (stopped, train.Snapshot.read(*tmp_path.iterdir()).iteration) == (True, iteration)


def test_a_cancel_ends_a_snapshot_that_the_others_never_joined(threaded, tmp_path):
    def work(worker):
        stream = worker.stream
        with train.Solver(Layered(stream), [], SGD, stream=stream, comm=worker.comm) as solver:
            if not worker.rank:
                worker.cancel.set()
                solver.save(tmp_path / "alone")

    def run(devices):
        with pytest.raises(cb.Aborted):
            train.run_workers(devices, work, timeout=PATIENCE / 5)

    threaded(2, run)


def test_a_wish_in_the_last_step_still_counts_on_all_ranks(team):
    def work(worker):
        cancel = threading.Event()
        return solve(worker, callbacks=[At(6, cancel.set)] * worker.rank, cancel=cancel, max_iter=6)

    assert train.run_workers(team(2), work) == [(6, True)] * 2


def test_the_programs_own_handler_lets_the_workers_return(team):
    heard, press = [], At(3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    usual = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        first, second = train.run_workers(team(2), lambda it: solve(it, callbacks=[press] * it.rank))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert (heard, first, first[1]) == ([True], second, True)


def test_a_handler_may_cancel_solvers_that_take_no_signals(team):
    cancel, press = threading.Event(), At(3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    usual = signal.signal(signal.SIGTERM, lambda *_: cancel.set())
    try:
        first, second = train.run_workers(
            team(2), lambda it: solve(it, callbacks=[press] * it.rank, signals=False), cancel=cancel
        )
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert (first, first[1]) == (second, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_signal_gets_its_snapshot_however_slow_a_callback_is(team, tmp_path, monkeypatch, capfd, workers):
    """The callback takes until the root has looked ten times whether the stop is overdue."""
    looks, is_overdue = threading.Semaphore(0), WorkerGroup.is_overdue
    monkeypatch.setattr(running, "_SECONDS_FOR_A_CANCEL", -100)
    monkeypatch.setattr(running, "_SECONDS_OF_SILENCE", 0)
    monkeypatch.setattr(WorkerGroup, "is_overdue", lambda *args: looks.release() or is_overdue(*args))

    def dawdle():
        os.kill(os.getpid(), signal.SIGTERM)
        assert all(looks.acquire(timeout=PATIENCE) for _ in range(10))

    def work(worker):
        solve(worker, callbacks=[At(5, dawdle)] * (not worker.rank) + [train.Snapshots(tmp_path)])

    with pytest.raises(SystemExit, match="143"):
        train.run_workers(team(workers), work)
    assert train.Snapshot.read(*tmp_path.iterdir()).iteration >= 5
    assert capfd.readouterr().err.count("A second signal gives up") == 1


@pytest.mark.parametrize("way", ["a second signal", "did not stop in 0.01 s"])
def test_a_stop_that_is_given_up_says_so(team, capfd, monkeypatch, way):
    released, looked, is_overdue = threading.Event(), threading.Event(), WorkerGroup.is_overdue
    monkeypatch.setattr(WorkerGroup, "is_overdue", lambda *args: looked.set() or is_overdue(*args))
    monkeypatch.setattr(running, "_SECONDS_AFTER_A_STOP", 0)

    def work(worker):
        def stick():
            os.kill(os.getpid(), signal.SIGINT)
            assert looked.wait(PATIENCE)
            if "second" in way:
                os.kill(os.getpid(), signal.SIGINT)
            else:
                worker.comm.timeout = 0.01
            released.wait(PATIENCE)

        solve(worker, callbacks=[At(5, stick)])

    with pytest.raises(KeyboardInterrupt):
        train.run_workers(team(1), work)
    released.set()
    for thread in workers_alive():
        thread.join(PATIENCE)
    said = capfd.readouterr().err
    assert way in said
    assert "snapshot may be missing" in said
