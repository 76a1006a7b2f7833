"""Each launcher's variables, as a table. tests/launchers runs the real torchrun and mpirun."""

import importlib.util
import os

import pytest

import cudabind as cb
from cudabind.comm.bootstrap import launchers
from cudabind.comm.bootstrap.launchers import Place, find_place
from support.crews import free_address
from support.running import all_succeed, run_python

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0"
HYDRA = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=1"
SLURM = "SLURM_PROCID=9 SLURM_NTASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=1000 SLURM_NODELIST=gpu[08-09]"


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (TORCHRUN, ("torchrun", 5, 8, 1, "head:29500")),
        (f"{SLURM} {OPEN_MPI} {TORCHRUN}", ("torchrun", 5, 8, 1, "head:29500")),
        (OPEN_MPI, ("mpirun", 2, 4, 0, None)),
        (f"{SLURM} {OPEN_MPI} MASTER_ADDR=a MASTER_PORT=7", ("mpirun", 2, 4, 0, "a:7")),
        (f"{SLURM} {HYDRA}", ("mpirun", 3, 6, 1, None)),
        ("PMI_RANK=3 PMI_SIZE=6", ("mpirun", 3, 6, None, None)),
        (SLURM, ("srun", 9, 16, 1, "gpu08:27000")),
        (f"{SLURM} PMI_RANK=9 PMI_SIZE=16", ("srun", 9, 16, 1, "gpu08:27000")),
        (f"{SLURM} WORLD_SIZE=16", ("srun", 9, 16, 1, "gpu08:27000")),
        (f"{SLURM} SLURM_STEP_ID=2", ("srun", 9, 16, 1, "gpu08:27002")),
        (f"{SLURM} SLURM_JOB_ID=1001", ("srun", 9, 16, 1, "gpu08:27037")),
        (f"{SLURM} MASTER_PORT=7", ("srun", 9, 16, 1, "gpu08:7")),
        (f"{SLURM} MASTER_ADDR=gpu08-ib", ("srun", 9, 16, 1, "gpu08-ib:27000")),
        (f"{SLURM} SLURM_STEP_NUM_TASKS=10 SLURM_STEP_NODELIST=b,c", ("srun", 9, 10, 1, "b:27000")),
        (f"{SLURM} SLURM_STEP_NODELIST=gpu09", ("srun", 9, 16, 1, "127.0.0.1:27000")),
        (f"{SLURM} SLURM_JOB_NODELIST=n[007,009-012],m3", ("srun", 9, 16, 1, "n007:27000")),
        (f"{SLURM} SLURM_NODELIST=a-1.lab,b[1-2]", ("srun", 9, 16, 1, "a-1.lab:27000")),
        (f"{SLURM} SLURM_NODELIST=r[1,3]n[01-04]-ib", ("srun", 9, 16, 1, "r1n01-ib:27000")),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", ("srun", 0, 1, None, None)),
    ],
)
def test_a_process_finds_its_place(text, place):
    assert find_place(variables(text)) == place


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("", cb.Unavailable, "no launcher was found"),
        ("SLURM_NTASKS=4 SLURM_JOB_ID=1", cb.Unavailable, "no launcher was found"),
        ("RANK=0", ValueError, "RANK is set, but WORLD_SIZE is not"),
        ("OMPI_COMM_WORLD_SIZE=2", cb.Unavailable, "none of .*OMPI_COMM_WORLD_RANK"),
        ("SLURM_PROCID=0", ValueError, "SLURM_PROCID is set, but SLURM_NTASKS"),
        ("RANK=2 WORLD_SIZE=2", ValueError, "RANK 2 is outside"),
        ("RANK=one WORLD_SIZE=2", ValueError, "RANK must be a whole number, not 'one'"),
    ],
)
def test_variables_that_make_no_sense_are_named(text, error, cause):
    with pytest.raises(error, match=cause):
        find_place(variables(text))


