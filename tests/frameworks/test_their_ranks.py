"""Other libraries in another process: as a plain communicator's rank, and as the owner of shared arrays."""

import numpy as np
import pytest

import cudabind as cb
from support.remote import Remote
from support.running import PATIENCE

VALUES = np.arange(1000, dtype="float32")


def join_by_nccl4py(it, unique_id):
    import cupy
    import nccl.core

    comm = nccl.core.Communicator.init(2, 1, nccl.core.UniqueId.from_bytes(unique_id))
    it.array, it.comm = cupy.asarray(VALUES), comm
    it.all_reduce = lambda: comm.allreduce(it.array, it.array, nccl.core.SUM)
    it.broadcast = lambda: comm.broadcast(it.array, it.array, 0)


def join_by_cupy(it, unique_id):
    import cupy
    from cupy.cuda import nccl

    # Older versions have an id as a tuple of signed bytes.
    as_theirs = (
        unique_id
        if isinstance(nccl.get_unique_id(), bytes)
        else tuple(np.frombuffer(unique_id, "i1").tolist())
    )
    it.array, it.comm = cupy.asarray(VALUES), nccl.NcclCommunicator(2, as_theirs, 1)
    operands = it.array.data.ptr, it.array.data.ptr, VALUES.size, nccl.NCCL_FLOAT32
    it.all_reduce = lambda: it.comm.allReduce(*operands, nccl.NCCL_SUM, 0)
    it.broadcast = lambda: it.comm.broadcast(*operands, 0, 0)


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("module", "join"), [("nccl.core", join_by_nccl4py), ("cupy", join_by_cupy)])
def test_another_librarys_rank_takes_part_and_is_killed(device, stream, module, join, blocking):
    pytest.importorskip(module)
    with Remote(device, NCCL_HOSTID="another") as theirs:
        theirs(lambda it: cb.Comm.init_all([it.device])[0].close())  # so that both have the same NCCL
        theirs.start(join, unique_id := cb.Comm.unique_id(device))
        with cb.Comm(device, unique_id, 0, 2, plain=True, blocking=blocking, timeout=PATIENCE) as comm:
            theirs.result()
            buffer = stream.upload(VALUES + 1)
            theirs.start(lambda it: (it.all_reduce(), it.array.get())[1])
            comm.all_reduce(buffer, stream=stream)
            np.testing.assert_array_equal(stream.download(buffer), 2 * VALUES + 1)
            np.testing.assert_array_equal(theirs.result(), 2 * VALUES + 1)
            theirs.start(lambda it: (it.broadcast(), it.array.get())[1])
            comm.broadcast(stream.upload(-VALUES), stream=stream)
            stream.synchronize()
            np.testing.assert_array_equal(theirs.result(), -VALUES)
            theirs.kill()
            comm.timeout = 2
            with pytest.raises((cb.NcclError, cb.Timeout), match="all_reduce #3 on rank 0"):
                comm.all_reduce(buffer, stream=stream) or stream.synchronize()
    assert stream.download(stream.upload([5]), PATIENCE) == 5


def share_from(it, framework):
    if framework == "torch":
        import torch

        it.array = torch.as_tensor(VALUES, device=str(it.device))[10::3]
    else:
        import cupy

        it.array = cupy.asarray(VALUES)[10::3]
    it.handle = it.device.wrap(it.array).share()
    return it.handle


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_their_arrays_are_shared_both_ways(device, stream, framework):
    with Remote(device) as owner, device.open_shared(owner(share_from, framework)) as buffer:
        np.testing.assert_array_equal(stream.download(buffer), VALUES[10::3])
        stream.fill(buffer, 2)
        stream.synchronize()
        assert owner(lambda it: float(it.array.sum())) == 2 * buffer.size


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_an_allocator_that_cannot_share_is_refused_with_the_remedy(device, setting):
    with (
        Remote(device, PYTORCH_CUDA_ALLOC_CONF=setting) as owner,
        pytest.raises(ValueError, match="allocator does not allow.*shareable=True"),
    ):
        owner(share_from, "torch")
