"""Under the real torchrun and mpirun, on this machine."""

import os

import pytest

from support.crews import free_address
from support.launching import lines_of, mpirun, torchrun
from support.running import ROOT, run_python

PROGRAM = ROOT / "tests/programs/launched.py"


@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_all_ranks_get_each_new_id(launcher):
    lines = lines_of(launcher(3), PROGRAM, "share_ids")
    assert len(lines) == 9
    assert len(set(lines)) == 3


@pytest.mark.parametrize("rank", ["0", "2"])
@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_a_rank_that_cannot_join_tells_the_others(launcher, rank):
    *others, own = sorted(lines_of(launcher(3), PROGRAM, "with_rank_refusing", rank))
    assert own.startswith("ValueError")
    assert [f"rank {rank} cannot join: ValueError: network must" in each for each in others] == [True] * 2


def test_restarted_workers_get_no_stale_id():
    lines = lines_of(torchrun(2, "--max-restarts=1"), PROGRAM, "share_and_fail_once")
    assert len(set(lines)) == 2
    assert lines[-1] == lines[-2]


def test_torchruns_store_names_a_rank_that_never_joins():
    for line in (lines := lines_of(torchrun(3), PROGRAM, "without_rank_1")):
        assert line.endswith("did not finish in 5 s: rank 1 did not arrive")
    assert len(lines) == 2


def test_mpis_start_has_a_deadline():
    first, again, *_ = lines_of(mpirun(2), PROGRAM, "with_rank_1_stuck", succeeds=False)
    assert first.endswith("did not finish in 1 s: another rank has not called Comm.from_env")
    assert again.startswith("MPI is still in a Comm.from_env")


def test_a_rank_that_fails_under_mpirun_ends_the_job():
    assert lines_of(mpirun(2), PROGRAM, "fail_while_rank_1_is_stuck", succeeds=False)


def test_torchs_own_store_serves_under_any_launcher_and_takes_a_retry(monkeypatch):
    for name, value in zip(("MASTER_ADDR", "MASTER_PORT"), free_address().split(":"), strict=True):
        monkeypatch.setenv(name, value)
    lines = lines_of(mpirun(3), PROGRAM, "retry_while_rank_2_is_late")
    assert (len(lines), len(set(lines))) == (3, 1)


def test_a_rank_that_gave_up_no_longer_counts_in_the_store():
    lines = lines_of(torchrun(3), PROGRAM, "retry_after_rank_1_has_left_early")
    assert (len(lines), len(set(lines))) == (3, 1)


def test_a_rank_that_gave_up_is_not_blamed_beside_one_that_never_came():
    lines = lines_of(torchrun(3), PROGRAM, "without_rank_1_after_rank_2_has_given_up")
    assert [line.rpartition(": ")[2] for line in lines] == ["rank 1 did not arrive"] * 2


def test_an_mpi_that_starts_after_the_deadline_is_still_finalized(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    [line] = lines_of(mpirun(2), PROGRAM, "finish_after_mpi_started_late", gate)
    assert "did not finish in 0.5 s" in line


@pytest.mark.only("cuda")
@pytest.mark.parametrize("size", [2, 4])
def test_every_operation_matches_torch_distributed_under_torchrun(size):
    assert lines_of(torchrun(size), PROGRAM, "beside_torch") == ["passed"] * size


@pytest.mark.only("cuda")
def test_every_operation_matches_numpy_under_mpirun():
    assert lines_of(mpirun(2), PROGRAM, "against_numpy") == ["passed"] * 2


@pytest.mark.only("cuda")
@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_the_sample_runs_under_a_launcher(launcher):
    lines = lines_of(launcher(2), ROOT / "samples/allreduce_perf.py", "-e", "1M", "-f", "64", "--network=tcp")
    print(*lines, sep="\n")
    assert lines[0].startswith("# 2 ranks over nccl")
    assert lines[-2].endswith("0 OK")


@pytest.mark.only("cuda")
@pytest.mark.parametrize("order", ["torch, join", "join, torch"])
def test_one_libnccl_serves_torch_too_in_either_order(order):
    code = """
        import sys
        import cudabind as cb
        for step in sys.argv[1].split(", "):
            if step == "join":
                comm = cb.Comm.init_all(["cuda:0"])[0]
                assert sys.argv[1].startswith("torch") == ("torch" in sys.modules)
            else:
                import torch
        comm.barrier()
        assert comm.nccl_version == torch.cuda.nccl.version()
        print(len({line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}))
    """
    assert run_python(code, order, CUDABIND_NCCL_LIBRARY="") == "1"
