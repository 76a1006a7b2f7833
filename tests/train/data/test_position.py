import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from support.feeding import Counting, assert_same_batches, downloaded
from support.running import GLANCE, PATIENCE


class Noisy:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.images[row], train.sample_random().random()


SOURCES = {
    "arrays": lambda images, **order: train.ArraySource(images, 3, **order),
    "dataset": lambda images, **order: train.DatasetSource(Noisy(images), 3, threads=2, **order),
    "iterable": lambda images, **order: train.IterableSource(
        list(train.ArraySource(images, 3, **order | {"epochs": 1})), 3, epochs=3, seed=4
    ),
}


@given(
    kind=st.sampled_from(sorted(SOURCES)),
    rows=st.integers(0, 14),
    rank=st.integers(0, 1),
    drop_last=st.booleans(),
    depth=st.integers(1, 4),
    stop=st.integers(0, 10),
    again=st.integers(0, 10),
)
def test_a_resumed_run_gives_the_batches_of_an_unbroken_one(
    stream, kind, rows, rank, drop_last, depth, stop, again
):
    images = np.random.default_rng(0).integers(0, 256, (rows, 5, 5, 1), "uint8")

    def prefetcher(position=0):
        source = SOURCES[kind](images, shuffle=True, seed=4, rank=rank, size=2, epochs=3, drop_last=drop_last)
        transform = train.Transform(crop=3, mirror=True)
        return train.Prefetcher(source, stream, depth, transform=transform, position=position)

    with prefetcher() as batches:
        unbroken = downloaded(stream, batches)
    with prefetcher() as batches:
        before = downloaded(stream, itertools.islice(batches, stop))
    assert batches.position == len(before)
    with prefetcher(batches.position) as batches:
        assert_same_batches(before + downloaded(stream, batches), unbroken)
        for count in (1, 99):  # after the end, and with batches fetched ahead
            batches.seek(again)
            assert_same_batches(
                downloaded(stream, itertools.islice(batches, count)), unbroken[again:][:count]
            )


def test_the_position_does_not_count_batches_that_were_fetched_ahead(stream):
    ahead = threading.Event()
    with train.Prefetcher(Counting(lambda index: index == 3 and ahead.set()), stream, 4) as batches:
        next(batches)
        assert ahead.wait(PATIENCE)
        assert batches.position == 1


def test_epoch_gives_what_is_left_of_the_current_one(stream):
    with train.Prefetcher(train.ArraySource(np.arange(5), 2, epochs=3), stream, position=1) as batches:
        epochs = [[stream.download(x).tolist() for (x,) in batches.epoch()] for _ in range(3)]
        with pytest.raises(ValueError, match="no epoch is left after batch 9"):
            list(batches.epoch())
    assert epochs == [[[2, 3], [4]], [[0, 1], [2, 3], [4]], [[0, 1], [2, 3], [4]]]


def test_a_batch_that_failed_can_be_skipped(stream):
    with train.Prefetcher(Counting(lambda index: 1 / (1 - index)), stream) as batches:
        with pytest.raises(ZeroDivisionError):
            list(batches)
        batches.seek(batches.position + 1)
        assert stream.download(*next(batches))[0] == 2


def test_seeking_does_not_overwrite_the_batch_in_use(device, stream, gate):
    seen = device.zeros((2, 256), "int32")
    with train.Prefetcher(Counting(), stream) as batches:
        gate.stall(stream)
        stream.copy(seen[0], *next(batches))
        batches.seek(50)
        stream.copy(seen[1], *next(batches))
        gate.open()
        assert (stream.download(seen).T == [0, 50]).all()


def test_after_a_seek_the_source_is_not_read_by_two_threads_at_once(stream):
    entered, released, sought = threading.Event(), threading.Event(), threading.Event()

    def before(index):
        (sought if index else entered).set()
        released.wait(PATIENCE)

    with train.Prefetcher(Counting(before), stream) as batches:
        assert entered.wait(PATIENCE)
        batches.seek(9)
        assert not sought.wait(GLANCE)
        released.set()
        assert (stream.download(*next(batches)) == 9).all()


def test_an_epoch_goes_on_after_a_timeout_and_says_why_not_after_a_failure(stream):
    ready = threading.Event()
    source = Counting(lambda index: ready.wait(PATIENCE) and 1 / (2 - index))
    with train.Prefetcher(source, stream, timeout=GLANCE) as batches:
        epoch = batches.epoch()
        with pytest.raises(cb.Timeout):
            next(epoch)
        batches._timeout = None
        ready.set()
        assert [stream.download(*next(epoch))[0] for _ in range(2)] == [0, 1]
        with pytest.raises(ZeroDivisionError):
            next(epoch)
        with pytest.raises(ValueError, match="failed at batch 2: go on with `seek`"):
            next(batches.epoch())
