import json
import os
import signal
import threading

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from support.rules import START, Regression, caffe, samples, uploaded
from support.running import PATIENCE, ROOT, start_python

ADAM = train.Adam(train.schedules.Exp(0.01, 0.9), weight_decay=0.1, clip_norm=25)
VERSION_1 = ROOT / "tests/data/snapshot_version_1.safetensors"


class Noisy(Regression):
    """Trains on random targets, and keeps its latest loss in a buffer. Random fills need `graphs=False`."""

    def __init__(self, stream, seed=0):
        super().__init__(stream)
        self.random, self.targets = cb.Random(stream, seed), stream.device.empty(8, "float64")
        self.buffers = {"latest": stream.device.zeros(1, "float64")}
        self.frozen = {"table": stream.upload(np.arange(6, dtype="int16").reshape(2, 3) + seed)}

    random_state = property(lambda it: it.random.position, lambda it, at: setattr(it.random, "position", at))

    def forward_backward(self, stream, batch):
        self.random.normal(targets := self.targets[: len(batch[0])])
        stream.copy(self.buffers["latest"], super().forward_backward(stream, (batch[0], targets)))
        return self.loss


def solver_for(model, stream, optimizer=ADAM, rank=0, size=1, **settings):
    source = train.ArraySource(samples(29), 8 // size, True, 3, rank, size)
    settings = {"max_iter": 12, "average_loss": 4, "graphs": not isinstance(model, Noisy)} | settings
    return train.Solver(model, train.Prefetcher(source, stream), optimizer, stream=stream, **settings)


def contents(snapshot):
    arrays = [snapshot.weights, snapshot.optimizer, *(own.buffers for own in snapshot.ranks)]
    ranks = [(own.position, own.losses, own.random_state) for own in snapshot.ranks]
    exact = [{name: (it.shape, it.dtype, it.tobytes()) for name, it in each.items()} for each in arrays]
    return snapshot.iteration, snapshot.updates, snapshot.rule, ranks, exact


def iterations(folder):
    return [int(path.stem.rpartition("_")[2]) for path in sorted(folder.iterdir())]


@pytest.mark.parametrize("iter_size", [1, 3])
@pytest.mark.parametrize("kind", [Regression, Noisy])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(stream, tmp_path, kind, iter_size):
    def run(**settings):
        with solver_for(kind(stream), stream, iter_size=iter_size, **settings) as solver:
            start = solver.iteration
            solver.solve()
            return start, contents(solver.snapshot())

    resuming = [train.Snapshots(tmp_path, resume=True)]
    starts, (*_, resumed) = zip(
        *(run(max_iter=end, callbacks=resuming) for end in (5, 10, 12, 12)), strict=True
    )
    assert (starts, resumed) == ((0, 5, 10, 12), run()[1])


def test_a_solver_rolls_back_past_a_non_finite_gradient(stream):
    with solver_for(model := Regression(stream), stream) as solver:
        solver.step(5)
        earlier = solver.snapshot()
        solver.solve()
        expected = contents(solver.snapshot())
        stream.fill(model.parameters.weight("b"), np.nan)
        solver.step(3)
        solver.restore(earlier)
        solver.solve()
        assert contents(solver.snapshot()) == expected


def test_ranks_have_sections_of_their_own(team, tmp_path):
    def run(max_iter, folder):
        def work(worker):
            model, snapshots = Noisy(worker.stream, worker.rank), train.Snapshots(folder, resume=True)
            settings = {"comm": worker.comm, "max_iter": max_iter, "callbacks": [snapshots]}
            with solver_for(model, worker.stream, ADAM, worker.rank, worker.size, **settings) as solver:
                solver.solve()
            return [worker.stream.download(it) for it in (model.buffers["latest"], model.frozen["table"])]

        own = train.run_workers(team(2), work)
        return train.Snapshot.read(max(folder.iterdir())), own

    (unbroken, own), (halfway, theirs) = run(12, tmp_path / "unbroken"), run(7, tmp_path / "broken")
    first, second = (it.buffers["latest"] for it in halfway.ranks)
    assert (
        second != first == theirs[0][0] == theirs[1][0]
    )  # the ranks have settled, but their sections have not
    np.testing.assert_array_equal(own[0][1], own[1][1])
    assert contents(run(12, tmp_path / "broken")[0]) == contents(unbroken)


@pytest.mark.parametrize("theirs", ["missing", "other"])
def test_no_rank_restores_unless_all_can(team, tmp_path, theirs):
    def work(worker):
        share = {"rank": worker.rank, "size": worker.size, "comm": worker.comm}
        with solver_for(Regression(worker.stream), worker.stream, **share) as solver:
            for name in ("ours", "other"):
                solver.step(2)
                solver.save(tmp_path / name)
            solver.step()
            worker.comm.barrier()
            with pytest.raises(
                cb.SnapshotError, match="missing cannot be read|is not the snapshot that rank"
            ):
                solver.restore(tmp_path / (theirs if worker.rank else "ours"))
            return solver.iteration

    assert train.run_workers(team(2), work) == [5, 5]


def test_the_last_few_are_kept_and_a_request_is_met(stream, tmp_path):
    (tmp_path / "best_1.safetensors").touch()
    snapshots = train.Snapshots(tmp_path, 3, keep=4)
    with solver_for(Regression(stream), stream, callbacks=[snapshots], max_iter=11) as solver:
        solver.step(6)
        snapshots.request()
        solver.solve()
    assert iterations(tmp_path) == [1, 6, 7, 9, 11]
    assert snapshots.paths[0].stat().st_mode == (tmp_path / "best_1.safetensors").stat().st_mode


def test_training_goes_on_during_a_write_and_does_not_change_it(stream, tmp_path, monkeypatch):
    released, save = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *it: released.wait(PATIENCE) and save(*it))
    with solver_for(
        Regression(stream), stream, callbacks=[snapshots := train.Snapshots(tmp_path, 5)]
    ) as solver:
        solver.step(5)
        expected = contents(solver.snapshot())
        solver.step(4)
        solver.synchronize()
        assert not snapshots.paths
        with pytest.raises(cb.Timeout, match="the writer of .* was still busy"):
            snapshots.wait(0)
        released.set()
    assert contents(train.Snapshot.read(*snapshots.paths)) == expected


