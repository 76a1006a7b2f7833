"""Takes a sample or a ready batch apart into arrays and other objects, and puts a batch together again."""

import array as std_array
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import as_numpy
from cudabind.train.batches import leaves, map_leaves
from cudabind.train.data.sources.columns import as_field, is_table, table_as_dict
from cudabind.train.data.sources.protocol import Build, Field

_NUMBERS = (bool, int, float, complex)
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__dlpack__"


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
        if not isinstance(item, tuple | list):
            array = _as_array(item, path, self._is_sample)
        elif not (path or _is_numbers(item)):
            return self._collect_each(item, path)
        elif not is_listed and self._is_one_array(item, path):
            try:
                array = as_numpy(item)
            except ValueError:  # rows of several lengths
                return self._collect_each(item, path)
        elif _has_structure(item) if self._is_sample else _holds_arrays(item):
            return self._collect_each(item, path)
        else:
            array = None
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


def _as_array(item: object, path: str, numbers_too: bool) -> NDArray[Any] | None:
    if not (_is_array(item) or (numbers_too and isinstance(item, Number))):
        return None
    return None if (array := as_field(item, path)).dtype.hasobject else array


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
    filled = list(filter(_is_filled, item))
    return bool(filled) and all(map(_nests_numbers, filled))


def _is_filled(item: object) -> bool:
    return not isinstance(item, tuple | list) or bool(item)


def _has_structure(item: object) -> bool:
    if isinstance(item, tuple | list):
        return _nests_numbers(item) or any(map(_has_structure, item))
    return isinstance(item, Mapping) or _is_array(item)


def builder(outline: object, paths: Sequence[str], objects: Mapping[str, object]) -> Build | None:
    """Puts the arrays, which come in the order of `paths`, and the objects in their places."""
    return None if outline == tuple(paths) and not objects else partial(_build, outline, paths, objects)


def _build(
    outline: object, paths: Sequence[str], objects: Mapping[str, object], arrays: Sequence[Any]
) -> Any:
    return map_leaves(dict(zip(paths, arrays, strict=True), **objects).__getitem__, outline)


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
