"""Copies and fills of buffers that are not contiguous, by the copy engines or by a kernel."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.protocol import PER_THREAD_STREAM
from cudabind._engine import (
    Buffer,
    Stream,
    as_one_operation,
    byte_view,
    copy_buffers,
    enqueue_call,
    launch_over,
    refuse_foreign_capture,
    scratch,
    span_of,
    storage_of,
    stream_state,
    strided_view,
)
from cudabind.core.copy import kernels
from cudabind.core.copy.axes import Axis, Runs, runs_between, table_of
from cudabind.core.copy.kernels import IN_FLIGHT, LINE, MOST_AXES, WORD, Plan, Side
from cudabind.core.kernel import Kernel

# From these sizes on, the copy engines are as fast across the link as a kernel, and take no multiprocessor.
LEAST_PITCHED = 256
LEAST_BATCHED = 64 << 10
LEAST_SINGLE = 4 << 20
MOST_PITCH = 2**31 - 1
# Enough loads in flight to fill the link, on few enough multiprocessors to leave a computation its GPU.
# Writes need no answer, so fewer fill it, and more would hold up the computation's own traffic.
READING_BLOCKS, WRITING_BLOCKS, _THREADS = 16, 8, 256
_WORD_BLOCKS_ON_LINK = 32
_LEAST_LONG_RUN = 256
_LEAST_TILED = 12  # along each of a tile's axes
_MOST_BLOCKS = 1 << 20


class Operands(NamedTuple):
    """What one copy reads and writes, and how the observers name it."""

    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    name: str
    keep: object = None

    @property
    def label(self) -> tuple[str, str]:
        return self.name, "copy"


def direction(dst: Buffer, src: Buffer) -> str:
    return "copy to host" if dst.pinned else "copy to device" if src.pinned else "copy"


def is_far(stream: Stream, buffer: Buffer) -> bool:
    return not buffer.pinned and buffer.device is not stream.device


def kernels_reach(*buffers: Buffer) -> bool:
    return all(storage_of(buffer).addressable for buffer in buffers)


def least_for_engines(stream: Stream) -> int:
    """The size from which scattered runs cross the link as fast without a kernel."""
    return LEAST_BATCHED if _can_batch(stream) else LEAST_SINGLE


def _can_batch(stream: Stream) -> bool:
    state = stream_state(stream)
    return state.owner.backend.batches and state.handle > PER_THREAD_STREAM and not state.capturing


def copy_strided(stream: Stream, dst: Buffer, src: Buffer) -> None:
    """The engine has checked them, and they have elements."""
    if is_far(stream, dst) or is_far(stream, src):
        return as_one_operation(stream, _copy_far, stream, dst, src)
    by_source, reached = src.pinned and not dst.pinned, kernels_reach(dst, src)
    runs = runs_between(dst.shape, dst.strides, src.shape, src.strides, dst.dtype.itemsize, by_source)
    if runs is None or (dst.pinned and src.pinned and not reached):
        stop = scratch(stream, src.shape, src.dtype)
        copy_buffers(stream, stop, src)
        copy_buffers(stream, dst, stop)
        return None
    operands = Operands((src,), (dst,), direction(dst, src))
    if not runs.axes:  # both are in the same other order
        copy_buffers(stream, byte_view(dst, runs.dst, runs.run), byte_view(src, runs.src, runs.run))
    elif dst.pinned != src.pinned and _is_pitched(runs, 1 if not reached else LEAST_PITCHED):
        ((height, dst_pitch, src_pitch),) = runs.axes
        args = dst.ptr + runs.dst, dst_pitch, src.ptr + runs.src, src_pitch, runs.run, height
        call = stream_state(stream).owner.backend.copy_pitched
        as_one_operation(stream, enqueue_call, stream, call, args, (src,), (dst,), operands.label)
    elif not reached or (dst.pinned != src.pinned and runs.run >= least_for_engines(stream)):
        by_engines(stream, table_of(runs, dst.ptr, src.ptr), operands)
    else:
        plan = Plan(Side(dst.ptr + runs.dst), Side(src.ptr + runs.src), runs.run, by_source=by_source)
        by_kernel(stream, plan, runs.axes, dst.pinned or src.pinned, operands)
    return None


def _is_pitched(runs: Runs, least: int) -> bool:
    pitches = runs.axes[0][1:]
    return len(runs.axes) == 1 and least <= runs.run <= min(pitches) and max(pitches) <= MOST_PITCH


def _copy_far(stream: Stream, dst: Buffer, src: Buffer) -> None:
    """Only contiguous memory travels between devices."""
    if not src.contiguous:
        packed = scratch_beside(stream, src, src.shape)
        beside(stream, packed, lambda own: copy_buffers(own, packed, src))
        src = packed
    if dst.contiguous:
        copy_buffers(stream, dst, src)
    else:
        landed = scratch_beside(stream, dst, dst.shape)
        copy_buffers(stream, landed, src)
        beside(stream, landed, lambda own: copy_buffers(own, dst, landed))


def scratch_beside(stream: Stream, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    """On a device whose kernels reach the buffer."""
    refuse_foreign_capture(stream)
    return (buffer.device if is_far(stream, buffer) else stream.device).empty(shape, buffer.dtype)


def beside(stream: Stream, buffer: Buffer, work: Callable[[Stream], object]) -> None:
    """Have `work` enqueue on the buffer's device, at this point of the stream."""
    if not is_far(stream, buffer):
        work(stream)
        return
    with buffer.device.stream() as own:
        own.wait(stream)
        work(own)
        stream.wait(own)


