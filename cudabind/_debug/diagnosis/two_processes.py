"""Self-tests that need a second process, which runs this module."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

import cudabind as cb
from cudabind._debug.diagnosis.self_tests import Floats, rate, require_equal, small_integers

_MODULE = "cudabind._debug.diagnosis.two_processes"
_COUNT = 1 << 20


@contextmanager
def _second_process(
    work: Callable[..., object], *args: object, **variables: str
) -> Iterator[Callable[[float], Any]]:
    """Gives a function that waits for `work(*args)` there."""
    pipe, command = subprocess.PIPE, [sys.executable, "-m", _MODULE]
    with (
        tempfile.TemporaryFile() as log,  # a pipe could fill up while this process is busy
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=os.environ | variables) as process,
    ):

        def result(timeout: float) -> Any:
            out = process.communicate(timeout=timeout)[0]
            if process.returncode:
                log.seek(0)
                last = "".join(log.read().decode(errors="replace").splitlines()[-1:])
                raise cb.Error(f"the second process failed: {last}")
            return pickle.loads(out)

        try:
            assert process.stdin is not None
            process.stdin.write(pickle.dumps((work, args)))
            process.stdin.flush()
            yield result
        except (cb.Timeout, cb.Aborted, cb.NcclError):
            with suppress(subprocess.TimeoutExpired):
                result(1)  # which raises if its failure is the cause
            raise
        finally:
            process.kill()


def _read_and_answer(device: cb.Device, handles: list[Any], timeout: float) -> Floats:
    buffer, written = device.open_shared(handles, timeout=timeout)
    with device.stream() as stream:
        stream.wait(written)
        values: Floats = stream.download(buffer, timeout)
        stream.copy(buffer, -values, timeout=timeout)
        stream.synchronize(timeout)
    return values


def shared_memory(device: cb.Device, timeout: float) -> str:
    values = small_integers(device)[:_COUNT]
    buffer, written = device.empty(values.size, values.dtype, shareable=True), device.event(shareable=True)
    with device.stream() as stream:
        handles = [buffer.share(), written.share()]
        stream.copy(buffer, values, timeout=timeout)
        stream.record(written)
        with _second_process(_read_and_answer, device, handles, timeout) as result:
            require_equal(result(timeout), values, "what the second process read")
        require_equal(stream.download(buffer, timeout), -values, "what the second process wrote")
    return "a second process opened an event, and read and wrote the memory"


def _reduce(
    device: cb.Device, unique_id: bytes, rank: int, timeout: float
) -> tuple[Floats, list[Floats], float]:
    """Its values, the sums in ordinary and in registered memory, and the GB/s of the first."""
    values = small_integers(device)[:_COUNT]
    with cb.Comm(device, unique_id, rank, 2, timeout=timeout) as comm, device.stream() as stream:
        pairs = [[device.empty(values.size, values.dtype) for _ in range(2)]]
        if (comm.nccl_version or (3,)) >= (2, 19):
            pairs.append([comm.empty(values.size, values.dtype) for _ in range(2)])
            for buffer in pairs[1]:
                comm.register(buffer)
        for buffer, out in pairs:
            stream.copy(buffer, values, timeout=timeout)
            comm.all_reduce(buffer, out=out, stream=stream)
        sums = [stream.download(out, timeout) for _, out in pairs]
        buffer, out = pairs[0]
        return (
            values,
            sums,
            rate(lambda: comm.all_reduce(buffer, out=out, stream=stream), out.nbytes, [stream], timeout),
        )


def all_reduce(first: cb.Device, second: cb.Device, timeout: float) -> str:
    # NCCL refuses two ranks on one GPU, unless they seem to be on different machines.
    variables = {"NCCL_HOSTID": "cudabind's second process"} if first is second else {}
    unique_id = cb.Comm.unique_id(first)
    with _second_process(_reduce, second, unique_id, 1, timeout, **variables) as result:
        ours, sums, speed = _reduce(first, unique_id, 0, timeout / 2)
        theirs, their_sums, _ = result(timeout)
    for each in (*sums, *their_sums):
        require_equal(each, np.add(ours, theirs), "a sum")
    where = f"on {first}, over loopback" if first is second else f"on {first} and {second}"
    return f"{speed:.1f} GB/s between two processes {where}" + ", and right in registered memory too" * (
        len(sums) > 1
    )


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # NCCL prints there
        work, args = pickle.load(sys.stdin.buffer)
        pickle.dump(work(*args), results)
