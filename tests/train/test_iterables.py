import numpy as np
import pytest

from cudabind import train
from support.feeding import assert_same_batches, downloaded


def through(stream, source, **settings):
    with train.Prefetcher(source, stream, **settings) as batches:
        return downloaded(stream, batches)


@pytest.mark.parametrize("pack", [tuple, list, lambda arrays: dict(zip("xy", arrays, strict=True))])
def test_ready_batches_arrive_with_a_short_and_an_empty_one(stream, pack):
    random = np.random.default_rng(0)
    expected = [(random.random((rows, 40_000)), np.arange(rows)) for rows in (4, 4, 0, 1)]
    given = [pack([x if len(x) == 4 else np.asfortranarray(x), y.astype(">i8")]) for x, y in expected]
    assert_same_batches(through(stream, iter(given)), expected)


def test_a_generator_may_reuse_its_array(stream):
    def loader():
        array = np.zeros(2)
        for _ in range(9):
            yield array
            array += 1

    assert [x[0] for (x,) in through(stream, loader())] == list(range(9))
    assert [x[0] for (x,) in through(stream, loader(), position=7)] == [7, 8]


def test_an_empty_iterable_gives_no_batches(stream):
    assert through(stream, []) == []


def test_a_larger_batch_needs_its_size_given(stream):
    given = [np.ones(2), np.ones(3)]
    with pytest.raises(ValueError, match="batch 1 has 3 rows, but there is room for 2"):
        through(stream, given)
    assert [len(x) for (x,) in through(stream, train.IterableSource(given, 3))] == [2, 3]


@pytest.mark.parametrize(
    ("second", "error", "cause"),
    [
        ((np.ones((2, 4)), np.ones(2)), ValueError, r"shape changes: a row of batch 1\[0\] is \(4,\)"),
        ((np.ones((2, 3)), np.ones(2, "int8")), TypeError, r"dtype changes: batch 1\[1\] is int8"),
        ((np.ones((2, 3)), np.ones(1)), ValueError, r"batch 1 differ in length: \[2, 1\]"),
        ((np.ones((2, 3)), 1.0), ValueError, "0-d"),
        ((np.ones((2, 3)),), ValueError, "batch 1 has the fields"),
        (None, ValueError, "batch 1 has the fields"),
        ((np.ones((2, 3)), np.array([{}, {}])), TypeError, "Python objects"),
    ],
)
def test_a_batch_that_changes_is_named_after_the_good_ones(stream, second, error, cause):
    with train.Prefetcher([(np.ones((2, 3)), np.ones(2)), second], stream) as batches:
        assert (stream.download(next(batches)[0]) == 1).all()
        with pytest.raises(error, match=cause):
            next(batches)


def test_a_generator_cannot_go_back(stream):
    with train.Prefetcher((np.ones(1) for _ in range(3)), stream) as batches:
        next(batches)
        batches.seek(0)
        with pytest.raises(ValueError, match="a generator can be read only once"):
            next(batches)
