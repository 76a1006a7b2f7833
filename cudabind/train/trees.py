"""Batches that nest: tuples, lists and mappings, with arrays or any other objects as their leaves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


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
