"""Takes columns, a sample or a ready batch apart into arrays and other objects, and puts a batch together.

It imports neither pandas nor Arrow.
"""

import array as std_array
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import as_numpy
from cudabind.train.batches import leaves, map_leaves
from cudabind.train.data.sources.protocol import Build, Field

_NUMBERS = (bool, int, float, complex)
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__dlpack__"


def has_columns(data: object) -> bool:
    """A mapping, such as an .npz, or a table."""
    return isinstance(data, Mapping) or is_table(data)


def is_table(data: object) -> bool:
    """Of Arrow's or pandas', or one like those."""
    return _names_of(data) is not None


def table_as_dict(table: object) -> dict[Any, object]:
    columns = Columns(table)
    found = columns.arrays | {path: column.tolist() for path, column in columns.objects.items()}
    return dict(map_leaves(found.__getitem__, columns.outline))


def as_field(data: Any, path: str) -> NDArray[Any]:
    """One array, of an array, a column or a whole table. It holds objects only if they are no numbers."""
    if (names := _names_of(data)) is None:
        return column_as_numpy(data, f"column {path}")
    # First, since the whole table would hide a missing integer as NaN.
    columns = [column_as_numpy(data[name], f"column {path}[{name!r}]") for name in names]
    if not (array := as_numpy(data)).dtype.hasobject:
        return array
    return np.column_stack(columns) if columns and all(it.dtype.kind in "biuf" for it in columns) else array


def _names_of(table: Any) -> list[Any] | None:
    kind = type(table)  # since a Series offers its index's labels as attributes
    if hasattr(kind, "column_names") and hasattr(kind, "column"):
        return list(table.column_names)
    return list(table.columns) if hasattr(kind, "columns") and hasattr(kind, "to_numpy") else None


class Columns:
    """By their paths in `outline`, as in `Parts`. Those of text and other objects stay on the host."""

    def __init__(self, data: Any) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.objects: dict[str, NDArray[Any]] = {}
        self.outline: object
        if has_columns(data):
            self.outline = self._named(data, "")
        else:
            fields = {f"[{n}]": it for n, it in enumerate(data if isinstance(data, tuple | list) else [data])}
            # A table among the arrays is one matrix, as in (frame[features], frame["label"]).
            self.outline = tuple(
                self._named(it, path) if isinstance(it, Mapping) else self._add(as_field(it, path), path)
                for path, it in fields.items()
            )

    def _named(self, data: Any, path: str) -> object:
        names = list(data) if isinstance(data, Mapping) else _names_of(data)
        if names is None:
            return self._add(_column(data, path), path)
        if len(set(names)) < len(names):
            raise ValueError(f"a table's columns need names of their own, but it has {names}")
        return {name: self._named(data[name], f"{path}[{name!r}]") for name in names}

    def _add(self, array: NDArray[Any], path: str) -> str:
        (self.objects if array.dtype == object else self.arrays)[path] = array
        return path


def _unnested(value: Any) -> Any:
    """Arrow gives a list of lists as an array of arrays."""
    return list(map(_unnested, value)) if isinstance(value, np.ndarray) and value.dtype == object else value


def _column(values: Any, path: str) -> NDArray[Any]:
    if not isinstance(values, list | tuple):
        if (array := column_as_numpy(values, f"column {path}")).dtype.kind in "UT":
            return array.astype(object)
        if array.dtype != object or array.ndim != 1:
            return array
        values = _unnested(array)  # as a table has a vector for each row
    if not (values and isinstance(values[0], str | bytes)):
        with suppress(ValueError):  # rows of several shapes
            if (whole := as_numpy(values)).dtype.kind not in "OSU":
                return whole
    return np.fromiter(values, object, len(values))


def column_as_numpy(column: Any, what: str) -> NDArray[Any]:
    """Numbers keep their dtype, where NumPy would make them objects, or floats for one missing value."""
    dtype = getattr(getattr(column, "dtype", None), "numpy_dtype", None)
    if dtype is not None and dtype.kind in "biuf" and hasattr(column, "isna"):  # pandas'
        if dtype.kind == "f":
            return as_numpy(column.to_numpy(dtype=dtype, na_value=np.nan))
        _require_complete(int(column.isna().sum()), column.dtype, what)
        return as_numpy(column.to_numpy(dtype=dtype))
    categories = getattr(getattr(column, "dtype", None), "categories", None)
    if categories is not None and categories.dtype.kind in "biu":
        _require_complete(int(column.isna().sum()), categories.dtype, what)
    if hasattr(column, "null_count"):  # Arrow's, whose categorical types have an index
        kind: Any = getattr(column, "type", "")
        kind = kind.value_type if hasattr(kind, "index_type") else kind
        if str(kind).startswith(("bool", "int", "uint")):
            _require_complete(column.null_count, kind, what)
    return as_numpy(column)


def _require_complete(missing: int, dtype: object, what: str) -> None:
    if missing:
        raise ValueError(
            f"{what} has {missing} missing value(s), which an array of {dtype} cannot hold. Fill them, drop "
            "their rows, or cast the column to a float type, which has NaN for them."
        )


