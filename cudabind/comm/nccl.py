"""Collectives through NCCL.

Communicators are non-blocking, which is the only mode in which NCCL allows an abort. One thread at a
time is inside each, and only a thread that has taken the handle away from all others frees it.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cudabind._native.libraries import Library, load
from cudabind.comm.transport import DTYPES, OPS, Collective, Transport
from cudabind.core import waits
from cudabind.core.device import Device
from cudabind.core.graph import Graph
from cudabind.core.lane import lanes
from cudabind.errors import Closed, Error, NcclError, Timeout

_IN_PROGRESS = 7
_UNSET = -(2**31)


def _error(library: Library, call: str, code: int) -> NcclError:
    ffi, lib = library
    name = ffi.typeof("ncclResult_t").elements.get(code) or ffi.string(lib.ncclGetErrorString(code)).decode()
    # The last error is one buffer for the whole process, so it is a hint only.
    hint = ffi.string(lib.ncclGetLastError(ffi.NULL)).decode(errors="replace").strip()
    return NcclError(
        call, code, name, f"NCCL last said: {hint}" if hint else "set NCCL_DEBUG=WARN for details"
    )


def _call(library: Library, function: str, *args: object) -> bool:
    """Return whether the call is still in progress."""
    code: int = getattr(library.lib, function)(*args)
    if code and code != _IN_PROGRESS:
        raise _error(library, function, code)
    return code == _IN_PROGRESS


def unique_id(device: Device) -> bytes:
    library = load("nccl")
    out = library.ffi.new("ncclUniqueId *")
    with device._backend.current():
        _call(library, "ncclGetUniqueId", out)
    return bytes(library.ffi.buffer(out))


def _config(ffi: Any) -> Any:
    unset = dict.fromkeys(("cgaClusterSize", "minCTAs", "maxCTAs", "splitShare", "trafficClass"), _UNSET)
    header = {"size": ffi.sizeof("ncclConfig_t"), "magic": 0xCAFEBEEF, "version": 22600}
    return ffi.new("ncclConfig_t *", {**header, **unset, "blocking": 0})


class _Rank:
    def __init__(self, ffi: Any, device: Device) -> None:
        self.device = device
        self.current = device._backend.current
        self.lock = threading.Lock()  # guards the rest
        self.handle = ffi.new("ncclComm_t *")  # NULL once it is being freed
        self.state = ffi.new("ncclResult_t *")
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.closing = False

    def retire(self) -> None:
        """Take no more work. NCCL waits without end for graphs that captured it, so those go first."""
        with self.lock:
            self.closing = True
        for graph in list(self.graphs):
            graph._drop()


class NcclTransport(Transport):
    name = "nccl"
    capturable = True

    def __init__(self, devices: Mapping[int, Device], unique_id: bytes, size: int, timeout: float) -> None:
        super().__init__(size, timeout)
        self._library = load("nccl")
        ffi = self._library.ffi
        self._ranks = {rank: _Rank(ffi, device) for rank, device in devices.items()}
        self._staying = set(devices)
        self._looking = threading.RLock()  # so that one waiter does not make another skip its look
        self._teardown: list[threading.Thread] = []
        key = ffi.new("ncclUniqueId *")
        ffi.buffer(key)[:] = unique_id
        with self._all_ranks("joining") as ranks:
            for number, rank in ranks.items():
                with rank.current():
                    _call(
                        self._library,
                        "ncclCommInitRankConfig",
                        rank.handle,
                        size,
                        key[0],
                        number,
                        _config(ffi),
                    )

    @contextmanager
    def _aborting(self, operation: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, NcclError):
                self.abort(error)
            self.abort_after(operation, error)
            raise

    @contextmanager
    def _all_ranks(self, operation: str) -> Iterator[dict[int, _Rank]]:
        """Group the block's calls, as one thread that drives several ranks must, and see them complete."""
        with self._aborting(operation), ExitStack() as stack:
            for rank in self._ranks.values():
                stack.enter_context(rank.lock)
            self._check_deadline(operation, 0)
            stack.enter_context(rank.current())  # or NCCL would put a context on GPU 0
            _call(self._library, "ncclGroupStart")
            try:
                yield self._ranks
            finally:
                _call(self._library, "ncclGroupEnd")
            start = time.monotonic()
            for number, rank in self._ranks.items():
                self._settle(rank, f"{operation} as rank {number}", start)

    def _in_progress(self, rank: _Rank, operation: str) -> bool:
        _call(self._library, "ncclCommGetAsyncError", rank.handle[0], rank.state)
        if (code := rank.state[0]) and code != _IN_PROGRESS:
            raise _error(self._library, operation, code)
        return bool(code)

    def _settle(self, rank: _Rank, operation: str, start: float) -> None:
        """Until this returns, the call is not on its stream, and the communicator takes no other."""
        while self._in_progress(rank, operation):
            waited = time.monotonic() - start
            self._check_deadline(operation, waited)
            time.sleep(min(waited / 10, 0.005))

    def enqueue(self, collective: Collective) -> None:
        rank, operation, stream = self._ranks[collective.rank], str(collective), collective.stream
        with rank.lock:
            self._check_deadline(operation, 0)
            if rank.closing:
                raise Closed(f"{operation} came after the communicator was closed")
            if (capture := stream._lane.capture) is not None and capture.graph is not None:
                rank.graphs.add(capture.graph)
            args = (rank, collective, operation)
            reads, writes = (collective.src,), (collective.dst,)
            with self._aborting(operation):
                stream._enqueue(self._launch, args, reads, writes, None, {self: operation})

    def _launch(self, stream: int, rank: _Rank, collective: Collective, operation: str) -> None:
        cast, src = self._library.ffi.cast, collective.src
        buffers = cast("void *", src._ptr), cast("void *", collective.dst._ptr)
        if collective.op is not None:
            function, what = (
                "ncclAllReduce",
                (src.size, DTYPES.index(src.dtype.name), OPS.index(collective.op)),
            )
        else:
            function, what = "ncclBroadcast", (src.nbytes, DTYPES.index("uint8"), collective.root or 0)
        with rank.current():
            if _call(self._library, function, *buffers, *what, rank.handle[0], cast("cudaStream_t", stream)):
                self._settle(rank, operation, time.monotonic())

    def _look_for_failure(self, operation: str) -> bool:
        looked = True
        with self._looking:
            for rank in self._ranks.values():
                if not rank.lock.acquire(blocking=False):  # a call that is inside may wait for peers
                    looked = False
                    continue
                try:
                    if rank.handle[0]:
                        self._in_progress(rank, operation)
                except NcclError as error:
                    self.abort(error)
                finally:
                    rank.lock.release()
        return looked

    def _explain_delay(self) -> str:
        return "a peer is dead, late, or has made a different call"

    def leave(self, rank: int) -> None:
        device = self._ranks[rank].device
        with self._aborting("closing"):
            self._ranks[rank].retire()
            for lane in lanes(device._backend):
                for watch in lane.watches.values():
                    if watch.watcher is self:
                        waits.wait(watch.poll, None, watch.check, watch.operation)
            device._resources.collect()
        with self._lock:
            self._staying.remove(rank)
            if self._staying:
                return  # finalizing is collective, so the last rank does it for all
        with self._all_ranks("closing") as ranks:
            for each in ranks.values():
                _call(self._library, "ncclCommFinalize", each.handle[0])
        self._free_all("ncclCommDestroy")
        self.wait_for_teardown(self.timeout)
        if any(thread.is_alive() for thread in self._teardown):
            raise Timeout(f"ncclCommDestroy did not return in {self.timeout:g} s, and was left running")

    def _start_abort(self) -> None:
        self._free_all("ncclCommAbort")

    def _free_all(self, function: str) -> None:
        # Freeing waits for other ranks' kernels and can itself hang: hence a daemon thread for each.
        with self._lock:
            for rank in self._ranks.values():
                self._teardown.append(_start_thread(self._free, rank, function))

    def _free(self, rank: _Rank, function: str) -> None:
        rank.retire()
        with rank.lock:
            handle, rank.handle[0] = rank.handle[0], self._library.ffi.NULL
        if not handle:
            return

        def free() -> None:
            with suppress(Error), rank.current():  # nobody is left to tell
                _call(self._library, function, handle)

        # NCCL now stops its kernels, then waits for its graphs, which another thread may be slow to drop.
        freeing = _start_thread(free)
        while freeing.is_alive():
            with suppress(Error):
                rank.device._resources.collect()
            freeing.join(0.01)

    def wait_for_teardown(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._lock:
            threads = self._teardown.copy()
        for thread in threads:
            thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))


def _start_thread(target: Any, *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="cudabind nccl teardown", daemon=True)
    thread.start()
    return thread
