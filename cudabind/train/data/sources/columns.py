"""Takes arrays, mappings of columns and tables apart into columns. It imports neither pandas nor Arrow."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import as_numpy
from cudabind.train.batches import map_leaves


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
            fields = enumerate(data if isinstance(data, tuple | list) else [data])
            # A table among the arrays is one matrix, as in (frame[features], frame["label"]).
            self.outline = tuple(
                self._named(it, f"[{n}]")
                if isinstance(it, Mapping)
                else self._add(as_field(it, f"[{n}]"), f"[{n}]")
                for n, it in fields
            )

    def _named(self, data: Any, path: str) -> object:
        if not has_columns(data):
            return self._add(_column(data, path), path)
        names = list(data) if isinstance(data, Mapping) else _names_of(data) or []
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
