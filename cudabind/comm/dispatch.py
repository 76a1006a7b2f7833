"""Takes calls to their transports: at once, or together at the end of a group."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from cudabind._engine import (
    Buffer,
    StreamState,
    as_one_operation,
    observers,
    overlap,
    preparing,
    span_of,
    storage_in_place,
    stream_state,
)
from cudabind.comm.calls import Call, difference, refuse
from cudabind.comm.transport import Transport
from cudabind.core.copy.kernels import load_copy_kernels
from cudabind.errors import CaptureError

_GROUP_AROUND_A_SEQUENCE = "a prepared sequence with collectives cannot be in a group: put the group in it"


class _ThisThread(threading.local):
    group: list[Call] | None = None
    sequence: object = None  # that was being prepared when the outermost group began


this_thread = _ThisThread()


def submit(call: Call) -> None:
    if (open_group := this_thread.group) is not None:
        if preparing and preparing.get(threading.get_ident()) is not this_thread.sequence:
            raise CaptureError(_GROUP_AROUND_A_SEQUENCE)
        open_group.append(call)
    elif preparing or call.packed is not None or call.unpacked is not None:
        _pack_and_run([call])
    else:
        _run_alone(call)


def _pack_and_run(calls: Sequence[Call]) -> None:
    """Operands that are not contiguous are copied before and after, so each rank may have its own layout."""
    _require_apart(calls)
    for call in calls:
        if call.unpacked is not None:
            # Now, since the copy after the collective must neither be refused nor wait to load its kernel.
            storage_in_place(call.unpacked)
            observers.check_ahead(call.name, call.state, call.unpacked)
            load_copy_kernels(call.stream.device)
    for call in calls:
        if call.packed is not None and call.src is not None:
            call.stream.copy(call.src.view(call.packed.shape, call.packed.dtype), call.packed)
    if preparing:
        as_one_operation(calls[0].stream, _run_anew, calls)
    else:
        run(calls)
    for call in calls:
        if call.unpacked is not None and call.dst is not None:
            call.stream.copy(call.unpacked, call.dst.view(call.unpacked.shape, call.unpacked.dtype))


def _run_alone(call: Call) -> None:
    transport = call.transport
    if transport.compares or call.peer == transport.rank or observers.active:
        run([call])
    elif differences := transport.issue(call):
        refuse(differences)


def _run_anew(calls: Sequence[Call]) -> None:
    """A prepared sequence makes its calls many times, and each time they get numbers of their own."""
    if this_thread.group is not None:
        raise CaptureError(_GROUP_AROUND_A_SEQUENCE)
    if len(calls) == 1:
        _run_alone(calls[0].again())
    else:
        run([call.again() for call in calls])


def refuse_group(what: str) -> None:
    if this_thread.group is not None:
        raise ValueError(f"{what} waits for the other ranks, so it cannot be in a group")


@contextmanager
def group() -> Iterator[None]:
    outer = this_thread.group
    calls: list[Call] = []
    if outer is None:
        this_thread.sequence = preparing.get(threading.get_ident())
    try:
        this_thread.group = calls
        yield
    finally:
        this_thread.group, this_thread.sequence = outer, None if outer is None else this_thread.sequence
    if outer is not None:
        outer += calls
    elif calls:
        _pack_and_run(calls)


def run(calls: Sequence[Call]) -> None:
    _require_runnable(calls)
    transports = sorted({call.transport for call in calls}, key=id)  # one order, so the locks cannot deadlock
    with ExitStack() as stack:
        for transport in transports:
            stack.enter_context(transport.issue_lock)
            transport.admit()
        if observers.active:
            stack.enter_context(_observed(calls))
        was_hidden = observers.this_thread.hidden
        try:
            observers.this_thread.hidden = True
            for call in calls:
                call.transport.begin(call)
            differences = _compare([call for call in calls if call.transport.compares])
            told = list(differences.values())
            for kind in sorted({type(each) for each in transports}, key=lambda kind: kind.name):
                agreed = [
                    call for call in calls if type(call.transport) is kind and not differences.get(call)
                ]
                told += kind.launch(agreed) if agreed else []
        except BaseException as error:
            for transport in transports:
                transport.abort_after(transport.latest, error)
            raise
        finally:
            observers.this_thread.hidden = was_hidden
            for transport in transports:
                transport.calling = False
    refuse(told)


def _observed(calls: Sequence[Call]) -> AbstractContextManager[None]:
    """A race is refused here, before the call has a number, so the communicator stays sound."""
    operands: dict[StreamState, tuple[list[Buffer], list[Buffer]]] = {}
    for call in calls:
        call.after = observers.clock_of(call.state)
        reads, writes = operands.setdefault(call.state, ([], []))
        reads += call.reads
        writes += call.writes
    return observers.operation(" + ".join(dict.fromkeys(call.name for call in calls)), "collective", operands)


def _compare(calls: Sequence[Call]) -> dict[Call, str | None]:
    """All signatures are sent before any are awaited, so ranks need not group their calls alike."""

    def others(call: Call) -> list[int]:
        concerned = range(call.transport.size) if call.peer is None else [call.peer]
        return [rank for rank in concerned if rank != call.transport.rank]

    for call in calls:
        for rank in others(call):
            call.transport.post(rank, call.topic, call.signature())
    differences = {}
    for call in calls:
        signatures = call.transport.take(others(call), call.topic, partial(check_in_call, call))
        differences[call] = difference(call, {**signatures, call.transport.rank: call.signature()})
    return differences


def check_in_call(call: Call, waited: float, missing: object) -> None:
    call.transport.check(call.label, waited, call.timeout)


def _require_runnable(calls: Sequence[Call]) -> None:
    """What can be told only of a whole group, or may have changed since its calls were made."""
    captures: dict[Transport, object] = {}
    for call in calls:
        stream, transport = call.stream, call.transport
        stream_state(stream)
        for buffer in (*call.reads, *call.writes):
            storage_in_place(buffer)
        call.require_capturable()
        if captures.setdefault(transport, call.state.capture) is not call.state.capture:
            raise CaptureError(
                "a group's calls on one communicator must all be in the same capture, or in none"
            )
    if len({transport.settings.blocking for transport in captures if transport.handle is not None}) > 1:
        raise ValueError("NCCL cannot have blocking and non-blocking communicators in one group")
    for transport in captures:
        own = [call for call in calls if call.transport is transport and call.peer == transport.rank]
        sent, received = (
            [call.signature() for call in own if call.name == name] for name in ("send", "receive")
        )
        if sent != received:
            raise ValueError(
                f"rank {transport.rank} can send to itself only in a group that receives the like"
            )


def _require_apart(calls: Sequence[Call]) -> None:
    """A group's calls run at the same time, so none may touch what another writes."""
    spans = sorted(
        (*span_of(buffer), index, written, place, buffer)
        for index, call in enumerate(calls)
        for written, buffers in enumerate(((*call.reads, call.packed), (*call.writes, call.unpacked)))
        for place, buffer in enumerate(buffers)
        if buffer is not None and buffer.nbytes
    )
    reaching: list[tuple[int, int, int, Buffer]] = []
    for start, end, index, written, _, buffer in spans:
        reaching = [span for span in reaching if span[0] > start]
        for _, other, other_written, theirs in reaching:
            if other != index and (written or other_written) and overlap(buffer, theirs):
                first, second = sorted((other, index))
                raise ValueError(
                    f"calls {first} and {second} of the group ({calls[first].name} and {calls[second].name}) "
                    "overlap in memory that one of them writes"
                )
        reaching.append((end, index, written, buffer))
