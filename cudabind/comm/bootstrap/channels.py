"""Hands the unique id from rank 0 to the others through what their launcher offers."""

import ctypes
import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from cudabind._engine import waits
from cudabind._native import lib
from cudabind.comm.bootstrap import launchers, rendezvous
from cudabind.comm.bootstrap.applicants import ANYONE, LONGEST_REFUSAL, Applicant
from cudabind.comm.bootstrap.launchers import Place
from cudabind.comm.bootstrap.store_rounds import Rounds
from cudabind.comm.control import wire
from cudabind.comm.transport import UNIQUE_ID_BYTES
from cudabind.errors import Aborted, Timeout, Unavailable

_T = TypeVar("_T")
_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 1.5  # past the deadline, for the store to tell who is missing
_TIDY_SECONDS = 0.1  # for an abandoned thread to withdraw
_LONGEST_STORE_WAIT = 86400.0
_APPLICANT_BYTES = 12 * LONGEST_REFUSAL + 32  # JSON takes up to 12 for a character

_abandoned: list[object] = []  # of an attempt that MPI is still in, and may still write to


def share_id(
    place: Place,
    secret: str | bytes | None,
    new_id: Callable[[], bytes],
    timeout: float,
    applicant: Applicant = ANYONE,
) -> bytes:
    if place.size == 1:
        return new_id()
    deadline = _Deadline(place, timeout)
    if (store := _find_store(place, deadline)) is not None:
        try:
            return _through_store(store, place, new_id, deadline, applicant)
        except RuntimeError as error:
            raise Aborted(f"torch's store at {place.address} failed: {error}") from error
    if place.launcher == "mpirun" and importlib.util.find_spec("mpi4py"):
        return _through_mpi(place, new_id, deadline, applicant)
    if place.address is None:
        other_way = ", or install mpi4py" * (place.launcher == "mpirun")
        raise Unavailable(f"the ranks cannot find rank 0: set MASTER_ADDR and MASTER_PORT{other_way}")
    several = launchers.has_several_machines(place)
    return rendezvous.share_id(
        place.address, place.rank, place.size, secret, new_id, timeout, applicant, several
    )


class _Deadline:
    """One deadline for all the waits of joining."""

    def __init__(self, place: Place, timeout: float) -> None:
        self.left = waits.countdown(timeout)
        self._late = f"joining under {place.launcher} as rank {place.rank} did not finish in {timeout:g} s"
        self._abandoned = False

    def pause(self, delay: Callable[[], str]) -> None:
        if self._abandoned:
            raise Timeout(self._late)
        if not self.left():
            raise Timeout(f"{self._late}: {delay()}")
        time.sleep(_POLL_SECONDS)

    def run_blocking(self, blocking: Callable[[], _T], delay: str, grace: float = 0) -> _T:
        """Make calls that have no deadline and ignore Ctrl-C, on a thread that can be abandoned."""
        outcome = Future[_T]()

        def run() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="cudabind launcher", daemon=True).start()
        try:
            if not wire.finishes(outcome, self.left() + grace):
                raise Timeout(f"{self._late}: {delay}")
        except BaseException:
            self._abandoned = True
            wire.finishes(outcome, _TIDY_SECONDS)
            raise
        return outcome.result()


def _find_store(place: Place, deadline: _Deadline) -> Any | None:
    """Where a store exists it holds MASTER_PORT, so rank 0 could not serve there."""
    loaded = sys.modules.get("torch.distributed")
    if loaded and loaded.is_available() and loaded.is_initialized() and loaded.get_world_size() == place.size:
        return loaded.distributed_c10d._get_default_store()
    agent_has_one = place.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not agent_has_one or place.address is None:
        return None
    from torch.distributed import TCPStore

    host, _, port = place.address.rpartition(":")
    # Later than our own deadline, whose error says more.
    timeout = timedelta(seconds=min(deadline.left(), _LONGEST_STORE_WAIT) + 1)
    return deadline.run_blocking(
        lambda: TCPStore(host, int(port), is_master=False, timeout=timeout),
        f"torchrun's store at {place.address} did not answer",
    )


def _through_store(
    store: Any, place: Place, new_id: Callable[[], bytes], deadline: _Deadline, applicant: Applicant
) -> bytes:
    rounds = Rounds(store, place.rank, place.size, applicant, deadline.pause)
    silent = f"torch's store at {place.address} did not answer"
    if place.rank:
        return deadline.run_blocking(rounds.register_and_take_id, silent, _ANSWER_SECONDS)
    deadline.run_blocking(rounds.open_and_wait, silent, _ANSWER_SECONDS)
    deadline.run_blocking(partial(rounds.publish, unique_id := new_id()), silent, _ANSWER_SECONDS)
    return unique_id


def _through_mpi(
    place: Place, new_id: Callable[[], bytes], deadline: _Deadline, applicant: Applicant
) -> bytes:
    if _abandoned:
        raise Aborted(
            "MPI is still in a Comm.from_env that did not finish, and cannot leave: use Comm.connect"
        )
    delay = "another rank has not called Comm.from_env"
    world = _start_mpi(deadline, delay).COMM_WORLD
    if (world.rank, world.size) != (place.rank, place.size):
        raise Unavailable(
            f"mpirun says rank {place.rank} of {place.size}, but mpi4py says {world.rank} of {world.size}: "
            "it was built for another MPI"
        )

    def finish(request: Any) -> None:
        while not request.Test():
            deadline.pause(lambda: delay)

    own, unique_id = json.dumps(applicant).encode().ljust(_APPLICANT_BYTES), bytearray(UNIQUE_ID_BYTES)
    _abandoned.append((own, unique_id, everyone := bytearray(place.size * _APPLICANT_BYTES)))
    finish(world.Iallgather(own, everyone))  # first, since NCCL cannot take an unused id back
    starts = range(0, len(everyone), _APPLICANT_BYTES)
    applicants = [Applicant(*json.loads(everyone[start : start + _APPLICANT_BYTES])) for start in starts]
    objections = [
        found for rank, each in enumerate(applicants) if (found := each.objection(rank, applicants[0]))
    ]
    if not objections:
        if place.rank == 0:
            unique_id[:] = new_id()
        finish(world.Ibcast(unique_id))
    _abandoned.pop()
    if objections:
        raise Aborted(objections[0])
    return bytes(unique_id)


def _start_mpi(deadline: _Deadline, delay: str) -> Any:
    """MPI_Init waits for all ranks, and mpi4py would hold the GIL through it."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Unavailable(f"mpi4py is installed, but cannot load MPI: {error}") from error
    if not MPI.Is_initialized():
        mpi = ctypes.CDLL(MPI.__file__)
        ends = [ctypes.cast(each, ctypes.c_void_p).value for each in (mpi.MPI_Finalized, mpi.MPI_Finalize)]

        def start() -> None:  # all of it, since it may finish after it was abandoned
            mpi.MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.pointer(ctypes.c_int()))
            lib.cb_finalize_mpi_at_exit(*ends)
            for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
                comm.Set_errhandler(MPI.ERRORS_RETURN)  # as mpi4py's own start would have left them

        _abandoned.append(start)
        deadline.run_blocking(start, delay)
        _abandoned.pop()
    return MPI
