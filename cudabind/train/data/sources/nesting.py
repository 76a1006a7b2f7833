"""Tells which of a ready batch's tuples and lists have an item for each row, and which group its fields.

The arrays' lengths cannot say: two images with two boxes each look like two fields of two rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cudabind.train.batches import leaves
from cudabind.train.data.sources.items import Parts


class Collation(NamedTuple):
    """What is known of how the first batch was made. By default, nothing."""

    stacks: bool = False  # by torch's default_collate, whose lists always group fields
    of_samples: bool = False  # by another function, whose tuples may be those of `zip(*samples)`
    samples: int | None = None


def sequences_in(outline: Any, path: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    """The outermost ones, apart from the batch itself, by their paths."""
    if isinstance(outline, dict):
        for key, each in outline.items():
            yield from sequences_in(each, f"{path}[{key!r}]")
    elif isinstance(outline, tuple | list):
        if path:
            yield path, outline
        else:
            for number, each in enumerate(outline):
                yield from sequences_in(each, f"[{number}]")


def lists_of_rows(first: Parts, collation: Collation) -> dict[str, Sequence[Any]]:
    """By their paths. That of the batch itself is empty."""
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
