"""Cuts a DataLoader's batches from any row of an epoch on. Nothing here imports torch."""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from cudabind.train.data.sources.data_loaders import can_be_seeded, is_torchs
from cudabind.train.data.sources.protocol import length_of
from cudabind.train.data.sources.rows import Order

_UNCOUNTED = 1 << 48  # stands for the rows of a stream that is read until it ends


def _is_exactly(it: object, name: str) -> bool:
    """A subclass that iterates in its own way may give anything."""
    if not is_torchs(it, name):
        return False
    return getattr(type(it), "__iter__", None) is getattr(sys.modules["torch.utils.data"], name).__iter__


def _batcher_name(loader: Any) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def _is_stream(loader: Any) -> bool:
    return is_torchs(loader.dataset, "IterableDataset")


def order_of_loader(loader: Any, has_epochs: bool) -> Order | None:
    """Its "rows" are places in the sampler's order. None unless that is the same for any batch size."""
    if not (_is_exactly(loader, "DataLoader") and getattr(loader, "in_order", True)):
        return None
    batcher = getattr(loader, _batcher_name(loader))
    # Such a sampler groups rows of similar length by the batch.
    if not _is_exactly(batcher, "BatchSampler") or hasattr(sampler := batcher.sampler, "batch_size"):
        return None
    rank, size = 0, 1
    if _is_stream(loader):
        if loader.num_workers > 1:  # which take turns by the batch
            return None
        rows = len(loader.dataset) if has_epochs else _UNCOUNTED
    elif _is_exactly(sampler, "DistributedSampler"):
        rows, rank, size = sampler.total_size, sampler.rank, sampler.num_replicas
    else:
        # One pass is not held to its len, which a sampler that is not torch's may run on past.
        rows = (length_of(sampler) if has_epochs or can_be_seeded(loader) else None) or _UNCOUNTED
    return Order(rows, batcher.batch_size, rank=rank, size=size, drop_last=batcher.drop_last)


def rows_sampled(loader: Any, order: Order) -> int | None:
    """In an epoch, if that is known and does not follow the number of ranks."""
    sampler = getattr(loader, _batcher_name(loader)).sampler
    if is_torchs(sampler, "DistributedSampler"):
        return None
    return length_of(sampler) if order.rows == _UNCOUNTED else order.rows


class _Rest:
    """Batches of the rows from `place` on. A stream cannot skip, so it has `unwanted` ones first."""

    def __init__(self, sampler: Iterable[object], order: Order, place: int, is_stream: bool) -> None:
        self._sampler, self._order, self._is_stream = sampler, order, is_stream
        self._seen = len(range(order.rank, place, order.size))
        self._count = order.batches_from(place)
        self.unwanted = -(-self._seen // order.batch_size) if is_stream else 0

    def __len__(self) -> int:
        return self.unwanted + self._count

    def __iter__(self) -> Iterator[list[object]]:
        rows, most = iter(self._sampler), self._order.batch_size
        seen, latest = islice(rows, self._seen), list[object]()
        while batch := list(islice(seen, most)):
            latest = batch
            if self._is_stream:
                yield batch
        for _ in range(self._count):
            batch = list(islice(rows, most))
            if len(batch) < (most if self._order.drop_last else 1) and self._order.size == 1:
                return
            # Few collators take an empty list. So a rank without rows has one again, which the source drops.
            yield (latest := batch or latest[:1])
        if not self._is_stream:
            deque(rows, 0)  # a sampler may count its epochs at its end


def rest_of(loader: Any, order: Order, place: int) -> tuple[Iterable[object], int]:
    """A loader for one epoch's rows from `place` on, and how many of its first batches to throw away."""
    name, twin = _batcher_name(loader), copy.copy(loader)
    rest = _Rest(getattr(loader, name).sampler, order, place, _is_stream(loader))
    # Past torch's refusal to change these. Workers that persist are the original's.
    vars(twin).update({name: rest, "persistent_workers": False, "_iterator": None})
    return twin, rest.unwanted
