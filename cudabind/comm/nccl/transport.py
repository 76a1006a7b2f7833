"""One rank of an NCCL communicator: its calls, its registered memory and its failure."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from cudabind._backends.cuda import driver
from cudabind._engine import Buffer, Graph, device_state, enqueue_call, is_open_graph, waits
from cudabind._engine.clock import running_time
from cudabind.comm.calls import Call
from cudabind.comm.control.linked import LinkedTransport
from cudabind.comm.nccl.handle import KINDS, Handle
from cudabind.comm.nccl.loader import IN_PROGRESS, UNHANDLED_CUDA_ERROR, Nccl
from cudabind.comm.nccl.supervisor import Supervisor, supervisors
from cudabind.comm.reduction import multiply
from cudabind.comm.transport import Settings, Transport, UserBuffer
from cudabind.core.device import Device
from cudabind.errors import Error, Unavailable

if TYPE_CHECKING:
    from cudabind._engine import Capture, Issuer

_LONGEST_SLEEP = 0.005
_ABORT_SECONDS = 1.0

Join = Callable[[Mapping[int, Device], bytes, int, Settings, float], list[Transport]]


class NcclTransport(LinkedTransport):
    name = "nccl"
    handle: Handle

    def __init__(
        self,
        library: Nccl,
        device: Device,
        unique_id: bytes,
        rank: int,
        size: int,
        settings: Settings,
        join: Join,
    ) -> None:
        """Only `joining` makes one. It passes its own `join`, for splitting and shrinking."""
        self.handle = Handle(library, device, settings.blocking)
        super().__init__(device, rank, size, settings)
        self.unique_id, self._join = unique_id, join
        self.compares = settings.check and size > 1
        self._graphs = weakref.WeakSet[Graph]()
        self._looking = threading.RLock()  # so that one waiter does not make another skip its look
        self._abort_left: Callable[[], float] = lambda: _ABORT_SECONDS
        self.supervisor = Supervisor(self)

    @staticmethod
    def launch(calls: Sequence[Any]) -> list[str | None]:
        if len(calls) == 1:
            calls[0].transport.handle.enqueue(calls[0])
            return []
        by_stream: dict[object, list[Call]] = {}
        for call in calls:
            by_stream.setdefault(call.state, []).append(call)
        # One launch is an operation of each of the streams, so it is made inside each one's enqueue.
        enqueue: Callable[[], None] = partial(_issue, calls)
        for own in by_stream.values():
            reads = [buffer for call in own for buffer in call.reads]
            writes = [buffer for call in own for buffer in call.writes]
            issuers: dict[Issuer, str] = {
                call.transport: f"the group of {call.label}" for call in reversed(own)
            }
            enqueue = partial(enqueue_call, own[0].stream, _run, (enqueue,), reads, writes, issuers=issuers)
        enqueue()
        return []

    def note_capture(self, capture: Capture) -> None:
        if capture.graph is not None:
            with self._lock:
                self._graphs.add(capture.graph)

    @staticmethod
    def cut_short(calls: Sequence[Any], error: BaseException) -> None:
        for call in calls:
            call.transport.supervisor.hold(call.state, call.storages())
        transports = {call.transport for call in calls}
        for transport in transports:
            transport.abort_after(transport.latest, error)
        for transport in transports:
            transport.wait_for_abort(error)

    def finish(self, operation: str, code: int, others: Sequence[NcclTransport] = ()) -> None:
        """For a call that NCCL has not put on its stream at once. The communicator takes no other yet.

        `others` share the launch, and so its errors and its delay.
        """

        def note(code: int) -> int:
            for each in others:
                each.admit()  # one that has failed knows the cause better
            self.note(operation, code)
            return code

        start = running_time()
        note(code)
        while note(self._state()) == IN_PROGRESS:
            waited = running_time() - start
            for each in (self, *others):
                # On a full queue, the call to blame is the one at its head.
                head = waited > each.timeout and each.supervisor.unfinished()
                each.check(head or each.latest or operation, waited)
            time.sleep(min(waited / 10, _LONGEST_SLEEP))
        with self.handle.lock:
            code = self.handle.reap() if self.failure is None else 0
        note(code)
        self.check(operation, 0)

    def wait_for_abort(self, error: BaseException) -> None:
        """For a thread whose launch has failed, and whose state NCCL may still use. Ctrl-C cannot wait."""
        if self.handle.library.borrows_callers and isinstance(error, Error):
            self.supervisor.wait(self._abort_left())

    def _state(self) -> int:
        with self.handle.lock:
            return self.handle.state()

    def poll(self, operation: str) -> int:
        self.note(operation, state := self._state())
        return state

    def note(self, operation: str, code: int) -> None:
        if code and code != IN_PROGRESS:
            self.abort_if_faulted(code)
            self.abort_with_statuses(self.handle.library.error(f"{operation} on rank {self.rank}", code))

    def abort_if_faulted(self, code: int = 0) -> None:
        """Abort if a GPU has faulted. The driver may be stuck, so it is asked only on NCCL's hint."""
        if code == UNHANDLED_CUDA_ERROR:
            device_state(self.device).backend.has_faulted()
        if fault := driver.fault():
            self.abort(fault)

    def abort(self, failure: Error, spread: bool = True) -> None:
        super().abort(driver.fault() or failure, spread)

    def _look_for_failure(self, operation: str) -> bool:
        with self._looking:
            if not self.handle.lock.acquire(timeout=_LONGEST_SLEEP):  # a call may be stuck in the driver
                return False
            try:
                state = self.handle.state()
            finally:
                self.handle.lock.release()
        self.note(operation, state)
        return True

    def prepare_float8(self, call: Call, src: Buffer) -> None:
        self.handle.library.require((2, 24), "reducing 8-bit floats")
        if device_state(self.device).backend.capability < (9, 0):
            raise Unavailable(
                f"NCCL reduces 8-bit floats from compute capability 9.0, which {self.device} lacks"
            )
        # On a lone rank NCCL has no kernel to scale them, which is also how it averages.
        if self.size == 1 and call.op == "avg":
            call.op = "sum"
        if self.size == 1 and call.scale is not None:
            call.src = self.device.empty(src.shape, src.dtype, call.stream)
            call.stream.copy(call.src, src)
            multiply(call.stream, call.src, call.scale)
            call.scale = None

    def allocator(self) -> tuple[Callable[[int], int], Callable[[int], object]]:
        library = self.handle.library
        library.require((2, 19), "comm.empty")
        return partial(library.allocate, self.device), partial(library.free, self.device)

    def register(self, memory: UserBuffer, symmetric: bool) -> None:
        self.handle.library.require(
            *((2, 27), "a symmetric window") if symmetric else ((2, 19), "comm.register")
        )
        # Kept from now on, since NCCL may use both the memory and the token although the call is cut short.
        self.registered[memory] = token = self.handle.new_token(symmetric)
        self._call("register", partial(self.handle.register, token, memory.address, memory.nbytes))

    def unregister(self, memory: UserBuffer) -> None:
        with self._lock:
            if any(map(is_open_graph, self._graphs)):
                raise ValueError(
                    "close the graphs that captured this communicator first: they may use the memory"
                )
        self._call("unregister", partial(self.handle.deregister, self.registered[memory]))
        self.registered.pop(memory, None)

    def _call(self, operation: str, call: Callable[[], int]) -> None:
        try:
            self.latest, self.calling = operation, True
            with self.handle.lock:
                if self.failure is not None:  # the handle may be gone
                    self.admit()
                code = call()
            self.finish(operation, code)
        except BaseException as error:
            self.abort_after(operation, error)
            self.wait_for_abort(error)
            raise
        finally:
            self.calling = False

    def new_id(self) -> bytes:
        return self.handle.library.unique_id(self.device)

    def join_new(self, unique_id: bytes, rank: int, size: int, timeout: float, seconds: float) -> Transport:
        settings = self.settings._replace(timeout=timeout, library=self.handle.library.path)
        return self._join({rank: self.device}, unique_id, size, settings, seconds)[0]

    def drop_graphs(self) -> None:
        """NCCL waits without end for the graphs that captured it."""
        with self._lock:
            graphs = list(self._graphs)
        for graph in graphs:
            graph.close()
        device_state(self.device).resources.collect()

    def leave(self) -> None:
        with self.issue_lock:
            self.leaving = True
        self.abort_if_faulted()
        if self.failed:
            return
        self.drop_graphs()
        self.drain()
        for memory in list(self.registered):
            self.unregister(memory)
        self.supervisor.end()
        # NCCL may make a rank wait for others of this process, which the same thread may be yet to close.
        siblings = [each for each in supervisors() if each.transport.unique_id == self.unique_id]
        if not all(each.ending.is_set() for each in siblings):
            return
        left = waits.countdown(self.timeout)
        try:
            if not all(each.wait(left()) for each in siblings):
                self.time_out("close", self.timeout)
                self.admit()
        except BaseException as error:
            for each in siblings:
                each.transport.abort_after("close", error)
            raise

    def release(self) -> None:
        self.leaving = True
        self.supervisor.release()

    def wait_for_teardown(self, timeout: float) -> None:
        self.supervisor.wait(timeout)

    def _stop(self, failure: Error, spread: bool) -> None:
        self._abort_left = waits.countdown(_ABORT_SECONDS)
        # A rank that has done its part has no cause to end the others' work.
        if spread and not self.supervisor.ending.is_set():
            self.spread(failure)
        self.supervisor.end()


