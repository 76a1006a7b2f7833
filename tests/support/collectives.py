"""Checks one rank's operations against NumPy. Every rank calls these, from a thread or a process."""

import itertools

import ml_dtypes
import numpy as np

DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
REFERENCES = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "avg": np.mean}
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter"]
MOVES = ["broadcast", "all_gather", "all_to_all", "gather", "scatter", "ring"]
_UNTOUCHED = 12


def inputs(size, count, dtype, reduced):
    """A row for each rank. Values to reduce are so small that only an average can round, in any dtype."""
    low, high = (0 if dtype.kind == "u" else -2, 3) if reduced else (0, 100)
    return np.random.default_rng([size, count]).integers(low, high, (size, count))


def expected(name, rows, rank, root, op):
    """What the rank's output holds afterwards, or None if it has none."""
    size = len(rows)
    if name in ("reduce", "gather") and rank != root:
        return None
    if name in REDUCTIONS:
        total = REFERENCES[op](rows, axis=0)
        return total.reshape(size, -1)[rank] if name == "reduce_scatter" else total
    if name in ("all_to_all", "scatter"):
        shares = rows.reshape(size, size, rows.shape[1] // size)[:, rank]
        return shares[root] if name == "scatter" else shares.ravel()
    return {"broadcast": rows[root], "ring": rows[rank - 1]}.get(name, rows.ravel())


def enqueue(comm, stream, name, buffer, out, root=0, op="sum", **scale):
    if name == "ring":
        with comm.group():
            comm.send(buffer, (comm.rank + 1) % comm.size, stream=stream)
            comm.receive(out, (comm.rank - 1) % comm.size, stream=stream)
    else:
        options = {"op": op, **scale} if name in REDUCTIONS else {}
        options |= {"root": root} if name in ("reduce", "broadcast", "gather", "scatter") else {}
        getattr(comm, name)(buffer, out=out, stream=stream, **options)


class Case:
    """One operation's operands, and the check of them afterwards. `count` is for each rank's part."""

    def __init__(self, comm, stream, name, dtype="float32", op="sum", count=1003, in_place=False, root=0):
        self.comm, self.stream, self.name, self.op, self.root = comm, stream, name, op, root
        self.dtype, rank, size = np.dtype(dtype), comm.rank, comm.size
        shares_out, collects = name in ("reduce_scatter", "scatter"), name.endswith("gather")
        whole = count * size if shares_out or name == "all_to_all" else count
        self.rows = inputs(size, whole, self.dtype, name in REDUCTIONS)
        self.mine = self.rows[rank].astype(self.dtype)
        self.buffer = stream.upload(self.mine)
        length = count * size if collects or name == "all_to_all" else count
        self.out = stream.upload(np.full(length, _UNTOUCHED).astype(self.dtype))
        self.in_place = in_place and name != "ring"
        if self.in_place and collects:
            self.buffer = self.out[rank * count : (rank + 1) * count]
            stream.copy(self.buffer, self.mine)
        elif self.in_place:
            self.out = self.buffer[rank * count : (rank + 1) * count] if shares_out else None

    def enqueue(self, **scale):
        enqueue(self.comm, self.stream, self.name, self.buffer, self.out, self.root, self.op, **scale)

    def verify(self, rows=None):
        want = expected(self.name, self.rows if rows is None else rows, self.comm.rank, self.root, self.op)
        got, described = self.stream.download(self.out or self.buffer), f"{self.name} {self.op} {self.dtype}"
        if want is None and not self.in_place:
            want = np.full(got.size, _UNTOUCHED)
        if want is None or not self.in_place:
            np.testing.assert_array_equal(self.stream.download(self.buffer), self.mine, described)
        if want is None:
            return
        if self.op == "avg" and self.dtype.kind not in "iu" and self.comm.size & (self.comm.size - 1):
            tolerance = 2 * float(ml_dtypes.finfo(self.dtype).eps)
            np.testing.assert_allclose(got.astype("float64"), want, atol=tolerance, err_msg=described)
        else:
            want = np.trunc(want) if self.dtype.kind in "iu" else want
            np.testing.assert_array_equal(got, want.astype(self.dtype), described)


def check(comm, stream, *args, meet=lambda: None, **options):
    """`meet` keeps ranks that share a context from allocating while another's kernel waits for them."""
    case = Case(comm, stream, *args, **options)
    meet()
    case.enqueue()
    stream.synchronize()
    meet()
    case.verify()


def check_in_one_group(cases):
    with cases[0].comm.group():
        for case in cases:
            case.enqueue()
    for case in cases:
        case.verify()


def reducible_dtypes(comm):
    return DTYPES if (comm.nccl_version or (3,)) >= (2, 24) else DTYPES[:-2]


def check_everything(comm, stream, meet=lambda: None):
    dtypes = reducible_dtypes(comm)
    for number, (dtype, op, name) in enumerate(itertools.product(dtypes, REFERENCES, REDUCTIONS)):
        check(comm, stream, name, dtype, op, in_place=number % 2, root=number % comm.size, meet=meet)
    for name, dtype in itertools.product(MOVES, [*DTYPES, "bool", "int16", "complex64"]):
        check(comm, stream, name, dtype, count=37, meet=meet)
    for name, in_place in itertools.product(REDUCTIONS + MOVES, [False, True]):
        for count, root in [(0, 0), (1, comm.size - 1), (100_001, comm.size // 2)]:
            check(comm, stream, name, count=count, in_place=in_place, root=root, meet=meet)
