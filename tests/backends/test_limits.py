"""A process's share of cores and memory, in containers that the tests describe."""

import os

import pytest

from cudabind._backends import limits, threads
from support.running import run_python

GIB = 1 << 30
VERSION_2 = "0::/pods/mine\n"
VERSION_1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/docker/abc\n0::/\n"
LAUNCHERS = (*limits.LOCAL_SIZES, "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of 224 cores and 1 TiB."""

    def describe(groups, files, **variables):
        for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
            (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in LAUNCHERS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(limits, "memory", limits.memory.__wrapped__)
    monkeypatch.setattr(limits, "_cores_of_rank", limits._cores_of_rank.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 224)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(224))
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    return describe


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        (VERSION_2, {"pods/mine/cpu.max": "max 100000\n", "pods/mine/memory.max": "max\n"}, 224, 1024),
        (VERSION_2, {"pods/mine/cpu.max": "550000 100000\n", "pods/memory.max": f"{8 * GIB}\n"}, 6, 8),
        (VERSION_2, {"pods/cpu.max": "300000 100000", "pods/mine/cpu.max": "900000 100000"}, 3, 1024),
        ("0::/\n", {"cpuset.cpus.effective": "0-3,8,10-11\n", "memory.max": str(2 * GIB)}, 7, 2),
        (
            VERSION_1,
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
                "memory/memory.limit_in_bytes": f"{16 * GIB}\n",
            },
            4,
            16,
        ),
        (
            VERSION_1,
            {
                "cpu,cpuacct/docker/abc/cpu.cfs_quota_us": "-1\n",
                "cpu,cpuacct/docker/abc/cpu.cfs_period_us": "100000\n",
                "memory/docker/abc/memory.limit_in_bytes": "9223372036854771712\n",
            },
            224,
            1024,
        ),
    ],
)
def test_the_tightest_cgroup_counts(machine, groups, files, cores, memory):
    machine(groups, files)
    assert (limits.cores(), limits.memory()) == (cores, memory * GIB)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"MPI_LOCALNRANKS": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
    ],
)
def test_the_local_ranks_share_the_container(machine, variables, ranks):
    machine(VERSION_2, {"cpu.max": "2400000 100000"}, **variables)
    assert limits.cores() == 24 // ranks
    assert threads.threads_for(GIB, 1) == min(24 // ranks - 2, 16)


def test_a_rank_that_is_bound_to_its_own_cores_keeps_them(machine, monkeypatch):
    machine(VERSION_2, {}, LOCAL_WORLD_SIZE="8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    assert limits.cores() == 12


def test_ranks_and_devices_share_the_default_pinned_cap():
    code = """
        import numpy as np
        import cudabind as cb
        from cudabind._backends import limits
        limits.memory = lambda: 64 << 20
        first, second = cb.devices("host", 2)
        held = first.pinned(6 << 20, "uint8")
        try:
            second.pinned(6 << 20, "uint8")
        except cb.OutOfMemory as error:
            print(error)
        second.stream().upload(np.ones(20 << 20, "uint8"))
        held.close()
        first.register(np.ones(6 << 20, "uint8")).close()
        held = second.pinned(6 << 20, "uint8")
        first.pinned_limit = 7 << 20
        print(first.pinned(6 << 20, "uint8").nbytes >> 20)
    """
    refusal, granted = run_python(code, LOCAL_WORLD_SIZE="4").splitlines()
    assert "Other devices have locked 6,291,456, and device.pinned_limit is 8,388,608" in refusal
    assert granted == "6"
