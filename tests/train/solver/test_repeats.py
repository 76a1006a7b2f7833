"""Steady steps in a row, which are not decided anew, do all that eager steps do."""

import sys
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.prefetch.feeds import Feed
from cudabind.train.data.sources import rows as orders
from support.repeats import counting_repeats, let_uploads_arrive, with_repeats
from support.rules import samples
from support.sharing import At, Layered


@pytest.fixture
def repeats():
    with counting_repeats() as iterations:
        yield iterations


@contextmanager
def solving(stream, asked, graphs, *, act=None, rows=400, depth=3, order=None, comm=None, **settings):
    """The schedule notes in `asked` what it sees, and at iteration 30 calls `act(solver)` once."""
    acts = [act] * bool(act)

    def rate(iteration):
        let_uploads_arrive(batches)
        asked.append((iteration, batches.position, batches.stats().batches))
        if iteration == 30 and acts:
            acts.pop()(solver)
        return 0.01 / (1 + len(asked) % 5)

    share = {"rank": comm.rank, "size": comm.size} if comm else {}
    source = train.ArraySource(samples(rows), 4, True, **share, **order or {})
    settings |= {"stream": stream, "graphs": graphs, "comm": comm}
    with (
        train.Prefetcher(source, stream, depth) as batches,
        train.Solver(Layered(stream), batches, train.Adam(rate), **settings) as solver,
    ):
        yield solver


