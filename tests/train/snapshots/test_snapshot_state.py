"""Callbacks' state and extra state in snapshots."""

from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.rules import Regression, samples


class Holding(train.Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Mean(Holding):
    """Starts afresh in `on_attach`, as an EMA does."""

    def on_attach(self, solver):
        self.state = 0.0

    def on_step_end(self, solver):
        self.state += (solver.stream.download(solver.model.parameters.weight("b")).item() - self.state) / 4


def solver_for(stream, *callbacks, model=None, **settings):
    share = {"rank": comm.rank, "size": comm.size} if (comm := settings.get("comm")) else {}
    batches = train.Prefetcher(train.ArraySource(samples(29), 8, **share), stream)
    model = model or Regression(stream)
    return train.Solver(model, batches, train.SGD(0.01), stream=stream, callbacks=callbacks, **settings)


def test_nested_state_comes_back_as_it_was(stream, tmp_path):
    state = {
        None: [True, 2**80, -0.0, float("nan"), float("-inf"), "é\0", b"\xff", b""],
        (1, "a"): OrderedDict(b=Counter({30: 2}), a=({3}, frozenset([2.5]), (), {})),
        1.5: [np.float64(0.1), np.int8(-3), np.bool_(True), np.complex128(1j), np.str_("ab")],
        7: [np.arange(6).reshape(2, 3).T, np.zeros((0, 2), "f2"), np.array(2.0), np.arange(2, dtype=">i4")],
    }
    with solver_for(stream, held := Holding([state, stream.upload(np.arange(3, dtype="i2"))])) as solver:
        solver.save(tmp_path / "s")
        held.state = None
        solver.restore(tmp_path / "s")
    assert repr(held.state) == repr([state, np.arange(3, dtype="i2")])
    assert repr(train.Snapshot.read(tmp_path / "s").callback_state("Holding")) == repr(held.state)


def test_a_snapshot_shares_no_memory_with_the_state(stream):
    with solver_for(stream, held := Holding(np.zeros(1))) as solver:
        snapshot = solver.snapshot()
        for _ in range(2):
            held.state += 1
            solver.restore(snapshot)
            assert held.state == 0


@pytest.mark.parametrize("bad", [object(), defaultdict(int), np.array([None]), len])
def test_other_state_is_refused_by_its_path_when_the_solver_is_built(stream, tmp_path, bad):
    with pytest.raises(cb.SnapshotError, match=r"Holding.state_dict\(\)\['a'\]\[1\], which is"):
        solver_for(stream, train.Snapshots(tmp_path), Holding({"a": [0, bad]}))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_running_mean_resumes_wherever_it_is_in_the_list(team, tmp_path, order, size):
    def run(workers):
        callbacks = [mean := Mean(), snapshots := train.Snapshots(tmp_path, 5, resume=True)][::order]
        settings = {"batch_size": 6, "max_iter": 9, "callbacks": callbacks}
        train.fit(
            lambda it: Regression(it.stream), samples(30), train.SGD(0.01), team(workers), **settings
        ).close()
        snapshots.paths[-1].unlink()
        return mean.state

    unbroken = run(size)
    assert run(size) == unbroken
    assert run(3) == pytest.approx(unbroken)


def test_each_rank_gets_its_own_state_back(team, tmp_path):
    def work(worker, fresh):
        model, rank = Regression(worker.stream), worker.rank
        own, shared = Holding(None if fresh else np.arange(rank * 5)), Holding(None if fresh else "alike")
        model.extra_state = {} if fresh else {"rank": rank}
        snapshots = train.Snapshots(tmp_path, resume=True)
        with solver_for(
            worker.stream, own, shared, snapshots, model=model, comm=worker.comm, max_iter=0
        ) as it:
            it.solve()
        return len(own.state), shared.state, model.extra_state["rank"]

    train.run_workers(team(3), lambda it: work(it, False))
    assert train.run_workers(team(3), lambda it: work(it, True)) == [(5 * r, "alike", r) for r in range(3)]


def test_state_that_one_rank_cannot_give_raises_on_all(team):
    def work(worker):
        with (
            solver_for(worker.stream, Holding(worker.rank and object()), comm=worker.comm) as solver,
            pytest.raises(cb.SnapshotError, match="of type object"),
        ):
            solver.snapshot()

    train.run_workers(team(2), work)


def test_a_callback_that_is_new_or_gone_is_warned_of(stream):
    with solver_for(stream) as without, solver_for(stream, held := Holding(1)) as having:
        with pytest.warns(RuntimeWarning, match="no state for the callback Holding"):
            having.restore(without.snapshot())
        with pytest.warns(RuntimeWarning, match="state for the callback Holding, which this solver lacks"):
            without.restore(having.snapshot())
    assert held.state == 1


def test_a_refusal_changes_nothing_and_weights_alone_bring_the_models_state(stream):
    class Refusing(Holding):
        def load_state_dict(self, state):
            if state != self.state:
                raise ValueError("another size")

    model, held, refusing = Regression(stream), Holding("old"), Refusing("old")
    model.extra_state = "old"
    with solver_for(stream, held, refusing, model=model) as solver:
        snapshot = solver.snapshot()
        solver.step(2)
        model.extra_state = held.state = refusing.state = "new"
        with pytest.raises(cb.SnapshotError, match="Refusing.*another size"):
            solver.restore(snapshot)
        assert (model.extra_state, held.state, solver.iteration, solver.batches.position) == (
            "new",
            "new",
            2,
            2,
        )
        solver.restore(snapshot, weights_only=True)
        assert (model.extra_state, held.state) == ("old", "new")


def test_a_home_folder_is_expanded(stream, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with solver_for(stream) as solver:
        solver.save("~/a")
        train.Snapshot.read("~/a").write("~/b")
        solver.restore("~/b")
    assert {"a", "b"} <= {path.name for path in tmp_path.iterdir()}
