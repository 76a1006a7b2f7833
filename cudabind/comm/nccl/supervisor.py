"""The two threads that see one NCCL rank from joining to its end.

The watchdog makes and frees the handle, which can take long or never end, and enforces the deadline of
enqueued calls. So the deadline holds while the program is stuck where cudabind cannot see it: in another
framework's wait, or in a launch on a full queue. The watchdog makes no driver call in between, since
a thread that is stuck there can hold up every other. The poller queries the driver instead.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from cudabind._backends.cuda import driver
from cudabind._engine import StreamState, device_state, waits
from cudabind._engine.clock import running_time
from cudabind._native import lib
from cudabind.comm.control.linked import FLUSH_SECONDS, GRACE_SECONDS
from cudabind.comm.nccl import networks
from cudabind.comm.nccl.loader import IN_PROGRESS
from cudabind.errors import Aborted, Error, NcclError

if TYPE_CHECKING:
    from cudabind.comm.nccl.handle import Handle
    from cudabind.comm.nccl.transport import NcclTransport

_ROUND_SECONDS = 0.1
_POLL_SECONDS = 0.002
_EXIT_SECONDS = 3.0

_supervisors: set[Supervisor] = set()
_abandoned: list[Handle] = []  # on a GPU that has faulted, with NCCL's threads still running


def supervisors() -> set[Supervisor]:
    return _supervisors.copy()


class Supervisor:
    def __init__(self, transport: NcclTransport) -> None:
        self.transport = transport
        self.joined = threading.Event()
        self.ending = threading.Event()
        self._freed = threading.Event()
        self._released = threading.Event()
        self._cut_short: list[tuple[StreamState, tuple[object, ...], object]] = []
        name = f"cudabind rank {transport.rank}"
        self.watchdog = threading.Thread(target=self._run_watchdog, name=f"{name} watchdog", daemon=True)
        self.poller = threading.Thread(target=self._run_poller, name=f"{name} poller", daemon=True)

    def start(self) -> None:
        _supervisors.add(self)
        self.watchdog.start()
        self.poller.start()

    def end(self) -> None:
        """Have the handle freed: in good order, or by an abort if the transport has failed."""
        self.ending.set()

    def release(self) -> None:
        """Until now the rank has answered the others, which a failed one must for `shrink`."""
        self._released.set()

    def wait(self, timeout: float) -> bool:
        """Whether the handle was freed in time."""
        return waits.ends_in_time(self._freed.wait, timeout)

    def hold(self, stream: StreamState, operands: tuple[object, ...]) -> None:
        """For a call that was cut short, which NCCL may still launch until it is aborted."""
        self._cut_short.append((stream, operands, stream.another_handle()))
        if self._freed.is_set():
            self._release_held()

    def _release_held(self) -> None:
        with suppress(IndexError):  # two threads may be at it
            while True:
                stream, operands, _ = self._cut_short.pop()
                stream.hold(operands)

    def unfinished(self) -> str | None:
        """A call that the poller has not seen finish, and that has not failed."""
        oldest = (each.pending.oldest() for each in self.transport.work() if not self.transport.failed)
        return next((each[1] for each in oldest if each), None)

    def abort_at_exit(self) -> None:
        unfinished = self.unfinished()  # or the other ranks have had all that they need from this one
        cause = f"rank {self.transport.rank} has exited" + f" before {unfinished} finished" * bool(unfinished)
        self.transport.abort(Aborted(cause), spread=bool(unfinished))
        self.release()

    def _run_watchdog(self) -> None:
        transport, handle = self.transport, self.transport.handle
        try:
            with handle.lock:
                net_name = networks.require(transport.settings.network)
                handle.start_joining(transport.unique_id, transport.rank, transport.size, net_name)
            if self._settle("joining"):
                self.joined.set()
                self._enforce_deadline()
            if not transport.failed:
                with handle.lock:
                    handle.start_finalizing()
                self._settle("close")
        except NcclError as error:
            transport.abort_if_faulted(error.code)
            transport.abort(error)
        except Exception as error:
            transport.abort_after("the watchdog", error)
        # An aborted kernel may hand on garbage, so the others are to hear of the failure first.
        transport.flush(FLUSH_SECONDS)
        with suppress(Error):  # nobody is left to tell
            # That GPU runs nothing more, and NCCL would wait for graphs that can no longer be destroyed.
            if driver.faults and device_state(transport.device).backend.has_faulted():
                _abandoned.append(handle)
            else:
                handle.free("ncclCommAbort" if transport.failed else "ncclCommDestroy")
        transport.registered.clear()
        self._freed.set()

    def _settle(self, operation: str) -> bool:
        while not self.transport.failed and self.transport.poll(operation) == IN_PROGRESS:
            time.sleep(_POLL_SECONDS)
        return not self.transport.failed

    def _enforce_deadline(self) -> None:
        transport = self.transport
        first_seen: dict[tuple[object, int, str], float] = {}
        while not self.ending.wait(_ROUND_SECONDS):
            if transport.failed:  # and Ctrl-C has cut the abort short
                self.end()
            now = running_time()
            oldest = [(work.pending, *each) for work in transport.work() if (each := work.pending.oldest())]
            first_seen = {key: first_seen.get(key, now) for key in oldest}
            for (_, _, operation), since in first_seen.items():
                # Two rounds more, so that the poller has had the time to see it finish.
                if now - since > transport.timeout + 2 * _ROUND_SECONDS:
                    transport.time_out(operation, transport.timeout)

    def _run_poller(self) -> None:
        transport = self.transport
        while not self.ending.wait(_ROUND_SECONDS):
            for work in transport.work():
                with suppress(Error):  # the waits report it
                    work.check()
            transport.abort_if_faulted()
        # Again and again, since another thread may be capturing or replaying one just now.
        while True:
            with suppress(Error):
                transport.drop_graphs()
            if self._freed.wait(_ROUND_SECONDS):
                break
        self._release_held()
        self._released.wait()
        if transport.peers is not None:
            transport.peers.close(FLUSH_SECONDS)
        with suppress(Error):
            transport.stream.close()
        _supervisors.discard(self)


@atexit.register
def _abort_all() -> None:
    """The driver's own exit can wait for a stuck kernel, or crash under a thread that is inside it."""
    everyone, left = supervisors(), waits.countdown(GRACE_SECONDS)
    try:
        with suppress(KeyboardInterrupt):  # which ends the grace, and not the aborts
            while any(each.unfinished() for each in everyone) and left():
                time.sleep(_POLL_SECONDS)
        for each in everyone:
            each.abort_at_exit()
        left = waits.countdown(_EXIT_SECONDS)
        for each in everyone:
            if each.poller.is_alive():
                each.poller.join(left())
    finally:
        if _abandoned or any(each.watchdog.is_alive() for each in everyone):
            lib.cb_skip_destructors_at_exit()


os.register_at_fork(after_in_child=_supervisors.clear)  # their threads stay with the parent
