"""One `ncclComm_t`, and calls in the form that NCCL takes them. No policy.

It is non-blocking unless the user asks, since only in that mode does NCCL promise that an abort is safe.
"""

from __future__ import annotations

from typing import Any

from cudabind._engine import Buffer, NcclCalls, device_state
from cudabind._native import ffi
from cudabind.comm.calls import Call, part
from cudabind.comm.nccl.loader import Nccl
from cudabind.core.device import Device

_UNSET = -(2**31)
_STUCK_SECONDS = 0.3
_SYMMETRIC = 1  # NCCL_WIN_COLL_SYMMETRIC
KINDS = {"all_reduce": 0, "barrier": 0, "reduce": 1, "broadcast": 2, "all_gather": 3, "reduce_scatter": 4}
_SEND, _RECEIVE = 5, 6


class Handle(NcclCalls):
    """Whoever calls a method holds `lock`, but for `free`, which takes the handle away from all others."""

    def __init__(self, library: Nccl, device: Device, blocking: bool) -> None:
        self.library, self.blocking = library, blocking
        self.address = 0
        self._current = device_state(device).backend.current
        self._comm = library.ffi.new("ncclComm_t *")
        self._state = library.ffi.new("ncclResult_t *")
        self._for_steps = ffi.new("uintptr_t *")  # the address again, which C reads before each call
        self._threaded = ffi.new("int32_t *")
        threaded, cell = (int(ffi.cast("uintptr_t", each)) for each in (self._threaded, self._for_steps))
        super().__init__(library.functions, threaded, cell, KINDS)

    def start_joining(self, unique_id: bytes, rank: int, size: int, net_name: str | None) -> None:
        types = self.library.ffi
        key = types.new("ncclUniqueId *")
        types.buffer(key)[:] = unique_id
        self._net_name = types.new("char[]", net_name.encode()) if net_name else types.NULL
        unset = dict.fromkeys(("cgaClusterSize", "minCTAs", "maxCTAs", "splitShare", "trafficClass"), _UNSET)
        header = {"size": types.sizeof("ncclConfig_t"), "magic": 0xCAFEBEEF, "version": 22600}
        config = types.new(
            "ncclConfig_t *", {**header, **unset, "blocking": self.blocking, "netName": self._net_name}
        )
        try:
            with self._current():  # or NCCL would put a context on GPU 0
                self.library.call("ncclCommInitRankConfig", self._comm, size, key[0], rank, config)
        finally:
            self.address = self._for_steps[0] = int(types.cast("uintptr_t", self._comm[0]))

    def start_finalizing(self) -> None:
        with self._current():
            self.library.call("ncclCommFinalize", self._comm[0])

    def new_token(self, window: bool) -> Any:
        """Where NCCL is to put a registration."""
        return window, self.library.ffi.new("ncclWindow_t *" if window else "void **")

    def register(self, token: Any, address: int, nbytes: int) -> int:
        """Returns an `ncclResult_t`, as `deregister` does."""
        (window, out), lib = token, self.library.lib
        args = self._comm[0], self.library.ffi.cast("void *", address), nbytes, out
        with self._current():
            return int(
                lib.ncclCommWindowRegister(*args, _SYMMETRIC) if window else lib.ncclCommRegister(*args)
            )

    def deregister(self, token: Any) -> int:
        (window, out), lib = token, self.library.lib
        if not out[0]:  # NCCL has declined it, which is no error
            return 0
        with self._current():
            return int(
                (lib.ncclCommWindowDeregister if window else lib.ncclCommDeregister)(self._comm[0], out[0])
            )

    def state(self) -> int:
        """An `ncclResult_t`."""
        if not self.address:
            return 0
        return int(self.library.lib.ncclCommGetAsyncError(self._comm[0], self._state) or self._state[0])

    def reap(self) -> int:
        """For the thread whose call has just settled. Older versions clear that thread's state only at the
        next call on the communicator, which may come from another. Returns an `ncclResult_t`."""
        size = self.library.ffi.new("int *")
        return self.address and int(self.library.lib.ncclCommCount(self._comm[0], size))

    def free(self, function: str) -> None:
        """Waits for the communicator's kernels and graphs, and perhaps for other ranks."""
        # A caller that is stuck in a launch, on a full queue, gets out only through the abort, and must
        # then make no other call.
        self._for_steps[0] = 0
        rescuing = function == "ncclCommAbort" and (self.library.borrows_callers or self.blocking)
        locked = self.lock.acquire(timeout=_STUCK_SECONDS if rescuing else -1)
        address, self.address = self.address, 0
        if locked:
            self.lock.release()
        if address:
            with self._current():
                self.library.call(function, self._comm[0])

    def transfers(self, call: Call) -> list[bytes]:
        """All-to-all, gather and scatter too, as which NCCL itself runs them. It has them only from 2.28."""
        size, steps = call.transport.size, []
        partner = call.root if call.peer is None else call.peer
        sides: list[tuple[int, Buffer | None, str]] = [
            (_SEND, call.src, "scatter"),
            (_RECEIVE, call.dst, "gather"),
        ]
        own = self._copy_own_part(call) if not self.library.sound_groups and call.peer is None else None
        for kind, buffer, shared_out_by in sides:
            if buffer is None:
                continue
            if partner is None or call.name == shared_out_by:
                pieces: dict[int | None, Buffer] = {rank: part(buffer, rank, size) for rank in range(size)}
            else:
                pieces = {partner: buffer}
            pieces.pop(own, None)
            for peer, piece in pieces.items():
                steps.append(self.transfer(call, kind, piece, peer or 0))
        return steps

    def _copy_own_part(self, call: Call) -> int | None:
        """Older versions can crash on a group in which a rank sends to itself. Returns the rank if done."""
        src, dst, rank, size = call.src, call.dst, call.transport.rank, call.transport.size
        if src is None or dst is None or (src.pinned and dst.pinned):  # the driver would wait for that copy
            return None
        src = src if call.name == "gather" else part(src, rank, size)
        dst = dst if call.name == "scatter" else part(dst, rank, size)
        if src.ptr != dst.ptr:
            call.state.owner.copy(call.state.handle, dst.ptr, src.ptr, src.nbytes)
        return rank
