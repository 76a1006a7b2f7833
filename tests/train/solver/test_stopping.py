"""Cancelling, stopping and signals."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.rules import Regression, caffe, samples, uploaded
from support.running import GLANCE, PATIENCE, ROOT, start_python

SGD = train.SGD(0.01, 0.5)


def endless(stream):
    return itertools.repeat(*uploaded(stream, [samples(8)]))


def after(steps):
    return caffe([samples(8)] * steps, "SGD", 0.01, mu=0.5)[0]


class Midstep(train.Callback):
    """Acts in the middle of one step."""

    def __init__(self, iteration, action):
        self.iteration, self.action, self.finishes = iteration, action, []

    def on_gradients_ready(self, solver):
        if solver.iteration == self.iteration:
            self.action(solver)

    def on_finish(self, solver):
        self.finishes.append((solver.iteration, solver.stopped))


@pytest.mark.parametrize("thread", ["its own", "another"])
def test_closing_in_a_step_stops_the_call_and_takes_effect_at_its_end(stream, thread):
    def close_from_another(solver):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(solver.close).result(PATIENCE)

    model = Regression(stream)
    closing = Midstep(3, train.Solver.close if thread == "its own" else close_from_another)
    solver = train.Solver(model, endless(stream), SGD, stream=stream, callbacks=[closing])
    assert (solver.step(10), closing.finishes) == (4, [(4, True)])
    np.testing.assert_allclose(model.weights(stream), after(4))
    with pytest.raises(cb.Closed):
        solver.step()


@pytest.mark.parametrize("call", ["synchronize", "read_loss", "snapshot", "__exit__"])
def test_closing_on_a_result_takes_effect_after_the_call_that_collects_it(stream, call):
    closing, seen = train.Callback(), []
    closing.on_result = lambda solver, result: seen.append(result.iteration) or solver.close()
    closing.on_close = lambda solver: seen.append("closed") or solver.close()
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[closing])
    solver.step(3)
    getattr(solver, call)(*[None] * (call == "__exit__"))
    assert seen == [0, 1, 2, "closed"]


def test_closing_while_restoring_takes_effect_at_its_end(stream):
    closing = train.Callback()
    closing.state_dict, closing.load_state_dict = dict, lambda state: solver.close()
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[closing])
    snapshot = solver.snapshot()
    solver.step(3)
    solver.restore(snapshot)
    assert solver.iteration == 0
    with pytest.raises(cb.Closed):
        solver.step()


def test_a_step_that_begins_while_another_thread_closes_is_refused(stream):
    def step_from_another(solver):
        with ThreadPoolExecutor(1) as pool, pytest.raises(cb.Closed):
            pool.submit(solver.step).result(PATIENCE)

    closing = train.Callback()
    closing.on_close = step_from_another
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[closing])
    solver.close()
    assert solver.iteration == 0


def test_closing_stops_the_workers_of_fit(team):
    closing = train.Callback()
    closing.on_step_end = lambda solver: solver.iteration == 5 and solver.close()
    settings = {"batch_size": 4, "steps": 10**6, "callbacks": [closing]}
    with train.fit(lambda worker: Regression(worker.stream), samples(40), SGD, team(2), **settings) as fitted:
        assert fitted.stopped


def test_a_solver_that_is_closed_while_it_is_built_is_refused(stream):
    closing = train.Callback()
    closing.on_attach = train.Solver.close
    with pytest.raises(cb.Closed):
        train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[closing])


def test_a_cancel_ends_the_step_and_holds_until_it_is_cleared(stream):
    cancel, model = threading.Event(), Regression(stream)
    callback = Midstep(4, lambda _: cancel.set())
    solver = train.Solver(model, endless(stream), SGD, stream=stream, cancel=cancel, callbacks=[callback])
    solver.solve()
    assert callback.finishes == [(5, True)]
    assert solver.step(3) == 0
    cancel.clear()
    assert (solver.step(3), solver.stopped) == (3, False)
    np.testing.assert_allclose(model.weights(stream), after(8))


def test_a_stop_ends_one_call(stream):
    callbacks = [Midstep(2, train.Solver.stop)]
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=callbacks)
    assert [solver.step(9), solver.stopped, solver.step(9), solver.stopped] == [3, True, 9, False]


class EndlessTests:
    def __iter__(self):
        for number, batch in enumerate(endless(self.solver.stream)):
            if number == 5:
                self.solver.stop()
            yield batch


def test_a_stop_abandons_an_evaluation(stream):
    callbacks = [train.Evaluate(tests := EndlessTests(), 3, at_start=False), history := train.History()]
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=callbacks)
    tests.solver = solver
    solver.solve()
    assert (solver.iteration, history.metrics) == (3, {})


def test_a_cancel_ends_the_wait_for_a_stalled_source(stream):
    cancel, stepped, released = (threading.Event() for _ in range(3))

    def stalling():
        yield from [samples(8)] * 2
        stepped.wait(PATIENCE)
        cancel.set()
        released.wait(PATIENCE)
        yield samples(8)

    class Waiting(threading.Event):
        """Lets the source cancel only once the solver is past its look before the third step."""

        looks = 0

        def is_set(self):
            self.looks += solver.iteration == 2
            if self.looks > 1:
                stepped.set()
            return cancel.is_set()

    with train.Prefetcher(stalling(), stream) as batches:
        solver = train.Solver(model := Regression(stream), batches, SGD, stream=stream, cancel=Waiting())
        solver.solve()
        assert (solver.iteration, solver.stopped) == (2, True)
        cancel.clear()
        released.set()
        solver.solve()
    np.testing.assert_allclose(model.weights(stream), after(3))


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_acts_after_the_step_and_a_snapshot(stream, tmp_path, number, raised):
    model, handler = Regression(stream), signal.getsignal(number)
    callbacks = [Midstep(4, lambda _: signal.raise_signal(number)), snapshots := train.Snapshots(tmp_path)]
    solver = train.Solver(model, endless(stream), SGD, stream=stream, callbacks=callbacks)
    with pytest.raises(raised):
        solver.step(100)
    assert signal.getsignal(number) == handler
    [snapshot] = map(train.Snapshot.read, snapshots.paths)
    np.testing.assert_allclose(np.append(snapshot.weights["w"], snapshot.weights["b"]), after(5))
    assert solver.step(2) == 2
    np.testing.assert_allclose(model.weights(stream), after(7))


@pytest.mark.parametrize(("signals", "presses"), [(True, 2), (False, 1)])
def test_ctrl_c_acts_at_once_if_repeated_or_not_taken(stream, signals, presses):
    pressing = iter(range(presses))
    callback = Midstep(4, lambda _: [signal.raise_signal(signal.SIGINT) for _ in pressing])
    model = Regression(stream)
    solver = train.Solver(model, endless(stream), SGD, stream=stream, callbacks=[callback], signals=signals)
    with pytest.raises(KeyboardInterrupt):
        solver.solve()
    assert (solver.iteration, callback.finishes) == (4, [])
    solver.step(2)
    np.testing.assert_allclose(model.weights(stream), after(6))


def test_a_sigterm_to_a_whole_group_still_leaves_a_snapshot(stream, tmp_path):
    """It comes twice through a launcher, and ends a loader's workers, which raises in two ways."""

    def batches():
        yield from itertools.islice(endless(stream), 3)
        for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGTERM):
            signal.raise_signal(number)
        heard.append(True)
        raise RuntimeError("a worker has died")

    heard, snapshots = [], train.Snapshots(tmp_path)
    solver = train.Solver(Regression(stream), batches(), SGD, stream=stream, callbacks=[snapshots])
    usual = signal.signal(signal.SIGCHLD, lambda *_: 1 / 0)
    try:
        with pytest.raises(SystemExit):
            solver.solve()
    finally:
        signal.signal(signal.SIGCHLD, usual)
    assert (heard, train.Snapshot.read(*snapshots.paths).iteration) == ([True], 3)


