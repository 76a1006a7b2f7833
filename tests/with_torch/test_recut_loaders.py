"""A DataLoader that is resumed with another batch size or other ranks goes on from the first unseen row."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils import data

import cudabind as cb
from cudabind import train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROWS = torch.arange(41)


class Seeing:
    def __init__(self, worker, seen):
        self.parameters = train.Parameters(worker.device, {"w": 1})
        self.loss, self.seen = worker.device.zeros(1, "float32"), seen

    def forward_backward(self, stream, batch):
        self.seen.append(stream.download(batch[0]).ravel().tolist())
        return self.loss


def batches_seen(devices, folder, loader, steps=None, epochs=2):
    seen, callbacks = [], [train.Snapshots(folder, resume=True)]
    options = {"graphs": False, "callbacks": callbacks, "steps": steps, "epochs": epochs}
    train.fit(lambda it: Seeing(it, seen), loader, train.SGD(1), devices, **options).close()
    return seen


def rows_seen(*arguments, **options):
    return [row for batch in batches_seen(*arguments, **options) for row in batch]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class CountedStream(Stream):
    def __len__(self):
        return len(ROWS)


class Rolling(data.Sampler):
    def __len__(self):
        return len(ROWS)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ROWS.roll(self.epoch + 5).tolist())


LOADERS = {
    "in order": lambda n: data.DataLoader(ROWS, n),
    "shuffled": lambda n: data.DataLoader(ROWS, n, shuffle=True),
    "kept workers": lambda n: data.DataLoader(ROWS, n, True, num_workers=1, persistent_workers=True),
    "weighted": lambda n: data.DataLoader(ROWS, n, sampler=data.WeightedRandomSampler([1] * 41, 50)),
    "own sampler": lambda n: data.DataLoader(ROWS, n, sampler=Rolling()),
    "batch sampler": lambda n: data.DataLoader(ROWS, batch_sampler=data.BatchSampler(range(41), n, False)),
    "whole batches": lambda n: data.DataLoader(
        ROWS, None, sampler=data.BatchSampler(data.RandomSampler(ROWS), n, False)
    ),
    "one row a batch": lambda n: data.DataLoader(ROWS, n, collate_fn=lambda rows: torch.stack(rows)[None]),
    "counted stream": lambda n: data.DataLoader(CountedStream(), n),
    "stream": lambda n: data.DataLoader(Stream(), n),
    "stream in a worker": lambda n: data.DataLoader(Stream(), n, num_workers=1),
}


@pytest.mark.parametrize(
    ("kind", "epochs"),
    [(kind, 1 if kind.startswith("stream") else 2) for kind in LOADERS] + [("shuffled", 1)],
)
def test_a_chain_of_batch_sizes_has_the_rows_of_an_unbroken_run(team, tmp_path, kind, epochs):
    make, seen = LOADERS[kind], []
    for rows, steps in (3, 1), (7, 1), (7, 2), (5, 1), (9, 3), (4, None):
        seen += rows_seen(team(1), tmp_path / "a", make(rows), steps, epochs)
    assert seen == rows_seen(team(1), tmp_path / "b", make(1), None, epochs)


@pytest.mark.parametrize("drop_last", [False, True])
def test_only_an_epochs_last_batch_is_short(team, tmp_path, drop_last):
    batches_seen(team(1), tmp_path, data.DataLoader(ROWS, 3, drop_last=drop_last), 1)
    rest, whole = (data.DataLoader(rows, 8, drop_last=drop_last) for rows in (ROWS[3:], ROWS))
    assert batches_seen(team(1), tmp_path, whole) == [it.tolist() for it in (*rest, *whole)]


class Endless(data.Sampler):
    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return itertools.cycle(range(len(ROWS)))


@pytest.mark.parametrize("steps", [3, 5])
def test_a_sampler_goes_on_past_its_len(team, tmp_path, steps):
    seen = rows_seen(team(1), tmp_path, data.DataLoader(ROWS, 10, sampler=Endless()), steps, 1)
    seen += rows_seen(team(1), tmp_path, data.DataLoader(ROWS, 4, sampler=Endless()), 6, 1)
    assert seen == (ROWS.tolist() * 2)[: 10 * steps + 24]


class Uncounted(data.Sampler):
    def __iter__(self):
        return iter(range(len(ROWS)))


class RefusingLen(Uncounted):
    def __len__(self):
        raise NotImplementedError


@pytest.mark.parametrize("sampler", [Uncounted, RefusingLen])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_without_a_length_goes_on(team, tmp_path, sampler, drop_last):
    first, second = (data.DataLoader(ROWS, n, sampler=sampler(), drop_last=drop_last) for n in (3, 8))
    seen = rows_seen(team(1), tmp_path, first, 1, 1) + rows_seen(team(1), tmp_path, second, None, 1)
    assert seen == list(range(35 if drop_last else 41))


@pytest.mark.parametrize(("ways", "cause"), [(2, "the same rows"), (3, "splits its data 3 ways")])
def test_samplers_that_do_not_share_the_rows_out_are_refused(team, tmp_path, ways, cause):
    def loader(worker):
        return data.DataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS, ways, 0))

    with pytest.raises(ValueError, match=cause):
        rows_seen(team(2), tmp_path, loader)


def test_a_dealt_loader_goes_on_with_any_ranks(team, tmp_path):
    order, done = rows_seen(team(1), tmp_path / "b", LOADERS["shuffled"](1)), 0
    for size, rows, steps in (2, 3, 2), (3, 5, 1), (3, 5, 1), (1, 7, 1), (2, 4, None):
        seen = rows_seen(team(size), tmp_path / "a", LOADERS["shuffled"](rows), steps)
        assert sorted(seen) == sorted(order[done : done + len(seen)])
        done += len(seen)
    assert done == len(order)


@pytest.mark.parametrize(
    "legs", [[(2, 5, 1), (3, 4, 1), (1, 7, 1), (2, 6, None)], [(1, 5, 1), (2, 9, 1), (3, 4, None)]]
)
def test_distributed_samplers_go_on_with_any_ranks(team, tmp_path, legs):
    dataset, order, done = torch.arange(36), [], 0
    for epoch in range(2):
        (sampler := data.DistributedSampler(dataset, 1, 0)).set_epoch(epoch)
        order += sampler
    for size, rows, steps in legs:

        def loader(worker, rows=rows):
            sampler = data.DistributedSampler(dataset, worker.size, worker.rank)
            return data.DataLoader(dataset, rows, sampler=sampler)

        seen = rows_seen(team(size), tmp_path, loader, steps)
        assert sorted(seen) == sorted(order[done : done + len(seen)])
        done += len(seen)
    assert done == len(order)


def test_ranks_with_loaders_of_their_own_each_go_on(team, tmp_path):
    def loaders(rows):
        return lambda it: data.DataLoader(ROWS[it.rank :: 2], rows)

    seen = rows_seen(team(2), tmp_path, loaders(3), 2, 1) + rows_seen(team(2), tmp_path, loaders(4), None, 1)
    assert sorted(seen) == ROWS.tolist()


def test_a_snapshot_that_counts_only_batches_goes_on_too(team, tmp_path, monkeypatch):
    seen, read = rows_seen(team(1), tmp_path, data.DataLoader(ROWS, 3), 2), train.Snapshot._load

    def as_version_1(*args):
        snapshot = read(*args)
        return dataclasses.replace(snapshot, ranks=[dataclasses.replace(snapshot.ranks[0], data=None)])

    monkeypatch.setattr(train.Snapshot, "_load", as_version_1)
    assert seen + rows_seen(team(1), tmp_path, data.DataLoader(ROWS, 4)) == ROWS.tolist() * 2


class Grouping(data.SequentialSampler):
    batch_size = None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda n: data.DataLoader(ROWS, n, sampler=Grouping(ROWS)), "first unseen row"),
        (lambda n: data.DataLoader(Stream(), n, num_workers=2), "first unseen row"),
        (lambda n: data.DataLoader(ROWS, n, sampler=range(10 * n)), "had 30 rows, and this has 40"),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_order_that_follows_the_batch_size_is_refused(team, tmp_path, make, cause):
    rows_seen(team(1), tmp_path, make(3), 1, 1)
    with pytest.raises(cb.SnapshotError, match=f"{cause}.*seek=False"):
        rows_seen(team(1), tmp_path, make(4), None, 1)
