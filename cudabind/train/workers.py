"""Data-parallel worker threads."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

from cudabind.comm import DEFAULT_TIMEOUT, Comm
from cudabind.core import Device, Stream
from cudabind.errors import Aborted

_Result = TypeVar("_Result")

_STOP_SECONDS = 2.0  # after which a worker that is stuck in its own code is abandoned


@dataclass(frozen=True)
class Worker:
    """What one worker thread owns. `stream` and `comm` are closed when its function returns."""

    rank: int
    size: int
    device: Device
    stream: Stream
    comm: Comm


def run_workers(
    devices: Iterable[Device | str], fn: Callable[[Worker], _Result], *, timeout: float = DEFAULT_TIMEOUT
) -> list[_Result]:
    """Call `fn(worker)` on one thread a device, wait for them and their streams, and return the results.

    A device may be listed more than once. `timeout` is the communicator's. An exception in a worker, or
    Ctrl-C, aborts the communicator, which stops the others; the first cause is raised, with its rank.
    """
    devices = list(devices)
    # A lone worker has no use for NCCL, and need not have it installed.
    comms = Comm.init_all(devices, timeout, transport="in-process" if len(devices) == 1 else None)
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    ended: SimpleQueue[None] = SimpleQueue()

    def work(comm: Comm) -> None:
        try:
            with comm.device.stream() as stream:
                results[comm.rank] = fn(Worker(comm.rank, comm.size, comm.device, stream, comm))
                stream.synchronize()
            comm.close()
        except BaseException as error:
            error.add_note(f"Raised by worker {comm.rank} of {comm.size}, on {comm.device}.")
            errors.append(error)
            comm.abort(timeout=0)
        finally:
            ended.put(None)
            comm.close()

    threads = [
        threading.Thread(target=work, args=(comm,), name=f"cudabind worker {comm.rank}", daemon=True)
        for comm in comms
    ]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            ended.get()
            if errors:
                break
    finally:
        for comm in comms:
            comm.abort(timeout=0)  # does nothing to a worker that has finished
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
    if errors:
        raise next((error for error in errors if not isinstance(error, Aborted)), errors[0])
    return [results[rank] for rank in range(len(comms))]
