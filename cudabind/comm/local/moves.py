"""Each operation among host devices or shared GPUs, as waits, copies and one kernel.

Among threads, one rank's stream does the work, between waits for and by the others. Among processes, each
makes its own result. Ranks are folded in order, so results repeat.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cudabind._engine import Buffer, Stream, byte_view, observers, overlap, touch
from cudabind.comm.calls import Call, part
from cudabind.comm.reduction import fold, multiply


class _Side(NamedTuple):
    """What one rank gives and gets."""

    src: Buffer | None
    dst: Buffer | None
    op: str | None
    scale: Buffer | None = None


# Each takes the working stream, and the sides in rank order.
_Move = Callable[[Stream, Sequence[_Side]], None]


def moves_data(call: Call) -> bool:
    return call.name in _MOVES


def scaled_source(call: Call) -> Buffer:
    assert call.src is not None
    if call.scale is None:
        return call.src
    multiply(call.stream, scaled := _nearby(call.stream, call.src, private=True), call.scale)
    return scaled


def perform_own_part(call: Call, ranks: Sequence[int], sources: Mapping[int, Buffer]) -> None:
    """For a rank that has copies of what the others give, scaled already."""
    if call.dst is not None:
        own = call.transport.rank
        sides = [_Side(sources.get(rank), call.dst if rank == own else None, call.op) for rank in ranks]
        _MOVES[call.name](call.stream, sides)


def perform(calls: Sequence[Call]) -> None:
    leader = calls[calls[0].root or 0]
    if (move := _MOVES.get(leader.name)) is None:
        return
    stream, others = leader.stream, [call.stream for call in calls if call is not leader]
    for other in others:
        stream.wait(other)
    move(stream, [_Side(call.src, call.dst, call.op, call.scale) for call in calls])
    finished = stream.record()
    for other in others:
        other.wait(finished)
    for call in calls:
        touch(call.stream, call.reads, call.writes, {call.transport: call.label})
    # NCCL would promise only this much order.
    for receiver, sender in itertools.product(calls, calls) if observers.active else ():
        if receiver.writes and sender.reads:
            observers.received(receiver.state, sender.after)


def _copy(stream: Stream, dst: Buffer, src: Buffer) -> None:
    if dst.ptr != src.ptr:
        stream.copy(byte_view(dst, 0, dst.nbytes), byte_view(src, 0, src.nbytes))


def _sources(sides: Sequence[_Side]) -> list[Buffer]:
    return [side.src for side in sides if side.src is not None]


def _targets(sides: Sequence[_Side]) -> dict[int, Buffer]:
    return {rank: side.dst for rank, side in enumerate(sides) if side.dst is not None}


def _nearby(stream: Stream, buffer: Buffer, private: bool = False) -> Buffer:
    """The buffer, or a copy where the stream's kernels can reach it."""
    if buffer.device is stream.device and not private:
        return buffer
    near = stream.device.empty(buffer.shape, buffer.dtype, stream)
    _copy(stream, near, buffer)
    return near


def _reduced(stream: Stream, sides: Sequence[_Side], target: Buffer | None) -> Buffer:
    """The result, which is in `target` if that could be used."""
    first, *rest = sources = _sources(sides)
    scales = [side.scale for side in sides if side.scale is not None]
    if target is None or target.device is not stream.device or any(overlap(target, each) for each in rest):
        target = stream.device.empty(first.shape, first.dtype, stream)
    _copy(stream, target, first)
    for rank, source in enumerate(sources):
        share = _nearby(stream, source, private=bool(scales)) if rank else target
        if scales:
            multiply(stream, share, _nearby(stream, scales[rank]))
        if rank:
            fold(stream, target, share, str(sides[0].op), rank, len(sides))
    return target


def _reduce(stream: Stream, sides: Sequence[_Side]) -> None:
    targets = list(_targets(sides).values())
    total = _reduced(stream, sides, targets[0])
    for target in targets:
        _copy(stream, target, total)


def _reduce_scatter(stream: Stream, sides: Sequence[_Side]) -> None:
    total = _reduced(stream, sides, None)
    for rank, target in _targets(sides).items():
        _copy(stream, target, part(total, rank, len(sides)))


def _broadcast(stream: Stream, sides: Sequence[_Side]) -> None:
    [source] = _sources(sides)
    for target in _targets(sides).values():
        _copy(stream, target, source)


def _gather(stream: Stream, sides: Sequence[_Side]) -> None:
    for target in _targets(sides).values():
        for rank, source in enumerate(_sources(sides)):
            _copy(stream, part(target, rank, len(sides)), source)


def _scatter(stream: Stream, sides: Sequence[_Side]) -> None:
    [source] = _sources(sides)
    for rank, target in _targets(sides).items():
        _copy(stream, target, part(source, rank, len(sides)))


def _all_to_all(stream: Stream, sides: Sequence[_Side]) -> None:
    for receiver, target in _targets(sides).items():
        for sender, source in enumerate(_sources(sides)):
            _copy(stream, part(target, sender, len(sides)), part(source, receiver, len(sides)))


_MOVES: dict[str, _Move] = {
    "all_reduce": _reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "send": _broadcast,
    "receive": _broadcast,
    "all_gather": _gather,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "barrier": lambda stream, sides: None,
}
