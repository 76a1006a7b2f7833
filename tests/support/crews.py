"""Runs one function on every rank, over each way of having several ranks.

NCCL refuses two ranks on one GPU of one host. A host id for each lets them share it, over loopback.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import cache, partial
from unittest import mock

import cloudpickle

import cudabind as cb
from cudabind.comm.nccl import loader
from support.running import PATIENCE, all_succeed, in_threads

_SPAWN = multiprocessing.get_context("spawn")
_MOST_RANKS, _FINISHED = 8, 2**30
DIED = "died"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return f"127.0.0.1:{holder.getsockname()[1]}"


class Died(BaseException):
    """Ends a rank that is a thread, which cannot be killed."""


class Member:
    """What a rank's function is given. What it joins is closed when it returns."""

    def __init__(self, crew, rank, size, device, meetings, connect, vanish):
        self.crew, self.rank, self.size, self.device = crew, rank, size, device
        self._meetings, self._connect, self._vanish = meetings, connect, vanish
        self._stack = ExitStack()

    def join(self, timeout=None, **options):
        """`timeout` is for the calls only, since joining can take seconds."""
        comm = self.own(self._connect(self, timeout=PATIENCE / 2, **options))
        comm.timeout = timeout or comm.timeout
        return comm

    def own(self, closeable):
        return self._stack.enter_context(closeable)

    def stream(self):
        return self.own(self.device.stream())

    def meet(self):
        """A barrier that owes nothing to the communicator. Ranks that have ended count as there."""
        self._meetings[self.rank] += 1
        deadline = time.monotonic() + PATIENCE
        while min(self._meetings[: self.size]) < self._meetings[self.rank]:
            assert time.monotonic() < deadline, "a rank did not come to the meeting"
            time.sleep(0.001)

    def part(self, *comms):
        """After one rank has failed. Word of it may still be on its way, and would end another's close."""
        self.meet()
        for comm in comms:
            comm.abort(timeout=0)

    def die(self, comm):
        self._vanish(comm)
        raise Died

    def run(self, work):
        try:
            with self._stack:
                return work(self)
        except Died:
            return DIED
        finally:
            self._meetings[self.rank] = _FINISHED


def _first_cause(results):
    errors = [each for each in results if isinstance(each, BaseException)]
    if errors:
        print(*errors, sep="\n")
        raise next((each for each in errors if "Aborted" not in repr(each)), errors[0])
    return results


def _connect(address, member, **options):
    return cb.Comm.connect(member.device, address, member.rank, member.size, **options)


def _run_threads(crew, devices, work, connect, vanish):
    meetings, size = [0] * len(devices), len(devices)
    members = [Member(crew, rank, size, devices[rank], meetings, connect, vanish) for rank in range(size)]
    return _first_cause(in_threads(lambda member: member.run(work), members))


def run_in_process(devices, work):
    comms = []

    def connect(member, **options):
        member.meet()
        if member.rank == 0:
            comms[:] = cb.Comm.init_all(devices, transport="in-process", **options)
        member.meet()
        return comms[member.rank]

    return _run_threads("in-process", devices, work, connect, lambda comm: None)


def run_stand_in(library, devices, work):
    def vanish(comm):
        transport = comm._transport
        transport.peers.close(1)
        library.kill(transport.handle.address)
        transport.abort(cb.Aborted("killed"), spread=False)

    return _run_threads("stand-in", devices, work, partial(_connect, free_address()), vanish)


@cache
def _library_copy(folder, rank):
    """NCCL reads its host id once for each loaded copy, at the first communicator."""
    original = os.environ.get(loader.PATH_VARIABLE) or loader._usual_path()
    path = shutil.copy(original, f"{folder}/libnccl-{rank}.so")
    os.environ["NCCL_HOSTID"] = f"cudabind-thread-{rank}"
    cb.Comm.init_all(["cuda:0"], library=path)[0].close()
    return path


