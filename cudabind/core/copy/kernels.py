"""The kernels that copy what the copy engines cannot, or would copy slowly. All take the same plan."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.host.memory import array_at
from cudabind.core.copy.axes import Axis
from cudabind.core.kernel import Kernel

if TYPE_CHECKING:
    from cudabind.core.device import Device

MOST_AXES, WORD, LINE, IN_FLIGHT = 8, 16, 128, 8
DST_OUTSIDE, SRC_OUTSIDE, WRITTEN_TWICE = 1, 2, 3

_PLAN = (
    f"""
enum {{ MOST_AXES = {MOST_AXES}, WORD = {WORD}, LINE = {LINE}, IN_FLIGHT = {IN_FLIGHT} }};
enum {{ DST_OUTSIDE = {DST_OUTSIDE}, SRC_OUTSIDE = {SRC_OUTSIDE}, WRITTEN_TWICE = {WRITTEN_TWICE} }};
"""
    + """
using Index = unsigned long long;
struct Axis { long long extent, dst, src; };
struct Side { char* start; const void* rows; long long row_width, length, stride; };
struct Plan {
    Side dst, src;
    long long run, tasks, word, pieces, lanes, by_source, row_axis, use, axis_count;
    long long *table, *report;
    Axis axes[MOST_AXES];
};

// Into what _engine/reports.pxi reads.
__device__ __forceinline__ void report(const Plan& plan, int kind, long long row, long long length) {
    volatile long long* words = plan.report;
    if (!words[0]) words[1] = plan.use;
    words[2] = plan.use, words[3 + 2 * kind] = row, words[4 + 2 * kind] = length;
    __threadfence_system();
    words[0] = kind;
}

__device__ __forceinline__ long long row_at(const Side& side, Index place) {
    if (!side.rows) return place;
    return side.row_width == 4 ? ((const int*)side.rows)[place] : ((const long long*)side.rows)[place];
}

// Where a run lies. False if its row is outside its array.
__device__ __forceinline__ bool locate(const Plan& plan, Index index, char*& dst, const char*& src) {
    dst = plan.dst.start, src = plan.src.start;
    Index place = 0;
#pragma unroll 1
    for (int axis = 0; axis < plan.axis_count; axis++) {
        const Index extent = plan.axes[axis].extent, rest = axis + 1 < plan.axis_count ? index / extent : 0;
        const long long at = index - rest * extent;
        dst += at * plan.axes[axis].dst, src += at * plan.axes[axis].src, index = rest;
        if (axis == plan.row_axis) place = at;
    }
    if (plan.row_axis < 0) return true;
    const long long to = row_at(plan.dst, place), from = row_at(plan.src, place);
    dst += to * plan.dst.stride, src += from * plan.src.stride;
    if ((Index)to >= plan.dst.length) return report(plan, DST_OUTSIDE, to, plan.dst.length), false;
    if ((Index)from >= plan.src.length) return report(plan, SRC_OUTSIDE, from, plan.src.length), false;
    return true;
}

#define WITH_WORD(function) switch (plan.word) { \\
    case 1: return function<unsigned char>(plan); \\
    case 2: return function<unsigned short>(plan); \\
    case 4: return function<unsigned>(plan); \\
    case 8: return function<uint2>(plan); \\
    default: return function<uint4>(plan); }
"""
)

_RUNS = """
template <int ALIGNED> __device__ __forceinline__ uint4 load(const char* from) {
    if (ALIGNED == WORD) return *(const uint4*)from;
    unsigned parts[4] = {};
#pragma unroll
    for (int i = 0; i < WORD; i += ALIGNED)
        parts[i / 4] |= ALIGNED == 4 ? *(const unsigned*)(from + i) : (unsigned char)from[i] << i % 4 * 8;
    return {parts[0], parts[1], parts[2], parts[3]};
}

