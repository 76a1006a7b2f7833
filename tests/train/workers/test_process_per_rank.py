"""`fit` with a process for each rank, on host devices. tests/with_torch starts the same under torchrun."""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from cudabind import train
from programs import process_per_rank
from support.crews import free_address
from support.running import PATIENCE, output_of, start_python

pytestmark = pytest.mark.only("host")


@contextmanager
def job(tmp_path, *args):
    """Three ranks, which must leave nothing in the folders that programs litter."""
    host, port = free_address().split(":")
    (temporary := tmp_path / "temporary").mkdir(exist_ok=True)
    common = {"WORLD_SIZE": "3", "MASTER_ADDR": host, "MASTER_PORT": port, "TMPDIR": str(temporary)}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(start_python(process_per_rank.__file__, *args, RANK=str(rank), **common))
            for rank in range(3)
        ]
        yield ranks
    assert not [*temporary.iterdir(), *Path("/dev/shm").glob("*cudabind*")]
    assert not [each for each in ranks if f"@cudabind {each.pid} " in Path("/proc/net/unix").read_text()]


def by_threads(exchange, tmp_path):
    return process_per_rank.trained(exchange, tmp_path / "threads")


@pytest.mark.parametrize("exchange", ["averaging", "encoded"])
def test_processes_give_the_threads_weights(tmp_path, exchange):
    with job(tmp_path, exchange, tmp_path / "run") as ranks:
        assert list(map(output_of, ranks)) == [by_threads(exchange, tmp_path)] * 3


def test_a_killed_rank_ends_the_job_and_a_restart_resumes(tmp_path):
    with job(tmp_path, "gradients", folder := tmp_path / "run", 10) as ranks:
        assert ranks[0].stdout.readline() == "paused\n"
        ranks[2].kill()
        for survivor in ranks[1::-1]:
            assert "rank 2 has exited" in survivor.communicate(timeout=PATIENCE)[1]
            assert survivor.returncode == 1
    assert max(train.Snapshot.read(each).iteration for each in folder.glob("*.safetensors")) in (4, 8)
    with job(tmp_path, "gradients", folder, 2) as ranks:  # which would pause if it began anew
        assert list(map(output_of, ranks)) == [by_threads("gradients", tmp_path)] * 3
    assert {each.suffix for each in folder.iterdir()} == {".safetensors"}


def test_sigterm_to_the_job_leaves_a_snapshot_from_which_a_restart_resumes(tmp_path):
    with job(tmp_path, "sharded", folder := tmp_path / "run", 5) as ranks:
        assert ranks[0].stdout.readline() == "paused\n"
        for each in ranks:
            os.kill(each.pid, signal.SIGTERM)
        outputs = [each.communicate(timeout=PATIENCE) for each in ranks]
        assert [each.returncode for each in ranks] == [128 + signal.SIGTERM] * 3, outputs
    assert 5 <= max(train.Snapshot.read(each).iteration for each in folder.iterdir()) < 14
    with job(tmp_path, "sharded", folder, 5) as ranks:
        assert list(map(output_of, ranks)) == [by_threads("sharded", tmp_path)] * 3
