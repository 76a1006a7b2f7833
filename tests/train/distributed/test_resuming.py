"""Snapshots under each exchange."""

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.sources.loaders import raise_if_abandoned, this_reader
from cudabind.train.data.sources.sharding import Shard, Sharder
from support.crews import DIED
from support.rules import caffe, samples
from support.sharing import ADAM, ADAM_BY_HAND, EXCHANGES, Layered

DATA = samples(50)


def fit(devices, name, folder, max_iter, every=None, batch_size=12, data=DATA):
    callbacks = [train.Snapshots(folder, every, keep=None, resume=True)]
    settings = {
        "exchange": EXCHANGES[name],
        "max_iter": max_iter,
        "callbacks": callbacks,
        "batch_size": batch_size,
    }
    with train.fit(lambda it: Layered(it.stream), data, ADAM, devices, **settings) as fitted:
        return fitted.model.weights(fitted.stream), fitted.history.steps[:1]


def drop_after(folder, iteration):
    for path in train.Snapshots(folder).paths:
        if train.Snapshot.read(path).iteration > iteration:
            path.unlink()


def test_a_resumed_run_equals_an_unbroken_one_under_every_exchange(threaded, tmp_path):
    def work(devices):
        for name in EXCHANGES:
            unbroken, _ = fit(devices, name, tmp_path / name, 41, every=19)
            drop_after(tmp_path / name, 19)
            resumed, [first] = fit(devices, name, tmp_path / name, 41)
            assert (first.iteration, resumed.tobytes()) == (19, unbroken.tobytes()), name

    threaded(2, work)


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_last_snapshot_has_the_settled_weights(team, tmp_path, name):
    weights, _ = fit(team(3), name, tmp_path, 10, every=5)
    stored = train.Snapshot.read(train.Snapshots(tmp_path).paths[-1]).weights
    assert np.append(stored["w"], stored["b"]).tolist() == weights.tolist()
    assert fit(team(3), name, tmp_path, 10)[0].tolist() == weights.tolist()


def test_lossless_exchanges_resume_on_other_numbers_of_workers_and_as_each_other(team, tmp_path):
    legs = [
        (2, "sharded"),
        (3, "sharded"),
        (4, "gradients"),
        (1, "gradients"),
        (6, "sharded"),
        (2, "gradients"),
    ]
    for number, (size, name) in enumerate(legs, 1):
        weights, [first] = fit(team(size), name, tmp_path, 3 * number)
        assert first.iteration == 3 * number - 3
    batches = [batch for batch, _ in zip(train.ArraySource(DATA, 12, True), range(18), strict=False)]
    np.testing.assert_allclose(weights, caffe(batches, **ADAM_BY_HAND)[0])


def test_another_combined_batch_goes_on_from_the_same_rows(team, tmp_path):
    fit(team(2), "sharded", tmp_path, 7)  # an epoch of five batches, and 24 rows
    weights, _ = fit(team(4), "sharded", tmp_path, 9, batch_size=8)
    old, new = (list(train.ArraySource(DATA, rows, True, epochs=2)) for rows in (12, 8))
    np.testing.assert_allclose(weights, caffe(old[:7] + new[10:12], **ADAM_BY_HAND)[0])


def test_dealt_batches_go_on_among_more_workers(team, tmp_path):
    def batches():
        return iter(list(train.ArraySource(DATA, 2, epochs=1)))

    fit(team(2), "gradients", tmp_path, 3, batch_size=None, data=batches())
    weights, _ = fit(team(3), "gradients", tmp_path, 5, batch_size=None, data=batches())
    steps = [
        tuple(each[start:end] for each in DATA)
        for start, end in [(0, 4), (4, 8), (8, 12), (12, 18), (18, 24)]
    ]
    np.testing.assert_allclose(weights, caffe(steps, **ADAM_BY_HAND)[0])


@pytest.mark.parametrize(
    ("written", "size", "name", "cause"),
    [
        ("averaging", 3, "averaging", "state on each of 2 rank.*cannot go on with 3"),
        ("encoded", 1, "encoded", "state on each of 2 rank.*cannot go on with 1"),
        ("encoded", 2, "averaging", "state of another exchange"),
        ("averaging", 2, "gradients", "state of another exchange"),
    ],
)
def test_state_that_would_be_lost_is_refused(team, tmp_path, written, size, name, cause):
    fit(team(2), written, tmp_path, 4)
    with pytest.raises(cb.SnapshotError, match=cause):
        fit(team(size), name, tmp_path, 8)


def test_state_goes_to_rank_0_in_pieces(team, tmp_path, monkeypatch):
    whole, _ = fit(team(3), "averaging", tmp_path / "whole", 8)
    monkeypatch.setattr("cudabind.train.distributed.peers._MOST_BYTES_GATHERED", 3 * 1001)
    fit(team(3), "averaging", tmp_path / "pieces", 8, every=4)
    drop_after(tmp_path / "pieces", 4)
    assert fit(team(3), "averaging", tmp_path / "pieces", 8)[0].tolist() == whole.tolist()


