"""Copies chosen rows between any two arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from cudabind._engine import (
    Buffer,
    Stream,
    admit_pageable,
    admit_sides,
    as_one_operation,
    find_bad_row,
    operand,
    overlap,
    report_writer,
    rows_of,
    scratch,
    stream_state,
    take_rows,
    touch,
    waits,
)
from cudabind._engine.values import native
from cudabind.core.copy import kernels, staging, strided
from cudabind.core.copy.axes import Axis, Runs, runs_between, table_of
from cudabind.core.copy.kernels import DST_OUTSIDE, SRC_OUTSIDE, WRITTEN_TWICE, Plan, Side, bad_row
from cudabind.core.copy.strided import Operands

Array: TypeAlias = "Buffer | NDArray[Any]"
HostRows: TypeAlias = "NDArray[np.int64] | None"  # None for all, in order
Rows: TypeAlias = "Buffer | HostRows"

# A kernel reads the rows' numbers across the link if they are few, or if it reads far more there anyway.
_MOST_READ_ACROSS, _LEAST_RUN_ACROSS = 1 << 10, 2 << 10
_LEAST_THREADED_RUN = 256


def copy_rows(
    stream: Stream,
    dst: Array,
    src: Array,
    dst_rows: object,
    src_rows: object,
    axis: int,
    timeout: float | None,
) -> None:
    admit_sides(stream, dst, src)
    dst, src = _with_rows_first(dst, src, operator.index(axis))
    to, of = _taken(stream, dst_rows, "dst_rows", timeout), _taken(stream, src_rows, "src_rows", timeout)
    count, given = len(dst if to is None else to), len(src if of is None else of)
    if count != given:
        raise ValueError(f"size mismatch: {given} rows of the source cannot go to {count} of the destination")
    if isinstance(dst, Buffer) and isinstance(src, Buffer) and strided.kernels_reach(dst, src):
        _require_good_rows(dst, src, to, of)
        return _between_buffers(stream, dst, src, to, of)
    # Only the host can follow the rows of memory that kernels cannot address.
    left = waits.countdown(timeout)
    to, of = (
        stream.download(it, left()).astype(np.int64) if isinstance(it, Buffer) else it for it in (to, of)
    )
    _require_good_rows(dst, src, to, of)
    if isinstance(dst, Buffer) and isinstance(src, Buffer):
        return _between_buffers(stream, dst, src, to, of)
    admit_pageable(stream, _picked(dst, to, count), _picked(src, of, count), left())
    to, of = (np.arange(count) if it is None else it for it in (to, of))
    if count and dst.size:
        (_upload if isinstance(dst, Buffer) else _download)(stream, dst, src, to, of, left)
    return None


# Checks


def _with_rows_first(dst: Array, src: Array, axis: int) -> tuple[Array, Array]:
    if native(dst.dtype) != native(src.dtype):
        raise TypeError(
            f"dtype mismatch: {dst.dtype} and {src.dtype}. Nothing is converted: cast one side first."
        )
    count = len(dst.shape)
    axis = normalize_axis_index(axis, count)
    if len(src.shape) != count or any(dst.shape[at] != src.shape[at] for at in range(count) if at != axis):
        raise ValueError(f"size mismatch: shapes {dst.shape} and {src.shape} differ in more than axis {axis}")
    if not axis:
        return dst, src
    order = (axis, *range(axis), *range(axis + 1, count))
    return dst.transpose(order), src.transpose(order)


def _taken(stream: Stream, given: object, name: str, timeout: float | None) -> Rows:
    if given is None:
        return None
    if not hasattr(given, "__getitem__") and isinstance(given, Iterable):  # such as a dict's keys
        given = list(given)
    rows = take_rows(stream, given, timeout)
    if len(rows.shape) != 1:
        raise ValueError(f"{name} must have one axis, but is {type(given).__name__} of shape {rows.shape}")
    if isinstance(rows, Buffer):
        if rows.dtype != np.int64 and rows.dtype != np.int32:
            raise TypeError(f"{name} in a buffer or on the GPU must be int32 or int64, not {rows.dtype}")
        rows = operand(stream, rows, name, "", True)
        return rows if rows.contiguous else _own_copy(stream, rows)
    if rows.dtype.kind not in "iu" and rows.size:
        raise TypeError(f"{name} must be integers, not {rows.dtype}")
    if rows.dtype == np.uint64 and rows.size and (largest := rows.max()) >= 1 << 63:
        raise IndexError(f"row {largest} of {name} is outside any array")
    return rows.astype(np.int64)  # a copy, which no other thread can change after it is checked


def _own_copy(stream: Stream, rows: Buffer) -> Buffer:
    stream.copy(copy := scratch(stream, rows.shape, rows.dtype), rows)
    return copy


def _require_good_rows(dst: Array, src: Array, to: Rows, of: Rows) -> None:
    for rows, length, outside in ((to, len(dst), DST_OUTSIDE), (of, len(src), SRC_OUTSIDE)):
        if isinstance(rows, np.ndarray) and (at := find_bad_row(rows, length, outside == DST_OUTSIDE)) >= 0:
            raise bad_row(WRITTEN_TWICE if 0 <= rows[at] < length else outside, rows[at], length)


def _picked(array: Any, rows: Rows, count: int) -> Any:
    """So that the observers know which rows are used."""
    if rows is None or not isinstance(array, Buffer):
        return array
    return rows_of(array, count, None if isinstance(rows, Buffer) else rows)


# Between buffers


def _between_buffers(stream: Stream, dst: Buffer, src: Buffer, to: Rows, of: Rows) -> None:
    count = len(dst if to is None else to)
    if strided.is_far(stream, dst) or strided.is_far(stream, src):
        return as_one_operation(stream, _between_devices, stream, dst, src, to, of)
    if not count or 0 in dst.shape[1:]:
        kernels.load_copy_kernels(stream.device)
        touch(stream, (src[:0],), (dst[:0],))
        return None
    unreached = not strided.kernels_reach(dst, src)
    if (unreached and dst.pinned and src.pinned) or not _are_apart(dst, src, to, of):
        stop = scratch(stream, (count, *src.shape[1:]), src.dtype)
        _between_buffers(stream, stop, src, None, of)
        return _between_buffers(stream, dst, stop, to, None)
    if isinstance(to, Buffer) and overlap(to, dst):
        to = _own_copy(stream, to)
    if isinstance(of, Buffer) and overlap(of, dst):
        of = _own_copy(stream, of)
    runs = _runs_of_a_row(dst, src, src.pinned and not dst.pinned)
    operands = Operands((_picked(src, of, count),), (_picked(dst, to, count),), "copy rows")
    if not isinstance(to, Buffer) and not isinstance(of, Buffer):
        one_run = count == 1 and not runs.axes and not (dst.pinned and src.pinned)
        crossing = dst.pinned != src.pinned
        if unreached or one_run or (crossing and runs.run >= strided.least_for_engines(stream)):
            table = table_of(runs, _starts(dst.ptr, dst, to, count), _starts(src.ptr, src, of, count))
            return strided.by_engines(stream, table, operands)
    return _by_kernel(stream, dst, src, to, of, runs, operands)


def _runs_of_a_row(dst: Array, src: Array, by_source: bool) -> Runs:
    shape = dst.shape[1:]
    runs = runs_between(shape, dst.strides[1:], shape, src.strides[1:], dst.dtype.itemsize, by_source)
    assert runs is not None  # since the shapes are the same
    return runs


def _starts(address: int, array: Array, rows: HostRows, count: int) -> NDArray[np.int64]:
    return address + (np.arange(count) if rows is None else rows) * array.strides[0]


def _are_apart(dst: Buffer, src: Buffer, to: Rows, of: Rows) -> bool:
    """Whether no row is both read and written."""
    if not overlap(dst, src):
        return True
    if (dst.ptr, dst.shape, dst.strides) != (src.ptr, src.shape, src.strides):
        return False
    return isinstance(to, np.ndarray) and isinstance(of, np.ndarray) and not np.isin(of, to).any()


def _by_kernel(
    stream: Stream, dst: Buffer, src: Buffer, to: Rows, of: Rows, runs: Runs, operands: Operands
) -> None:
    count, on_link = len(dst if to is None else to), dst.pinned or src.pinned
    writer, use = None, 0
    if isinstance(to, Buffer) or isinstance(of, Buffer):
        writer, use = report_writer(stream_state(stream))
    report, sides, reads = writer.report.address if writer else 0, [], operands.reads
    on_device = count > _MOST_READ_ACROSS and not (on_link and runs.run >= _LEAST_RUN_ACROSS)
    for array, rows, start in ((dst, to, runs.dst), (src, of, runs.src)):
        if isinstance(rows, np.ndarray):
            rows = staging.for_kernels(stream, rows, on_device)
        numbers = (0, 0) if rows is None else (rows.ptr, rows.nbytes // count)
        sides.append(Side(array.ptr + start, *numbers, len(array), array.strides[0]))
        reads += () if rows is None else (rows,)
    if isinstance(to, Buffer):
        stream.fill(seen := scratch(stream, -(-len(dst) // 64), np.uint64), 0)
        plan = Plan(sides[0], sides[1], tasks=count, table=seen.ptr, report=report, use=use)
        strided.launch(
            stream, kernels.FIND_REPEATS, count, False, plan, Operands((to,), (seen,), "check rows", writer)
        )
    # The rows take their place among the axes, by how far apart they are on the side that sets the order.
    by_source = src.pinned and not dst.pinned
    stride = abs((src if by_source else dst).strides[0]) or math.inf
    at = sum((axis.src if by_source else axis.dst) < stride for axis in runs.axes)
    axes = (*runs.axes[:at], Axis(count, 0, 0), *runs.axes[at:])
    plan = Plan(sides[0], sides[1], runs.run, by_source=by_source, row_axis=at, report=report, use=use)
    strided.by_kernel(stream, plan, axes, on_link, Operands(reads, operands.writes, operands.name, writer))


def _between_devices(stream: Stream, dst: Buffer, src: Buffer, to: Rows, of: Rows) -> None:
    """Each side's rows are followed on its own device, and only contiguous memory travels."""

    def near(own: Stream, rows: Rows) -> Rows:
        return _own_copy(own, rows) if isinstance(rows, Buffer) and strided.is_far(own, rows) else rows

    shape = (len(dst if to is None else to), *dst.shape[1:])
    landed, packed = (strided.scratch_beside(stream, side, shape) for side in (dst, src))
    strided.beside(stream, packed, lambda own: _between_buffers(own, packed, src, None, near(own, of)))
    stream.copy(landed, packed)
    strided.beside(stream, landed, lambda own: _between_buffers(own, dst, landed, near(own, to), None))


