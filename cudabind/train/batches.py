"""Batches, which nest: tuples, lists and mappings, with buffers or any other objects as their leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from cudabind.core import Buffer

layout_of = attrgetter("shape", "dtype")  # of a buffer


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, tuple | list | Mapping):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(each)
    else:
        yield tree


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    """In the order of `leaves`. Any mapping becomes a dict, and a named tuple a plain one."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, each) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        return (tuple if isinstance(tree, tuple) else list)(map_leaves(function, each) for each in tree)
    return function(tree)


Batch = Any  # a tuple or a mapping, of Buffers, of more of these or lists, and of any other objects
# None for a tuple of buffers. Otherwise "buffer" or "object" and an index, or a container and its parts.
Structure = tuple[Any, ...] | None


_ONLY_BUFFERS = {Buffer}


class Flat(NamedTuple):
    structure: Structure
    buffers: Sequence[Buffer]
    objects: Sequence[object]  # the largest parts that hold no buffer


def flatten(batch: Batch) -> Flat:
    if type(batch) is tuple and _ONLY_BUFFERS.issuperset(map(type, batch)):
        return Flat(None, batch, ())
    buffers: list[Buffer] = []
    objects: list[object] = []
    return Flat(_walk(batch, buffers, objects), buffers, objects)


def _walk(part: Any, buffers: list[Buffer], objects: list[object]) -> tuple[Any, ...]:
    if isinstance(part, Buffer):
        buffers.append(part)
        return "buffer", len(buffers) - 1
    if not any(isinstance(each, Buffer) for each in leaves(part)):
        objects.append(part)
        return "object", len(objects) - 1
    if isinstance(part, Mapping):
        return "dict", tuple([_walk(each, buffers, objects) for each in part.values()]), tuple(part)
    return "list" if isinstance(part, list) else "tuple", tuple([_walk(it, buffers, objects) for it in part])


def unflatten(structure: Structure, arrays: Sequence[object], objects: Sequence[object]) -> Any:
    if structure is None:
        return tuple(arrays)
    if structure[0] in ("buffer", "object"):
        return (arrays if structure[0] == "buffer" else objects)[structure[1]]
    parts = [unflatten(each, arrays, objects) for each in structure[1]]
    if structure[0] == "dict":
        return {key: parts[at] for at, key in enumerate(structure[2])}
    return parts if structure[0] == "list" else tuple(parts)


def rows_of(batch: Batch) -> int:
    """The commonest length of its arrays and lists, or the first among equals. 0 only if all are empty."""
    if type(batch) is tuple and len(batch) < 3 and type(batch[0]) is Buffer and batch[0].shape[:1] > (0,):
        return batch[0].shape[0]
    lengths = [length for length in _lengths(batch) if length]
    return max(lengths, key=lengths.count, default=0)


def _lengths(fields: Any) -> list[int]:
    lengths = []
    for field in fields.values() if isinstance(fields, Mapping) else fields:
        if isinstance(field, list) or getattr(field, "shape", None):
            lengths.append(len(field))
        elif isinstance(field, tuple | Mapping):
            lengths += _lengths(field)
    return lengths


def require_batch(batch: Any) -> None:
    if type(batch) is tuple and batch and _ONLY_BUFFERS.issuperset(map(type, batch)):
        return
    parts = list(leaves(batch)) if isinstance(batch, tuple | list | Mapping) else []
    arrays = [each for each in parts if getattr(each, "shape", None) or isinstance(each, Buffer)]
    is_empty = isinstance(batch, tuple | Mapping) and bool(batch) and not parts
    if not (arrays or is_empty) or not all(map(_is_delivered, arrays)):
        raise TypeError(
            "a batch must be a tuple of Buffers, or a mapping of them: put a Prefetcher between a source and "
            "the solver, without wrap="
        )


def _is_delivered(array: Any) -> bool:
    """Text and objects stay on the host."""
    return isinstance(array, Buffer) or getattr(array.dtype, "kind", None) in ("O", "S", "U", "T")
