import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from support.running import all_succeed

LAYOUTS = {
    "plain": lambda array: array,
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1],
    "every other row": lambda array: array[::2],
    "big-endian": lambda array: array.astype(">i4"),
}


@pytest.fixture(autouse=True)
def _many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))


@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    width=st.sampled_from([0, 1, 7, 3000]),
    count=st.integers(0, 200),
    seed=st.integers(0, 99),
)
def test_gather_matches_fancy_indexing(layout, width, count, seed):
    random = np.random.default_rng(seed)
    array = LAYOUTS[layout](random.integers(0, 2**31, (20, width), "int32"))
    labels, rows = np.arange(len(array)).astype(ml_dtypes.bfloat16), random.integers(0, len(array), count)
    outs = np.full((count + 1, width), -1, "int32"), np.zeros(count, labels.dtype)
    cb.gather_rows(outs, (array, labels), rows)
    np.testing.assert_array_equal(outs[0][:count], array[rows])
    assert (outs[0][count] == -1).all()
    assert (outs[1] == rows).all()


def test_threads_share_the_helpers():
    array = np.random.default_rng(0).random((500, 1000))

    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(30):
            rows, out = random.integers(0, 500, 150), np.zeros((150, 1000))
            cb.gather_rows([out], [array], rows)
            assert (out == array[rows]).all()

    all_succeed(work, range(4))


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_outside_the_array_is_refused_before_any_write(row):
    out = np.zeros((2, 2))
    with pytest.raises(IndexError, match=f"row {row} is outside"):
        cb.gather_rows([out], [np.ones((3, 2))], [0, row])
    assert not out.any()


def test_mismatches_are_refused():
    array, out = np.ones((3, 2)), np.zeros((1, 2))
    for error, cause, arguments in [
        (ValueError, "size mismatch", ([out], [array], [0, 1])),
        (ValueError, "size mismatch", ([out, out], [array, array[:1]], [2])),
        (TypeError, "dtype mismatch", ([out.astype("float32")], [array], [0])),
        (TypeError, "lists or tuples", (array, array, [0])),
        (ValueError, "read-only", ([np.broadcast_to(out, (1, 2))], [array], [0])),
        (ValueError, "overlaps", ([array[:1]], [array[::-1]], [0])),
        (ValueError, "overlaps", ([array, out], [array.copy(), array], [0])),
        (ValueError, "overlaps", ([array, out], [array.copy("F"), array], [0])),
    ]:
        with pytest.raises(error, match=cause):
            cb.gather_rows(*arguments)
