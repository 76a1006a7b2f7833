"""Nullable columns are arrays of their own dtype, or are refused by name."""

from types import SimpleNamespace

import numpy as np
import pytest

from cudabind import train

VALUES = {"int64": [2**60 + 1, 0, 3], "uint8": [1, 2, 3], "float32": [0.5, 1, 2], "bool": [True, False, True]}
MASKED = {"int64": "Int64", "uint8": "UInt8", "float32": "Float32", "bool": "boolean"}


class Masked:
    """A stand-in for pandas' nullable Series, for where that is not installed."""

    def __init__(self, values, dtype):
        self.values, self.dtype = values, SimpleNamespace(numpy_dtype=np.dtype(dtype))

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, object)

    def isna(self):
        return np.array([it is None for it in self.values])

    def to_numpy(self, dtype, na_value=None):
        return np.array([na_value if it is None else it for it in self.values], dtype)


@pytest.fixture(params=["stand-in", "pandas", "pandas on arrow", "arrow"])
def table(request):
    def make(values, dtype):
        if request.param == "stand-in":
            return {"y": Masked(values, dtype)}
        if request.param == "pandas":
            pandas = pytest.importorskip("pandas")
            return pandas.DataFrame({"y": pandas.array(values, MASKED[dtype])})
        arrow = pytest.importorskip("pyarrow")
        made = arrow.table({"y": arrow.array(values, dtype)})
        if request.param == "arrow":
            return made
        return made.to_pandas(types_mapper=pytest.importorskip("pandas").ArrowDtype)

    return make


def whole(data):
    return next(iter(train.ArraySource(data, 3)))


@pytest.mark.parametrize("dtype", VALUES)
def test_a_complete_column_keeps_its_dtype(stream, table, dtype):
    data, expected = table(VALUES[dtype], dtype), np.array(VALUES[dtype], dtype)
    np.testing.assert_array_equal(whole(data)["y"], expected, strict=True)
    np.testing.assert_array_equal(whole((data["y"],))[0], expected, strict=True)
    with train.Prefetcher([data], stream) as batches:
        np.testing.assert_array_equal(stream.download(next(batches)["y"]), expected, strict=True)


def test_a_missing_float_is_nan(table):
    got = whole(table([1, None, 2], "float32"))["y"]
    np.testing.assert_array_equal(got, np.float32([1, np.nan, 2]), strict=True)


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_any_other_missing_value_is_refused_by_name(table, dtype):
    with pytest.raises(ValueError, match=r"column \['y'\] has 1 missing value"):
        whole(table([*VALUES[dtype][:2], None], dtype))


def test_nullable_columns_make_a_matrix():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 2, 3], "b": [0.5, None, 2]}).convert_dtypes()
    np.testing.assert_array_equal(whole((frame,))[0], np.array([[1, 0.5], [2, np.nan], [3, 2]]), strict=True)


def test_a_missing_integer_is_refused_inside_a_tuple_too(table):
    data = table([1, None, 2], "int64")
    for field in (data["y"], data):
        with pytest.raises(ValueError, match=r"column \[0\].* has 1 missing value"):
            whole((field,))


@pytest.mark.parametrize("library", ["pandas", "pyarrow"])
def test_a_categorical_of_integers_is_no_different(library):
    module = pytest.importorskip(library)

    def column(values):
        return module.Categorical(values) if library == "pandas" else module.array(values).dictionary_encode()

    np.testing.assert_array_equal(whole({"y": column([4, 7, 4])})["y"], np.array([4, 7, 4]), strict=True)
    with pytest.raises(ValueError, match=r"column \['y'\] has 1 missing value"):
        whole({"y": column([4, None, 4])})
