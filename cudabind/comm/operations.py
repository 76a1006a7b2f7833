"""The collectives and transfers of a `Comm`, with the checks of their arguments.

NCCL would record a bad argument as the communicator's failure, so none may reach it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np

from cudabind.comm import dispatch, shortcut
from cudabind.comm.calls import DTYPES, FIRST_FLOAT8, OPS, Call, part, type_code
from cudabind.comm.ranks import as_rank
from cudabind.comm.transport import Transport
from cudabind.core.buffer import Buffer, overlap, require_alike, require_operand, require_writable
from cudabind.core.stream import Stream, require_stream


class Operations:
    """Each operation enqueues on `stream`, which keeps the operands alive. It takes buffers, and the arrays
    that `Device.wrap` takes. The call may wait for other ranks to make theirs, but not for the device."""

    def _open(self) -> Transport:
        raise NotImplementedError

    def _call(self, name: str, stream: Stream) -> Call:
        transport = self._open()
        require_stream(stream)
        if stream.device is not transport.device:
            raise ValueError(f"device mismatch: {self} cannot use {stream}")
        if not transport.capturable:
            stream._refuse_capture(f"{name} on the {transport.name} transport")
        return Call(transport, name, stream)

    def all_reduce(
        self, buffer: object, op: str = "sum", out: object = None, *, scale: object = None, stream: Stream
    ) -> None:
        """Reduce all ranks' buffers into each rank's `out`, or in place.

        `op` is "sum", "prod", "max", "min" or "avg". A sum may take `scale`, a number or a one-element
        array by which this rank's values are multiplied first. All ranks give one, or none.
        """
        if scale is None and shortcut.enqueued(self._open(), "all_reduce", buffer, out, op, 0, stream):
            return
        call = self._call("all_reduce", stream)
        src = _read(call, buffer)
        _write_alike(call, src, out)
        _reducing(call, src, op, scale)
        dispatch.submit(call)

    def reduce(
        self,
        buffer: object,
        op: str = "sum",
        root: int = 0,
        *,
        out: object = None,
        scale: object = None,
        stream: Stream,
    ) -> None:
        """As `all_reduce`, but only `root` gets the result. The others write nothing, and ignore `out`."""
        if scale is None and shortcut.enqueued(self._open(), "reduce", buffer, out, op, root, stream):
            return
        call = self._call("reduce", stream)
        src = _read(call, buffer)
        if _is_root(call, root):
            _write_alike(call, src, out)
        _reducing(call, src, op, scale)
        dispatch.submit(call)

    def broadcast(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """Copy `root`'s buffer into each rank's `out`, or in place. With `out`, others ignore `buffer`."""
        if shortcut.enqueued(self._open(), "broadcast", buffer, out, "", root, stream):
            return
        call = self._call("broadcast", stream)
        if not _is_root(call, root):
            _write(call, buffer if out is None else out)
        elif out is None:
            _read(call, buffer)
        else:
            _write_alike(call, _read(call, buffer), out)
        dispatch.submit(call)

    def all_gather(self, buffer: object, *, out: object, stream: Stream) -> None:
        """Fill each rank's `out` with all ranks' buffers, in rank order.

        In place, `buffer` is this rank's part of `out`.
        """
        if shortcut.enqueued(self._open(), "all_gather", buffer, out, "", 0, stream):
            return
        call = self._call("all_gather", stream)
        _require_share(call, _read(call, buffer), _write(call, out))
        dispatch.submit(call)

    def reduce_scatter(
        self, buffer: object, op: str = "sum", *, out: object, scale: object = None, stream: Stream
    ) -> None:
        """Reduce as `all_reduce` does, and give each rank its part of the result.

        In place, `out` is this rank's part of `buffer`.
        """
        if scale is None and shortcut.enqueued(self._open(), "reduce_scatter", buffer, out, op, 0, stream):
            return
        call = self._call("reduce_scatter", stream)
        src = _read(call, buffer)
        _require_share(call, _write(call, out), src)
        _reducing(call, src, op, scale)
        dispatch.submit(call)

    def all_to_all(self, buffer: object, *, out: object = None, stream: Stream) -> None:
        """Send part j of rank i's buffer to part i of rank j's `out`. In place, it takes a scratch copy."""
        call = self._call("all_to_all", stream)
        src, size = _read(call, buffer), call.transport.size
        dst = _write_alike(call, src, out)
        if src.size % size:
            raise ValueError(f"size mismatch: {src.size} elements cannot be shared among {size} ranks")
        call.count //= size
        if dst._ptr == src._ptr:
            call.src = stream.device.empty(src.shape, src.dtype, stream)
            stream.copy(call.src, src)
        dispatch.submit(call)

    def gather(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """As `all_gather`, but only `root` gets the result. The other ranks ignore `out`."""
        call = self._call("gather", stream)
        src = _read(call, buffer)
        if _is_root(call, root):
            _require_share(call, src, _write(call, out))
        dispatch.submit(call)

    def scatter(self, buffer: object, root: int = 0, *, out: object, stream: Stream) -> None:
        """Give each rank its part of `root`'s buffer. The other ranks ignore `buffer`.

        In place, the root's `out` is its part of `buffer`.
        """
        call = self._call("scatter", stream)
        dst = _write(call, out)
        if _is_root(call, root):
            _require_share(call, dst, _read(call, buffer))
        dispatch.submit(call)

    def send(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Send to a rank that calls `receive`. Ranks that both send and receive do so in a `group`."""
        call = self._call("send", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        _read(call, buffer)
        dispatch.submit(call)

    def receive(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Receive what `peer` sends next, which must have this dtype and number of elements."""
        call = self._call("receive", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        _write(call, buffer)
        dispatch.submit(call)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Hold back `stream` until every rank's has come this far. Without a stream, the host waits."""
        if stream is None:
            dispatch.refuse_group("a barrier without a stream")
            own = self._open().stream
            self.barrier(stream=own)
            return own.synchronize()
        call = self._call("barrier", stream)
        call.src = _write(call, stream.device.empty(1, "uint8", stream))
        call.op = "max"
        dispatch.submit(call)

    @staticmethod
    def group() -> AbstractContextManager[None]:
        """Collect the calls that this thread makes in the block, on any communicators, and enqueue them
        together at its end. They run at the same time. If the block raises, none is enqueued."""
        return dispatch.group()


def _operand(call: Call, array: object, role: str) -> Buffer:
    """A view of the call's own, so that closing the caller's buffer takes nothing from it."""
    device = call.stream.device
    if not isinstance(array, Buffer):
        if array is None:
            raise TypeError(f"{call.name} needs {role} on rank {call.transport.rank}")
        return device.wrap(array, call.stream)
    if (block := array._block).reader is not device:
        require_operand(array, device, f"{call.name}'s operand")
    layout = array.shape, array.dtype, array.size, array.nbytes
    return array.device._buffer(block, array._ptr, layout, array.pinned)


def _read(call: Call, array: object) -> Buffer:
    call.src = buffer = _operand(call, array, "a buffer")
    call.count, call.dtype = buffer.size, buffer.dtype
    return buffer


def _write(call: Call, array: object) -> Buffer:
    call.dst = buffer = _operand(call, array, "an array to write to")
    require_writable(buffer)
    call.count, call.dtype = buffer.size, buffer.dtype
    return buffer


def _write_alike(call: Call, src: Buffer, out: object) -> Buffer:
    if out is None:
        require_writable(src)
        call.dst = src
        return src
    dst = _write(call, out)
    require_alike(src, dst)
    if dst._ptr != src._ptr and overlap(dst, src):
        raise ValueError(f"{call.name}'s out overlaps its buffer in part")
    return dst


def _require_share(call: Call, share: Buffer, whole: Buffer) -> None:
    rank, size = call.transport.rank, call.transport.size
    if whole.size != share.size * size:
        raise ValueError(
            f"size mismatch: {call.name} among {size} ranks with {share.size} elements each needs "
            f"{share.size * size} in all, but shape {whole.shape} has {whole.size}"
        )
    require_alike(share, share, whole.dtype)
    if overlap(share, whole) and share._ptr != part(whole, rank, size)._ptr:
        raise ValueError(f"{call.name}'s arrays overlap, but not in place: that takes rank {rank}'s own part")
    call.count = share.size


def _is_root(call: Call, root: int) -> bool:
    call.root = as_rank(root, call.transport.size, "root")
    return call.root == call.transport.rank


def _reducing(call: Call, src: Buffer, op: str, scale: object) -> None:
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")
    if (code := type_code(src.dtype)) is None:
        raise TypeError(f"{call.name} cannot reduce dtype {src.dtype}, only {', '.join(DTYPES)}")
    call.op = op
    if scale is not None:
        _scaling(call, src, scale)
    if code >= FIRST_FLOAT8:
        call.transport.prepare_float8(call, src)


def _scaling(call: Call, src: Buffer, scale: object) -> None:
    if call.op != "sum":
        raise ValueError(f'only op "sum" takes a scale, not {call.op!r}')
    if isinstance(scale, int | float | np.generic):
        call.scale = call.stream.device.empty(1, src.dtype, call.stream)
        call.stream.fill(call.scale, scale)
    else:
        call.scale = _operand(call, scale, "a scale")
        if (call.scale.size, call.scale.dtype) != (1, src.dtype):
            raise ValueError(f"scale must be a number, or one element of dtype {src.dtype}, not {call.scale}")
        if call.dst is not None and overlap(call.scale, call.dst):
            raise ValueError(f"{call.name} would write over its scale")
