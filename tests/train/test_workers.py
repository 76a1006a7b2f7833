import threading

import numpy as np
import pytest

from cudabind import train
from support.least_squares import LeastSquares, combined_reference, data, train_share
from support.running import PATIENCE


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


@pytest.mark.parametrize("stage", ["start", "step"])
def test_a_workers_exception_stops_the_others_and_is_raised(team, stage):
    def work(worker):
        def rate(step):
            if worker.rank == 1 and step == 5:
                raise KeyError("the real cause")
            return 0.01

        if stage == "start":
            rate(5)
        stream, model = worker.stream, LeastSquares(worker.stream)
        with train.Prefetcher(train.ArraySource(data(8), 4), stream) as batches:
            train.Solver(model, batches, train.SGD(rate), stream=stream, comm=worker.comm).solve()

    with pytest.raises(KeyError, match="(?s)the real cause.*worker 1 of 3"):
        train.run_workers(team(3), work)
    assert not [thread for thread in threading.enumerate() if "worker" in thread.name]


def test_a_worker_that_is_stuck_in_its_own_code_is_abandoned(team):
    released, finished = threading.Event(), []
    with pytest.raises(ZeroDivisionError):
        train.run_workers(team(2), lambda it: finished.append(released.wait(PATIENCE)) if it.rank else 1 / 0)
    assert not finished
    released.set()