@pytest.mark.crews("stand-in", "processes")
@pytest.mark.parametrize(("victim", "name"), [(0, "gradients"), (1, "sharded")])
def test_a_killed_rank_makes_its_peer_raise_and_the_job_resumes(crew, tmp_path, victim, name):
    def work(member, fated):
        comm, stream, snapshots = member.join(10), member.stream(), train.Snapshots(tmp_path, 5, resume=True)

        def rate(iteration):
            if fated and iteration == 8:
                snapshots.wait()
                member.meet()
                if member.rank == victim:
                    member.die(comm)
            return 0.01

        source, model = train.ArraySource(DATA, 6, True, 0, comm.rank, 2), Layered(stream)
        settings = {"comm": comm, "exchange": EXCHANGES[name], "max_iter": 12, "callbacks": [snapshots]}
        with (
            train.Prefetcher(source, stream) as batches,
            train.Solver(model, batches, train.SGD(rate, 0.5), stream=stream, **settings) as solver,
        ):
            start = solver.iteration
            try:
                solver.solve()
            except (cb.NcclError, cb.Aborted, cb.Timeout):
                return "raised"
        return start, model.weights(stream)

    assert sorted(crew(2, lambda it: work(it, True))) == [DIED, "raised"]
    batches = list(train.ArraySource(DATA, 12, True, epochs=3))[:12]
    for start, weights in crew(2, lambda it: work(it, False)):
        assert start == 5
        np.testing.assert_allclose(weights, caffe(batches, "SGD", 0.01, mu=0.5)[0])


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_at_uneven_positions_resume_batches_that_can_be_read_once(first):
    sharder, out = (
        Sharder(train.IterableSource(np.full(1, it) for it in range(999)), [0, 1], 2),
        [np.empty(1, int)],
    )

    def read(rank, index):
        return Shard(sharder, rank).read(index, out) and out[0].item()

    assert [read(0, 0), read(1, 0)] == [0, 1]
    order = [*[(0, 103), (1, 100)][:: 1 - 2 * first], (1, 101), (0, 104)]
    assert [read(*each) for each in order] == [2 * index + rank for rank, index in order]
    with pytest.raises(ValueError, match="cannot go back"):
        read(1, 50)


def test_a_rank_that_has_yet_to_seek_leaves_the_others_place_alone():
    sharder = Sharder(train.IterableSource(np.full(1, it) for it in range(999)), [0, 1], 2)
    out = [np.empty(1, int)]
    Shard(sharder, 0).read(100, out)
    with pytest.raises(ValueError, match="cannot go back"):
        Shard(sharder, 1).read(2, out)
    assert [Shard(sharder, rank).read(101, out) and out[0].item() for rank in (0, 1)] == [202, 203]


def test_a_read_that_a_seek_abandons_fails_no_later_one(monkeypatch):
    abandon = []

    class Source(train.ArraySource):
        def read(self, index, out):
            abandon.extend([True] * (first and index == 1))
            raise_if_abandoned()
            return super().read(index, out)

    sharder, out, first = Sharder(Source((np.arange(99),), 1), [0, 1], 2), [np.empty(1, int)], True
    monkeypatch.setattr(this_reader, "abandoned", lambda: first and bool(abandon))
    with pytest.raises(cb.Closed):
        Shard(sharder, 1).read(0, out)
    first = False
    assert [Shard(sharder, rank).read(5, out) and out[0].item() for rank in (0, 1)] == [10, 11]


def test_a_rank_whose_rows_ended_before_the_snapshot_keeps_its_buffers(team, tmp_path):
    def build(worker):
        model = Layered(worker.stream)
        model.buffers = {"own": worker.stream.upload(np.zeros(1))}
        model.between = lambda stream: stream.fill(model.buffers["own"], 1 + worker.rank)
        return model

    for max_iter in (5, 10):
        settings = {"max_iter": max_iter, "callbacks": [train.Snapshots(tmp_path, resume=True)]}
        with train.fit(
            build,
            lambda it: train.IterableSource([samples(4)] * (3 + 7 * it.rank)),
            ADAM,
            team(2),
            **settings,
        ) as fitted:
            assert (fitted.iteration, fitted.stream.download(fitted.model.buffers["own"])) == (max_iter, 1)


def test_uneven_positions_need_seek_off_among_other_workers(team, tmp_path):
    def run(size, **settings):
        callbacks = [train.Snapshots(tmp_path, resume=True, **settings)]
        return train.fit(
            lambda it: Layered(it.stream),
            lambda it: [samples(4)] * (1 + 4 * it.rank),
            ADAM,
            team(size),
            callbacks=callbacks,
        ).iteration

    assert run(2) == 5
    with pytest.raises(cb.SnapshotError, match=r"at batches \[1, 5\].*seek=False"):
        run(3)
    assert run(3, seek=False) == 14