template <int ALIGNED> __device__ __forceinline__ void store(char* to, uint4 word) {
    const unsigned parts[] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int i = 0; i < WORD; i += ALIGNED) {
        if (ALIGNED == WORD) *(uint4*)to = word;
        if (ALIGNED == 4) *(unsigned*)(to + i) = parts[i / 4];
        if (ALIGNED == 1) to[i] = parts[i / 4] >> i % 4 * 8;
    }
}

// This thread's words from `first` to before `end`. No branch comes between the loads, so all are in flight.
template <int DST, int SRC>
__device__ __forceinline__ void copy_held(char* dst, const char* src, int step, int first, int end) {
    constexpr int HELD = SRC == WORD ? IN_FLIGHT : 1;
#pragma unroll 1
    for (; first < end; first += HELD) {
        uint4 held[HELD] = {};
#pragma unroll
        for (int k = 0; k < HELD; k++)
            if (first + k < end) held[k] = load<SRC>(src + (first + k) * step);
#pragma unroll
        for (int k = 0; k < HELD; k++)
            if (first + k < end) store<DST>(dst + (first + k) * step, held[k]);
    }
}

// The link is fastest for whole lines. So words are aligned on the host's side, and counted from the start
// of a line there. The device's side takes whatever alignment is left.
__device__ __forceinline__ void copy_piece(const Plan& plan, char* dst, const char* src, long long nbytes,
                                           long long piece, int lane) {
    const int lanes = plan.lanes, step = lanes * WORD, skew = (size_t)(plan.by_source ? src : dst) % LINE;
    const long long start = piece * step * IN_FLIGHT + lane * WORD - skew;
    const int room = max(min(nbytes - start - WORD + step, (long long)step * IN_FLIGHT), 0ll);
    const int first = start < 0, end = room / step, shift = (dst - src) & WORD - 1;
    if (!shift) copy_held<WORD, WORD>(dst + start, src + start, step, first, end);
    else if (plan.by_source && shift % 4) copy_held<1, WORD>(dst + start, src + start, step, first, end);
    else if (plan.by_source) copy_held<4, WORD>(dst + start, src + start, step, first, end);
    else if (shift % 4) copy_held<WORD, 1>(dst + start, src + start, step, first, end);
    else copy_held<WORD, 4>(dst + start, src + start, step, first, end);
    if (piece) return;
    const int head = min((long long)(-skew & WORD - 1), nbytes), tail = (nbytes - head) % WORD;
    for (int i = lane; i < head + tail; i += lanes) {
        const long long at = i < head ? i : nbytes - (head + tail - i);
        dst[at] = src[at];
    }
}

// Each group of `lanes` threads takes a piece of a run, or an entry of the table.
__launch_bounds__(256, 4) __global__ void copy_runs(Plan plan) {
    const unsigned lanes = plan.lanes, lane = threadIdx.x % lanes, groups = blockDim.x / lanes;
    for (Index task = blockIdx.x * (Index)groups + threadIdx.x / lanes; task < plan.tasks;
         task += gridDim.x * (Index)groups) {
        char* dst;
        const char* src;
        long long nbytes = plan.run, piece = 0, end;
        if (plan.table) {
            dst = (char*)plan.table[task], src = (char*)plan.table[plan.tasks + task];
            nbytes = plan.table[2 * plan.tasks + task];
            end = (nbytes + (size_t)(plan.by_source ? src : dst) % LINE - 1) / (32 * IN_FLIGHT * WORD) + 1;
        } else {
            const Index run = task / plan.pieces;
            piece = task - run * plan.pieces, end = piece + locate(plan, run, dst, src);
        }
        for (; piece < end; piece++) copy_piece(plan, dst, src, nbytes, piece, lane);
    }
}
"""

_WORDS = """
template <class Word> __device__ __forceinline__ void copy_as(const Plan& plan) {
    constexpr int HELD = 4;
    for (Index first = blockIdx.x * (Index)blockDim.x * HELD + threadIdx.x; first < plan.tasks;
         first += gridDim.x * (Index)blockDim.x * HELD) {
        Word held[HELD], *targets[HELD] = {};
#pragma unroll
        for (int k = 0; k < HELD; k++) {
            const Index task = first + k * blockDim.x, run = plan.pieces > 1 ? task / plan.pieces : task;
            char* dst;
            const char* src;
            if (task < plan.tasks && locate(plan, run, dst, src)) {
                targets[k] = (Word*)dst + (task - run * plan.pieces);
                held[k] = ((const Word*)src)[task - run * plan.pieces];
            }
        }
#pragma unroll
        for (int k = 0; k < HELD; k++)
            if (targets[k]) *targets[k] = held[k];
    }
}