@pytest.mark.parametrize(
    ("gpus", "local_rank", "outcome"),
    [(4, 2, "cuda:2"), (1, 2, "cuda:0"), (2, 2, "local rank 2 has no GPU"), (2, None, "pass the device")],
)
def test_a_process_takes_the_gpu_of_its_local_rank(monkeypatch, gpus, local_rank, outcome):
    monkeypatch.setattr(launchers, "devices", lambda: [None] * gpus)
    monkeypatch.setattr(launchers, "Device", str)
    try:
        found = launchers.local_gpu(Place("srun", 2, 4, local_rank, None))
    except cb.Unavailable as error:
        found = str(error)
    assert outcome in found


@pytest.fixture
def launch(monkeypatch):
    for name in os.environ:
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MASTER_", "RANK", "WORLD_SIZE", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    return lambda text: [monkeypatch.setenv(*each) for each in variables(text).items()]


def test_a_job_of_one_needs_no_address(device, launch):
    launch("SLURM_PROCID=0 SLURM_NTASKS=1")
    with cb.Comm.from_env(None if device.kind == "cuda" else device) as comm:
        assert (comm.rank, comm.size, comm.device) == (0, 1, device)


@pytest.mark.parametrize("rank", ["SLURM_NODELIST=one SLURM_NTASKS=2 SLURM_PROCID", "WORLD_SIZE=2 RANK"])
def test_without_a_store_rank_0_serves_the_id(launch, rank):
    host, port = (address := free_address()).split(":")
    launch(f"{rank}=0 MASTER_PORT={port}" + f" MASTER_ADDR={host}" * ("WORLD" in rank))

    joins = [
        lambda: cb.Comm.from_env("host:0", timeout=20),
        lambda: cb.Comm.connect("host:1", address, 1, 2, timeout=20),
    ]
    for number, comm in enumerate(all_succeed(lambda join: join(), joins)):
        with comm:
            assert (comm.rank, comm.size) == (number, 2)


def test_mpirun_without_mpi4py_or_an_address_says_what_to_do(launch, monkeypatch):
    launch(OPEN_MPI)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(cb.Unavailable, match="set MASTER_ADDR and MASTER_PORT, or install mpi4py"):
        cb.Comm.from_env("host:0")


@pytest.mark.parametrize(
    ("step", "launched"),
    [
        ({}, False),
        ({"SLURM_STEP_ID": "4294967290"}, False),
        ({"SLURM_STEP_ID": "0"}, True),
    ],
)
def test_a_slurm_job_counts_as_launched_only_in_a_step_of_srun(step, launched):
    place = launchers.find_launched({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", **step})
    assert (place and place.size) == (4 if launched else None)


def test_the_ranks_of_a_one_node_mpirun_find_each_other_by_the_jobs_name():
    one_node = variables(f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4")
    first, again, second = (find_place({**one_node, "PMIX_NAMESPACE": name}).address for name in "aab")
    assert first == again != second
    assert first.startswith("127.0.0.1:")
    assert find_place({**one_node, "PMIX_NAMESPACE": "a", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}).address is None


def test_rank_0_of_several_nodes_asks_for_a_secret_although_its_name_is_loopback(launch, monkeypatch):
    monkeypatch.delenv("CUDABIND_SECRET", raising=False)
    launch("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=1 SLURM_STEP_NUM_NODES=2 SLURM_NODELIST=localhost,b")
    with pytest.raises(ValueError, match="several machines, so all ranks need the same secret"):
        cb.Comm.from_env("host:0")


@pytest.mark.parametrize(
    ("terminal", "itself", "launched"),
    [(True, False, "None"), (True, True, "(0, 4, None)"), (False, False, "(0, 4, None)")],
    ids=["typed in its shell", "its own task", "a task of an srun typed there"],
)
def test_under_srun_pty_only_what_is_typed_in_the_shell_is_not_launched(terminal, itself, launched):
    code = f"""
        import os, signal
        import cudabind as cb
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.setsid()
        if {terminal}:
            os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
        os.environ["SLURM_TASK_PID"] = str(os.getpid() if {itself} else os.getppid())
        print(cb.Comm.launched())
    """
    slurm = variables("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=40000")
    assert run_python(code, **slurm) == launched