class Dying:
    """Ten batches, and then Ctrl-C, of which its worker dies."""

    def __init__(self, stream):
        self.batch, self.position = next(endless(stream)), 0

    def seek(self, position):
        self.position = position

    def __iter__(self):
        while self.position < 10:
            self.position += 1
            yield self.batch
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("a worker has died")


@pytest.mark.parametrize("victim", ["training", "evaluation"])
def test_a_source_that_a_signal_has_ended_does_not_cost_the_snapshot(stream, tmp_path, victim):
    batches, tests = (Dying(stream), []) if victim == "training" else (endless(stream), Dying(stream))
    callbacks = [train.Evaluate(tests, 3, at_start=False), snapshots := train.Snapshots(tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        train.Solver(
            Regression(stream), batches, SGD, stream=stream, iter_size=4, callbacks=callbacks
        ).solve()
    snapshot = train.Snapshot.read(*snapshots.paths)
    assert (snapshot.iteration, snapshot.ranks[0].position) == ((2, 8) if victim == "training" else (3, None))
    np.testing.assert_allclose(snapshot.weights["w"], after(snapshot.iteration)[:-1])


@pytest.mark.parametrize("own_handler", [False, True])
def test_a_signal_in_an_evaluation_between_calls_gets_its_snapshot(stream, tmp_path, own_handler):
    def tests():
        signal.raise_signal(signal.SIGTERM)
        for batch in itertools.islice(endless(stream), 5):
            seen.append("batch")
            yield batch

    seen, snapshots = [], train.Snapshots(tmp_path)
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[snapshots])
    usual = signal.signal(signal.SIGTERM, (lambda *_: seen.append("own")) if own_handler else signal.SIG_DFL)
    try:
        solver.step(3)
        with nullcontext() if own_handler else pytest.raises(SystemExit):
            assert solver.evaluate(tests())
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == (["batch"] * 5 + ["own"] if own_handler else ["batch"])
    assert train.Snapshot.read(*snapshots.paths).iteration == 3


def test_a_signal_lets_a_save_between_calls_finish(stream, tmp_path, monkeypatch):
    write = train.Snapshot._save
    monkeypatch.setattr(train.Snapshot, "_save", lambda *it: signal.raise_signal(signal.SIGINT) or write(*it))
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream)
    solver.step(3)
    with pytest.raises(KeyboardInterrupt):
        solver.save(tmp_path / "saved")
    assert train.Snapshot.read(tmp_path / "saved").iteration == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_that_is_forked_in_a_step_can_be_terminated(stream):
    def fork(_):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    codes = []
    train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=[Midstep(0, fork)]).step()
    assert codes == [-signal.SIGTERM]


