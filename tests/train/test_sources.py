import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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


@given(rows=st.integers(1, 40), batch_size=st.integers(1, 6), size=st.integers(1, 4), shuffle=st.booleans())
def test_shards_make_up_the_combined_batch(rows, batch_size, size, shuffle):
    def batches(batch_size, rank, size):
        return rows_of(train.ArraySource(np.arange(rows), batch_size, shuffle, 3, rank, size, epochs=1))

    combined = batches(batch_size * size, 0, 1)
    assert sorted(itertools.chain(*combined)) == list(range(rows))
    for whole, *shares in zip(
        combined, *(batches(batch_size, rank, size) for rank in range(size)), strict=True
    ):
        assert sorted(itertools.chain(*shares)) == sorted(whole)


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
