"""Real NCCL between processes. Distinct host ids let them share one GPU, and talk over loopback."""

from contextlib import contextmanager

import pytest

from support.running import ROOT, output_of, start_python

pytestmark = pytest.mark.only("cuda")


def start(scenario, rank):
    program = ROOT / "tests/programs/nccl_rank.py"
    return start_python(program, scenario, rank, NCCL_HOSTID=f"cudabind-{rank}", NCCL_DEBUG="")


@contextmanager
def pair(scenario):
    with start(scenario, 0) as first, start(scenario, 1) as second:
        second.stdin.write(first.stdout.readline() or output_of(first))
        second.stdin.flush()
        yield first, second


def test_two_processes_reduce_broadcast_replay_and_train():
    with pair("results") as processes:
        assert [output_of(process) for process in processes] == ["passed"] * 2


def test_a_killed_peer_raises_and_leaves_the_gpu_usable():
    with pair("dead_peer") as (survivor, victim):
        for process in (survivor, victim):
            assert (process.stdout.readline() or output_of(process)) == "connected\n"
        victim.kill()
        victim.wait()
        survivor.stdin.write("\n")
        assert output_of(survivor) == "passed"


def test_joining_ends_when_the_peer_never_comes():
    with start("absent_peer", 0) as process:
        assert output_of(process).endswith("passed")
