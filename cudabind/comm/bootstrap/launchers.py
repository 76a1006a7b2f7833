"""Reads what torchrun, mpirun and srun tell a process of its place in the job."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from cudabind._backends.limits import LOCAL_SIZES
from cudabind.comm.ranks import as_rank
from cudabind.core.device import Device, devices
from cudabind.errors import Unavailable


class Place(NamedTuple):
    launcher: Literal["torchrun", "mpirun", "srun"]
    rank: int
    size: int
    local_rank: int | None
    address: str | None  # where rank 0 can be found


# The variables for the rank, the size and the local rank. The inner launcher comes first: mpirun inside
# a Slurm job leaves Slurm's variables in place, and so does torchrun inside either.
_VARIABLES: list[tuple[Literal["torchrun", "mpirun", "srun"], str, tuple[str, ...], str]] = [
    ("torchrun", "RANK", ("WORLD_SIZE",), "LOCAL_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpirun", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), "SLURM_LOCALID"),
]
_PORTS = range(20000, 30000)  # below those that Linux hands out
_LAST_STEP = 0xFFFFFFF0  # higher numbers are Slurm's own steps


def find_place(variables: Mapping[str, str] = os.environ) -> Place:
    for launcher, rank_name, size_names, local_name in _VARIABLES:
        if (rank := _number(variables, rank_name)) is None:
            continue
        size, local_rank = _number(variables, *size_names), _number(variables, local_name)
        if rank_name == "PMI_RANK" and local_rank is None and "SLURM_PROCID" in variables:
            continue  # srun sets PMI's variables too
        if size is None:
            raise ValueError(f"{rank_name} is set, but {size_names[-1]} is not")
        rank = as_rank(rank, size, rank_name)
        return Place(launcher, rank, size, local_rank, _address(launcher, size, variables))
    raise Unavailable(
        "no launcher was found: none of RANK (torchrun), OMPI_COMM_WORLD_RANK, PMI_RANK (mpirun) and "
        "SLURM_PROCID (srun) is set. Without a launcher, use Comm.connect or Comm.init_all."
    )


def find_launched(variables: Mapping[str, str] = os.environ) -> Place | None:
    try:
        place = find_place(variables)
    except Unavailable:
        return None
    if place.launcher != "srun":
        return place
    # A batch script or an interactive shell has the job's rank and size too, but is no step that srun began.
    step = variables.get("SLURM_STEP_ID", variables.get("SLURM_STEPID", ""))
    return place if step.isdigit() and int(step) <= _LAST_STEP and not _is_typed(variables) else None


def _is_typed(variables: Mapping[str, str]) -> bool:
    """In the shell of `srun --pty`, whose other tasks do not get its commands.

    The tasks of an srun that is typed there inherit the variable, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in variables or _number(variables, "SLURM_TASK_PID") == os.getpid():
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def has_several_machines(place: Place, variables: Mapping[str, str] = os.environ) -> bool:
    """As far as the launcher says. Rank 0 cannot tell from its own name, which may resolve to loopback."""
    if place.launcher == "srun":
        return (_number(variables, "SLURM_STEP_NUM_NODES") or 1) > 1
    return (_number(variables, *LOCAL_SIZES) or place.size) < place.size


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    for name in names:
        if text := variables.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise ValueError(f"{name} must be a whole number, not {text!r}")
            return int(text)
    return None


def _address(launcher: str, size: int, variables: Mapping[str, str]) -> str | None:
    host, port = variables.get("MASTER_ADDR"), _number(variables, "MASTER_PORT")
    if launcher == "srun":
        lists = (variables.get(f"SLURM_{kind}NODELIST") for kind in ("STEP_", "JOB_", ""))
        if not host and (nodes := next(filter(None, lists), None)):
            first = _first_host(nodes)
            host = "127.0.0.1" if first == nodes else first  # a lone node needs no secret
        if port is None and (job := _number(variables, "SLURM_JOB_ID", "SLURM_JOBID")) is not None:
            step = _number(variables, "SLURM_STEP_ID") or 0
            port = _PORTS[(job * 37 + step) % len(_PORTS)]
    elif (
        not host
        and _number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE") == size
        and "PMIX_NAMESPACE" in variables
    ):
        job = zlib.crc32(os.fsencode(variables["PMIX_NAMESPACE"]))
        host, port = "127.0.0.1", port or _PORTS[job % len(_PORTS)]
    return f"{host}:{port}" if host and port is not None else None


def _first_host(nodes: str) -> str:
    """Of a list such as `gpu[08-11,15],cpu3` or `rack[1-2]n[01-04]`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def local_gpu(place: Place) -> Device:
    count = len(devices())
    if count <= 1 or place.size == 1:  # the launcher may have given each process a GPU of its own
        return Device("cuda:0")
    if place.local_rank is None:
        raise Unavailable(f"{place.launcher} gave no local rank, so pass the device to Comm.from_env")
    if place.local_rank >= count:
        raise Unavailable(f"local rank {place.local_rank} has no GPU of its own: this process sees {count}")
    return Device(f"cuda:{place.local_rank}")
