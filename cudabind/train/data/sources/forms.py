"""What the first sample or ready batch fixes for all that follow."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.train.batches import leaves
from cudabind.train.data.sources.items import Parts, builder, require_dtype, require_like
from cudabind.train.data.sources.protocol import Build, Field, Filled, Room, row_field

_LEAST_THREADED = 1 << 20
_COLLATE = ". Give the source a `collate` function that pads the samples, or puts them in a list."
_IN_A_DICT = ". If their number may change, put the batch in a dict, which is not flattened."
_ONE_DTYPE = ". Give it one dtype in every batch, as np.asarray(values, dtype) does for a list of numbers."


class Collation(NamedTuple):
    """What is known of how the first batch was made. By default, nothing."""

    stacks: bool = False  # by torch's default_collate, whose lists always group fields
    of_samples: bool = False  # by another function, whose tuples may be those of `zip(*samples)`
    samples: int | None = None


def sequences_in(outline: Any, path: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """The outermost ones, apart from the batch itself, by their paths."""
    if path and isinstance(outline, tuple | list):
        yield path, outline
    elif isinstance(outline, dict | tuple | list):
        for key, each in outline.items() if isinstance(outline, dict) else enumerate(outline):
            yield from sequences_in(each, f"{path}[{key!r}]")


def lists_of_rows(first: Parts, collation: Collation) -> dict[str, Sequence[Any]]:
    """The tuples and lists that have an item for each row, by their paths. The batch's own is empty.

    The arrays' lengths cannot say: two images with two boxes each look like two fields of two rows.
    """
    if collation.stacks:
        return {}
    lengths = {array.shape[:1] for array in first.arrays.values()}
    could_be_fields = len(lengths) == 1 and () not in lengths
    if _are_records(first.outline, collation, could_be_fields):
        return {"": first.outline}
    inner = dict(sequences_in(first.outline))
    rows = _row_counts(first, inner, collation, could_be_fields)

    def holds_rows(items: Sequence[Any]) -> bool:
        if not (could_be_fields or isinstance(items, tuple)):
            return True
        if isinstance(items, tuple) and not (collation.of_samples or first.has_mapping):
            return False
        return len(items) in rows and (not could_be_fields or _are_alike(items, first))

    return {path: items for path, items in inner.items() if holds_rows(items)}


def _are_records(outline: Any, collation: Collation, could_be_fields: bool) -> bool:
    """Rather than a list of fields, such as the inputs and the targets."""
    if not isinstance(outline, list) or (kinds := set(map(type, outline))) not in ({dict}, {tuple}):
        return False
    if collation.samples is not None:
        return len(outline) == collation.samples
    return bool(set.intersection(*map(set, outline))) if dict in kinds else not could_be_fields


def _row_counts(
    first: Parts, inner: dict[str, Sequence[Any]], collation: Collation, could_be_fields: bool
) -> set[int]:
    """How many rows the batch may have. A collate function may drop samples, or give time first."""
    nested = set(leaves(list(inner.values())))
    whole = {len(array) for path, array in first.arrays.items() if array.ndim and path not in nested}
    if collation.samples is not None:
        return whole | {collation.samples}
    if not whole and could_be_fields and not first.has_mapping:
        # As in ([a, b], [c, d]), for a model with two inputs and two outputs. A list of one groups nothing.
        return {1, *map(len, first.arrays.values())}
    return whole or (lengths if len(lengths := set(map(len, inner.values()))) == 1 else set())


def _are_alike(items: Sequence[Any], first: Parts) -> bool:
    """As rows are, whatever their shapes. A row may have None instead."""
    items = [it for it in items if not isinstance(it, str) or first.objects.get(it, it) is not None]
    arrays = [[first.arrays[path] for path in leaves(item) if path in first.arrays] for item in items]
    return len({tuple((it.dtype, it.ndim) for it in each) for each in arrays}) <= 1


def _fields_of(parts: Parts, what: str) -> dict[str, Field]:
    return {path: row_field(it.shape, it.dtype, what + path) for path, it in parts.arrays.items()}


def _require_arrays(parts: Parts, what: str) -> None:
    if not parts.arrays:
        raise ValueError(f"{what} has no fields that are arrays: make at least one an array or a tensor")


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
    """Shapes may change, and so may the length of a list of rows, and whether a field is an array."""

    def __init__(self, batch: object, collation: Collation) -> None:
        guess = _apart(batch, 0)
        self._collation = collation
        self._row_lists = of_rows = lists_of_rows(guess, collation)
        self._flat = not (of_rows or guess.has_mapping)
        lists = [] if self._flat else [*of_rows.values(), *dict(sequences_in(guess.outline)).values()]
        listed = set(leaves(lists))
        self._expected = guess.arrays.keys() - listed
        first = _apart(batch, 0, self._expected, "" in of_rows)
        _require_arrays(first, "batch 0")
        self._first = _fields_of(first, "batch 0")
        self._outline = first.shaped(self._flat)
        self._dtypes: dict[str, tuple[np.dtype[Any], str]] = {}  # and where each was first seen
        self._require_dtypes(first, self._first, "batch 0")
        paths = list(self._first)
        self.fields = list(self._first.values())
        # The fields that have the same number in every batch.
        self.paths = paths[: next((n for n, path in enumerate(paths) if path in listed), None)]
        firsts = zip(self.paths, self.fields, strict=False)
        self._empty = {path: Field((0, *shape[1:]), dtype) for path, (shape, dtype) in firsts}
        lengths = {field.shape[:1] for field in self.fields}
        self.is_even = not of_rows and len(lengths) == 1 and () not in lengths
        lengths_of_rows = (len(each) for each in of_rows.values() if paths[0] in leaves(each))
        self.rows = next(lengths_of_rows, next((shape[0] for shape, _ in self.fields if shape), 1))

    def without_rows(self, batch: Any, path: str = "") -> Any:
        if isinstance(batch, Mapping):
            return {key: self.without_rows(value, f"{path}[{key!r}]") for key, value in batch.items()}
        if not isinstance(batch, tuple | list):
            return batch[:0] if getattr(batch, "ndim", 0) else batch
        if (
            path in self._row_lists
            or path in self._first
            or not any(it.startswith(path) for it in self._first)
        ):
            return []
        return tuple(self.without_rows(it, f"{path}[{number}]") for number, it in enumerate(batch))

    def fill(self, batch: object, index: int, room: Room) -> Filled:
        what, parts = f"batch {index}", _apart(batch, index, self._expected, "" in self._row_lists)
        fields = _fields_of(parts, what)
        outline = self._outline_of(parts, what)
        if self.paths:
            _require_arrays(parts, what)
        self._require_dtypes(parts, fields, what)
        # An absent array leaves an empty one, since transforms go by the fields' numbers.
        fields = self._empty | fields
        for path, target in zip(fields, room(tuple(fields.values())), strict=True):
            if path in parts.arrays:
                copy_into(target, parts.arrays[path])
        return Filled(builder(outline, list(fields), parts.objects))

    def _outline_of(self, parts: Parts, what: str) -> object:
        outline = parts.outline if "" in self._row_lists else parts.shaped(self._flat)
        if not self._flat or outline == self._outline:
            return outline
        # A list of rows may come where the first batch had none, or one without any array.
        if isinstance(whole := parts.shaped(flat=False), tuple):
            of_rows = lists_of_rows(parts, self._collation)
            if tuple(f"[{n}]" if f"[{n}]" in of_rows else it for n, it in enumerate(whole)) == self._outline:
                return whole
        raise _other_fields(outline, what, "batch 0", self._outline, _IN_A_DICT)

    def _require_dtypes(self, parts: Parts, fields: dict[str, Field], what: str) -> None:
        for path, (shape, dtype) in fields.items():
            if path not in parts.listed and 0 not in shape:  # [] has no dtype
                first = self._dtypes.setdefault(path, (dtype, what + path))
                require_dtype(dtype, what + path, *first, _ONE_DTYPE)


def _apart(batch: object, index: int, fields: Collection[str] | None = None, is_rows: bool = False) -> Parts:
    try:
        return Parts(batch, is_sample=False, fields=fields, is_rows=is_rows)
    except Exception as error:
        error.add_note(f"Raised while taking batch {index} apart.")
        raise


def copy_into(target: NDArray[Any], array: NDArray[Any]) -> None:
    if array.nbytes >= _LEAST_THREADED and array.ndim and array.flags.c_contiguous and array.dtype.isnative:
        RowGather([array]).into([target])(np.arange(len(array)))
    else:
        target[...] = array
