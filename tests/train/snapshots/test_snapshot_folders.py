"""Who may write to a snapshot folder, and which snapshots stay in it."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.running import PATIENCE

# Its forked child, like a DataLoader's worker, lives until the pipe is closed.
HOLDER = """
import os, sys, cudabind as cb
from cudabind import train
class Model:
    parameters = train.Parameters(cb.devices("host")[0], {"w": 1})
    def forward_backward(self, stream, batch): ...
stream = cb.devices("host")[0].stream()
solver = train.Solver(Model(), [], train.SGD(1), stream=stream, callbacks=[train.Snapshots(sys.argv[1])])
if not os.fork():
    os.write(1, b"held\\n")
os.read(0, 1)
os._exit(0)
"""


class Slope:
    def __init__(self, stream):
        self.parameters = train.Parameters(stream.device, {"w": 1})
        self.loss = stream.device.zeros(1, "float32")

    def forward_backward(self, stream, batch):
        stream.fill(self.parameters.grad("w"), 1)
        return self.loss


def solver_for(stream, *callbacks, **settings):
    batches = itertools.repeat((stream.upload([0]),))
    return train.Solver(Slope(stream), batches, train.SGD(1), stream=stream, callbacks=callbacks, **settings)


def weights_in(folder):
    return [train.Snapshot.read(path).weights["w"].item() for path in train.Snapshots(folder).paths]


def test_a_second_run_is_refused_before_it_touches_anything(stream, tmp_path):
    with solver_for(stream, train.Snapshots(tmp_path), train.Snapshots(tmp_path, 7)):
        (writing := tmp_path / "snapshot_00000001.safetensors.0123abcd.partial").mkdir()
        for _ in range(2):  # the refused one must not release the lock
            with pytest.raises(cb.SnapshotError, match="in use by another solver"):
                solver_for(stream, train.Snapshots(tmp_path))
        solver_for(stream, train.Snapshots(tmp_path, prefix="other")).close()
    assert list(tmp_path.iterdir()) == [writing]


def test_every_rank_hears_of_the_refusal(team, stream, tmp_path):
    def work(worker):
        with pytest.raises(cb.SnapshotError, match="in use"):
            solver_for(worker.stream, train.Snapshots(tmp_path), comm=worker.comm)

    with solver_for(stream, train.Snapshots(tmp_path)):
        train.run_workers(team(2), work)


def test_the_lock_ends_with_a_killed_process_whose_child_lives_on(stream, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", HOLDER, tmp_path], **pipes) as process:
        assert process.stdout.readline() == b"held\n"
        with pytest.raises(cb.SnapshotError, match=f"in use by process {process.pid}"):
            solver_for(stream, train.Snapshots(tmp_path))
        process.kill()
        process.wait(PATIENCE)
        solver_for(stream, train.Snapshots(tmp_path)).close()


def test_a_finished_solver_lets_another_in_and_then_cannot_overwrite_it(stream, tmp_path):
    with solver_for(stream, train.Snapshots(tmp_path), max_iter=2) as first:
        first.solve()
        with solver_for(stream, train.Snapshots(tmp_path, resume=True), max_iter=5) as second:
            with pytest.raises(cb.SnapshotError, match="in use"):
                first.step()
            second.solve()
        with pytest.raises(cb.SnapshotError, match="ahead of this run"):
            first.step()


def test_a_later_solver_takes_over_a_reused_callback(stream, tmp_path):
    snapshots = train.Snapshots(tmp_path, resume=True)
    with solver_for(stream, snapshots) as first, solver_for(stream, snapshots, max_iter=3) as second:
        with pytest.raises(cb.SnapshotError, match="passed to a later one"):
            first.step()
        first.close()
        with pytest.raises(cb.SnapshotError, match="in use"):
            solver_for(stream, train.Snapshots(tmp_path))
        second.solve()
    assert weights_in(tmp_path) == [-3]


def test_infinite_weights_displace_no_sound_snapshot_and_are_not_resumed(stream, tmp_path):
    with solver_for(stream, train.Snapshots(tmp_path, 1, keep=2), max_iter=9) as solver:
        solver.step(3)
        stream.fill(solver.model.parameters.weight("w"), np.inf)
        solver.solve()
    assert np.isfinite(weights_in(tmp_path)).tolist() == [True, True, False, False]
    with pytest.warns(RuntimeWarning, match="non-finite values, so the run resumes from .*03"):
        solver = solver_for(stream, train.Snapshots(tmp_path, 1, keep=2, resume=True), max_iter=9)
    with solver:
        solver.solve()
    assert weights_in(tmp_path) == [-8, -9]