def outcome(solver):
    weights = solver.model.weights(solver.stream).tobytes()
    return (
        weights,
        solver.iteration,
        solver.batches.position,
        solver.batches.stats().batches,
        solver.bytes_sent,
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_order_and_any_calls_equal_eager_steps(stream, repeats, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(orders, "_BLOCK_ROWS", int(random.choice([40, 4096])))
    # With a depth of 1, the upload that is asked after was enqueued after the schedule's wait.
    monkeypatch.setattr("cudabind.train.data.prefetch.feeds.yield_core", stream.device.synchronize)
    order = {"epochs": 3, "drop_last": seed % 2 == 0, "seed": seed}
    given = {"rows": int(random.integers(100, 140)), "depth": 1 + seed % 4, "order": order}
    given["run_ahead"], calls = int(random.choice([1, 3, 8])), random.integers(0, 30, 3).tolist()

    def run(graphs):
        asked, history = [], train.History()
        with solving(stream, asked, graphs, callbacks=[history], **given) as solver:
            taken = list(map(solver.step, calls))
            solver.solve()
            return outcome(solver), taken, asked, history.steps

    assert run(True) == run(False)
    assert len(repeats) > 10


def test_a_call_for_each_step_takes_its_batch_as_repeated_steps_do(stream, repeats):
    def run(graphs):
        with solving(stream, [], graphs) as solver:
            solver.step(20)
            with mock.patch.object(Feed, "wait", autospec=True, side_effect=Feed.wait) as anew:
                for _ in range(20):
                    solver.step()
            kept = [next(solver.batches) for _ in range(2)]
            for _ in range(20):
                solver.step()
            return anew.call_count, outcome(solver), [stream.download(x).tobytes() for x, _ in kept]

    (repeated, *same), (eager, *expected) = run(True), run(False)
    assert (repeated, eager, same) == (0, 20, expected)


@pytest.mark.parametrize("number", range(8))
def test_ctrl_c_after_any_builtin_in_taking_loses_no_batch(stream, repeats, number):
    """That is where Python runs a signal's handler."""
    returns = []

    def interrupt(frame, event, function):
        if event == "c_return" and frame.f_code.co_name in ("_take", "take_untouched"):
            returns.append(function)
            if len(returns) == number + 1:
                raise KeyboardInterrupt

    def run(graphs, profile):
        with solving(stream, [], graphs, signals=False) as solver:
            solver.step(20)
            sys.setprofile(profile)
            while solver.iteration < 40:
                with suppress(KeyboardInterrupt):
                    solver.step()
            sys.setprofile(None)
            return outcome(solver)[:3]

    assert run(True, interrupt) == run(False, None)
    assert len(returns) == number + 1


def stop_on_the_loss(solver):
    solver.read_loss()
    solver.stop()


def fail(solver):
    raise ZeroDivisionError


def take_batches(solver):
    """So many that the held batch's slot gets new memory, and has the last of them."""
    solver.kept = [next(solver.batches) for _ in range(4)]


ACTS = {
    "take batches": take_batches,
    "seek": lambda solver: solver.batches.seek(3),
    "not replayable": lambda solver: setattr(solver.model, "replayable", False),
    "stop": train.Solver.stop,
    "stop on the loss": stop_on_the_loss,
    "max_iter": lambda solver: setattr(solver, "max_iter", 30),
    "graphs": lambda solver: setattr(solver, "graphs", solver.graphs),
    "snapshot": train.Solver.snapshot,
    "failure": fail,
}


@pytest.mark.parametrize("act", ACTS)
def test_what_comes_between_two_acts_at_the_same_step(stream, repeats, act):
    def run(graphs):
        asked = []
        with solving(stream, asked, graphs, act=ACTS[act], max_iter=50) as solver:
            solver.model.replayable = True
            try:
                solver.solve()
            except ZeroDivisionError:
                asked.append("failed")
            first, kept = outcome(solver), [*getattr(solver, "kept", ()), *islice(solver.batches, 4)]
            solver.step(20)
            return first, outcome(solver), asked, [stream.download(x).tobytes() for x, _ in kept]

    assert run("auto") == run(False)
    assert 29 in repeats
    assert act != "not replayable" or repeats[-1] == 29


@pytest.mark.parametrize(("closed", "steps"), [("batches", 30), ("source", 33)])
def test_closing_ends_them(stream, repeats, closed, steps):
    """A closed source's batches that were loaded already still come."""

    def close(solver):
        (solver.batches if closed == "batches" else solver.batches._source).close()

    with solving(stream, [], True, act=close) as solver, pytest.raises(cb.Closed):
        solver.step(50)
    assert (29 in repeats, solver.iteration) == (True, steps)


def test_they_end_where_a_resumed_order_is_cut_anew(stream, repeats):
    def run(graphs):
        with solving(stream, [], graphs) as solver:
            solver._peekable.seek(0, orders.Start(40, 0, 158))
            solver.step(60)
            return outcome(solver)

    assert run(True) == run(False)
    assert {30, 50} <= set(repeats)


def test_a_requested_snapshot_follows_its_step(stream, repeats, tmp_path):
    def run(graphs):
        snapshots = train.Snapshots(tmp_path / str(graphs), 40, keep=None)
        with solving(stream, [], graphs, act=lambda _: snapshots.request(), callbacks=[snapshots]) as solver:
            solver.step(50)
        found = map(train.Snapshot.read, snapshots.paths)
        return [(it.iteration, it.ranks[0].position, it.weights["w"].tobytes()) for it in found]

    assert (saved := run(True)) == run(False)
    assert ([each[:2] for each in saved], 30 in repeats) == ([(31, 31), (40, 40)], True)


@pytest.mark.crews("stand-in", "threads")
@pytest.mark.parametrize("act", [None, "stop", "stop on the loss"])
def test_workers_equal_eager_ones(threaded, act):
    def work(worker, graphs):
        settings = {"comm": worker.comm, "exchange": train.AverageGradients(), "max_iter": 70, "rows": 322}
        with solving(worker.stream, [], graphs, act=ACTS.get(act), **settings) as solver:
            solver.solve()
            return outcome(solver)

    (repeated, repeats), (eager, _) = (
        threaded(2, partial(with_repeats, partial(work, graphs=it))) for it in (True, False)
    )
    assert repeated == eager
    assert repeats.count(29) == 2


@pytest.mark.crews("stand-in", "threads")
def test_workers_stay_in_step_if_only_one_was_repeating_at_an_exception(threaded):
    def work(worker):
        settings = {"comm": worker.comm, "exchange": train.AverageGradients(), "act": fail, "rows": 800}
        settings["callbacks"] = [At(0, None)] * worker.rank  # which keeps it from repeating
        with solving(worker.stream, [], True, **settings) as solver:
            with pytest.raises(ZeroDivisionError):
                solver.step(50)
            solver.snapshot()
            solver.step(20)
            return outcome(solver)

    (first, second), repeats = threaded(2, partial(with_repeats, work))
    assert (first, repeats.count(29)) == (second, 1)
