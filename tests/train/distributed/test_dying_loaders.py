"""A signal to the process group ends a loader's worker processes, on one rank a batch sooner than another."""

import itertools
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.solver.stopping import StopRequests
from support.running import PATIENCE
from support.sharing import EXCHANGES, SGD, At, Layered, shares_of

STEPS, STOP = 8, 4


class Loader:
    """Calls `die` in the place of batch `last`."""

    num_workers = 2

    def __init__(self, batches, last=None, die=None):
        self.batches, self.last, self.die = batches, last, die

    def __iter__(self):
        for number, batch in enumerate(self.batches):
            if number == self.last:
                self.die()
            yield batch


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def trained(devices, loaders, folder, callbacks=lambda worker: [], **settings):
    """Rank 0 does not hear of signals, as if they reached it late."""

    def work(worker):
        model, stream = Layered(worker.stream), worker.stream
        own = [*callbacks(worker), train.Snapshots(folder, resume=True)]
        with (
            train.Prefetcher(loaders[worker.rank], stream) as batches,
            train.Solver(
                model, batches, SGD, stream=stream, comm=worker.comm, callbacks=own,
                signals=worker.rank == worker.size - 1, **settings,
            ) as solver,
        ):  # fmt: skip
            solver.solve()
        return solver.iteration, model.weights(stream)

    return train.run_workers(devices, work, timeout=PATIENCE)[0]


@pytest.mark.parametrize(
    ("exchange", "iter_size", "into_step", "raises"),
    [
        ("gradients", 1, 0, True),
        ("sharded", 1, 0, False),
        ("gradients", 3, 0, True),
        ("gradients", 3, 1, False),
        ("sharded", 3, 2, True),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(threaded, tmp_path, exchange, iter_size, into_step, raises):
    shares = shares_of([[4] * STEPS * iter_size] * 2)
    settings = {"exchange": EXCHANGES[exchange], "iter_size": iter_size}

    def run(devices):
        stepped, released = [threading.Event() for _ in devices], threading.Event()

        def die():
            assert all(each.wait(PATIENCE) for each in stepped)
            if not once:
                once.append(terminate())
            if not raises:  # torch takes five seconds to notice
                released.wait(PATIENCE)
            raise RuntimeError("a worker has died")

        once, dying = [], [Loader(shares[0]), Loader(shares[1], STOP * iter_size + into_step, die)]
        with pytest.raises(SystemExit):
            trained(devices, dying, tmp_path / "a", lambda it: [At(STOP, stepped[it.rank].set)], **settings)
        released.set()
        snapshot = train.Snapshot.read(*train.Snapshots(tmp_path / "a").paths)
        ends = [trained(devices, list(map(Loader, shares)), tmp_path / name, **settings) for name in "ab"]
        return snapshot.iteration, [own.position for own in snapshot.ranks], *ends

    iteration, positions, resumed, unbroken = threaded(2, run)
    assert (iteration, positions, resumed[0]) == (STOP, [STOP * iter_size] * 2, STEPS)
    np.testing.assert_array_equal(resumed[1], unbroken[1])


@pytest.mark.parametrize("iter_size", [1, 3])
def test_a_loader_that_ends_early_stops_no_other_rank(team, tmp_path, iter_size):
    shares = shares_of([[4] * 11, [4] * 4])
    agreeing = trained(team(2), [shares[0], Loader(shares[1])], tmp_path / "a", iter_size=iter_size)
    without = trained(team(2), shares, tmp_path / "b", iter_size=iter_size)
    np.testing.assert_equal(agreeing, without)


@pytest.mark.parametrize("iter_size", [1, 3])
def test_a_wait_for_the_ranks_batches_that_times_out_is_taken_up_again(team, tmp_path, iter_size):
    """Each of rank 0's does, once."""
    shares, times_out = shares_of([[4] * STEPS] * 2), itertools.cycle([True, False])

    def work(worker):
        model, stream = Layered(worker.stream), worker.stream
        with (
            train.Prefetcher(Loader(shares[worker.rank]), stream) as batches,
            train.Solver(model, batches, SGD, stream=stream, comm=worker.comm, iter_size=iter_size) as solver,
        ):
            control = solver._intake.control

            def sometimes(usual, *args):
                if not worker.rank and next(times_out):
                    raise cb.Timeout
                return usual(*args)

            waits = ("_tell_of_next", "_wait_for_answer")
            with mock.patch.multiple(
                control, **{it: partial(sometimes, getattr(control, it)) for it in waits}
            ):
                while True:
                    with suppress(cb.Timeout):
                        solver.solve()
                        return solver.iteration, model.weights(stream)

    unbroken = trained(team(2), shares, tmp_path, iter_size=iter_size)
    np.testing.assert_equal(train.run_workers(team(2), work)[0], unbroken)


@pytest.mark.parametrize("kind", ["dealt", "behind a generator"])
def test_fit_finds_a_loaders_processes(team, monkeypatch, kind):
    (batches,), asked = shares_of([[4] * 4]), []
    monkeypatch.setattr(PeekableBatches, "next_is_safe", lambda _: asked.append(True))
    monkeypatch.setattr(multiprocessing, "active_children", lambda: ["a worker"] * (kind != "dealt"))
    data = Loader(batches) if kind == "dealt" else iter(Loader(batches))
    train.fit(lambda it: Layered(it.stream), data, SGD, team(2)).close()
    assert asked


def test_ranks_need_not_agree_on_each_batch_of_other_sources(team, monkeypatch):
    monkeypatch.delattr(PeekableBatches, "next_is_safe")
    shares = shares_of([[4] * 3] * 2)
    train.fit(lambda it: Layered(it.stream), lambda it: shares[it.rank], SGD, team(2)).close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loaders_death_may_come_ahead_of_its_signal(team, tmp_path, monkeypatch, ranks):
    def die():
        raise ConnectionResetError

    def wait_for_signal(requests, seconds, usual=StopRequests.wait_for_signal):
        terminate()
        return usual(requests, PATIENCE)

    *others, last = shares_of([[4] * STEPS] * ranks)
    loaders = [*others, Loader(last, STOP, die)]
    with pytest.raises(ConnectionResetError):
        trained(team(ranks), loaders, tmp_path)
    monkeypatch.setattr(StopRequests, "wait_for_signal", wait_for_signal)
    with pytest.raises(SystemExit):
        trained(team(ranks), loaders, tmp_path)
    assert train.Snapshot.read(*train.Snapshots(tmp_path).paths).iteration == STOP
