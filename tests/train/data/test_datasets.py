import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.sources.loaders import Loaders, Tuner, this_reader
from support.feeding import as_indexed, assert_same_batches, downloaded, our_threads
from support.ledger import live_bytes
from support.running import PATIENCE


class Dataset:
    def __init__(self, sample, rows=20):
        self.sample, self.rows = sample, rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return self.sample(row)


@pytest.mark.parametrize("threads", [1, 3, None])
def test_samples_arrive_in_an_array_sources_order(stream, threads):
    images, order = np.random.default_rng(0).random((20, 3, 4)).astype(">f4"), {"shuffle": True, "epochs": 2}
    source = train.DatasetSource(Dataset(lambda row: (images[row], row)), 8, threads=threads, **order)
    with source, train.Prefetcher(source, stream) as batches:
        assert_same_batches(downloaded(stream, batches), as_indexed((images, np.arange(20)), 8, **order))
    with pytest.raises(cb.Closed, match="DatasetSource"):
        list(source)


def test_nested_samples_keep_their_keys():
    def sample(row):
        parts = [
            ("views", [np.full(2, row), np.full(3, -row)]),
            ("tokens", [row, 7]),
            ("box", {"w": row / 2}),
        ]
        return dict(parts[:: -1 if row else 1])

    [batch] = train.DatasetSource(Dataset(sample, 2), 2, epochs=1)
    expected = {"views": [[[0, 0], [1, 1]], [[0] * 3, [-1] * 3]], "tokens": [[0, 7], [1, 7]]}
    np.testing.assert_equal(batch, expected | {"box": {"w": [0, 0.5]}})


def test_samples_load_at_once_and_land_in_order_whichever_ends_first():
    done = [threading.Event() for _ in range(5)]

    def sample(row):
        if source_made and row < 3:
            assert done[row + 1].wait(PATIENCE)
        done[row].set()
        return row

    source_made = False
    source = train.DatasetSource(Dataset(sample, 4), 4, threads=4, epochs=1)
    source_made = True
    assert [rows.tolist() for (rows,) in source] == [[0, 1, 2, 3]]


def test_random_streams_differ_by_row_rank_epoch_and_seed_and_repeat_for_any_threads():
    def draws(threads=4, **order):
        dataset = Dataset(lambda _: np.array([train.sample_random().random() for _ in range(2)]))
        return np.concatenate(
            [x for (x,) in train.DatasetSource(dataset, 4, threads=threads, epochs=2, **order)]
        )

    assert (draws() == draws(threads=1)).all()
    assert len(np.unique([*draws(rank=0, size=2), *draws(rank=1, size=2), *draws(seed=1)])) == 160
    with pytest.raises(cb.Error, match="__getitem__"):
        train.sample_random()


def test_the_earliest_samples_exception_comes_in_its_batchs_place(stream):
    later_failed = threading.Event()

    def sample(row):
        if row == 5:
            later_failed.wait(PATIENCE)
        if row in (5, 6):
            later_failed.set()
            raise OSError(f"no image {row}")
        return row

    with train.Prefetcher(train.DatasetSource(Dataset(sample), 4, threads=4), stream) as batches:
        assert stream.download(*next(batches)).tolist() == [0, 1, 2, 3]
        with pytest.raises(OSError, match="no image 5\nRaised while loading sample 5") as caught:
            next(batches)
    assert "sample" in [entry.name for entry in caught.traceback]
    del caught


def test_closing_loads_no_further_samples(stream):
    entered, released, loaded = threading.Semaphore(0), threading.Event(), []

    def sample(row):
        loaded.append(row)
        if row:
            entered.release()
            released.wait(PATIENCE)
        return row

    with train.DatasetSource(Dataset(sample), 20, threads=2) as source, train.Prefetcher(source, stream):
        assert all(entered.acquire(timeout=PATIENCE) for _ in range(2))
    released.set()
    for thread in our_threads():
        thread.join(PATIENCE)
    assert not our_threads()
    assert sorted(loaded) == [0, 0, 1, 2]


def test_an_empty_dataset_gives_no_batches(stream):
    with train.Prefetcher(train.DatasetSource([], 4), stream, transform=train.Transform()) as batches:
        assert list(batches) == []


@pytest.mark.parametrize(
    ("samples", "error", "cause"),
    [
        ([np.ones(2), np.ones(1)], ValueError, r"shape changes: a row of sample 1 is \(1,\), but .* \(2,\)"),
        (
            [(0, 1), (0, 1.5)],
            TypeError,
            r"dtype changes: sample 1\[1\] is float64, but sample 0\[1\] is int64",
        ),
        ([{"x": 1}, {"y": 1}], ValueError, "sample 1 has the fields .*'y'.*, but sample 0 had .*'x'"),
        ([(1, 2), (1, None)], ValueError, "sample 1 has the fields"),
        ([()], ValueError, "no fields"),
        (iter([]), TypeError, "__len__ and __getitem__"),
    ],
)
def test_bad_samples_are_named(samples, error, cause):
    with pytest.raises(error, match=cause):
        list(train.DatasetSource(samples, 2, epochs=1))


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        ({1: 16, 2: 8, 4: 4, 8: 2, 16: 1}, 16),  # waits for a disk
        ({1: 4, 2: 2, 4: 1, 8: 1, 16: 1.05}, 4),  # computes without the GIL, on four cores
        ({1: 1, 2: 3.1, 4: 3, 8: 2.9, 16: 2.9}, 1),  # holds the GIL
    ],
)
def test_the_number_of_threads_settles_on_the_fastest(seconds, best):
    tuner, used = Tuner(), []
    for _ in range(200):
        used.append(tuner.threads)
        tuner.learn(seconds[tuner.threads])
    assert used[40:].count(best) > 0.9 * 160


def test_a_list_of_numbers_is_one_field():
    [(tokens,)] = train.DatasetSource([[1, 2, 3], [4, 5, 6]], 2, epochs=1)
    assert tokens.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_an_unknown_setting_is_named():
    with pytest.raises(TypeError, match="no setting 'num_workers'"):
        train.DatasetSource([1], 2, num_workers=3)


def test_an_exception_does_not_leave_the_slots_to_the_garbage_collector(device, stream):
    gc.disable()
    try:
        with train.Prefetcher(
            train.DatasetSource(Dataset(lambda row: 1 / (1 - row)), 4, threads=1), stream
        ) as batches:
            with contextlib.suppress(ZeroDivisionError):
                next(batches)
            assert batches.position == 0
        device.synchronize()
        assert live_bytes(device) == (0, 0)
    finally:
        gc.enable()


def test_a_helper_that_comes_late_does_not_keep_what_was_read(monkeypatch):
    """Such as an HDF5 file, which cannot be written again while anything refers to it."""
    arrived, released = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def held_back():
        arrived.set()
        released.wait(PATIENCE)
        yield

    monkeypatch.setattr(this_reader, "surroundings", held_back)
    dataset = Dataset(lambda _: arrived.wait(PATIENCE))
    kept = weakref.ref(dataset)
    try:
        Loaders(2).run(dataset.__getitem__, 2)
        del dataset
        assert arrived.is_set()
        assert kept() is None
    finally:
        released.set()
