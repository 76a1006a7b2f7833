"""A resumed run goes on from the first unseen row, or is refused."""

import tempfile

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from support.rules import Regression, samples


class Seeing:
    def __init__(self, worker, seen):
        self.parameters = train.Parameters(worker.device, {"w": 1})
        self.loss, self.seen = worker.device.zeros(1, "float32"), seen

    def forward_backward(self, stream, batch):
        self.seen.extend(stream.download(batch[0]).tolist())
        stream.fill(self.parameters.grad("w"), 1)
        return self.loss


def rows_seen(devices, folder, data, seek=True, **options):
    seen, callbacks = [], [train.Snapshots(folder, resume=True, seek=seek)]
    options |= {"graphs": False, "callbacks": callbacks}
    train.fit(lambda it: Seeing(it, seen), data, train.SGD(1), devices, **options).close()
    return seen


def one_by_one(rows, shuffle, epochs):
    return [batch[0].item() for batch in train.ArraySource(np.arange(rows), 1, shuffle, epochs=epochs)]


LEG = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 6), st.booleans())


@settings(max_examples=10)
@given(legs=st.lists(LEG, min_size=2, max_size=5), shuffle=st.booleans())
@example(legs=[(2, 4, 6, True), (2, 4, 2, False), (2, 4, 3, True), (2, 4, 1, True)], shuffle=True)
def test_any_chain_of_batch_sizes_and_ranks_has_each_row_once(team, legs, shuffle):
    order, done = one_by_one(41, shuffle, 3), 0
    with tempfile.TemporaryDirectory() as folder:
        for size, rows, steps, dealt in [*legs, (2, 5, 99, False)]:
            if dealt:
                data, options = train.ArraySource(np.arange(41), rows, shuffle, epochs=3), {}
            else:
                data, options = (np.arange(41),), {"batch_size": rows * size, "shuffle": shuffle, "epochs": 3}
            seen = rows_seen(team(size), folder, data, steps=steps, **options)
            assert sorted(seen) == sorted(order[done : done + len(seen)])
            done += len(seen)
    assert done == len(order)


def test_a_long_shuffled_epoch_goes_on_in_its_order(team, tmp_path):
    data, seen = (np.arange(10_001),), []
    for rows, steps in (701, 3), (1000, 2), (1000, 3), (333, None):
        seen += rows_seen(team(1), tmp_path, data, batch_size=rows, steps=steps, epochs=2)
    assert seen == one_by_one(10_001, True, 2)


def test_drop_last_drops_only_what_fills_no_batch(team, tmp_path):
    options = {"shuffle": False, "drop_last": True, "epochs": 2}
    rows_seen(team(1), tmp_path, (np.arange(20),), batch_size=3, steps=1, **options)
    assert rows_seen(team(1), tmp_path, (np.arange(20),), batch_size=6, **options) == [
        *range(3, 15),
        *range(18),
    ]


@pytest.mark.parametrize("size", [1, 2])
def test_a_resumed_source_starts_whole_in_another_run(team, tmp_path, size):
    rows_seen(team(1), tmp_path / "a", train.ArraySource(np.arange(20), 3, epochs=1), steps=1)
    source = train.ArraySource(np.arange(20), 4, epochs=1)
    assert sorted(rows_seen(team(size), tmp_path / "a", source)) == list(range(3, 20))
    assert sorted(rows_seen(team(size), tmp_path / "b", source)) == list(range(20))


def test_ranks_with_data_of_their_own_each_go_on(team, tmp_path):
    def data(rows):
        return lambda it: train.ArraySource(np.arange(20 + it.rank) + 100 * it.rank, rows, epochs=1)

    seen = rows_seen(team(2), tmp_path, data(3), steps=2)
    with pytest.raises(cb.SnapshotError, match=r"split a source 1 way.*seek=False"):
        rows_seen(team(1), tmp_path, data(4))
    assert sorted(seen + rows_seen(team(2), tmp_path, data(4))) == [*range(20), *range(100, 121)]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (21, {}, "had 20 rows, and this has 21"),
        (20, {"seed": 1}, "was shuffled with seed 0, and this is shuffled with seed 1"),
        (20, {"shuffle": False}, "this is not shuffled"),
    ],
)
def test_other_data_is_refused_with_the_way_to_go_on(team, tmp_path, rows, options, cause):
    rows_seen(team(1), tmp_path, (np.arange(20),), batch_size=3, steps=2)
    with pytest.raises(cb.SnapshotError, match=f"{cause}.*seek=False"):
        rows_seen(team(1), tmp_path, (np.arange(rows),), batch_size=3, **options)
    seen = rows_seen(team(1), tmp_path, (np.arange(rows),), seek=False, batch_size=3, **options)
    assert sorted(seen) == list(range(rows))


def test_ready_batches_take_another_size_only_between_epochs(team, tmp_path):
    def run(rows, length=24, **options):
        return rows_seen(
            team(1), tmp_path, [(each,) for each in np.arange(length).reshape(-1, rows)], **options
        )

    run(4, epochs=2, steps=3)
    with pytest.raises(cb.SnapshotError, match=r"cannot start at its first unseen row.*seek=False"):
        run(8, epochs=2)
    with pytest.raises(cb.SnapshotError, match="had 6 batches, and this has 7"):
        run(4, 28, epochs=2)
    assert run(4, epochs=2, steps=3) == list(range(12, 24))
    assert run(8, epochs=2) == list(range(24))


@pytest.mark.parametrize("kind", ["arrays", "dataset"])
@pytest.mark.parametrize("size", [1, 2])
def test_other_readers_of_a_resumed_source_get_every_row(team, tmp_path, kind, size):
    def source(rows):
        if kind == "arrays":
            return train.ArraySource(np.arange(20), rows, epochs=1)
        return train.DatasetSource(np.arange(20), rows, epochs=1, threads=1)

    rows_seen(team(1), tmp_path, source(3), steps=1)
    shared, seen, beside = source(4), [], []

    class Reading(train.Callback):
        def on_step_end(self, solver):
            beside.append([row for (rows,) in shared for row in rows.tolist()])
            with train.Prefetcher(shared, solver.stream) as batches:
                beside.append([row for (rows,) in batches for row in solver.stream.download(rows).tolist()])

    callbacks = [train.Snapshots(tmp_path, resume=True), Reading()]
    options = {"graphs": False, "callbacks": callbacks}
    train.fit(lambda it: Seeing(it, seen), shared, train.SGD(1), team(size), **options).close()
    assert sorted(seen) == [*range(3, 20)]
    assert {tuple(rows) for rows in beside} == {tuple(range(20))}


def test_a_snapshot_taken_after_its_prefetcher_has_closed_still_refuses_other_data(stream):
    def solver_over(batches):
        return train.Solver(Regression(stream), batches, train.SGD(0.01), stream=stream)

    x, y = samples(40)
    source = train.ArraySource((x, y), 4)
    with train.Prefetcher(source, stream) as batches:
        (solver := solver_over(batches)).step(3)
    with solver:
        snapshot = solver.snapshot()
    with (
        train.Prefetcher(train.ArraySource((-x, y), 4), stream) as batches,
        solver_over(batches) as solver,
        pytest.raises(cb.SnapshotError, match="other rows"),
    ):
        solver.restore(snapshot)
