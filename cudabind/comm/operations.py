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
        """Reduce all ranks' buffers, and give every rank the result (`ncclAllReduce`).

        Args:
            buffer: This rank's values.
            op: "sum", "prod", "max", "min" or "avg". An integer average rounds towards zero. For bools,
                "sum" and "max" give the logical or, and "prod" and "min" the logical and. Complex numbers
                take "sum" and "avg".
            out: Where the result goes. By default, into `buffer`.
            scale: For a sum, what this rank's values are multiplied by first. It is a real number, which is
                rounded to the buffer's dtype, or an array of one such element. All ranks give one, or none.
            stream: The stream to enqueue on.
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
        """As `all_reduce`, but only one rank gets the result (`ncclReduce`).

        Args:
            root: That rank. The others write nothing, and ignore `out`.
        """
        call = Call(self._open(), "reduce", stream)
        call.read(buffer)
        if _is_root(call, root):
            call.write_alike(out)
        call.reduce_by(op, scale)
        dispatch.submit(call)

    def broadcast(self, buffer: object, root: int = 0, *, out: object = None, stream: Stream) -> None:
        """Copy one rank's buffer to every rank (`ncclBroadcast`).

        Args:
            buffer: The values on `root`. On the other ranks it receives them, unless there is an `out`.
            root: The rank that sends.
            out: Where the values go. The other ranks then ignore `buffer`.
        """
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
        """Give every rank all ranks' buffers, in rank order (`ncclAllGather`).

        Args:
            buffer: This rank's values. To work in place, give this rank's part of `out`.
            out: An array with `size` times as many elements.
        """
        call = Call(self._open(), "all_gather", stream)
        call.require_share(call.read(buffer), call.write(out))
        dispatch.submit(call)

    def reduce_scatter(
        self, buffer: object, op: str = "sum", *, out: object, scale: object = None, stream: Stream
    ) -> None:
        """Reduce as `all_reduce` does, and give rank i part i of the result (`ncclReduceScatter`).

        Args:
            buffer: An array with `size` times as many elements as `out`.
            out: Where this rank's part goes. To work in place, give this rank's part of `buffer`.
        """
        call = Call(self._open(), "reduce_scatter", stream)
        src = call.read(buffer)
        call.require_share(call.write(out), src)
        call.reduce_by(op, scale)
        dispatch.submit(call)

    def all_to_all(self, buffer: object, *, out: object = None, stream: Stream) -> None:
        """Send part j of rank i's buffer to part i on rank j (`ncclSend` and `ncclRecv` in a group).

        Args:
            buffer: An array whose elements divide into `size` equal parts.
            out: Where the parts go. By default, into `buffer`, through a scratch copy.
        """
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
        """As `all_gather`, but only one rank gets the result (`ncclSend` and `ncclRecv` in a group).

        Args:
            root: That rank. The others ignore `out`.
        """
        call = Call(self._open(), "gather", stream)
        src = call.read(buffer)
        if _is_root(call, root):
            call.require_share(src, call.write(out))
        dispatch.submit(call)

    def scatter(self, buffer: object, root: int = 0, *, out: object, stream: Stream) -> None:
        """Give rank i part i of one rank's buffer (`ncclSend` and `ncclRecv` in a group).

        Args:
            buffer: On `root`, an array with `size` times as many elements as `out`. The others ignore it.
            root: The rank that sends.
            out: Where this rank's part goes. To work in place, `root` gives its own part of `buffer`.
        """
        call = Call(self._open(), "scatter", stream)
        dst = call.write(out)
        if _is_root(call, root):
            call.require_share(dst, call.read(buffer))
        dispatch.submit(call)

    def send(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Send a buffer to one rank (`ncclSend`). Ranks that both send and receive do so in a `group`.

        Args:
            peer: The rank that calls `receive`.
        """
        call = Call(self._open(), "send", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        call.read(buffer)
        dispatch.submit(call)

    def receive(self, buffer: object, peer: int, *, stream: Stream) -> None:
        """Receive what one rank sends next (`ncclRecv`).

        Args:
            buffer: Where it goes. It must have the dtype and number of elements of what is sent.
            peer: The rank that calls `send`.
        """
        call = Call(self._open(), "receive", stream)
        call.peer = as_rank(peer, call.transport.size, "peer")
        call.write(buffer)
        dispatch.submit(call)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Wait until every rank has come this far (`ncclAllReduce` of one byte).

        Args:
            stream: The stream to hold back. Without one, the host waits.
        """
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
        """Enqueue a block's calls together at its end (`ncclGroupStart`, `ncclGroupEnd`).

        It collects the calls that this thread makes on any communicators and streams. They run at the same
        time. If the block raises, none is enqueued. Groups may nest.

        Raises:
            ValueError: One call touches memory that another writes.
        """
        return dispatch.group()


def _is_root(call: Call, root: int) -> bool:
    call.root = as_rank(root, call.transport.size, "root")
    return call.root == call.transport.rank