def test_no_snapshot_follows_an_unreported_non_finite_gradient(stream, tmp_path):
    x, y = samples(8)
    batches, snapshots = (
        uploaded(stream, [(x, y)] * 3 + [(x, y * np.nan)]),
        train.Snapshots(tmp_path, 2, keep=1),
    )
    solver = train.Solver(Regression(stream), batches, ADAM, stream=stream, callbacks=[snapshots])
    with pytest.raises(cb.NonFiniteGradient), solver:
        solver.solve()
    assert iterations(tmp_path) == [2]


def test_a_snapshot_with_a_spoiled_buffer_deletes_no_sound_one(stream, tmp_path):
    model = Regression(stream)
    model.buffers = {"mean": stream.device.zeros(1, "float32")}
    with solver_for(model, stream, callbacks=[train.Snapshots(tmp_path, 4, keep=1)]) as solver:
        solver.step(8)
        stream.fill(model.buffers["mean"], np.nan)
        solver.solve()
    assert iterations(tmp_path) == [8, 12]


def test_a_failing_callback_does_not_cost_the_last_snapshot(stream, tmp_path):
    callbacks = [train.Evaluate([], at_start=False), train.Snapshots(tmp_path)]
    with (
        pytest.raises(ValueError, match="nothing to report"),
        solver_for(Regression(stream), stream, callbacks=callbacks) as solver,
    ):
        solver.solve()
    assert iterations(tmp_path) == [12]
    with pytest.raises(cb.Closed):
        solver.snapshot()


def test_a_restore_may_leave_the_batches_where_they_are(stream):
    with solver_for(Noisy(stream), stream) as solver:
        solver.step(9)
        solver.restore(VERSION_1, seek=False)
        assert (solver.iteration, solver.batches.position) == (5, 9)


def test_a_snapshot_is_refused_in_the_middle_of_a_step(stream):
    callback = train.Callback()
    callback.on_gradients_ready = train.Solver.snapshot
    with pytest.raises(ValueError, match="middle of a step"):
        solver_for(Regression(stream), stream, callbacks=[callback]).step()


def meet_fate(device, folder, fate):
    with start_python(ROOT / "tests/programs/snapshotting.py", device, folder, fate) as process:
        _, err = process.communicate(timeout=PATIENCE)
    [previous] = train.Snapshots(folder).paths
    assert train.Snapshot.read(previous).iteration == 5
    return process.returncode, err


def test_a_kill_during_a_write_leaves_the_previous_snapshot_and_is_reported(device, stream, tmp_path):
    assert meet_fate(device, tmp_path, "killed")[0] == -signal.SIGKILL
    with pytest.warns(RuntimeWarning, match="killed while it wrote .*snapshot_00000010"):
        solver_for(Regression(stream), stream, callbacks=[train.Snapshots(tmp_path)]).close()
    assert iterations(tmp_path) == [5]


def test_a_full_disk_leaves_the_previous_snapshot_and_is_raised(device, tmp_path):
    code, err = meet_fate(device, tmp_path, "full")
    assert code == 1
    assert "snapshot_00000010.safetensors could not be written" in err
    assert "File too large" in err
    assert iterations(tmp_path) == [5]


