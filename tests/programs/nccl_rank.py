"""One of two NCCL processes on one GPU. Usage: nccl_rank.py SCENARIO RANK

Rank 0 prints the unique id, and rank 1 reads it.
"""

import sys

import numpy as np
import pytest

import cudabind as cb
from support.collectives import check_everything
from support.least_squares import combined_reference, train_share


def results(comm, stream):
    check_everything(comm, stream)

    buffer = stream.upload(np.full(1000, comm.rank + 1.0))
    with stream.capture() as graph:
        comm.all_reduce(buffer, stream=stream)
    for _ in range(3):
        stream.replay(graph)
    assert (stream.download(buffer) == 12).all()

    # Each epoch ends with one row for rank 0, and none for rank 1.
    weights = train_share(comm, stream, 33, 4, 6)
    np.testing.assert_allclose(weights, combined_reference(33, 8, 6), atol=1e-5)
    comm.close()  # with the graph still alive


def dead_peer(comm, stream):
    buffer = stream.upload(np.ones(1000))
    comm.all_reduce(buffer, stream=stream)
    stream.synchronize()
    with stream.capture() as graph:
        comm.all_reduce(buffer, stream=stream)
    print("connected")
    input()  # rank 1 is killed here
    with pytest.raises((cb.NcclError, cb.Timeout), match="all_reduce on rank 0"):  # noqa: PT012
        stream.replay(graph)
        stream.synchronize()
    comm.close()
    assert stream.download(stream.upload([5]), timeout=20) == 5


def main(scenario, rank):
    device = cb.Device("cuda:0")
    if rank == 0:
        unique_id = cb.Comm.unique_id(device)
        print(unique_id.hex())
    else:
        unique_id = bytes.fromhex(input())
    if scenario == "absent_peer":
        with pytest.raises(cb.Timeout, match="joining as rank 0"):
            cb.Comm(device, unique_id, rank, 2, timeout=1)
    else:
        comm = cb.Comm(device, unique_id, rank, 2, timeout=30)
        assert comm.transport == "nccl"
        {"results": results, "dead_peer": dead_peer}[scenario](comm, device.stream())
    print("passed")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
