"""Checks one rank's collectives against NumPy. Every rank calls these, from a thread or a process."""

import ml_dtypes
import numpy as np

DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
DTYPES += [ml_dtypes.bfloat16]
REFERENCES = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "avg": np.mean}


def check_all_reduce(comm, stream, dtype, op, count=1003, in_place=True):
    # Small whole numbers, so that only an average can round.
    dtype = np.dtype(dtype)
    parts = np.random.default_rng(count).integers(0 if dtype.kind == "u" else -3, 4, (comm.size, count))
    mine = parts[comm.rank].astype(dtype)
    buffer = stream.upload(mine)
    out = None if in_place else stream.device.empty(count, dtype)
    comm.all_reduce(buffer, op, out, stream=stream)
    expected, result = REFERENCES[op](parts, axis=0), stream.download(out or buffer).astype("float64")
    if op == "avg" and dtype.kind not in "iu":
        np.testing.assert_allclose(result, expected, atol=4 * float(ml_dtypes.finfo(dtype).eps))
    else:
        np.testing.assert_array_equal(result, np.trunc(expected))
    if not in_place:
        np.testing.assert_array_equal(stream.download(buffer), mine)


def check_broadcast(comm, stream, root, dtype="int16", count=1003):
    parts = np.random.default_rng(root).integers(0, 100, (comm.size, count)).astype(dtype)
    buffer = stream.upload(parts[comm.rank])
    comm.broadcast(buffer, root, stream=stream)
    np.testing.assert_array_equal(stream.download(buffer), parts[root])


def check_everything(comm, stream):
    for dtype in DTYPES:
        for op in REFERENCES:
            check_all_reduce(comm, stream, dtype, op)
    for count in (0, 1, 300_001):
        check_all_reduce(comm, stream, "float32", "sum", count, in_place=False)
        for root in range(comm.size):
            check_broadcast(comm, stream, root, count=count)
    check_broadcast(comm, stream, 0, "complex64")
