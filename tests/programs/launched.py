"""One rank under a launcher. Usage: launched.py SCENARIO"""

import itertools
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cudabind as cb
from cudabind.comm.bootstrap import channels, launchers
from support.collectives import DTYPES, MOVES, REDUCTIONS, REFERENCES, check_everything, enqueue

PLACE = launchers.find_place()


def say(line):
    os.write(1, f"{line}\n".encode())  # whole, among the other ranks' lines


def share_id(timeout=30):
    return channels.share_id(PLACE, None, lambda: os.urandom(128), timeout).hex()


def share_ids():
    import torch.distributed as dist

    def meet():
        """As joining NCCL would make them."""
        if PLACE.launcher == "mpirun":
            return sys.modules["mpi4py.MPI"].COMM_WORLD.Barrier()
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        dist.barrier()

    for _ in range(3):
        say(share_id())
        meet()


def share_and_fail_once():
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(PLACE.rank)  # each machine's agent has its own
    say(share_id())
    sys.exit(first and PLACE.rank == 1)


def report_timeout(seconds):
    try:
        cb.Comm.from_env(None if cb.devices() else "host", timeout=seconds)
    except cb.Timeout as error:
        say(error)


def with_rank_refusing():
    """And then all join."""
    try:
        cb.Comm.from_env("host", network="pigeon" if PLACE.rank == int(sys.argv[2]) else None)
    except (ValueError, cb.Aborted) as error:
        say(repr(error))
    with cb.Comm.from_env("host", timeout=30) as comm:
        comm.barrier()


def without_rank_1():
    import torch.distributed  # noqa: F401  (which takes seconds)

    if PLACE.rank != 1:
        report_timeout(5)


def with_rank_1_stuck():
    if PLACE.rank == 1:
        threading.Event().wait(60)
    report_timeout(1)
    try:
        share_id()
    except cb.Aborted as error:
        say(error)
    sys.exit(1)


def fail_while_rank_1_is_stuck():
    say(share_id())
    if PLACE.rank == 1:
        threading.Event().wait()
    sys.exit(1)


def retry_while_rank_2_is_late():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", "env://", rank=PLACE.rank, world_size=PLACE.size)
    if PLACE.rank == 1:
        with pytest.raises(cb.Timeout, match="rank 2 did not arrive"):
            share_id(2)
        dist.send(torch.zeros(1), 2)
    if PLACE.rank == 2:
        dist.recv(torch.zeros(1), 1)
    say(share_id())
    dist.barrier()


def retry_after_rank_1_has_left_early():
    """Rank 1 gives up before rank 2 comes, so rank 0 must not count it."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if PLACE.rank == 1:
        with pytest.raises(cb.Timeout, match="rank 2 did not arrive"):
            share_id(1)
        dist.send(torch.zeros(1), 2)
    else:
        if PLACE.rank == 2:
            dist.recv(torch.zeros(1), 1)
        with pytest.raises(cb.Timeout, match="rank 1 gave up"):
            share_id(3)
    dist.barrier()
    say(share_id())
    dist.barrier()


def without_rank_1_after_rank_2_has_given_up():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if PLACE.rank != 1:
        report_timeout(1 if PLACE.rank else 3)
    dist.barrier()


def finish_after_mpi_started_late():
    import mpi4py

    mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI

    timed_out = Path(sys.argv[2])
    if PLACE.rank == 1:
        timed_out.read_text()
        MPI.Init()
        return MPI.Finalize()
    report_timeout(0.5)
    timed_out.write_text("")
    for thread in threading.enumerate():
        if thread.name == "cudabind launcher":
            thread.join()


def against_numpy():
    with cb.Comm.from_env(timeout=30) as comm:
        check_everything(comm, comm.device.stream())
    say("passed")


def through_torch(name, op, tensor, rank, size, root):
    """The rank's result, or None if it gets none."""
    import torch
    import torch.distributed as dist

    op = getattr(dist.ReduceOp, op.upper().replace("PROD", "PRODUCT"))
    length = {"all_gather": size, "gather": size, "reduce_scatter": 1 / size, "scatter": 1 / size}.get(
        name, 1
    )
    out = torch.empty(round(len(tensor) * length), dtype=tensor.dtype, device="cuda")
    if name in ("all_reduce", "reduce", "broadcast"):
        out.copy_(tensor)
    {
        "all_reduce": lambda: dist.all_reduce(out, op),
        "reduce": lambda: dist.reduce(out, root, op),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(out, tensor, op),
        "broadcast": lambda: dist.broadcast(out, root),
        "all_gather": lambda: dist.all_gather_into_tensor(out, tensor),
        "all_to_all": lambda: dist.all_to_all_single(out, tensor),
        "gather": lambda: dist.gather(tensor, list(out.chunk(size)) if rank == root else None, root),
        "scatter": lambda: dist.scatter(out, list(tensor.chunk(size)) if rank == root else None, root),
        "ring": lambda: [
            work.wait()
            for work in dist.batch_isend_irecv(
                [
                    dist.P2POp(dist.isend, tensor, (rank + 1) % size),
                    dist.P2POp(dist.irecv, out, (rank - 1) % size),
                ]
            )
        ],
    }[name]()
    return None if name in ("reduce", "gather") and rank != root else out


def beside_torch():
    """On the same random tensors, bit for bit. They are our operands too, without being wrapped first."""
    import torch
    import torch.distributed as dist

    with cb.Comm.from_env(timeout=60) as comm, comm.device.stream() as stream:
        dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        torch.manual_seed(comm.rank)
        dtypes = [np.dtype(each).name for each in DTYPES if each not in ("uint32", "uint64")]
        cases = [*itertools.product(REDUCTIONS, REFERENCES), *itertools.product(MOVES, ["sum"])]
        for (name, op), dtype in itertools.product(cases, dtypes):
            tensor = (torch.randn(comm.size * 501, device="cuda") * 3).to(getattr(torch, dtype))
            theirs = through_torch(name, op, tensor, comm.rank, comm.size, 1)
            ours = None if theirs is None else torch.zeros_like(theirs)
            enqueue(comm, stream, name, tensor, ours, 1, op)
            stream.synchronize()
            assert ours is None or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), (
                name,
                op,
                dtype,
            )
        with cb.Comm.from_env(timeout=60) as again:  # now through the store of torch's own group
            again.barrier()
        dist.destroy_process_group()
    say("passed")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
