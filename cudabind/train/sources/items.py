"""Takes a sample or a ready batch apart into arrays, and holds it to the form of the first."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import as_numpy
from cudabind.train.sources.protocol import Field, row_field

_NESTED = (tuple, list, Mapping)


def _collect(item: Any, path: str, arrays: dict[str, NDArray[Any]]) -> None:
    if isinstance(item, (tuple, list)) and (_holds_arrays(item) if path else not _is_numbers(item)):
        for number, value in enumerate(item):
            _collect(value, f"{path}[{number}]", arrays)
    elif isinstance(item, Mapping):
        for key, value in item.items():
            _collect(value, f"{path}[{key!r}]", arrays)
    else:
        array = arrays[path] = as_numpy(item)
        if array.dtype.kind in "SU" and not isinstance(item, np.ndarray):
            raise TypeError(
                f"field {path or 0} is text of no fixed length: leave it out, or make it an array"
            )


def _is_numbers(item: Any) -> bool:
    """NumPy's scalars of several dtypes stay fields of their own, or a label would turn into a float."""
    kinds = set(map(type, item)) if isinstance(item, list) else set()
    if len(kinds) == 1 and isinstance(item[0], np.number | np.bool_):
        return True
    return bool(kinds) and kinds <= {bool, int, float, complex}


def _holds_arrays(item: Any) -> bool:
    """Otherwise a list is an array itself, such as a list of tokens."""
    if not isinstance(item, _NESTED):
        return bool(getattr(item, "ndim", 0))
    return isinstance(item, Mapping) or any(map(_holds_arrays, item))


def arrays_in(item: object) -> dict[str, NDArray[Any]]:
    """By where they are in the item, such as "[0]" or "['label']"."""
    arrays: dict[str, NDArray[Any]] = {}
    _collect(item, "", arrays)
    return arrays


class Form:
    """The fields of the first item. A row's shape starts at `axis`."""

    def __init__(self, arrays: dict[str, NDArray[Any]], what: str, axis: int) -> None:
        if not arrays:
            raise ValueError(f"{what} has no fields")
        self._first, self._axis = what, axis
        self._rows = {path: self._row_of(array, what + path) for path, array in arrays.items()}
        self.rows = list(self._rows.values())

    def _row_of(self, array: NDArray[Any], what: str) -> Field:
        row = row_field(array.shape[self._axis :], array.dtype, what)
        if array.ndim < self._axis:
            raise ValueError(f"{what} is 0-d, and has no rows")
        return row

    def in_order(self, arrays: dict[str, NDArray[Any]], what: str) -> list[NDArray[Any]]:
        if arrays.keys() != self._rows.keys():
            raise ValueError(
                f"{what} has the fields {list(arrays)}, but {self._first} had {list(self._rows)}"
            )
        for path, first in self._rows.items():
            array = arrays[path]
            if (array.shape[self._axis :], array.dtype) != first or array.ndim < self._axis:
                require_like(self._row_of(array, what + path), what + path, first, self._first + path)
        return [arrays[path] for path in self._rows]


def require_like(row: Field, what: str, first: Field, first_what: str) -> None:
    if row.dtype != first.dtype:
        raise TypeError(f"the dtype changes: {what} is {row.dtype}, but {first_what} is {first.dtype}")
    if row.shape != first.shape:
        raise ValueError(
            f"the shape changes: a row of {what} is {row.shape}, but one of {first_what} is {first.shape}"
        )