@pytest.mark.parametrize("evaluating", [False, True])
def test_a_signal_outlasts_short_calls_until_the_ranks_have_agreed(team, tmp_path, evaluating):
    def work(comm):
        stream = comm.device.stream()
        press = Midstep(2, lambda _: comm.rank or signal.raise_signal(signal.SIGINT))
        callbacks = [press, train.Snapshots(tmp_path)]
        with (
            comm,
            train.Solver(
                Regression(stream), endless(stream), SGD, stream=stream, comm=comm, callbacks=callbacks
            ) as solver,
        ):
            while solver.step(5) == 5:
                assert not evaluating or solver.evaluate(uploaded(stream, [samples(8)]))
            return solver.iteration

    first, second = cb.Comm.init_all(team(2), PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work, second)
        with pytest.raises(KeyboardInterrupt):
            work(first)
        assert other.result(PATIENCE) == train.Snapshot.read(*tmp_path.iterdir()).iteration > 2


@pytest.mark.parametrize("saving", [False, True])
def test_the_rank_that_a_signal_ends_does_not_fail_a_slower_one(team, tmp_path, saving):
    """Its `with comm` aborts. From the stop on, each wait of the other rank leaves it the time for that."""

    def work(comm):
        stream, check = comm.device.stream(), comm._transport.check
        press = Midstep(2, lambda _: comm.rank or signal.raise_signal(signal.SIGINT))
        settings = {"callbacks": [press, *[train.Snapshots(tmp_path)] * saving], "comm": comm}
        settings["exchange"] = train.AverageParameters(1000)
        with (
            comm,
            train.Solver(Regression(stream), endless(stream), SGD, stream=stream, **settings) as solver,
        ):

            def slowly(*args):
                if solver.stopped and threading.current_thread() is not threading.main_thread():
                    ended.wait(GLANCE)
                return check(*args)

            with mock.patch.object(comm._transport, "check", slowly):
                solver.solve()
        return solver.stopped

    (first, second), ended = cb.Comm.init_all(team(2), PATIENCE), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work, second)
        with pytest.raises(KeyboardInterrupt):
            work(first)
        ended.set()
        assert other.result(PATIENCE)


@pytest.mark.parametrize("ignored", [False, True])
def test_the_programs_own_handler_is_respected(stream, ignored):
    seen, callbacks = [], [Midstep(1, lambda _: signal.raise_signal(signal.SIGTERM))]
    solver = train.Solver(Regression(stream), endless(stream), SGD, stream=stream, callbacks=callbacks)
    usual = signal.signal(
        signal.SIGTERM, signal.SIG_IGN if ignored else lambda *_: seen.append(solver.iteration)
    )
    try:
        assert (solver.step(5), seen) == ((5, []) if ignored else (2, [2]))
    finally:
        signal.signal(signal.SIGTERM, usual)


def test_a_terminated_process_leaves_a_snapshot(device, tmp_path):
    with start_python(ROOT / "tests/programs/snapshotting.py", device, tmp_path, "runs") as process:
        assert process.stdout.readline() == "stepping\n"
        process.terminate()
        out, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 143
    assert train.Snapshot.read(train.Snapshots(tmp_path).paths[-1]).iteration == int(out)


@pytest.mark.parametrize("stopper", [0, 2])
def test_one_ranks_cancel_stops_all_at_the_same_step_with_a_snapshot(team, tmp_path, stopper):
    def work(worker):
        stream, cancel = worker.stream, threading.Event()
        callbacks = [
            Midstep(10, lambda _: worker.rank == stopper and cancel.set()),
            train.Snapshots(tmp_path),
        ]
        settings = {"stream": stream, "comm": worker.comm, "cancel": cancel, "callbacks": callbacks}
        with train.Solver(Regression(stream), endless(stream), SGD, **settings) as solver:
            solver.solve()
            return solver.iteration, solver.stopped, solver.step()

    [(iteration, stopped, more)] = set(train.run_workers(team(3), work))
    assert (11 <= iteration <= 13, stopped, more) == (True, True, 0)
    assert [path.name for path in tmp_path.iterdir()] == [f"snapshot_{iteration:08}.safetensors"]
