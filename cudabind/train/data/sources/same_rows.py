"""Tells whether two ranks' sources would give the same rows."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.train.data.sources import data_loaders
from cudabind.train.data.sources.datasets import DatasetSource
from cudabind.train.data.sources.protocol import Source, bytes_of, is_built_in
from cudabind.train.data.sources.rows import RowSource
from cudabind.train.user_code import warn

_MOST_BYTES, _MOST_ROWS, _LEAST_ROWS = 1 << 20, 1024, 4


def _checksum(arrays: Iterable[NDArray[Any]]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.tobytes(), zlib.crc32(f"{array.shape}{array.dtype}".encode(), total))
    return total


def require_own_rows(source: Source | None, rank: int, from_every_rank: Callable[[Any], list[Any]]) -> None:
    """Collective. Each look is closer than the last, and only at ranks that have been alike so far.

    So a dataset that is plainly a rank's own is left alone: loading may be slow, or change its state.
    """
    share = data_loaders.share_of(getattr(source, "_batches", None))
    shares = from_every_rank(share)
    for each, its in enumerate(shares):
        if its and (ways := its[1]) != len(shares):
            raise ValueError(
                f"rank {each}'s sampler splits its data {ways} ways, but there are {len(shares)} rank(s), "
                "so rows would be lost or repeated"
            )
    taken = share or _settings_of(source)

    def alike(marks: list[str]) -> list[list[int]]:
        """Each group of ranks that take the same part of data with one of these marks."""
        groups = defaultdict[str, list[int]](list)
        for each, theirs in enumerate(from_every_rank([f"{taken} {mark}" for mark in marks])):
            for mark in theirs:
                groups[mark].append(each)
        return [group for group in groups.values() if len(group) > 1]

    if not (groups := alike([""] if taken else [])):
        return
    dataset, names, marks = None, list[str](), list[str]()
    if any(rank in group for group in groups):
        if isinstance(source, DatasetSource):
            dataset, names = source, source._names()
            marks = [f"beginning {source._beginning}", *names]
        else:
            marks = [f"rows {_checksum(_some_rows(source))}" if isinstance(source, RowSource) else "sampler"]
    groups, doubts = alike(marks), list[str]()
    if dataset is not None:
        marks, doubts = dataset._probe(names) if any(rank in group for group in groups) else ([], [])
    remedy = "train on the same rows: give each one's source or sampler its own rank, and the number of ranks"
    if groups := alike(marks):
        raise ValueError(f"ranks {groups[0][0]} and {groups[0][1]} would {remedy}")
    if (groups := alike(doubts)) and rank == groups[0][0]:
        warn(f"ranks {rank} and {groups[0][1]} have equal datasets of random samples, and may {remedy}")


def _settings_of(source: Source | None) -> list[int] | None:
    """What it takes of its data, if that is known."""
    if not (isinstance(source, RowSource) and is_built_in(source) and source.batches_per_epoch):
        return None
    order = source._order
    return [order.rows, order.batch_size, order.rank, order.size, order.seed if order.shuffle else -1]


def has_fixed_rows(source: RowSource) -> bool:
    """As arrays and files have, whose rows can be read at any time and are the same each time."""
    return is_built_in(source) and not isinstance(source, DatasetSource)


def contents_of(source: RowSource) -> dict[str, int]:
    """Checksums of rows from all over arrays or files: in the fields' order, and in that of their names."""
    arrays = _some_rows(source)
    found = {"contents": _checksum(arrays)}
    if source._paths:
        named = dict(zip(source._paths, arrays, strict=True))
        found["contents_by_name"] = _checksum([named[path] for path in sorted(named)])
    return found


def _some_rows(source: RowSource) -> list[NDArray[Any]]:
    order = source._order
    fitting = _MOST_BYTES * order.batch_size // max(sum(map(bytes_of, source.fields)), 1)
    count = min(max(fitting, _LEAST_ROWS), _MOST_ROWS, order.rows)
    out = [np.zeros((count, *shape[1:]), dtype) for shape, dtype in source.fields]
    source._load(np.linspace(0, order.rows - 1, count).astype(np.int64), out)
    return out
