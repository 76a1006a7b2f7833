"""Every kernel under compute-sanitizer. Needs torch, for the kernel that comes with `TorchModel`."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.running import ROOT

PROGRAM = ROOT / "tests/programs/every_kernel.py"
SECONDS, FOUND = 200, 86
# Padding, so that an overrun cannot land in the next allocation.
OPTIONS = {"memcheck": ["--padding", "4096"], "racecheck": []}

pytestmark = pytest.mark.timeout(SECONDS + 30)


def run(*command):
    """The status and all output. A sanitizer's child is ended with it."""
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    with subprocess.Popen(
        command,
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate(timeout=20)[0]}\nkilled after {SECONDS} s"
    print(output)
    return process.returncode, output


def sanitize(tool, what):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    assert sanitizer, "compute-sanitizer comes with the CUDA toolkit"
    # cuda.bindings asks the driver for functions that it may lack, which would count as errors.
    options = ["--report-api-errors", "no", "--error-exitcode", str(FOUND), "--launch-timeout", "0"]
    options += ["--print-limit", "10", "--show-backtrace", "no", *OPTIONS[tool]]
    return run(sanitizer, "--tool", tool, *options, sys.executable, "-u", PROGRAM, "cuda:0", what)


def test_the_program_launches_every_kernel(device):
    status, output = run(sys.executable, "-u", PROGRAM, str(device), "large")
    assert status == 0
    assert "kernels ran" in output


@pytest.mark.only("cuda")
def test_memcheck_sees_a_write_one_element_too_far():
    status, output = sanitize("memcheck", "overrun")
    assert status != 0
    assert "Invalid __global__ write of size 4" in output
    assert "planted_overrun" in output


@pytest.mark.only("cuda")
def test_racecheck_sees_a_missing_barrier():
    status, output = sanitize("racecheck", "race")
    assert status == FOUND
    assert "Race reported" in output
    assert "planted_race" in output


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("tool", "what", "clean"),
    [("memcheck", "large", "ERROR SUMMARY: 0 errors"), ("racecheck", "small", "SUMMARY: 0 hazards")],
    ids=["memcheck", "racecheck"],
)
def test_every_kernel_is_clean(tool, what, clean):
    status, output = sanitize(tool, what)
    assert "kernels ran" in output
    assert clean in output
    assert status == 0
