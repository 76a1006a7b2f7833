"""Resuming a DataLoader gives its rows once each, or an error."""

import multiprocessing

import pytest
import torch
from torch.utils import data

import cudabind as cb
from cudabind import train
from support.feeding import downloaded
from support.running import GLANCE, PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROWS = torch.arange(12)
SHUFFLED = {
    "global generator": lambda: data.DataLoader(ROWS, 2, shuffle=True),
    "own generator": lambda: data.DataLoader(ROWS, 2, shuffle=True, generator=torch.Generator()),
    "kept workers": lambda: data.DataLoader(ROWS, 2, shuffle=True, num_workers=1, persistent_workers=True),
    "subset": lambda: data.DataLoader(ROWS, 2, sampler=data.SubsetRandomSampler(range(12))),
    "weighted": lambda: data.DataLoader(ROWS, 2, sampler=data.WeightedRandomSampler([1] * 12, 12, False)),
    "whole batches": lambda: data.DataLoader(
        ROWS, None, sampler=data.BatchSampler(data.RandomSampler(ROWS), 2, False)
    ),
}


def rows_of(stream, batches):
    return [row for (x,) in downloaded(stream, batches) for row in x.tolist()]


def run(stream, loader, position=0, **settings):
    source = train.IterableSource(loader, epochs=3, **settings)
    with train.Prefetcher(source, stream, position=position) as batches:
        return rows_of(stream, batches)


@pytest.mark.parametrize("kind", SHUFFLED)
def test_a_seeded_shuffle_resumes_as_if_unbroken(stream, kind):
    unbroken = run(stream, SHUFFLED[kind](), seed=5)
    epochs = {tuple(unbroken[start : start + 12]) for start in (0, 12, 24)}
    assert [sorted(epoch) for epoch in epochs] == [ROWS.tolist()] * 3
    for position in (1, 6, 9, 15):
        assert run(stream, SHUFFLED[kind](), position, seed=5) == unbroken[2 * position :]
    with train.Prefetcher(train.IterableSource(SHUFFLED[kind](), epochs=3, seed=5), stream) as batches:
        assert rows_of(stream, batches) == unbroken
        batches.seek(2)
        assert rows_of(stream, batches) == unbroken[4:]


def test_the_shuffle_differs_by_seed_and_rank_and_leaves_torchs_generator_alone(stream):
    loader = data.DataLoader(ROWS, 2, shuffle=True, generator=torch.default_generator)
    state = torch.get_rng_state()
    runs = {tuple(run(stream, loader, seed=seed, rank=rank, size=2)) for seed in (0, 1) for rank in (0, 1)}
    assert len(runs) == 4
    assert torch.equal(torch.get_rng_state(), state)


def test_the_draws_of_workers_resume_too(stream):
    def loader():
        return data.DataLoader(ROWS, 6, num_workers=1, collate_fn=lambda rows: torch.rand(len(rows)))

    unbroken = run(stream, loader(), seed=5)
    assert len(set(unbroken)) == 36
    assert run(stream, loader(), 3, seed=5) == unbroken[18:]


def test_without_a_seed_the_order_is_the_loaders_own(stream):
    ours, theirs = SHUFFLED["own generator"](), SHUFFLED["own generator"]()
    assert run(stream, ours) == torch.cat([batch for _ in range(3) for batch in theirs]).tolist()


@pytest.mark.parametrize("position", [1, 4, 9])
def test_without_a_seed_a_shuffle_resumes_only_at_an_epochs_start(stream, position):
    source = train.IterableSource(SHUFFLED["global generator"](), epochs=3)
    with train.Prefetcher(source, stream, position=position) as batches:
        with pytest.raises(ValueError, match="shuffles anew.*seed="):
            next(batches)
        batches.seek(6)
        assert sorted(rows_of(stream, batches.epoch())) == ROWS.tolist()


def test_a_bad_batch_before_the_position_is_passed_in_silence(stream):
    loader = data.DataLoader([0, 1, None, 3, 4, 5, 6, 7], 2)
    with train.Prefetcher(loader, stream, position=2) as batches:
        assert rows_of(stream, batches) == [4, 5, 6, 7]


class Unreadable(data.IterableDataset):
    def __iter__(self):
        for row in range(20):
            if row == 4:
                raise OSError("unreadable shard")
            yield row


def test_a_stream_that_dies_before_the_position_is_reported(stream):
    with train.Prefetcher(data.DataLoader(Unreadable(), 2), stream, position=7) as batches:
        with pytest.raises(OSError, match="(?s)unreadable shard.*while skipping batch 2"):
            next(batches)
        batches.seek(7)
        with pytest.raises(ValueError, match="ended after its exception at batch 2"):
            next(batches)


