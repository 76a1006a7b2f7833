"""This process's share of the machine: what its cgroup allows, divided among the launcher's local ranks."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/")
LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")  # the innermost first


def _settings(controller: str, *names: str) -> Iterator[str]:
    """The contents of these files, joined, in each cgroup from this process's own up to the root."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(",") or not controllers:  # version 1, or version 2
                # A container may see its own cgroup at the root, under the path that the host gives it.
                for group in (own := Path(path.lstrip("/")), *own.parents):
                    with suppress(OSError):
                        folder = ROOT / "sys/fs/cgroup" / controllers / group
                        yield " ".join((folder / name).read_text().strip() for name in names)


@cache
def memory() -> int:
    """The bytes that all processes of this container may use."""
    limits = [*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _cores_of_container() -> int:
    cores = [os.cpu_count() or 1]
    for setting in (*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        quota, period = setting.split()
        if quota.isdigit():
            cores.append(math.ceil(int(quota) / int(period)))
    for listed in (*_settings("cpuset", "cpuset.cpus.effective"), *_settings("cpuset", "cpuset.cpus")):
        if ranges := re.findall(r"(\d+)(?:-(\d+))?", listed):
            cores.append(sum(int(last or first) - int(first) + 1 for first, last in ranges))
    return min(cores)


def local_ranks() -> int:
    """How many processes the launcher has started on this machine."""
    for name in LOCAL_SIZES:
        if (size := os.environ.get(name, "")).isdecimal():
            return max(int(size), 1)
    # Such as "4(x2),3", for three nodes.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    return max([1, *(tasks[int(node) :][:1] if node.isdecimal() else tasks)])


@cache
def _cores_of_rank() -> int:
    return max(_cores_of_container() // local_ranks(), 1)


def cores() -> int:
    """That the calling thread and its helpers may keep busy."""
    return min(len(os.sched_getaffinity(0)), _cores_of_rank())
