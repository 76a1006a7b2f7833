from __future__ import annotations

import operator
import threading
from collections.abc import Iterable
from typing import Literal, NoReturn

from cudabind.comm import in_process, nccl
from cudabind.comm.transport import DTYPES, OPS, UNIQUE_ID_BYTES, Collective, Transport
from cudabind.core import waits
from cudabind.core.buffer import Buffer, overlap, require_alike, require_operand, require_writable
from cudabind.core.device import Device
from cudabind.core.resources import Closeable
from cudabind.core.stream import Stream, require_stream
from cudabind.errors import Aborted, Closed

DEFAULT_TIMEOUT = 300.0
_ABORT_SECONDS = 10.0


class _Member:
    """One rank of a communicator, shared by all copies of its handle."""

    def __init__(self, transport: Transport, device: Device, rank: int) -> None:
        self.transport = transport
        self.device = device
        self.rank = rank
        self.handles: set[object] = set()
        self.lock = threading.RLock()


class Comm(Closeable):
    """One rank's handle on a communicator. All ranks must make the same collectives in the same order.

    `Comm(device, unique_id, rank, size)` waits until every rank has joined with the same id. GPUs
    join through NCCL, from any process; host devices join from threads of one process.

    Joining, closing, and every host wait behind a collective end after `timeout` seconds. A timeout or
    an NCCL error aborts the communicator. So does an exception that leaves its `with` block.
    """

    def __init__(
        self,
        device: Device | str,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        device, timeout = Device(device), waits.seconds_allowed(timeout)
        unique_id = bytes(memoryview(unique_id))
        if len(unique_id) != UNIQUE_ID_BYTES:
            raise ValueError(f"a unique id has {UNIQUE_ID_BYTES} bytes, not {len(unique_id)}")
        rank, size = operator.index(rank), operator.index(size)
        if not 0 <= rank < size:
            raise ValueError(f"rank {rank} is outside a communicator of size {size}")
        transport: Transport
        if device.kind == "host":
            transport = in_process.join(unique_id, rank, size, timeout)
        elif in_process.is_host_id(unique_id):
            raise ValueError(f"{device} cannot join with an id that was made for a host device")
        else:
            transport = nccl.NcclTransport({rank: device}, unique_id, size, timeout)
        self._attach(_Member(transport, device, rank))

    def _attach(self, member: _Member) -> Comm:
        self._member = member
        self._token = object()
        member.handles.add(self._token)
        return self

    @staticmethod
    def unique_id(device: Device | str) -> bytes:
        """A new id of 128 bytes, for ranks on this kind of device. One rank makes it and sends it to all."""
        device = Device(device)
        return nccl.unique_id(device) if device.kind == "cuda" else in_process.unique_id()

    @classmethod
    def init_all(
        cls,
        devices: Iterable[Device | str],
        timeout: float = DEFAULT_TIMEOUT,
        *,
        transport: Literal["nccl", "in-process"] | None = None,
    ) -> list[Comm]:
        """One handle a device, in rank order, each for a thread of its own.

        The default transport is NCCL for distinct GPUs, and in-process for host devices and shared GPUs.
        """
        members, timeout = [Device(device) for device in devices], waits.seconds_allowed(timeout)
        if len({device.kind for device in members}) != 1:
            raise ValueError(f"a communicator needs devices, all GPUs or all host devices, not {members}")
        distinct_gpus = members[0].kind == "cuda" and len(set(members)) == len(members)
        shared: Transport
        if transport == "in-process" or (transport is None and not distinct_gpus):
            shared = in_process.InProcessTransport(len(members), timeout, members)
        elif transport not in ("nccl", None):
            raise ValueError(f'transport must be "nccl" or "in-process", not {transport!r}')
        elif not distinct_gpus:
            raise ValueError(f"NCCL needs a GPU of its own for each rank, not {members}")
        else:
            shared = nccl.NcclTransport(
                dict(enumerate(members)), nccl.unique_id(members[0]), len(members), timeout
            )
        return [
            cls.__new__(cls)._attach(_Member(shared, device, rank)) for rank, device in enumerate(members)
        ]

    @property
    def device(self) -> Device:
        return self._member.device

    @property
    def rank(self) -> int:
        return self._member.rank

    @property
    def size(self) -> int:
        return self._member.transport.size

    @property
    def transport(self) -> str:
        """Either "nccl" or "in-process"."""
        return self._member.transport.name

    @property
    def capturable(self) -> bool:
        """Whether collectives can go into a graph. Then every rank must capture, or none."""
        return self._member.transport.capturable

    def _open(self) -> Transport:
        self.device._refuse_forked()
        if self._token not in self._member.handles:
            raise Closed(f"{self} is closed")
        return self._member.transport

    def raise_if_failed(self) -> None:
        """Raise what a wait would, if the communicator has failed or was aborted. Never waits."""
        self._open().check(f"a collective on rank {self.rank}", 0)

    def copy(self) -> Comm:
        """Another handle on this rank, for another thread. The last one to close leaves the communicator."""
        with self._member.lock:
            self._open()
            return type(self).__new__(type(self))._attach(self._member)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be pickled or copied: use its copy method")

    def _check_call(self, name: str, stream: Stream, *buffers: Buffer) -> Transport:
        """NCCL would record a bad argument as the communicator's failure, so none may reach it."""
        transport = self._open()
        require_stream(stream)
        if stream.device is not self.device:
            raise ValueError(f"device mismatch: {self} cannot use {stream}")
        for buffer in buffers:
            require_operand(buffer, self.device, f"{name}'s buffer")
            if buffer.pinned:
                raise ValueError(f"{name} takes device memory, not {buffer}")
        require_writable(buffers[-1])
        if not transport.capturable:
            stream._refuse_capture(f"{name} on the {transport.name} transport")
        return transport

    def all_reduce(
        self, buffer: Buffer, op: str = "sum", out: Buffer | None = None, *, stream: Stream
    ) -> None:
        """Enqueue a reduction of all ranks' buffers into each rank's `out`, or in place.

        `op` is "sum", "prod", "max", "min" or "avg". The stream keeps the buffers alive. The call may
        wait for the other ranks to make theirs, but not for the device.
        """
        out = buffer if out is None else out
        transport = self._check_call("all_reduce", stream, buffer, out)
        if op not in OPS:
            raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")
        if buffer.dtype.name not in DTYPES:
            raise TypeError(f"all_reduce cannot reduce dtype {buffer.dtype}, only {', '.join(DTYPES)}")
        require_alike(buffer, out)
        if out._ptr != buffer._ptr and overlap(out, buffer):
            raise ValueError("all_reduce's out overlaps its buffer in part")
        transport.enqueue(Collective("all_reduce", self.rank, stream, buffer, out, op=op))

    def broadcast(self, buffer: Buffer, root: int = 0, *, stream: Stream) -> None:
        """Enqueue a copy of `root`'s buffer, of any dtype, into every rank's. Waits as `all_reduce` does."""
        transport = self._check_call("broadcast", stream, buffer)
        if not 0 <= (root := operator.index(root)) < self.size:
            raise ValueError(f"root {root} is outside a communicator of size {self.size}")
        transport.enqueue(Collective("broadcast", self.rank, stream, buffer, buffer, root=root))

    def abort(self, *, timeout: float = _ABORT_SECONDS) -> None:
        """Stop pending collectives, from any thread. Their waits and all later calls raise `Aborted`.

        Waits at most `timeout` for NCCL's clean-up, which otherwise goes on in the background.
        On a closed handle this does nothing.
        """
        timeout, transport = waits.seconds_allowed(timeout), self._member.transport
        if self._token in self._member.handles and not self.device._forked:
            transport.abort(Aborted(f"the communicator was aborted by rank {self.rank}"))
            transport.wait_for_teardown(timeout)

    def close(self) -> None:
        """Give up this handle.

        With NCCL, a rank's last one waits for its collectives and closes their graphs.
        """
        member, transport = self._member, self._member.transport
        if self.device._forked:  # the communicator is the parent's
            return
        with member.lock:
            if self._token not in member.handles:
                return
            member.handles.remove(self._token)
            if member.handles:
                return
        if not transport.failed:
            transport.leave(member.rank)
        if transport.failed:
            transport.wait_for_teardown(_ABORT_SECONDS)

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:
            self.abort(timeout=0)  # the peers may never make the calls that closing would wait for
        self.close()

    def __repr__(self) -> str:
        return f"Comm(rank {self.rank} of {self.size} on {self.device}, {self.transport})"
