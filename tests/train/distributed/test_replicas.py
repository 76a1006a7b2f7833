"""The ranks' copies of a model stay the same, or the cause is named."""

import itertools

import numpy as np
import pytest

from cudabind import train
from support.rules import Regression, samples, uploaded

pytestmark = pytest.mark.checked

DATA, SGD = samples(32), train.SGD(0.01)


class Remembering(Regression):
    """Keeps its latest loss in a buffer, which is also what it reports in an evaluation."""

    def __init__(self, worker):
        super().__init__(worker.stream)
        self.buffers, self.scale = {"latest": worker.device.zeros(1, "float64")}, 1.0

    def forward_backward(self, stream, batch):
        stream.copy(self.buffers["latest"], super().forward_backward(stream, batch))
        return self.loss

    def evaluate(self, stream, batch):
        self.scale += 1
        return {"latest": self.buffers["latest"], **super().evaluate(stream, batch)}


class Plateau:
    factor = 1.0

    def __call__(self, iteration):
        return 0.01 * self.factor


CHANGES = {
    "'b'": lambda solver: solver.stream.fill(solver.model.parameters.weight("b"), 3),
    "'latest'": lambda solver: solver.stream.fill(solver.model.buffers["latest"], 3),
    "'scale'": lambda solver: setattr(solver.model, "scale", 2.0),
    "'lr.factor'": lambda solver: setattr(solver.optimizer.lr, "factor", 0.5),
    "'max_iter'": lambda solver: setattr(solver, "max_iter", 9),
}


class Meddling(train.Callback):
    def __init__(self, change, at=4):
        self.change, self.at = change, at

    def on_step_end(self, solver):
        if solver.iteration == self.at:
            self.change(solver)


@pytest.mark.parametrize("exchange", [train.ShardedUpdate(), train.AverageParameters(2)], ids=repr)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_by_a_callback_on_rank_0_is_refused_by_name(team, name, exchange):
    settings = {"batch_size": 8, "max_iter": 4, "exchange": exchange, "callbacks": [Meddling(CHANGES[name])]}
    with pytest.raises(ValueError, match=f"Meddling changed {name}.*callbacks=lambda worker"):
        train.fit(Remembering, DATA, train.SGD(Plateau()), team(2), **settings)


def test_a_callback_on_rank_0_may_evaluate_and_undo_its_changes(team):
    def look(solver):
        stream, weight = solver.stream, solver.model.parameters.weight("w")
        solver.evaluate(uploaded(stream, [DATA]))
        saved = stream.upload(weight)
        stream.fill(weight, 0)
        stream.copy(weight, saved)

    def weights(callbacks):
        with train.fit(
            Remembering, DATA, SGD, team(2), batch_size=8, epochs=2, callbacks=callbacks
        ) as fitted:
            return fitted.model.weights(fitted.stream)

    np.testing.assert_array_equal(weights([Meddling(look)]), weights([]))


def test_what_rank_0_does_at_the_finish_reaches_every_rank(team):
    seen = {}

    class Reporting(Remembering):
        def __init__(self, worker):
            super().__init__(worker)
            self.worker = worker

        def __exit__(self, *exception):
            seen[self.worker.rank] = self.weights(self.worker.stream)[-1]

    (last := train.Callback()).on_finish = CHANGES["'b'"]
    train.fit(Reporting, DATA, SGD, team(2), batch_size=8, callbacks=[last]).close()
    assert seen == {0: 3, 1: 3}


@pytest.mark.parametrize(("max_iter", "noticed_at"), [(6, 6), (10**6, 500)])
def test_a_change_on_one_rank_in_ones_own_loop_is_noticed(team, max_iter, noticed_at):
    def work(worker):
        batches = itertools.cycle(uploaded(worker.stream, [samples(2)]))
        settings = {
            "comm": worker.comm,
            "max_iter": max_iter,
            "callbacks": [Meddling(CHANGES["'b'"])] * worker.rank,
        }
        with train.Solver(
            Remembering(worker), batches, train.SGD(1e-4), stream=worker.stream, **settings
        ) as solver:
            with pytest.raises(ValueError, match="copies of 'b' have drifted apart"):
                solver.solve()
            solver.stream.synchronize()
            return solver.iteration

    assert train.run_workers(team(2), work) == [noticed_at] * 2


def test_settling_gives_all_ranks_rank_0s_buffers(on_ranks):
    def work(comm, stream):
        model = Remembering(type("Worker", (), {"stream": stream, "device": stream.device}))
        batches = uploaded(stream, [samples(4 + comm.rank)] * 3)
        with train.Solver(model, batches, SGD, stream=stream, comm=comm) as solver:
            solver.step(2)
            before = stream.download(model.buffers["latest"]).item()
            solver.settle()
            return before, stream.download(model.buffers["latest"]).item()

    (first, settled), (second, taken) = on_ranks(2, work)
    assert second != first == settled == taken


def test_all_ranks_score_rank_0s_model_and_then_train_their_own(team):
    def run(test):
        settings = {"batch_size": 8, "exchange": train.AverageParameters(3), "test": test, "test_every": 1}
        with train.fit(Remembering, DATA, SGD, team(2), epochs=2, **settings) as fitted:
            return fitted.history.metrics, fitted.model.weights(fitted.stream)

    alone, weights = run(DATA)
    shared, same = run(lambda worker: train.ArraySource(DATA, 4, rank=worker.rank, size=worker.size))
    assert shared == {iteration: pytest.approx(metrics) for iteration, metrics in alone.items()}
    np.testing.assert_array_equal(weights, same)


def test_ranks_whose_sources_would_give_the_same_rows_are_refused(team):
    with pytest.raises(ValueError, match="ranks 0 and 1 would train on the same rows"):
        train.fit(Remembering, lambda worker: train.ArraySource(DATA, 4, epochs=1), SGD, team(2))
