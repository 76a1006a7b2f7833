"""Times all-reduce over a range of sizes and checks its results, in the columns of nccl-tests.

python samples/allreduce_perf.py                          # a thread for each GPU, or two host devices
torchrun --nproc-per-node 8 samples/allreduce_perf.py     # or mpirun, or srun: a process for each GPU
"""

import argparse
import re
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cudabind as cb
from cudabind import train

REFERENCES = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "avg": np.mean}
PERIOD = 4099  # of the test data: a prime, so that a misplaced chunk shows


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]*)([KMG]?)", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 1G")
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-b", "--min-bytes", type=byte_count, default="8")
    parser.add_argument("-e", "--max-bytes", type=byte_count, default="32M")
    parser.add_argument("-f", "--factor", type=int, default=2, help="from one size to the next")
    parser.add_argument("-n", "--iterations", type=int, default=20)
    parser.add_argument("-w", "--warm-up", type=int, default=5)
    parser.add_argument("-d", "--dtype", default="float32")
    parser.add_argument("-o", "--op", choices=REFERENCES, default="sum")
    parser.add_argument("-t", "--threads", type=int, help="ranks in this process; they may share devices")
    parser.add_argument("--network", choices=["tcp", "rdma", "infiniband", "roce"], help="under a launcher")
    parser.add_argument("--timeout", type=float, default=60, help="seconds")
    options = parser.parse_args()
    if options.factor < 2 or options.iterations < 1 or (options.threads is not None and options.threads < 1):
        parser.error("the factor must be at least 2, and the iterations and threads at least 1")
    if options.min_bytes > options.max_bytes:
        parser.error("--min-bytes is more than --max-bytes")
    return options


def over_ranks(comm: cb.Comm, stream: cb.Stream, value: float, op: str) -> float:
    comm.all_reduce(buffer := stream.upload([float(value)]), op, stream=stream)
    return float(stream.download(buffer)[0])


def time_calls(
    comm: cb.Comm, stream: cb.Stream, src: cb.Buffer, dst: cb.Buffer, count: int, options: argparse.Namespace
) -> float:
    """Seconds a call. The calls move through the buffers, so that small ones are not served from a cache."""
    starts = [
        count * (number % (len(src) // count)) for number in range(options.warm_up + options.iterations)
    ]
    pairs = [(src[start : start + count], dst[start : start + count]) for start in starts]
    for number, (buffer, out) in enumerate(pairs):
        if number == options.warm_up:
            stream.synchronize()
            comm.barrier()
            began = time.perf_counter()
        comm.all_reduce(buffer, options.op, out, stream=stream)
    stream.synchronize()
    return (time.perf_counter() - began) / int(options.iterations)


def count_wrong(comm: cb.Comm, stream: cb.Stream, src: cb.Buffer, dst: cb.Buffer, op: str) -> int:
    """Of this rank's result, in an untimed call on seeded data."""
    values = np.random.default_rng(len(src)).integers(0, 3, (comm.size, PERIOD))
    exact: NDArray[Any] = REFERENCES[op](values, axis=0)  # type: ignore[operator]
    stream.fill(dst, 7)
    stream.copy(src, np.resize(values[comm.rank].astype(src.dtype), len(src)))
    comm.all_reduce(src, op, dst, stream=stream)
    result, expected = stream.download(dst), np.resize(exact.astype(src.dtype), len(src))
    if src.dtype.kind in "iu":
        return int(np.count_nonzero(result != expected))
    # Each rank's addition may round once.
    step = next(2.0**-bit for bit in range(64) if np.array(1 + 2.0 ** -(bit + 1)).astype(src.dtype) == 1)
    close = np.isclose(result.astype(float), expected.astype(float), rtol=min(comm.size * step, 0.3), atol=0)
    return int(np.count_nonzero(~close))


def measure(comm: cb.Comm, stream: cb.Stream, options: argparse.Namespace) -> int:
    """Rank 0 prints the table. Returns the number of wrong elements."""

    def say(line: str) -> None:
        if comm.rank == 0:
            print(line, flush=True)

    dtype = comm.device.empty(0, options.dtype).dtype
    src, dst = (comm.device.zeros(max(options.max_bytes // dtype.itemsize, 1), dtype) for _ in range(2))
    version = ".".join(map(str, comm.nccl_version or ()))
    say(f"# {comm.size} ranks over {comm.transport} {version}".rstrip() + f", rank 0 on {comm.device}")
    say(f"#{'':51}{'out-of-place':^34}{'in-place':^34}".rstrip())
    for names in (
        ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"),
        ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""),
    ):
        say(
            "#{:>11}{:>13}{:>14}{:>7}{:>6}{}".format(
                *names[:5], "{:>10}{:>8}{:>8}{:>8}".format(*names[5:]) * 2
            )
        )
    nbytes, all_wrong, bus_rates = options.min_bytes, 0, []
    while nbytes <= options.max_bytes:
        count = max(nbytes // dtype.itemsize, 1)
        line = f"{count * dtype.itemsize:12}{count:13}{dtype.name:>14}{options.op:>7}{-1:6}"
        for out in (dst, src):
            seconds = over_ranks(comm, stream, time_calls(comm, stream, src, out, count, options), "avg")
            wrong = count_wrong(comm, stream, src[:count], out[:count], options.op)
            wrong = int(over_ranks(comm, stream, wrong, "sum"))
            rate = count * dtype.itemsize / seconds / 1e9
            bus_rates.append(rate * 2 * (comm.size - 1) / comm.size)
            line += f"{seconds * 1e6:10.1f}{rate:8.2f}{bus_rates[-1]:8.2f}{wrong:8}"
            all_wrong += wrong
        say(line)
        nbytes *= options.factor
    say(f"# Out of bounds values : {all_wrong} {'FAILED' if all_wrong else 'OK'}")
    say(f"# Avg bus bandwidth    : {np.mean(bus_rates):.4g}")
    return all_wrong


def main() -> None:
    options = parse_options()
    if options.threads is None and cb.Comm.launched():
        comm = cb.Comm.from_env(timeout=options.timeout, network=options.network)
        with comm, comm.device.stream() as stream:
            wrong = measure(comm, stream, options)
    else:
        devices = cb.devices() or cb.devices("host", options.threads or 2)
        devices = [devices[rank % len(devices)] for rank in range(options.threads or len(devices))]
        wrong, *_ = train.run_workers(
            devices, lambda worker: measure(worker.comm, worker.stream, options), timeout=options.timeout
        )
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    try:
        main()
    except (cb.Error, TypeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
