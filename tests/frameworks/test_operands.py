"""The real frameworks' arrays as operands of collectives through NCCL."""

import numpy as np
import pytest

import cudabind as cb
from adapters import Core, CuPy, Jax, Numba, Torch, read
from support.collectives import MOVES, REDUCTIONS, enqueue

VALUES = np.arange(5000, dtype="float32")


@pytest.mark.parametrize("theirs", [Torch, CuPy, Numba, Core, Jax], indirect=True)
def test_their_arrays_are_read_and_written_by_every_operation(device, stream, theirs):
    writable = Torch() if isinstance(theirs, Jax) else theirs
    with cb.Comm.init_all([device], 20, transport="nccl")[0] as comm:
        for name in REDUCTIONS + MOVES:
            out = writable.make(VALUES * 0)
            enqueue(comm, stream, name, theirs.make(VALUES), out)
            stream.synchronize()
            np.testing.assert_array_equal(read(writable.address(out), VALUES), VALUES, name)


def test_a_jax_array_is_never_written(device, stream):
    with cb.Comm.init_all([device], 20)[0] as comm, pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(Jax().make(VALUES), stream=stream)