// For short runs, which have `pieces` words each.
__launch_bounds__(256) __global__ void copy_words(Plan plan) { WITH_WORD(copy_as) }
"""

_TILES = """
__shared__ uint4 room[32 * 33];

template <class Word> __device__ __forceinline__ void transpose_as(const Plan& plan) {
    constexpr int TILE = sizeof(Word) > 4 ? 32 : 64, STEP = 256 / TILE;
    constexpr int PADDING = sizeof(Word) < 4 ? 4 / sizeof(Word) : 1;  // against bank conflicts
    auto tile = (Word(*)[TILE + PADDING])room;
    const Axis x = plan.axes[0], y = plan.axes[1];
    const Index across = (x.extent + TILE - 1) / TILE, down = (y.extent + TILE - 1) / TILE;
    const int near = threadIdx.x % TILE, far = threadIdx.x / TILE;
    for (Index task = blockIdx.x; task < plan.tasks; task += gridDim.x) {
        const long long x0 = task % across * TILE, y0 = task / across % down * TILE;
        char* dst;
        const char* src;
        locate(plan, (task / across / down * y.extent + y0) * x.extent + x0, dst, src);
        const int width = min((long long)TILE, x.extent - x0), height = min((long long)TILE, y.extent - y0);
        dst += near * x.dst + far * y.dst, src += far * x.src + near * y.src;
        Word held[TILE / STEP] = {};
        const int columns = near < height ? width - far : 0, rows = near < width ? height - far : 0;
#pragma unroll
        for (int k = 0; k < TILE / STEP; k++, src += STEP * x.src)
            if (k * STEP < columns) held[k] = *(const Word*)src;
#pragma unroll
        for (int k = 0; k < TILE / STEP; k++) tile[far + k * STEP][near] = held[k];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < TILE / STEP; k++) held[k] = tile[near][far + k * STEP];
#pragma unroll
        for (int k = 0; k < TILE / STEP; k++, dst += STEP * y.dst)
            if (k * STEP < rows) *(Word*)dst = held[k];
        __syncthreads();
    }
}