# With pageable memory, through the ring


def _upload(stream: Stream, dst: Any, src: Any, to: Any, of: Any, left: staging.Left) -> None:
    if staging.shares_memory(dst, src):
        src, of = src[of], np.arange(len(of))
    if (rows := staging.rows_a_slot(stream, dst.nbytes // len(dst), len(to))) == 0:
        for row, source in zip(to.tolist(), of.tolist(), strict=True):
            stream.copy(dst[row], src[source, ...], timeout=left())
        return
    for start in range(0, len(to), rows):
        part = slice(start, start + rows)
        slot, staged = staging.slot_for(stream, (len(to[part]), *dst.shape[1:]), dst.dtype, left)
        _on_host(staged, src, None, of[part])
        _between_buffers(stream, dst, slot, to[part], None)


def _download(stream: Stream, dst: Any, src: Any, to: Any, of: Any, left: staging.Left) -> None:
    if staging.shares_memory(src, dst):
        landing = np.empty((len(to), *dst.shape[1:]), src.dtype)
        _download(stream, landing, src, np.arange(len(to)), of, left)
        dst[to] = landing
    elif (rows := staging.rows_a_slot(stream, src.nbytes // len(src), len(to))) == 0:
        for row, source in zip(to.tolist(), of.tolist(), strict=True):
            stream.copy(dst[row, ...], src[source], timeout=left())
    else:

        def depart(start: int) -> staging.Arrival:
            part = slice(start, start + rows)
            slot, staged = staging.slot_for(stream, (len(to[part]), *src.shape[1:]), src.dtype, left)
            _between_buffers(stream, slot, src, None, of[part])
            return lambda: _on_host(dst, staged, to[part], None)

        staging.download_in_parts(stream, range(0, len(to), rows), depart, left)


def _on_host(dst: NDArray[Any], src: NDArray[Any], to: HostRows, of: HostRows) -> None:
    count, runs = len(dst if to is None else to), _runs_of_a_row(dst, src, False)
    if dst.dtype == src.dtype and runs.run >= _LEAST_THREADED_RUN:
        starts = _starts(dst.ctypes.data, dst, to, count), _starts(src.ctypes.data, src, of, count)
        staging.move_many(table_of(runs, *starts))
    else:
        dst[... if to is None else to] = src if of is None else src[of]
