"""What an IterableSource knows of torch's DataLoader. Nothing here imports torch."""

import sys
from typing import Any

from cudabind.train.data.sources.nesting import Collation
from cudabind.train.data.sources.protocol import length_of
from cudabind.train.data.sources.shuffling import Purpose, random_bits

_DRAWING = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"


def _classes(*names: str) -> tuple[type, ...]:
    module = sys.modules.get("torch.utils.data")
    return tuple(getattr(module, name) for name in names) if module else ()


def is_torchs(it: object, *names: str) -> bool:
    return isinstance(it, _classes(*names))


def fails_by_the_batch(batches: Any) -> bool:
    """Whether a sample's exception costs exactly its batch. An IterableDataset's may cost all the rest."""
    return is_torchs(batches, "DataLoader") and not is_torchs(batches.dataset, "IterableDataset")


def is_timeout(error: Exception) -> bool:
    """After which the same batch is still to come. torch has no class for it."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def collation_by(function: object, samples: int | None) -> Collation:
    module = sys.modules.get("torch.utils.data")
    stacks = module is not None and function is module.default_collate
    return Collation(stacks, not stacks, samples)


def collation_of(loader: Any) -> Collation:
    """Of its first batch."""
    if not is_torchs(loader, "DataLoader") or (batcher := loader.batch_sampler) is None:
        return Collation()
    rows = length_of(batcher.sampler) if type(batcher) in _classes("BatchSampler") else None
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
    plain = _classes(*_DRAWING, "BatchSampler", "SequentialSampler")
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