// The destination is contiguous along the first axis, and the source along the second. A run is one word.
__launch_bounds__(256) __global__ void copy_tiles(Plan plan) { WITH_WORD(transpose_as) }
"""

_DISTINCT = """
// The table has a bit for each row of the destination, and starts as zeros.
__global__ void find_repeats(Plan plan) {
    for (Index place = blockIdx.x * (Index)blockDim.x + threadIdx.x; place < plan.tasks;
         place += gridDim.x * (Index)blockDim.x) {
        const Index row = row_at(plan.dst, place), bit = 1ull << row % 64;
        if (row < plan.dst.length && atomicOr((Index*)plan.table + row / 64, bit) & bit)
            report(plan, WRITTEN_TWICE, row, plan.dst.length);
    }
}
"""


class Side(NamedTuple):
    start: int
    rows: int = 0  # the address of their numbers, unless they are all in order
    row_width: int = 0
    length: int = 0  # of the axis that has the rows
    stride: int = 0


class Plan(NamedTuple):
    """As the struct. The axis that goes through the rows has strides of 0."""

    dst: Side
    src: Side
    run: int = 0
    tasks: int = 0
    word: int = 0
    pieces: int = 0  # of a run
    lanes: int = 32
    by_source: bool = False
    row_axis: int = -1
    use: int = 0  # of the report
    table: int = 0
    report: int = 0
    axes: Sequence[Axis] = ()

    def packed(self) -> bytes:
        axes = [number for axis in self.axes for number in axis] + [0] * 3 * (MOST_AXES - len(self.axes))
        return _FORMAT.pack(*self.dst, *self.src, *self[2:10], len(self.axes), self.table, self.report, *axes)


_FORMAT = struct.Struct(f"{21 + 3 * MOST_AXES}q")
_INT64 = np.dtype(np.int64)


def bad_row(kind: int, row: int, length: int) -> Exception:
    if kind == WRITTEN_TWICE:
        return ValueError(f"copy_rows writes row {row} twice")
    side = "destination" if kind == DST_OUTSIDE else "source"
    return IndexError(f"row {row} is outside copy_rows' {side}, which has {length} rows")


# The twins


def _unpacked(packed: bytes) -> Plan:
    numbers = _FORMAT.unpack(packed)
    axes = [Axis(*numbers[at : at + 3]) for at in range(21, 21 + 3 * numbers[18], 3)]
    return Plan._make([Side(*numbers[:5]), Side(*numbers[5:10]), *numbers[10:18], *numbers[19:21], axes])


def _rows(side: Side, count: int) -> NDArray[np.int64]:
    if not side.rows:
        return np.arange(count)
    return array_at(side.rows, (count,), np.dtype(f"i{side.row_width}")).astype(np.int64)


def _report(plan: Plan, kind: int, rows: NDArray[np.int64], length: int) -> None:
    if len(rows):
        words = array_at(plan.report, (16,), _INT64)
        words[1] = words[1] if words[0] else plan.use
        words[[2, 3 + 2 * kind, 4 + 2 * kind, 0]] = plan.use, rows[0], length, kind


def _bytes(plan: Plan, side: Side, strides: list[int]) -> NDArray[np.uint8]:
    shape = [axis.extent for axis in plan.axes]
    if plan.row_axis >= 0:
        del shape[plan.row_axis], strides[plan.row_axis]
        shape, strides = [side.length, *shape], [side.stride, *strides]
    return array_at(side.start, (*shape, plan.run), np.dtype(np.uint8), (*strides, 1))


def _copy(packed: bytes) -> None:
    plan = _unpacked(packed)
    if plan.table:
        for to, of, run in array_at(plan.table, (3, plan.tasks), _INT64).T.tolist():
            _copy(Plan(Side(to), Side(of), run).packed())
        return
    dst = _bytes(plan, plan.dst, [axis.dst for axis in plan.axes])
    src = _bytes(plan, plan.src, [axis.src for axis in plan.axes])
    if plan.row_axis < 0:
        dst[...] = src
        return
    dst_rows, src_rows = (_rows(side, plan.axes[plan.row_axis].extent) for side in (plan.dst, plan.src))
    good = np.full(len(dst_rows), True)
    for kind, rows, side in ((SRC_OUTSIDE, src_rows, plan.src), (DST_OUTSIDE, dst_rows, plan.dst)):
        good &= (inside := (rows >= 0) & (rows < side.length))
        _report(plan, kind, rows[~inside], side.length)
    dst[dst_rows[good]] = src[src_rows[good]]


def _find_repeats(packed: bytes) -> None:
    plan = _unpacked(packed)
    rows, counts = np.unique(_rows(plan.dst, plan.tasks), return_counts=True)
    _report(plan, WRITTEN_TWICE, rows[(counts > 1) & (rows >= 0) & (rows < plan.dst.length)], plan.dst.length)


COPY_RUNS = Kernel(_PLAN + _RUNS, twin=_copy)
COPY_WORDS = Kernel(_PLAN + _WORDS, twin=_copy)
COPY_TILES = Kernel(_PLAN + _TILES, twin=_copy)
FIND_REPEATS = Kernel(_PLAN + _DISTINCT, twin=_find_repeats)


@cache
def load_copy_kernels(device: Device) -> None:
    """All at once, so that only a device's first such copy waits."""
    for kernel in (COPY_RUNS, COPY_WORDS, COPY_TILES, FIND_REPEATS):
        kernel.load(device)
