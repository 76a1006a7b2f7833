"""Reduces a copy between any two layouts to runs of bytes, repeated along as few axes as possible."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Axis(NamedTuple):
    extent: int
    dst: int  # each side's stride, in bytes
    src: int


class Runs(NamedTuple):
    run: int  # the bytes that lie end to end on both sides
    axes: tuple[Axis, ...]  # the fastest first
    dst: int  # where the first run is, counted from each side's first element
    src: int

    @property
    def nbytes(self) -> int:
        return self.run * math.prod(axis.extent for axis in self.axes)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Where one goes on from the end of the one before it, on both sides."""
    merged: list[Axis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and (axis.dst, axis.src) == (last.extent * last.dst, last.extent * last.src):
            merged[-1] = last._replace(extent=last.extent * axis.extent)
        elif axis.extent != 1:
            merged.append(axis)
    return merged


def _paired(dst: list[Axis], src: list[Axis]) -> list[Axis] | None:
    """Splits each side's axes until the extents are the same. Both come with the slowest first."""
    axes = []
    while dst:
        one, other = dst.pop(), src.pop()
        extent = min(one.extent, other.extent)
        axes.append(Axis(extent, one.dst, other.src))
        for side, axis in ((dst, one), (src, other)):
            if axis.extent % extent:
                return None
            if axis.extent > extent:
                side.append(Axis(axis.extent // extent, axis.dst * extent, axis.src * extent))
    return axes


@lru_cache(1024)
def runs_between(
    dst_shape: Shape, dst_strides: Shape, src_shape: Shape, src_strides: Shape, itemsize: int, by_source: bool
) -> Runs | None:
    """For two layouts with as many elements, and some. None if their shapes cannot be paired.

    The runs come in the order of the destination's addresses, or `by_source`.
    """
    dst, src = (
        _merged(list(map(Axis, shape, strides, strides))[::-1])[::-1]
        for shape, strides in ((dst_shape, dst_strides), (src_shape, src_strides))
    )
    if (axes := _paired(dst, src)) is None:
        return None
    dst_start = src_start = 0
    for number, (extent, to, of) in enumerate(axes):
        if (of if by_source else to) < 0:
            dst_start, src_start = dst_start + (extent - 1) * to, src_start + (extent - 1) * of
            axes[number] = Axis(extent, -to, -of)
    axes.sort(key=lambda axis: (axis.src if by_source else axis.dst) or math.inf)
    first, *rest = _merged(axes) or [Axis(1, itemsize, itemsize)]
    if first.dst == first.src == itemsize:
        return Runs(first.extent * itemsize, tuple(rest), dst_start, src_start)
    return Runs(itemsize, (first, *rest), dst_start, src_start)


def table_of(runs: Runs, dsts: int | NDArray[np.int64], srcs: int | NDArray[np.int64]) -> NDArray[np.int64]:
    """The destinations, sources and sizes of all runs, from each of these addresses on."""
    sides = np.array([dsts + runs.dst, srcs + runs.src]).reshape(2, -1)
    for extent, *strides in runs.axes[::-1]:
        sides = (sides[:, :, None] + np.outer(strides, np.arange(extent))[:, None]).reshape(2, -1)
    return np.concatenate([sides, np.full((1, sides.shape[1]), runs.run)])
