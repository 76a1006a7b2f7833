"""`fit` on columns, and on data that is sharded already."""

import threading

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.crews import free_address
from support.rules import caffe, samples
from support.running import all_succeed
from support.sharing import MOMENTUM, RATE, SGD, Layered, joined

DATA = samples(48)
PARTS = list(train.ArraySource(DATA, 4, epochs=1))


def weights_of(*args, model=Layered, **settings):
    with train.fit(lambda worker: model(worker.stream), *args, **settings) as fitted:
        return fitted.model.weights(fitted.stream)


def after_rounds(size):
    rounds = [joined(PARTS[first : first + size]) for first in range(0, len(PARTS), size)]
    return caffe(rounds, "SGD", RATE, mu=MOMENTUM)[0]


class Sharded:
    """As a DataLoader with a DistributedSampler."""

    def __init__(self, rank, size):
        self.sampler, self.rank, self.num_replicas = self, rank, size

    def __iter__(self):
        return iter(PARTS[self.rank :: self.num_replicas])


@pytest.mark.parametrize("data", [Sharded(0, 2), train.ArraySource(DATA, 4, size=2, epochs=1)])
def test_sharded_data_is_not_dealt_to_threads(team, data):
    with pytest.raises(ValueError, match="data is sharded already, for rank 0 of 2"):
        weights_of(data, SGD, team(2))
    with pytest.raises(ValueError, match="test is sharded already"):
        weights_of(PARTS, SGD, team(2), test=data)


@pytest.mark.only("host")
def test_under_a_launcher_sharded_data_is_each_ranks_own(stand_in, team, monkeypatch):
    """Threads stand in for the processes."""
    place, address = threading.local(), free_address()
    monkeypatch.setattr(cb.Comm, "launched", lambda: (place.rank, 2, place.rank))
    monkeypatch.setattr(
        cb.Comm, "from_env", lambda it, **named: cb.Comm.connect(it, address, place.rank, 2, **named)
    )

    def script(rank):
        place.rank = rank
        with pytest.raises(ValueError, match=f"this process runs rank {rank} of 2"):
            weights_of(Sharded(1 - rank, 2), SGD, team(2))
        return weights_of(Sharded(rank, 2), SGD, team(2))

    np.testing.assert_allclose(all_succeed(script, range(2)), [after_rounds(2)] * 2)


class Named(Layered):
    def forward_backward(self, stream, batch):
        return super().forward_backward(stream, tuple(batch[key] for key in sorted(batch)))


def test_columns_and_dealt_mappings_keep_their_keys(team):
    def named(arrays):
        return dict(reversed(list(zip("abc", arrays, strict=False))))

    for data, settings in [(named(DATA), {"batch_size": 8, "shuffle": False}), (list(map(named, PARTS)), {})]:
        np.testing.assert_allclose(weights_of(data, SGD, team(2), model=Named, **settings), after_rounds(2))


@pytest.mark.parametrize("error", [TypeError, NotImplementedError])
def test_batches_that_cannot_tell_their_length_are_gone_through_once(team, error):
    class Stream:
        def __iter__(self):
            return iter(PARTS)

        def __len__(self):
            raise error

    np.testing.assert_allclose(weights_of(Stream(), SGD, team(1), max_iter=100), after_rounds(1))