class Parts:
    """Leaves go by where they are in the item, such as "[0]" or "['label']". `outline` has those paths.

    A sample's numbers become arrays however they nest, to be stacked. In a ready batch only a flat list of
    them does, and not one that is a row's: those are Python's own, as the user's code expects.

    Once a first batch has told, `fields` are the paths of arrays that are no single row's, and `is_rows` says
    that the batch itself is a list of rows. Any other array in a list of rows or an inner one is `listed`.
    """

    def __init__(
        self,
        item: object,
        *,
        is_sample: bool,
        fields: Collection[str] | None = None,
        is_rows: bool = False,
    ) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.objects: dict[str, object] = {}
        self.listed: set[str] = set()
        self.has_mapping = False
        self._is_sample, self._fields, self._is_rows = is_sample, fields, is_rows
        self.outline = self._collect(table_as_dict(item) if is_table(item) else item, "", False)

    def _collect(self, item: Any, path: str, is_inner: bool) -> Any:
        if isinstance(item, Mapping):
            self.has_mapping = True
            return {key: self._collect(value, f"{path}[{key!r}]", is_inner) for key, value in item.items()}
        is_listed = is_inner and self._fields is not None and path not in self._fields
        array = None
        if not isinstance(item, tuple | list):
            if _is_array(item) or (self._is_sample and isinstance(item, Number)):
                array = None if (field := as_field(item, path)).dtype.hasobject else field
        elif not (path or _is_numbers(item)):
            return self._collect_each(item, path)
        elif not is_listed and self._is_one_array(item, path):
            try:
                array = as_numpy(item)
            except ValueError:  # rows of several lengths
                return self._collect_each(item, path)
        elif _has_structure(item) if self._is_sample else _holds_arrays(item):
            return self._collect_each(item, path)
        if array is None:
            self.objects[path] = item
        else:
            self.arrays[path] = array
            if is_listed:
                self.listed.add(path)
        return path

    def _is_one_array(self, items: Sequence[object], path: str) -> bool:
        if not items:
            return self._is_sample or path in (self._fields or ())
        return _nests_numbers(items) if self._is_sample else _is_numbers(items) or all(map(_is_scalar, items))

    def _collect_each(self, items: Sequence[object], path: str) -> Sequence[object]:
        is_inner = bool(path) or self._is_rows
        each = [self._collect(value, f"{path}[{number}]", is_inner) for number, value in enumerate(items)]
        return tuple(each) if isinstance(items, tuple) else each

    def shaped(self, flat: bool) -> Any:
        """The outline of the batch that is made of these parts. A DataLoader makes a list of a tuple."""
        if flat:
            return tuple(leaves(self.outline))
        return tuple(self.outline) if isinstance(self.outline, list) else self.outline


def _is_array(item: object) -> bool:
    if isinstance(item, str | bytes | type):
        return False
    return isinstance(item, np.ndarray | range | memoryview | bytearray | std_array.array) or any(
        hasattr(item, name) for name in _ARRAY_PROTOCOLS
    )


def _is_numbers(item: Any) -> bool:
    """NumPy's scalars of several dtypes stay fields of their own, or a label would turn into a float."""
    kinds = set(map(type, item)) if isinstance(item, list) else set()
    if len(kinds) == 1 and isinstance(item[0], np.number | np.bool_):
        return True
    return bool(kinds) and kinds.issubset(_NUMBERS)


def _is_scalar(item: object) -> bool:
    return isinstance(item, _NUMBERS) or (_is_array(item) and getattr(item, "ndim", None) == 0)


def _holds_arrays(item: object) -> bool:
    if isinstance(item, tuple | list | Mapping):
        each = item.values() if isinstance(item, Mapping) else item
        return not _is_numbers(item) and any(map(_holds_arrays, each))
    return _is_array(item) and not isinstance(item, np.generic)


def _nests_numbers(item: Any) -> bool:
    """Such a list is an array itself, as a list of tokens is."""
    if _is_numbers(item):
        return True
    if not isinstance(item, tuple | list):
        return _is_scalar(item)
    filled = [it for it in item if not isinstance(it, tuple | list) or it]
    return bool(filled) and all(map(_nests_numbers, filled))


def _has_structure(item: object) -> bool:
    if isinstance(item, tuple | list):
        return _nests_numbers(item) or any(map(_has_structure, item))
    return isinstance(item, Mapping) or _is_array(item)


def builder(outline: object, paths: Sequence[str], objects: Mapping[str, object]) -> Build | None:
    """Puts the arrays, which come in the order of `paths`, and the objects in their places."""
    if outline == tuple(paths) and not objects:
        return None
    return lambda arrays: map_leaves(dict(zip(paths, arrays, strict=True), **objects).__getitem__, outline)


def require_dtype(
    dtype: np.dtype[Any], what: str, first: np.dtype[Any], first_what: str, remedy: str = ""
) -> None:
    if dtype != first:
        raise TypeError(f"the dtype changes: {what} is {dtype}, but {first_what} is {first}{remedy}")


def require_like(row: Field, what: str, first: Field, first_what: str, remedy: str = "") -> None:
    require_dtype(row.dtype, what, first.dtype, first_what)
    if row.shape != first.shape:
        raise ValueError(
            f"the shape changes: a row of {what} is {row.shape}, but one of {first_what} is {first.shape}"
            + remedy
        )
