"""The collectives and transfers of a `Comm`, with the checks of their arguments.

NCCL would record a bad argument as the communicator's failure, so none may reach it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np

from cudabind._engine import Buffer, Stream, overlap
from cudabind.comm import dispatch
from cudabind.comm.calls import DTYPES, FIRST_FLOAT8, OPS, Call, type_code
from cudabind.comm.ranks import as_rank
from cudabind.comm.transport import Transport

_Number = int | float | np.generic


class Operations:
    """Each operation enqueues on `stream`, which keeps the operands alive. It takes buffers, and the arrays
    that `Device.wrap` takes. The call may wait for other ranks to make theirs, but not for the device."""

    def _open(self) -> Transport:
        raise NotImplementedError

    def _call(self, name: str, stream: Stream) -> Call:
        transport = self._open()
        call = Call(transport, name, stream)
        if stream.device is not transport.device:
            raise ValueError(f"device mismatch: {self} cannot use {stream}")
        if not transport.capturable:
            call.state.refuse_capture(f"{name} on the {transport.name} transport")
        return call

    def all_reduce(
        self, buffer: object, op: str = "sum", out: object = None, *, scale: object = None, stream: Stream
    ) -> None:
        """Reduce all ranks' buffers into each rank's `out`, or in place.

        `op` is "sum", "prod", "max", "min" or "avg". A sum may take `scale`, a number or a one-element
        array by which this rank's values are multiplied first. All ranks give one, or none.
        """
        call = self._call("all_reduce", stream)
        src = call.read(buffer)
        call.write_alike(out)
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
        call = self._call("reduce", stream)
        src = call.read(buffer)
        if _is_root(call, root):
            call.write_alike(out)
        _reducing(call, src, op, scale)
        dispatch.submit(call)

    def broadcast(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """Copy `root`'s buffer into each rank's `out`, or in place. With `out`, others ignore `buffer`."""
        call = self._call("broadcast", stream)
        if not _is_root(call, root):
            call.write(buffer if out is None else out)
        elif out is None:
            call.read(buffer)
        else:
            call.read(buffer)
            call.write_alike(out)
        dispatch.submit(call)

    def all_gather(self, buffer: object, *, out: object, stream: Stream) -> None:
        """Fill each rank's `out` with all ranks' buffers, in rank order.

        In place, `buffer` is this rank's part of `out`.
        """
        call = self._call("all_gather", stream)
        call.require_share(call.read(buffer), call.write(out))
        dispatch.submit(call)

    def reduce_scatter(
        self, buffer: object, op: str = "sum", *, out: object, scale: object = None, stream: Stream
    ) -> None:
        """Reduce as `all_reduce` does, and give each rank its part of the result.

        In place, `out` is this rank's part of `buffer`.
        """
        call = self._call("reduce_scatter", stream)
        src = call.read(buffer)
        call.require_share(call.write(out), src)
        _reducing(call, src, op, scale)
        dispatch.submit(call)

    def all_to_all(self, buffer: object, *, out: object = None, stream: Stream) -> None:
        """Send part j of rank i's buffer to part i of rank j's `out`. In place, it takes a scratch copy."""
        call = self._call("all_to_all", stream)
        src, size = call.read(buffer), call.transport.size
        dst = call.write_alike(out)
        if src.size % size:
            raise ValueError(f"size mismatch: {src.size} elements cannot be shared among {size} ranks")
        call.count //= size
        if dst.ptr == src.ptr:
            call.src = stream.device.empty(src.shape, src.dtype, stream)
            stream.copy(call.src, src)
        dispatch.submit(call)

    def gather(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """As `all_gather`, but only `root` gets the result. The other ranks ignore `out`."""
        call = self._call("gather", stream)
        src = call.read(buffer)
        if _is_root(call, root):
            call.require_share(src, call.write(out))
        dispatch.submit(call)

    def scatter(self, buffer: object, root: int = 0, *, out: object, stream: Stream) -> None:
        """Give each rank its part of `root`'s buffer. The other ranks ignore `buffer`.

        In place, the root's `out` is its part of `buffer`.
        """
        call = self._call("scatter", stream)
        dst = call.write(out)
        if _is_root(call, root):
            call.require_share(dst, call.read(buffer))
        dispatch.submit(call)

    def send(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Send to a rank that calls `receive`. Ranks that both send and receive do so in a `group`."""
        call = self._call("send", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        call.read(buffer)
        dispatch.submit(call)

    def receive(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Receive what `peer` sends next, which must have this dtype and number of elements."""
        call = self._call("receive", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        call.write(buffer)
        dispatch.submit(call)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Hold back `stream` until every rank's has come this far. Without a stream, the host waits."""
        if stream is None:
            dispatch.refuse_group("a barrier without a stream")
            own = self._open().stream
            self.barrier(stream=own)
            return own.synchronize()
        call = self._call("barrier", stream)
        call.src = call.write(stream.device.empty(1, "uint8", stream))
        call.op = "max"
        dispatch.submit(call)

    @staticmethod
    def group() -> AbstractContextManager[None]:
        """Collect the calls that this thread makes in the block, on any communicators, and enqueue them
        together at its end. They run at the same time. If the block raises, none is enqueued."""
        return dispatch.group()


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
        _scaling(call, src, scale, code < FIRST_FLOAT8 and call.transport.scales_by_value)
    if code >= FIRST_FLOAT8:
        call.transport.prepare_float8(call, src)


def _scaling(call: Call, src: Buffer, scale: object, by_value: bool) -> None:
    if call.op != "sum":
        raise ValueError(f'only op "sum" takes a scale, not {call.op!r}')
    if by_value and isinstance(scale, _Number):
        call.scale_by(scale)
    elif isinstance(scale, _Number):
        call.scale = call.stream.device.empty(1, src.dtype, call.stream)
        call.stream.fill(call.scale, scale)
    else:
        call.scale = call.take(scale, "a scale", "'s scale")
        if (call.scale.size, call.scale.dtype) != (1, src.dtype):
            raise ValueError(f"scale must be a number, or one element of dtype {src.dtype}, not {call.scale}")
        if call.dst is not None and overlap(call.scale, call.dst):
            raise ValueError(f"{call.name} would write over its scale")
