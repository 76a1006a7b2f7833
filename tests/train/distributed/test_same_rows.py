"""Ranks whose datasets would give the same rows are refused, and no others."""

import os
import random
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from cudabind import train
from cudabind.train.data.sources.fingerprints import fingerprint

pytestmark = pytest.mark.filterwarnings("error:.*the same rows")

DATA = np.arange(120, dtype="float32").reshape(40, 3)


class Idle:
    def __init__(self, worker):
        self.parameters = train.Parameters(worker.device, {"w": 1})
        self.loss = worker.device.zeros(1, "float32")

    def forward_backward(self, stream, batch):
        return self.loss


class Augmenting:
    def __init__(self, data, augment):
        self.data, self.augment, self.generator = data.copy(), augment, np.random.default_rng()
        self.lock, self.names = threading.Lock(), {"ant", "bee", "cat"}

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        return self.augment(self.data[row], self.generator), row % 7


AUGMENTATIONS = {
    "none": lambda x, own: x,
    "global": lambda x, own: x + np.random.random(3),
    "own": lambda x, own: x + own.random(3),
    "sample_random": lambda x, own: x + train.sample_random().random(3),
}


def fit(devices, dataset, **settings):
    def source(worker):
        return train.DatasetSource(dataset(worker.rank), 4, seed=worker.rank, epochs=1, **settings)

    with train.fit(Idle, source, train.SGD(1), devices) as fitted:
        return fitted.iteration


@pytest.mark.parametrize("threads", [1, None])
@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_equal_datasets_are_refused(team, kind, threads):
    with pytest.raises(ValueError, match="ranks 0 and 1 would train on the same rows"):
        fit(team(2), lambda rank: Augmenting(DATA, AUGMENTATIONS[kind]), threads=threads)


@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_datasets_that_only_begin_alike_are_taken(team, kind):
    def dataset(rank):
        return Augmenting(np.r_[DATA[:8], DATA[8:] + rank], AUGMENTATIONS[kind])

    assert fit(team(2), dataset) == 10


def test_data_that_a_function_encloses_counts(team):
    def dataset(rank):
        return Augmenting(DATA, lambda x, own: x + rank + own.random(3))

    assert fit(team(2), dataset) == 10


def test_one_dataset_with_a_collate_function_for_each_ranks_data_is_taken(team):
    rows = range(20)

    def source(worker):
        return train.DatasetSource(rows, 4, collate=lambda at: DATA[worker.rank :: 2][at], epochs=1)

    train.fit(Idle, source, train.SGD(1), team(2)).close()


@pytest.mark.parametrize("kind", ["arrays", "dataset", "file"])
def test_sources_are_refused_only_for_the_same_rows(team, tmp_path, kind):
    make = {"arrays": train.ArraySource, "dataset": train.DatasetSource, "file": train.NpySource}[kind]

    def run(*settings, other=DATA):
        def source(worker):
            np.save(path := tmp_path / f"{worker.rank}.npy", data := (DATA, other)[worker.rank].copy())
            return make(path if kind == "file" else data, 4, **settings[worker.rank])

        train.fit(Idle, source, train.SGD(1), team(2), steps=1).close()

    run({}, {}, other=DATA + 1)
    run({"size": 2}, {"size": 2, "rank": 1})
    run({"shuffle": True}, {"shuffle": True, "seed": 1})
    with pytest.raises(ValueError, match="the same rows"):
        run({}, {"seed": 1, "epochs": 2})


class Making:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return self.make(row)


def unlabelled(row):
    return DATA[row] + np.random.random(3), 0


@pytest.mark.parametrize(
    "make", [unlabelled, lambda row: np.random.random(3), lambda row: train.sample_random().random(3)]
)
def test_random_samples_that_may_be_each_ranks_own_only_warn(team, make):
    with pytest.warns(RuntimeWarning, match="may train on the same rows"):
        assert fit(team(2), lambda rank: Making(make)) == 10


def test_samples_of_one_seed_are_refused(team):
    dataset = Making(lambda row: train.sample_random().random(3))
    with pytest.raises(ValueError, match="the same rows"):
        train.fit(Idle, lambda worker: train.DatasetSource(dataset, 4, epochs=1), train.SGD(1), team(2))


def test_a_sharded_dataset_is_neither_pickled_nor_probed(team):
    touched = []

    class Watched(Making):
        def __getstate__(self):
            touched.append("pickled")

    def source(worker):
        dataset = Watched(lambda row: touched.append(row) or DATA[row])
        return train.DatasetSource(dataset, 4, rank=worker.rank, size=2, epochs=1)

    train.fit(Idle, source, train.SGD(1), team(2)).close()
    assert sorted(touched, key=str) == sorted([0, 0, *range(40)], key=str)


def test_each_ranks_own_stream_of_samples_loses_none(team):
    streams = [(np.float32(n) for n in range(rank, 1000, 2)) for rank in (0, 1)]
    fit(team(2), lambda rank: Making(lambda row: next(streams[rank])), threads=1)
    assert [next(it) for it in streams] == [82, 83]


def test_a_long_text_is_not_copied():
    text = "a" * (20 << 20)
    tracemalloc.start()
    try:
        assert fingerprint(text) not in (None, fingerprint("b" * 9))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def contents_mark(dataset):
    return train.DatasetSource(dataset, 4)._names()[-1]


def test_another_process_has_the_same_mark():
    program = "from test_same_rows import *; print(contents_mark(Augmenting(DATA, AUGMENTATIONS['own'])))"
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    marks = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(marks) == 1


def test_a_bad_sample_is_raised_in_its_batchs_place():
    source = train.DatasetSource(Augmenting(DATA, lambda x, own: 1 // int(x[0] != 117)), 4, epochs=1)
    source._probe([])
    with pytest.raises(ZeroDivisionError, match="sample 39"):
        list(source)


def test_comparing_leaves_one_threads_global_draws_as_they_were():
    def batches(compare):
        random.seed(0)
        np.random.seed(0)
        dataset = Augmenting(DATA, lambda x, own: random.random() + np.random.random())
        source = train.DatasetSource(dataset, 4, threads=1, epochs=1)
        if compare:
            source._probe([])
        return list(source)

    np.testing.assert_equal(batches(True), batches(False))
