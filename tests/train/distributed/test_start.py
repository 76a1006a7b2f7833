import threading
import time

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.worker_group import Barrier
from support.least_squares import LeastSquares, combined_reference, train_share
from support.running import GLANCE, PATIENCE


def test_each_worker_has_its_own_thread_stream_and_rank(team):
    together = threading.Barrier(3)

    def describe(worker):
        together.wait(PATIENCE)
        return (worker.rank, worker.size, worker.device, worker.comm.rank), worker.stream

    described, streams = zip(*train.run_workers(team(3), describe), strict=True)
    assert list(described) == [(rank, 3, device, rank) for rank, device in enumerate(team(3))]
    assert len(set(streams)) == 3


# With 25 rows, an epoch's last batch has one row, so all ranks but the first have none.
@pytest.mark.parametrize("rows", [24, 25, 31])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_workers_match_one_worker_on_the_combined_batch(team, size, rows):
    def run(size):
        return train.run_workers(team(size), lambda it: train_share(it.comm, it.stream, rows, 12 // size, 5))

    (alone,), shared = run(1), run(size)
    np.testing.assert_allclose(alone, combined_reference(rows, 12, 5), atol=1e-5)
    np.testing.assert_allclose(shared[0], alone, atol=1e-5)
    for weights in shared[1:]:
        np.testing.assert_array_equal(weights, shared[0])


def test_each_worker_has_its_own_handles_and_seed(team):
    def draw(worker):
        worker.random.uniform(out := worker.device.empty(4, "float32"))
        assert worker.blas.stream is worker.stream
        return worker.stream.download(out).tolist(), worker.blas

    (first, _), (second, blas) = train.run_workers(team(2), draw, seed=7)
    assert first != second == train.run_workers(team(1), draw, seed=8)[0][0]
    with pytest.raises(cb.Closed, match="Blas"):
        blas._open()


DIFFERENCES = {
    r"the optimizer: rank 0 has SGD\(lr=0.1,.*rank 2 has SGD\(lr=0.2,": {"optimizer": train.SGD(0.2)},
    "the optimizer.*Poly": {"optimizer": train.SGD(train.schedules.Poly(0.1, 1, 9))},
    "the exchange": {"exchange": train.ShardedUpdate()},
    "max_iter: rank 0 has None, rank 2 has 3": {"max_iter": 3},
    "iter_size": {"iter_size": 2},
    "graphs": {"graphs": False},
    "callbacks": {"callbacks": [train.Snapshots("unused")]},
    r"parameter 0: rank 0 has \(w, \(5, 1\), float32.*rank 2 has \(w, \(1, 5\)": {"shapes": {"w": (1, 5)}},
    "parameter 1: rank 0 has nothing": {"shapes": {"w": (5, 1), "b": 1}},
    "lr_mult": {"lr_mult": {"w": 2}},
    "buffer 0": {"buffers": True},
}


@pytest.mark.parametrize("cause", DIFFERENCES)
def test_ranks_that_disagree_are_all_told(team, cause):
    def work(worker):
        settings = {"optimizer": train.SGD(0.1)} | (DIFFERENCES[cause] if worker.rank == 2 else {})
        model = LeastSquares(worker.stream)
        model.parameters = train.Parameters(
            worker.device, settings.pop("shapes", {"w": (5, 1)}), lr_mult=settings.pop("lr_mult", None)
        )
        model.buffers = {"mean": model.loss} if settings.pop("buffers", False) else {}
        with pytest.raises(ValueError, match=f"the ranks disagree on {cause}"):
            train.Solver(model, [], stream=worker.stream, comm=worker.comm, **settings)

    train.run_workers(team(3), work)


def test_no_collective_is_made_until_all_are_ready(team, monkeypatch):
    asked, meet = threading.Event(), Barrier.wait
    monkeypatch.setattr(Barrier, "wait", lambda *args: asked.set() or meet(*args))

    def work(worker):
        comms[worker.rank] = worker.comm
        if worker.rank:
            assert asked.wait(PATIENCE)
            time.sleep(GLANCE)
            assert not comms[0]._transport.collectives
        return train_share(worker.comm, worker.stream, 8, 4, 0).tolist()

    comms = {}
    assert train.run_workers(team(2), work) == [[[1]] * 5] * 2


def test_a_worker_that_is_stuck_in_its_own_code_is_abandoned(team):
    released, finished = threading.Event(), []
    with pytest.raises(ZeroDivisionError):
        train.run_workers(team(2), lambda it: finished.append(released.wait(PATIENCE)) if it.rank else 1 / 0)
    assert not finished
    released.set()
