"""What an IterableSource knows of torch's DataLoader. Nothing here imports torch."""

import sys
from typing import Any

from cudabind.train.sources.shuffling import Purpose, random_bits


def _is_torchs(it: object, *classes: str) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(it, tuple(getattr(module, name) for name in classes))


def is_loader(batches: object) -> bool:
    return _is_torchs(batches, "DataLoader")


def fails_by_the_batch(batches: Any) -> bool:
    """Whether an exception costs exactly one batch. A timeout costs none, and a dead stream all the rest."""
    return is_loader(batches) and not batches.timeout and not _is_torchs(batches.dataset, "IterableDataset")


def _samplers(loader: object) -> list[Any]:
    outer = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    return list({id(it): it for it in (*outer, *(getattr(it, "sampler", None) for it in outer))}.values())


def drawing_samplers(loader: object) -> list[Any]:
    """Those whose order is new for each pass. Where one has `set_epoch`, the order is left to that one."""
    samplers = _samplers(loader)
    if any(hasattr(it, "set_epoch") for it in samplers):
        return []
    kinds = "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"
    return [it for it in samplers if _is_torchs(it, *kinds)]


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
    for number, owner in enumerate(drawing_samplers(loader) + [loader] * is_loader(loader)):
        generator = sys.modules["torch"].Generator(getattr(owner.generator, "device", "cpu"))
        bits = random_bits(seed, Purpose.DATA_LOADER, rank, epoch, number)
        owner.generator = generator.manual_seed(bits.random_raw())