def _run(stream: int, work: Callable[[], None]) -> None:
    work()


def _issue(calls: Sequence[Call]) -> None:
    try:
        for together in _launches(calls):
            codes = dict(_issue_together(together))
            for transport, code in codes.items():
                transport.finish(str(transport.latest), code, [*codes.keys() - {transport}])
    except BaseException as error:
        NcclTransport.cut_short(calls, error)
        raise


def _launches(calls: Sequence[Any]) -> list[Sequence[Any]]:
    """Older versions crash on collectives and transfers in one kernel, which would run them in this order."""
    if all(call.transport.handle.library.sound_groups for call in calls):
        return [calls]
    return [[call for call in calls if (call.name in KINDS) is collective] for collective in (True, False)]


def _issue_together(calls: Sequence[Any]) -> list[tuple[NcclTransport, int]]:
    transports: list[NcclTransport] = sorted({call.transport for call in calls}, key=id)
    with ExitStack() as stack:
        for transport in transports:
            stack.enter_context(transport.handle.lock)
        batches: dict[object, tuple[Handle, list[bytes]]] = {}
        for call in calls:
            handle = call.transport.handle
            batches.setdefault(handle.library, (handle, []))[1].extend(handle.steps(call))
        codes = {library: handle.issue(steps) for library, (handle, steps) in batches.items()}
    return [(each, code) for each in transports if (code := codes[each.handle.library])]
