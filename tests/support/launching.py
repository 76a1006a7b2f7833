"""Starts programs under the real torchrun and mpirun, on this machine."""

import os
import signal
import subprocess
import sys

from support.crews import free_address
from support.running import PATIENCE, ROOT

# Each rank gets a host id of its own, so that NCCL lets them share the GPU.
OWN_HOST = ["sh", "-c", 'NCCL_HOSTID=cudabind-$RANK$OMPI_COMM_WORLD_RANK exec "$@"', "sh", sys.executable]


def torchrun(size, *options):
    host, port = free_address().split(":")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nproc-per-node={size}"]
    return [*launcher, f"--master-addr={host}", f"--master-port={port}", *options]


def mpirun(size):
    loopback = ["--mca", "btl", "self,vader", "--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"]
    return [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        *loopback,
        "-n",
        str(size),
    ]


def lines_of(launcher, *program, succeeds=True):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    with subprocess.Popen(
        [*launcher, *OWN_HOST, "-u", *program],
        env={**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=1.5 * PATIENCE)
        finally:
            process.send_signal(signal.SIGTERM)  # which a launcher passes on to its ranks
    assert (process.returncode == 0) == succeeds, f"{out}\n{err}"
    return out.splitlines()