def _run_library_copies(folder, size, work, member):
    paths, address = [_library_copy(folder, rank) for rank in range(size)], free_address()

    def connect(member, **options):
        return _connect(address, member, library=paths[member.rank], **options)

    return _run_threads("threads", [member.device] * size, work, connect, None)


def call_with_library_copies(folder, size, work, member=None):
    """Makes `Comm.init_all` join through NCCL on one GPU, as it would on several."""
    paths = [_library_copy(folder, rank) for rank in range(size)]

    def init_all(devices, timeout, transport=None):
        address, count = free_address(), len(devices)
        comms = all_succeed(
            lambda rank: cb.Comm.connect(devices[rank], address, rank, count, library=paths[rank]),
            range(count),
        )
        for comm in comms:
            comm.timeout = min(timeout, PATIENCE / 5)
        return comms

    with mock.patch.object(cb.Comm, "init_all", init_all):
        return work([cb.Device("cuda:0")] * size)


def _serve(rank, pipe, meetings, kind, variables):
    os.environ.update(variables, NCCL_HOSTID=f"cudabind-{rank}")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    device, crew = cb.Device(kind), "processes" if kind == "cuda" else "shared-memory"
    device.memory()

    def vanish(comm):
        meetings[rank] = _FINISHED
        os.kill(os.getpid(), signal.SIGKILL)

    while (job := pipe.recv()) is not None:
        size, address, work = cloudpickle.loads(job)
        faulthandler.dump_traceback_later(0.8 * PATIENCE)  # shows where a rank hangs
        try:
            member = Member(crew, rank, size, device, meetings, partial(_connect, address), vanish)
            pipe.send(member.run(work))
        except BaseException:
            pipe.send(AssertionError(f"rank {rank}:\n{traceback.format_exc()}"))
        faulthandler.cancel_dump_traceback_later()


class Processes:
    """Kept from test to test, since each takes seconds to start. All are replaced after a failure."""

    def __init__(self, kind="cuda", **variables):
        self._kind, self._variables = kind, variables
        self._meetings = _SPAWN.RawArray(ctypes.c_int, _MOST_RANKS)
        self._workers = {}

    def _worker(self, rank):
        if rank not in self._workers:
            near, far = _SPAWN.Pipe()
            process = _SPAWN.Process(
                target=_serve, args=(rank, far, self._meetings, self._kind, self._variables), daemon=True
            )
            process.start()
            far.close()
            self._workers[rank] = process, near
        return self._workers[rank][1]

    def run(self, size, work):
        self._meetings[:] = [0] * _MOST_RANKS
        job, deadline = cloudpickle.dumps((size, free_address(), work)), time.monotonic() + PATIENCE
        try:
            for pipe in [self._worker(rank) for rank in range(size)]:
                pipe.send(job)
            return _first_cause([self._result(rank, deadline) for rank in range(size)])
        except BaseException:
            self.close()
            raise

    def _result(self, rank, deadline):
        process, pipe = self._workers[rank]
        if not pipe.poll(max(deadline - time.monotonic(), 0)):
            return AssertionError(f"rank {rank} hangs")
        try:
            return pipe.recv()
        except EOFError:
            process.join()
            del self._workers[rank]
            killed = process.exitcode == -signal.SIGKILL
            return DIED if killed else AssertionError(f"rank {rank} ended with {process.exitcode}")

    def close(self):
        for process, _ in self._workers.values():
            process.kill()
        for process, pipe in self._workers.values():
            process.join()
            pipe.close()
        self._workers.clear()


class LibraryCopies:
    """Threads in a process of their own. A kernel that loads late would wait for a peer's spinning one."""

    def __init__(self):
        self._host, self._folder = Processes(CUDA_MODULE_LOADING="EAGER"), tempfile.TemporaryDirectory()

    def run(self, size, work):
        return self._host.run(1, partial(_run_library_copies, self._folder.name, size, work))[0]

    def call(self, size, work):
        return self._host.run(1, partial(call_with_library_copies, self._folder.name, size, work))[0]

    def close(self):
        self._host.close()
        self._folder.cleanup()
