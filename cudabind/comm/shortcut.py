"""The plainest collectives through NCCL, in one flat function, since each Python call shows in their cost.

The way through `Call` stays the reference. It takes every other case, and reports every bad argument.
"""

from cudabind._native import lib
from cudabind.comm import dispatch
from cudabind.comm.calls import FIRST_FLOAT8, OPS, type_code
from cudabind.comm.nccl import NcclTransport
from cudabind.comm.nccl_handle import BYTE, KINDS, STEP
from cudabind.comm.transport import Transport
from cudabind.core.buffer import Buffer
from cudabind.core.stream import Stream

_OP_CODES = {op: code for code, op in enumerate(OPS)}


def enqueued(
    transport: Transport, name: str, src: object, dst: object, op: object, root: object, stream: Stream
) -> bool:
    """Enqueue the collective, or return False having done nothing. `op` is ignored where there is none."""
    shared_out = name in ("all_gather", "reduce_scatter")
    if dst is None and not shared_out:
        dst = src
    if not (
        type(transport) is NcclTransport
        and type(src) is Buffer
        and type(dst) is Buffer
        and type(stream) is Stream
        and type(op) is str
        and type(root) is int
    ):
        return False
    resource, lane, held, size = stream._resource, stream._lane, (src._block, dst._block), transport.size
    if not (
        held[0].reader is held[1].writer is stream.device is transport.device
        and resource is not None
        and lane.capture is None
        and dispatch.this_thread.group is None
        and not transport.compares
        and 0 <= root < size
        and src.nbytes
    ):
        return False

    share, whole = (dst, src) if name == "reduce_scatter" else (src, dst)
    if shared_out or share is not whole:
        offset, nbytes, parts = share._ptr - whole._ptr, share.nbytes, size if shared_out else 1
        in_place = offset == transport.rank % parts * nbytes
        alike = share.dtype is whole.dtype and whole.nbytes == parts * nbytes
        if not (alike and (in_place or not -nbytes < offset < whole.nbytes)):
            return False
    dtype: int | None
    reduction: int | None
    if name in ("broadcast", "all_gather"):
        count, dtype, reduction = share.nbytes, BYTE, 0
    else:
        count, dtype, reduction = share.size, type_code(src.dtype), _OP_CODES.get(op)
        if dtype is None or dtype >= FIRST_FLOAT8 or reduction is None:
            return False
    if lane.calls.capturing(lane.key):
        return False

    handle, trail = transport.handle, lane.trail_of(transport)
    step = STEP.pack(
        lane.key, handle.address, src._ptr, dst._ptr, 0, count, KINDS[name], dtype, reduction, root
    )
    event = lane.event_for(trail)
    with transport.turn:
        if transport._failure is not None or transport.leaving:
            return False
        label = name
        try:
            number = transport.collectives = transport.collectives + 1
            label = transport.latest = f"{name} #{number}"
            try:
                with handle.lock:  # after a failure the handle may be gone, and the wait will raise
                    code = transport._failure is None and lib.cb_nccl_issue(handle.head_of_one + step)
                if code:
                    transport.calling = True
                    transport.finish(label, code)
            finally:
                lane.held.append(held)
                lane.extend(trail, event, transport, label)
        except BaseException as error:
            transport.cut_short.append((lane, held, resource))
            transport.abort_after(label, error)
            raise
        finally:
            transport.calling = False
    lane.until_sweep -= 1
    if lane.until_sweep <= 0:
        lane.sweep()
    return True
