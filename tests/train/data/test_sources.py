import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cudabind import train


def rows_of(source):
    return [batch.tolist() for (batch,) in source]


def test_batches_come_in_order_with_a_short_last_one():
    assert rows_of(train.ArraySource(np.arange(5), 2, epochs=2)) == [[0, 1], [2, 3], [4]] * 2
    assert rows_of(train.ArraySource(np.arange(5), 2, epochs=1, drop_last=True)) == [[0, 1], [2, 3]]
    assert rows_of(itertools.islice(train.ArraySource(np.arange(2), 3), 50)) == [[0, 1]] * 50
    assert rows_of(train.ArraySource(np.arange(0), 3)) == []


def test_each_epoch_and_seed_has_its_own_order_that_repeats():
    def orders(seed):
        return rows_of(train.ArraySource(np.arange(50), 50, shuffle=True, seed=seed, epochs=2))

    assert orders(1) == orders(1)
    assert len({tuple(order) for order in [*orders(1), *orders(2), range(50)]}) == 5


SMALL = st.tuples(st.integers(0, 40), st.integers(1, 6))
LARGE = st.tuples(st.integers(4090, 40_000), st.integers(100, 9000))


@given(sizes=SMALL | LARGE, size=st.integers(1, 4), shuffle=st.booleans(), drop_last=st.booleans())
def test_shards_make_up_the_combined_batch(sizes, size, shuffle, drop_last):
    rows, batch_size = sizes

    def batches(batch_size, rank, size):
        numbers = np.arange(rows)
        return rows_of(train.ArraySource(numbers, batch_size, shuffle, 3, rank, size, 1, drop_last=drop_last))

    combined = batches(batch_size * size, 0, 1)
    seen = list(itertools.chain(*combined))
    assert len(seen) == len(set(seen)) == rows - drop_last * (rows % (batch_size * size))
    assert set(seen) <= set(range(rows))
    assert all(len(batch) == batch_size * size for batch in combined[: None if drop_last else -1])
    for whole, *shares in zip(
        combined, *(batches(batch_size, rank, size) for rank in range(size)), strict=True
    ):
        assert sorted(itertools.chain(*shares)) == sorted(whole)


@pytest.mark.parametrize("rows", [4096, 4097, 60_000])
def test_a_shuffle_mixes_as_a_random_permutation_does(rows):
    def orders(epochs):
        return np.array(rows_of(train.ArraySource(np.arange(rows), rows, shuffle=True, epochs=epochs)))

    def is_uniform(*numbers):
        counts, *_ = np.histogramdd([it.ravel() for it in numbers], 16, [(0, rows)] * len(numbers))
        return stats.chisquare(counts.ravel()).pvalue > 1e-4

    order = orders(8)
    assert is_uniform(order, np.broadcast_to(np.arange(rows), order.shape))
    assert is_uniform(order[:-1], order[1:])  # one epoch and the next
    for distance in (1, 2, math.isqrt(rows - 1) + 1):
        assert is_uniform(order[:, :-distance], order[:, distance:])
        assert is_uniform((order[:, :-distance] - order[:, distance:]) % rows)
        assert is_uniform((order[:, :-distance] - order[:, distance:]) % 16 * rows // 16 + 1)


def test_the_order_that_saved_positions_rely_on_stays_as_it_is():
    def first(rows):
        return next(iter(train.ArraySource(np.arange(rows), 5, shuffle=True, seed=1)))[0].tolist()

    assert [first(10), first(60_000)] == [[2, 6, 8, 3, 9], [38083, 55276, 31893, 6720, 2075]]


def test_an_epoch_of_billions_of_rows_starts_without_an_array_of_them():
    source = train.ArraySource(np.broadcast_to(np.int8(1), 5 * 10**9), 4096, shuffle=True)
    rows = source._rows_of(10**6)
    assert len(set(rows.tolist())) == 4096
    assert 2**32 < rows.max() < 5 * 10**9


def test_fields_stay_together_in_any_layout():
    numbers = np.arange(20)
    images = np.asfortranarray(numbers[:, None, None] * np.ones((2, 3))).astype(">f4")
    images.flags.writeable = False
    for x, y in train.ArraySource((images, numbers), 8, shuffle=True, epochs=1):
        assert x.dtype == np.float32
        assert (x == y[:, None, None]).all()


@pytest.mark.parametrize(
    ("arrays", "settings", "error", "cause"),
    [
        ((np.ones(3), np.ones(4)), {}, ValueError, r"differ in length: \[3, 4\]"),
        ((np.array([{}]),), {}, TypeError, "Python objects"),
        ((), {}, ValueError, "at least one array"),
        (np.ones(3), {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        (np.ones(3), {"rank": 2, "size": 2}, ValueError, "rank 2 is outside"),
    ],
)
def test_bad_sources_are_refused(arrays, settings, error, cause):
    with pytest.raises(error, match=cause):
        train.ArraySource(arrays, **{"batch_size": 1, **settings})
