"""torch's DataLoader, in the settings that the benchmarks try."""

from torch.utils.data import BatchSampler, DataLoader, RandomSampler


def shuffling_loader(dataset, batch_size, whole_batches, workers):
    settings = {"num_workers": workers, "pin_memory": workers > 0, "persistent_workers": workers > 0}
    if not whole_batches:
        return DataLoader(dataset, batch_size, shuffle=True, **settings)
    # One indexing call a batch, in place of one a row and a collate.
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    return DataLoader(dataset, batch_size=None, sampler=sampler, **settings)
