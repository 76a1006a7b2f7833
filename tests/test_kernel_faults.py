"""A kernel that faults gives one clear error, and everything stops. Each case has a process of its own."""

import re
import time

import pytest

import cudabind as cb
from support.running import PATIENCE, ROOT, start_python

PROGRAM = ROOT / "tests/programs/faulting.py"
CASES = ["plain", "cleaning_up", "futures", "solver", "eager_solver", "workers", "meeting", "fit"]
CASES += ["nccl", "captured_nccl", "idle_nccl", "nccl_hears_first"]
CASES += [pytest.param("libraries", marks=pytest.mark.only("cuda"))]
ERROR = r"cudabind.errors.CudaError: cu\w+ failed with CUDA_ERROR_ILLEGAL_ADDRESS \(700\): an illegal memory"
EXIT_SECONDS = 10  # the driver's own exit after a fault can take a few


def require_one_error(case, device):
    with start_python(PROGRAM, case, "real" if device.kind == "cuda" else "stand-in") as process:
        out, err = process.communicate(timeout=PATIENCE)
    ended = time.monotonic()
    print(out, err, sep="\n")
    assert process.returncode == 1
    assert err.count("Traceback") == 1
    lines = err.partition("Traceback")[2].splitlines()[1:]
    [message] = [line for line in lines if not line.startswith((" ", "Raised by worker"))]
    assert re.match(ERROR, message)
    assert "restart the process" in message
    raised, *threads = [line for line in out.splitlines() if line.startswith(("raised at", "threads"))]
    assert threads == ["threads: []", "threads at exit: []"]
    assert ended - float(raised.split()[-1]) < EXIT_SECONDS


@pytest.mark.parametrize("case", CASES)
def test_a_fault_gives_one_error_and_stops_all_threads(case, device):
    require_one_error(case, device)


@pytest.mark.parametrize("case", ["waiting_gpu", "fit_on_two_gpus"])
def test_a_fault_on_one_gpu_stops_the_other(case, device):
    if device.kind == "cuda" and len(cb.devices()) < 2:
        pytest.skip("needs two physical GPUs")
    require_one_error(case, device)


@pytest.mark.only("host")
def test_other_ranks_are_told_of_a_fault_as_an_abort(team, stand_in):
    sound, faulted = cb.Comm.init_all(team(2), PATIENCE)
    with sound, faulted:
        faulted._transport.abort(cb.CudaError("cuEventQuery", 700, "CUDA_ERROR_ILLEGAL_ADDRESS"))
        with pytest.raises(cb.Aborted, match="by a fault on rank 1: cuEventQuery .*ILLEGAL_ADDRESS"):
            sound.barrier()
