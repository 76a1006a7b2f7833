"""`train.fit` as one process a rank, through real NCCL."""

import pytest

from cudabind import train
from support.launching import lines_of, mpirun, torchrun
from support.running import ROOT

PROGRAM = ROOT / "tests/programs/fitting.py"
pytestmark = pytest.mark.only("cuda")


@pytest.mark.parametrize(("launcher", "size"), [(torchrun, 2), (mpirun, 3)])
def test_every_exchange_matches_its_reference(launcher, size):
    assert lines_of(launcher(size), PROGRAM, "against_references") == ["passed"] * size


def test_lossless_exchanges_match_ddp_and_one_worker():
    assert lines_of(torchrun(2), PROGRAM, "beside_ddp") == ["passed"] * 2


def test_a_terminated_job_leaves_a_snapshot(tmp_path):
    assert lines_of(torchrun(2), PROGRAM, "until_terminated", tmp_path, succeeds=False) == []
    snapshot = train.Snapshot.read(*tmp_path.iterdir())
    assert [own.position for own in snapshot.ranks] == [snapshot.iteration] * 2
    assert snapshot.iteration >= 10


@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_the_sample_runs_unchanged(launcher):
    lines = lines_of(launcher(2), ROOT / "samples/compare_exchanges.py", "--epochs=3", "--exchange=encoded")
    assert lines[0].startswith("2 workers")
    assert float(lines[2].split()[1]) > 0.8
