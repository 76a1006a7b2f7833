"""What an IterableSource knows of torch's DataLoader, and how it cuts one anew. Nothing imports torch."""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from cudabind.train.data.sources.forms import Collation
from cudabind.train.data.sources.protocol import length_of
from cudabind.train.data.sources.rows import Order
from cudabind.train.data.sources.shuffling import Purpose, random_bits

_DRAWING = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
_UNCOUNTED = 1 << 48  # stands for the rows of a stream that is read until it ends


def _torchs(*names: str) -> tuple[Any, ...]:
    module = sys.modules.get("torch.utils.data")
    return tuple(getattr(module, name) for name in names) if module else ()


def is_torchs(it: object, *names: str) -> bool:
    return isinstance(it, _torchs(*names))


def fails_by_the_batch(batches: Any) -> bool:
    """Whether a sample's exception costs exactly its batch. An IterableDataset's may cost all the rest."""
    return is_torchs(batches, "DataLoader") and not _is_stream(batches)


def is_timeout(error: Exception) -> bool:
    """After which the same batch is still to come. torch has no class for it."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def collation_by(function: object, samples: int | None) -> Collation:
    stacks = any(function is it for it in _torchs("default_collate"))
    return Collation(stacks, not stacks, samples)


def collation_of(loader: Any) -> Collation:
    """Of its first batch."""
    if not is_torchs(loader, "DataLoader") or (batcher := loader.batch_sampler) is None:
        return Collation()
    rows = length_of(batcher.sampler) if type(batcher) in _torchs("BatchSampler") else None
    return collation_by(loader.collate_fn, None if rows is None else min(batcher.batch_size, rows))


def _samplers(loader: object) -> list[Any]:
    outer = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    found = (*outer, *(getattr(it, "sampler", None) for it in outer))
    return list({id(it): it for it in found if it is not None}.values())


def share_of(loader: object) -> tuple[int, int] | None:
    """The rank and size of a sampler that gives only a part of the rows, as a DistributedSampler does."""
    for sampler in _samplers(loader):
        if getattr(sampler, "num_replicas", 1) > 1 and hasattr(sampler, "rank"):
            return sampler.rank, sampler.num_replicas
    return None


def shuffles_anew(loader: object) -> bool:
    """Whether each pass is known to have another order. A sampler with `set_epoch` is trusted to repeat."""
    samplers = _samplers(loader)
    return any(is_torchs(it, *_DRAWING) for it in samplers) and not any(
        hasattr(it, "set_epoch") for it in samplers
    )


def can_be_seeded(loader: object) -> bool:
    """Not with any sampler but torch's own: one that shards may count on the same order on all ranks."""
    plain = _torchs(*_DRAWING, "BatchSampler", "SequentialSampler")
    return all(type(it) in plain for it in _samplers(loader))


def set_epoch(loader: object, epoch: int) -> None:
    """The caller cannot, since the prefetch thread is ahead."""
    for sampler in _samplers(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def set_generators(loader: Any, seed: int, rank: int, epoch: int) -> None:
    """Makes an epoch's order, and its workers' seeds, independent of the epochs that ran before.

    Each gets a new generator: the old one may be torch's global one, and a shared one would be a draw
    further on in a loader that has to start its workers than in one that has kept them.
    """
    owners = [loader, *_samplers(loader)] if can_be_seeded(loader) else [loader]
    for number, owner in enumerate(it for it in owners if is_torchs(it, "DataLoader", *_DRAWING)):
        generator = sys.modules["torch"].Generator(getattr(owner.generator, "device", "cpu"))
        bits = random_bits(seed, Purpose.DATA_LOADER, rank, epoch, number)
        owner.generator = generator.manual_seed(bits.random_raw())


def _is_exactly(it: Any, name: str) -> bool:
    """A subclass that iterates in its own way may give anything."""
    return is_torchs(it, name) and type(it).__iter__ is _torchs(name)[0].__iter__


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