def test_a_folder_that_cannot_be_written_fails_at_the_start(stream, tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file/below", "/proc/self"):
        with pytest.raises(cb.SnapshotError, match=f"cannot be written to {folder}"):
            solver_for(Regression(stream), stream, callbacks=[train.Snapshots(folder)])


def test_another_runs_snapshots_are_not_overwritten(stream, tmp_path):
    solver_for(Regression(stream), stream, callbacks=[train.Snapshots(tmp_path)]).solve()
    solver = solver_for(Regression(stream), stream, callbacks=[train.Snapshots(tmp_path, 1, keep=1)])
    with pytest.raises(cb.SnapshotError, match="snapshot_00000012.safetensors is ahead of this run"):
        solver.solve()
    assert (solver.iteration, iterations(tmp_path)) == (0, [12])


def rewritten(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | {f"cudabind.{key}": value for key, value in changes.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)


def changed(path, change):
    change(snapshot := train.Snapshot.read(path))
    snapshot.write(path)


DAMAGE = {
    "cannot be read: No such file": os.remove,
    "cannot be read: Is a directory": lambda path: (path.unlink(), path.mkdir()),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "no safetensors file": lambda path: path.write_bytes(b""),
    "no cudabind snapshot": lambda path: safetensors.numpy.save_file({"w": np.ones(3)}, path),
    "version 3, which is newer": lambda path: rewritten(path, version="3"),
    "checksum": lambda path: rewritten(path, header=json.dumps({"iteration": 1})),
    "lacks the weight 'table'": lambda path: changed(path, lambda it: it.weights.pop("table")),
    "extra state 'mean/x'": lambda path: changed(
        path, lambda it: it.optimizer.update({"mean/x": np.ones(1)})
    ),
    r"buffer 'latest' is \(2,\) float64, not \(1,\)": lambda path: changed(
        path, lambda it: it.ranks[0].buffers.update(latest=np.ones(2))
    ),
    "float32, not .* float64": lambda path: changed(path, lambda it: it.weights.update(b=np.ones(1, "f4"))),
    "rule is SGD, not Adam": lambda path: changed(path, lambda it: vars(it).update(rule="SGD")),
    "state of another exchange": lambda path: changed(
        path, lambda it: it.ranks[0].exchange.update(x=np.ones(1))
    ),
    "random state that the model refuses": lambda path: changed(
        path, lambda it: vars(it.ranks[0]).update(random_state="another model's")
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name_before_anything_changes(stream, tmp_path, cause):
    with solver_for(Noisy(stream), stream) as solver:
        solver.step(2)
        solver.save(path := tmp_path / "saved.safetensors")
        DAMAGE[cause](path)
        solver.step(2)
        before = contents(solver.snapshot())
        with pytest.raises(cb.SnapshotError, match=f"saved.safetensors .*{cause}"):
            solver.restore(path)
        assert contents(solver.snapshot()) == before


@given(st.data())
def test_a_flipped_bit_is_noticed(tmp_path, data):
    damaged = bytearray(VERSION_1.read_bytes())
    end = data.draw(st.sampled_from([len(damaged), 8 + int.from_bytes(damaged[:8], "little")]))
    damaged[data.draw(st.integers(0, end - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (tmp_path / "flipped").write_bytes(damaged)
    with pytest.raises(cb.SnapshotError, match="flipped"):
        train.Snapshot.read(tmp_path / "flipped")


def test_weights_alone_go_into_a_solver_of_another_kind(stream):
    with solver_for(Noisy(stream), stream, train.SGD(0.1)) as solver:
        solver.restore(VERSION_1, weights_only=True)
        taken, stored = solver.snapshot(), train.Snapshot.read(VERSION_1)
    assert contents(taken)[-1][::2] == contents(stored)[-1][::2]
    assert (taken.iteration, taken.ranks[0].position, taken.ranks[0].random_state) == (0, 0, 0)


def test_a_version_1_file_opens_whole_and_resumes(stream):
    """It holds five steps of `ADAM` on `solver_for`'s batches, and must never be written anew."""
    batches = list(train.ArraySource(samples(29), 8, True, 3, epochs=3))
    reference = {"rate": lambda i: 0.01 * 0.9**i, "mu": 0.9, "decay": 0.1, "clip": 25}
    snapshot, (weights, losses, _) = train.Snapshot.read(VERSION_1), caffe(batches[:5], "Adam", **reference)
    [own] = snapshot.ranks
    assert (snapshot.iteration, snapshot.updates, own.position, own.random_state) == (5, 5, 5, 18)
    np.testing.assert_allclose(np.concatenate([snapshot.weights[name] for name in START]), weights)
    np.testing.assert_allclose(own.losses, losses[1:])
    assert (snapshot.weights["table"].tolist(), own.buffers["latest"]) == ([[0, 1, 2], [3, 4, 5]], 2.5)
    model = Noisy(stream)
    model.forward_backward = super(Noisy, model).forward_backward
    with solver_for(model, stream) as solver:
        solver.restore(VERSION_1)
        solver.solve()
    np.testing.assert_allclose(model.weights(stream), caffe(batches, "Adam", **reference)[0])


@pytest.mark.parametrize("axes", [(1, 0), [1, 0], range(1, -1, -1)], ids=repr)
def test_axes_may_be_any_sequence(stream, axes):
    model = Noisy(stream)
    model.axes, table = {"table": axes}, stream.download(model.frozen["table"])
    with solver_for(model, stream) as solver, solver.batches:
        snapshot = solver.snapshot()
        stream.fill(model.frozen["table"], 0)
        solver.restore(snapshot)
    np.testing.assert_array_equal(snapshot.weights["table"], table.T)
    np.testing.assert_array_equal(stream.download(model.frozen["table"]), table)
