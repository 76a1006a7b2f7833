"""What the first sample or ready batch fixes for all that follow."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.train.sources.items import Parts, builder, require_dtype, require_like
from cudabind.train.sources.protocol import Build, Field, Filled, Room, row_field
from cudabind.train.trees import leaves

_LEAST_THREADED = 1 << 20
_COLLATE = ". Give the source a `collate` function that pads the samples, or puts them in a list."


def _fields_of(parts: Parts, what: str) -> dict[str, Field]:
    return {path: row_field(it.shape, it.dtype, what + path) for path, it in parts.arrays.items()}


def _require_arrays(parts: Parts, what: str) -> None:
    if not parts.arrays:
        raise ValueError(f"{what} has no fields that are arrays")


def _other_fields(found: Iterable[str], what: str, first: str, had: Iterable[str], remedy: str) -> ValueError:
    return ValueError(f"{what} has the fields {list(found)}, but {first} had {list(had)}{remedy}")


class SampleForm:
    """Samples are stacked, so all have the same fields, shapes and dtypes."""

    def __init__(self, first: Parts) -> None:
        _require_arrays(first, "sample 0")
        self.rows = _fields_of(first, "sample 0")
        self._objects = dict.fromkeys(first.objects)
        self._outline = first.shaped(flat=not first.has_mapping)

    def in_order(self, parts: Parts, what: str) -> list[NDArray[Any]]:
        if parts.arrays.keys() != self.rows.keys():
            raise _other_fields(parts.arrays, what, "sample 0", self.rows, _COLLATE)
        if parts.objects.keys() != self._objects.keys():
            raise _other_fields(parts.objects, what, "sample 0", self._objects, _COLLATE)
        for path, first in self.rows.items():
            if ((array := parts.arrays[path]).shape, array.dtype) != first:
                row = row_field(array.shape, array.dtype, what + path)
                require_like(row, what + path, first, "sample 0" + path, _COLLATE)
        return [parts.arrays[path] for path in self.rows]

    def builder(self, objects: Sequence[Mapping[str, object]]) -> Build | None:
        """Each field of objects becomes a list, with one for each sample."""
        lists = {path: [each[path] for each in objects] for path in self._objects}
        return builder(self._outline, list(self.rows), lists)


class BatchForm:
    """Shapes may change, and so may the length of a list with an item for each row.

    A list is taken for that kind unless all arrays of the first batch have the same number of rows.
    """

    def __init__(self, batch: object) -> None:
        first = _apart(batch, 0, ())
        _require_arrays(first, "batch 0")
        self._first = _fields_of(first, "batch 0")
        lengths = {field.shape[:1] for field in self._first.values()}
        self.is_even = len(lengths) == 1 and () not in lengths
        self._flat = self.is_even and not first.has_mapping
        outline = first.outline
        self._is_list = self._is_list_of_rows(first)
        lists = [] if self._flat else [outline] if self._is_list else _lists_in(outline, top=True)
        listed, paths = set(leaves(lists)), list(self._first)
        self.fields = list(self._first.values())
        # The fields that have the same number in every batch.
        self.paths = paths[: next((n for n, path in enumerate(paths) if path in listed), None)]
        self._listed, self._outline = listed, first.shaped(self._flat)
        if self.paths or (self.is_even and not self._is_list):
            self.rows = next((shape[0] for shape, _ in self.fields if shape), 1)
        else:
            self.rows = next(len(each) for each in lists if paths[0] in leaves(each))

    def _is_list_of_rows(self, first: Parts) -> bool:
        """Rather than a DataLoader's list of fields, whose dicts hold only columns of one length."""
        if not (isinstance(first.outline, list) and all(isinstance(it, dict) for it in first.outline)):
            return False
        return not (self.is_even and all(isinstance(it, tuple | list) for it in first.objects.values()))

    def without_rows(self, batch: Any, top: bool = True) -> Any:
        if isinstance(batch, Mapping):
            return {key: self.without_rows(value, False) for key, value in batch.items()}
        if isinstance(batch, tuple | list):
            of_fields = self.is_even and all(getattr(it, "ndim", 0) for it in batch)
            if of_fields or (top and not self._is_list):
                return tuple(self.without_rows(it, False) for it in batch)
            return []
        return batch[:0] if getattr(batch, "ndim", 0) else batch

    def fill(self, batch: object, index: int, room: Room) -> Filled:
        what, parts = f"batch {index}", _apart(batch, index, self._first.keys() - self._listed)
        fields = _fields_of(parts, what)
        outline = parts.outline if self._is_list else parts.shaped(self._flat)
        if self._flat and outline != self._outline:
            remedy = ". If a list has an item for each row, put the batch in a dict, which is not flattened."
            raise _other_fields(outline, what, "batch 0", self._outline, remedy)
        if not fields.keys() >= set(self.paths):
            raise _other_fields(fields, what, "batch 0", self._first, ". Only arrays count.")
        for path in self.paths:
            first, field = self._first[path], fields[path]
            if field.dtype != first.dtype and 0 not in field.shape + first.shape:  # [] has no dtype
                require_dtype(field.dtype, what + path, first.dtype, "batch 0" + path)
        paths = list(dict.fromkeys([*self.paths, *fields]))
        for path, target in zip(paths, room(tuple(fields[path] for path in paths)), strict=True):
            copy_into(target, parts.arrays[path])
        return Filled(builder(outline, paths, parts.objects))


def _lists_in(outline: Any, top: bool = False) -> list[Sequence[object]]:
    if isinstance(outline, str):
        return []
    if isinstance(outline, dict) or top:
        inner = outline.values() if isinstance(outline, dict) else outline
        return [found for each in inner for found in _lists_in(each)]
    return [outline]


def _apart(batch: object, index: int, expected: Collection[str]) -> Parts:
    try:
        return Parts(batch, is_sample=False, expected=expected)
    except Exception as error:
        error.add_note(f"Raised while taking batch {index} apart.")
        raise


def copy_into(target: NDArray[Any], array: NDArray[Any]) -> None:
    if array.nbytes >= _LEAST_THREADED and array.ndim and array.flags.c_contiguous and array.dtype.isnative:
        RowGather([array]).into([target])(np.arange(len(array)))
    else:
        target[...] = array
