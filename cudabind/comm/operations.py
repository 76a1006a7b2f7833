"""The collectives and transfers of a `Comm`, with the checks of their arguments.

NCCL would record a bad argument as the communicator's failure, so none may reach it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from cudabind._engine import Stream
from cudabind.comm import dispatch
from cudabind.comm.calls import Call
from cudabind.comm.ranks import as_rank
from cudabind.comm.transport import Transport


class Operations:
    """Each operation enqueues on `stream`, which keeps the operands alive. It takes buffers, and the arrays
    that `Device.wrap` takes, whose elements count in C order whatever their strides. The call may wait for
    other ranks to make theirs, but not for the device."""

    def _open(self) -> Transport:
        raise NotImplementedError

    def all_reduce(
        self, buffer: object, op: str = "sum", out: object = None, *, scale: object = None, stream: Stream
    ) -> None:
        """Reduce all ranks' buffers into each rank's `out`, or in place.

        `op` is "sum", "prod", "max", "min" or "avg". A sum may take `scale`, a number or a one-element
        array by which this rank's values are multiplied first. All ranks give one, or none.
        Of bools, "sum" and "max" give the logical or, and "prod" and "min" the logical and. Complex numbers
        take "sum" and "avg", and a real scale.
        """
        call = Call(self._open(), "all_reduce", stream)
        call.read(buffer)
        call.write_alike(out)
        call.reduce_by(op, scale)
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
        call = Call(self._open(), "reduce", stream)
        call.read(buffer)
        if _is_root(call, root):
            call.write_alike(out)
        call.reduce_by(op, scale)
        dispatch.submit(call)

    def broadcast(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """Copy `root`'s buffer into each rank's `out`, or in place. With `out`, others ignore `buffer`."""
        call = Call(self._open(), "broadcast", stream)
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
        call = Call(self._open(), "all_gather", stream)
        call.require_share(call.read(buffer), call.write(out))
        dispatch.submit(call)

    def reduce_scatter(
        self, buffer: object, op: str = "sum", *, out: object, scale: object = None, stream: Stream
    ) -> None:
        """Reduce as `all_reduce` does, and give each rank its part of the result.

        In place, `out` is this rank's part of `buffer`.
        """
        call = Call(self._open(), "reduce_scatter", stream)
        src = call.read(buffer)
        call.require_share(call.write(out), src)
        call.reduce_by(op, scale)
        dispatch.submit(call)

    def all_to_all(self, buffer: object, *, out: object = None, stream: Stream) -> None:
        """Send part j of rank i's buffer to part i of rank j's `out`. In place, it takes a scratch copy."""
        call = Call(self._open(), "all_to_all", stream)
        src, size = call.read(buffer), call.transport.size
        dst = call.write_alike(out)
        if src.size % size:
            raise ValueError(f"size mismatch: {src.size} elements cannot be shared among {size} ranks")
        call.count //= size
        if dst.ptr == src.ptr:
            call.read_from_copy()
        dispatch.submit(call)

    def gather(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """As `all_gather`, but only `root` gets the result. The other ranks ignore `out`."""
        call = Call(self._open(), "gather", stream)
        src = call.read(buffer)
        if _is_root(call, root):
            call.require_share(src, call.write(out))
        dispatch.submit(call)

    def scatter(self, buffer: object, root: int = 0, *, out: object, stream: Stream) -> None:
        """Give each rank its part of `root`'s buffer. The other ranks ignore `buffer`.

        In place, the root's `out` is its part of `buffer`.
        """
        call = Call(self._open(), "scatter", stream)
        dst = call.write(out)
        if _is_root(call, root):
            call.require_share(dst, call.read(buffer))
        dispatch.submit(call)

    def send(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Send to a rank that calls `receive`. Ranks that both send and receive do so in a `group`."""
        call = Call(self._open(), "send", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        call.read(buffer)
        dispatch.submit(call)

    def receive(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Receive what `peer` sends next, which must have this dtype and number of elements."""
        call = Call(self._open(), "receive", stream)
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
        call = Call(self._open(), "barrier", stream)
        call.src = call.write(stream.device.empty(1, "uint8", stream))
        call.reduce_by("max", None)
        dispatch.submit(call)

    @staticmethod
    def group() -> AbstractContextManager[None]:
        """Collect the calls that this thread makes in the block, on any communicators, and enqueue them
        together at its end. They run at the same time. If the block raises, none is enqueued."""
        return dispatch.group()


def _is_root(call: Call, root: int) -> bool:
    call.root = as_rank(root, call.transport.size, "root")
    return call.root == call.transport.rank