def by_engines(stream: Stream, table: NDArray[np.int64], operands: Operands) -> None:
    as_one_operation(stream, _enqueue_batch, stream, table, operands.reads, operands.writes, operands.label)


def copy_as_bytes(stream: Stream, pairs: Iterable[tuple[Buffer, Buffer]], name: str) -> None:
    """One side of each pair is contiguous bytes. It avoids the kernels, which would have to load."""
    plain = []
    for dst, src in pairs:
        if not (dst.contiguous and src.contiguous):
            dst, src = (
                (dst.view(src.shape, src.dtype), src)
                if dst.contiguous
                else (dst, src.view(dst.shape, dst.dtype))
            )
            copy_buffers(stream, dst, src)
        elif (dst.pinned and src.pinned) or is_far(stream, dst) or is_far(stream, src):
            copy_buffers(stream, byte_view(dst, 0, dst.nbytes), byte_view(src, 0, src.nbytes))
        else:
            plain.append((dst, src))
    if plain:
        dsts, srcs = zip(*plain, strict=True)
        table = np.array([(dst.ptr, src.ptr, src.nbytes) for dst, src in plain]).T
        by_engines(stream, table, Operands(srcs, dsts, name))


def _enqueue_batch(
    stream: Stream,
    table: NDArray[np.int64],
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
    label: tuple[str, str],
) -> None:
    args = np.ascontiguousarray(table), _can_batch(stream) and table.shape[1] > 1
    enqueue_call(stream, stream_state(stream).owner.backend.copy_batch, args, reads, writes, label)


