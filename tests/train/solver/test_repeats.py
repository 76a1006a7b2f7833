"""Steady steps in a row, which are not decided anew, do all that eager steps do."""

from contextlib import contextmanager

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.sources import rows as orders
from support.repeats import counting_repeats, let_uploads_arrive
from support.rules import samples
from support.sharing import Layered


@pytest.fixture
def repeats(monkeypatch):
    return counting_repeats(monkeypatch)


@contextmanager
def solving(stream, asked, graphs, *, act=None, rows=400, depth=3, order=None, comm=None, **settings):
    """The schedule notes in `asked` what it sees, and at iteration 30 calls `act(solver)` once."""
    acts = [act] * bool(act)

    def rate(iteration):
        let_uploads_arrive(batches)
        asked.append((iteration, batches.position))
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


def stop_on_the_loss(solver):
    solver.read_loss()
    solver.stop()


def fail(solver):
    raise ZeroDivisionError


ACTS = {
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
            try:
                solver.solve()
            except ZeroDivisionError:
                asked.append("failed")
            first, kept = outcome(solver), [next(solver.batches) for _ in range(4)]
            solver.step(20)
            return first, outcome(solver), asked, [stream.download(x).tobytes() for x, _ in kept]

    assert run(True) == run(False)
    assert 29 in repeats


def test_a_closed_prefetcher_ends_them(stream, repeats):
    with (
        solving(stream, [], True, act=lambda solver: solver.batches.close()) as solver,
        pytest.raises(cb.Closed),
    ):
        solver.step(50)
    assert (repeats[-1], solver.iteration) == (29, 30)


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
def test_workers_equal_eager_ones(threaded, repeats, act):
    def work(worker, graphs):
        settings = {"comm": worker.comm, "exchange": train.AverageGradients(), "max_iter": 70, "rows": 322}
        with solving(worker.stream, [], graphs, act=ACTS.get(act), **settings) as solver:
            solver.solve()
            return outcome(solver)

    def run(graphs):
        return threaded(2, lambda devices: train.run_workers(devices, lambda worker: work(worker, graphs)))

    assert run(True) == run(False)
    assert repeats.count(29) == 2