def test_a_sampler_that_dies_before_the_position_is_reported(stream):
    class Dying(data.SequentialSampler):
        def __iter__(self):
            return iter(Unreadable())

    loader = data.DataLoader(ROWS, 2, sampler=Dying(ROWS))
    with (
        train.Prefetcher(loader, stream, position=4) as batches,
        pytest.raises(ValueError, match="may be lost"),
    ):
        next(batches)


class Holed(data.IterableDataset):
    def __iter__(self):
        return iter([0, 1, None, 3, 4, 5])


@pytest.mark.parametrize("dataset", [Holed(), list(Holed())], ids=["iterable", "indexable"])
def test_a_batch_that_cannot_be_collated_can_be_skipped(stream, dataset):
    with train.Prefetcher(data.DataLoader(dataset, 2), stream) as batches:
        with pytest.raises(TypeError, match="NoneType"):
            list(batches)
        batches.seek(batches.position + 1)
        assert rows_of(stream, batches) == [4, 5]


class Sharding(data.Sampler):
    def __init__(self, rank):
        self.sampler, self.rank = data.RandomSampler(ROWS, generator=torch.Generator().manual_seed(1)), rank

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(list(self.sampler)[self.rank :: 2])


def test_a_sampler_that_shards_keeps_its_generator_and_is_not_resumed(stream):
    shards = [
        run(stream, data.DataLoader(ROWS, 2, sampler=Sharding(r)), seed=0, rank=r, size=2) for r in (0, 1)
    ]
    for start in (0, 6, 12):
        assert sorted(row for shard in shards for row in shard[start : start + 6]) == ROWS.tolist()
    with pytest.raises(ValueError, match="shuffles anew.*set_epoch"):
        run(stream, data.DataLoader(ROWS, 2, sampler=Sharding(0)), 4, seed=0)


def test_a_loaders_timeout_does_not_count_as_a_batch(stream):
    released = multiprocessing.Event()

    def collate(rows):
        if rows[0] == 2:
            released.wait(PATIENCE)
        return torch.stack(rows)

    loader = data.DataLoader(ROWS, 1, num_workers=1, timeout=PATIENCE, collate_fn=collate)
    source = train.IterableSource(loader)
    source._pass._iterator._timeout = GLANCE  # only now, since a worker takes long to start
    with train.Prefetcher(source, stream, position=9) as batches:
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
        source._pass._iterator._timeout = PATIENCE
        released.set()
        batches.seek(9)
        assert rows_of(stream, batches) == [9, 10, 11]


class Rows:
    """A model that notes the rows that it is given."""

    def __init__(self, worker):
        self.parameters, self.loss = (
            train.Parameters(worker.device, {"w": 1}),
            worker.device.zeros(1, "float32"),
        )
        self.seen = []

    def forward_backward(self, stream, batch):
        self.seen += stream.download(batch[0]).tolist()
        return self.loss


NUMBERS = torch.utils.data.TensorDataset(torch.arange(100))


@pytest.mark.parametrize(
    ("workers", "message"), [(2, "ranks 0 and 1 would train on the same"), (1, "2 ways")]
)
def test_samplers_that_would_lose_rows_are_refused(team, workers, message):
    def loader(worker):
        return torch.utils.data.DataLoader(
            NUMBERS, 5, sampler=torch.utils.data.DistributedSampler(NUMBERS, 2, 0)
        )

    with pytest.raises(ValueError, match=message):
        train.fit(Rows, loader, train.SGD(1), team(workers))


def test_a_loader_resumes_with_another_batch_size(team, tmp_path):
    seen = []
    for batch_size, max_iter in ((10, 4), (20, None)):
        settings = {"max_iter": max_iter, "epochs": 2, "callbacks": [train.Snapshots(tmp_path, resume=True)]}
        with train.fit(
            Rows, torch.utils.data.DataLoader(NUMBERS, batch_size, True), train.SGD(1), team(1), **settings
        ) as it:
            seen += it.model.seen
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100))


def test_rows_in_another_order_are_not_resumed(team, tmp_path):
    rows, settings = (
        torch.arange(100).numpy(),
        {"batch_size": 10, "callbacks": [train.Snapshots(tmp_path, resume=True)]},
    )
    train.fit(Rows, (rows,), train.SGD(1), team(1), max_iter=3, **settings).close()
    with pytest.raises(cb.SnapshotError, match="in another order"):
        train.fit(Rows, (rows[::-1],), train.SGD(1), team(1), **settings)


def test_kept_labels_keep_no_more_memory_than_their_own(device, stream):
    batches = [(torch.zeros(64, 784), torch.arange(64))] * 50
    with train.Prefetcher(batches, stream) as prefetcher:
        kept = [labels for _, labels in prefetcher]
    del prefetcher
    device.trim()
    assert device.memory().device_bytes < 10 * batches[0][0].nbytes
    assert stream.download(kept[-1]).tolist() == list(range(64))