def by_kernel(stream: Stream, plan: Plan, axes: Sequence[Axis], on_link: bool, operands: Operands) -> None:
    """The plan has its sides, its run, and which of the axes has the rows."""
    dst, src, run = plan[:3]
    if len(axes) > MOST_AXES:  # so the slowest that has no rows becomes a loop
        at = len(axes) - 1 - (plan.row_axis == len(axes) - 1)
        plan, rest = plan._replace(row_axis=min(plan.row_axis, len(axes) - 2)), [*axes[:at], *axes[at + 1 :]]
        for number in range(axes[at].extent):
            to, of = dst.start + number * axes[at].dst, src.start + number * axes[at].src
            part = plan._replace(dst=dst._replace(start=to), src=src._replace(start=of))
            by_kernel(stream, part, rest, on_link, operands)
        return
    count, dst_bits, src_bits = 1, dst.start | dst.stride, src.start | src.stride
    for extent, to, of in axes:
        count, dst_bits, src_bits = count * extent, dst_bits | to, src_bits | of
    bits = dst_bits | src_bits | run | WORD
    word, lanes = bits & -bits, 32
    if run >= _LEAST_LONG_RUN:
        reach = run + (LINE - 1) * bool((src_bits if plan.by_source else dst_bits) % LINE)
        lanes = min(max(1 << ((reach - 1) // (IN_FLIGHT * WORD)).bit_length(), 8), 32)
        pieces = -(-reach // (lanes * IN_FLIGHT * WORD))
        kernel, tasks, threads = kernels.COPY_RUNS, count * pieces, count * pieces * lanes
    elif run == word and plan.row_axis < 0 and (tiled := _tiled(axes, word)):
        tile, axes, pieces = 32 if word > 4 else 64, tiled, 1
        tasks = math.prod(-(-axis.extent // (tile if at < 2 else 1)) for at, axis in enumerate(axes))
        kernel, threads = kernels.COPY_TILES, _THREADS * tasks
    else:
        kernel, pieces, tasks = kernels.COPY_WORDS, run // word, count * run // word
        threads = -(-tasks // 4)
    plan = plan._replace(tasks=tasks, word=word, pieces=pieces, lanes=lanes, axes=axes)
    launch(stream, kernel, threads, on_link, plan, operands)


def _tiled(axes: Sequence[Axis], word: int) -> list[Axis] | None:
    """The axis along which the destination is contiguous, then the source's, and the rest."""
    x = next((axis for axis in axes if axis.dst == word and axis.extent >= _LEAST_TILED), None)
    y = next((axis for axis in axes if axis.src == word and axis.extent >= _LEAST_TILED), None)
    if x is None or y is None or x is y:
        return None
    return [x, y, *(axis for axis in axes if axis is not x and axis is not y)]


def launch(
    stream: Stream, kernel: Kernel, threads: int, on_link: bool, plan: Plan, operands: Operands
) -> None:
    """With `threads` in all, or with fewer that loop."""
    kernels.load_copy_kernels(stream.device)
    most = _MOST_BLOCKS
    if on_link and kernel is kernels.COPY_RUNS:
        most = READING_BLOCKS if plan.by_source else WRITING_BLOCKS
    elif on_link:  # whose threads hold less
        most = _WORD_BLOCKS_ON_LINK
    reads, writes, name, keep = operands
    blocks = min(-(-threads // _THREADS), most)
    launch_over(stream, kernel, blocks, _THREADS, plan.packed(), reads, writes, (name, "copy"), keep)


def fill_strided(stream: Stream, dst: Buffer, value: complex | np.generic) -> None:
    axes = [(extent, stride) for extent, stride in zip(dst.shape, dst.strides, strict=True) if stride]
    once = strided_view(dst, dst.ptr, tuple(axis[0] for axis in axes), [axis[1] for axis in axes])
    runs = runs_between(once.shape, once.strides, once.shape, once.strides, dst.dtype.itemsize, False)
    assert runs is not None
    if not runs.axes:
        return stream.fill(byte_view(dst, span_of(dst)[0] - dst.ptr, runs.run).view(-1, dst.dtype), value)
    # A run's worth of values lets the kernel store whole words.
    width = math.gcd(runs.run // dst.dtype.itemsize, 1 << 12)
    stream.fill(values := scratch(stream, width, dst.dtype), value)
    repeats = Axis(runs.run // values.nbytes, values.nbytes, 0)
    plan = Plan(Side(dst.ptr + runs.dst), Side(values.ptr), values.nbytes)
    spread = [repeats] * (repeats.extent > 1) + [axis._replace(src=0) for axis in runs.axes]
    return by_kernel(stream, plan, spread, dst.pinned, Operands((values,), (dst,), "fill"))
