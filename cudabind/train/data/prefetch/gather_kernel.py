"""The kernel that gathers rows across the link, out of host memory that is page-locked in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream

_SOURCE = """
constexpr int WORD = 16, LINE = 128, IN_FLIGHT = 8;

// The link is fastest for whole lines. So each row is read in words that are aligned at its source,
// `words` a row from the start of its first line, and the cheap stores take whatever alignment is left.
__global__ void gather_in_place(char* __restrict__ out, const char* __restrict__ whole, long long first,
                                long long stride, long long row_bytes, const long long* __restrict__ rows,
                                unsigned count, unsigned words, uint4* __restrict__ landed,
                                const uint4* __restrict__ staged, size_t staged_words) {
    const size_t total = (size_t)count * words, threads = gridDim.x * (size_t)blockDim.x;
    // What the CPU gathered comes along: a copy of its own would add a call, and a gap between engines.
#pragma unroll 4
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < staged_words; i += threads)
        landed[i] = staged[i];
    for (size_t start = blockIdx.x * blockDim.x + threadIdx.x; start < total; start += threads * IN_FLIGHT) {
        uint4 held[IN_FLIGHT];
        char* target[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const size_t i = start + k * threads, place = i / words;
            target[k] = nullptr;
            if (i >= total) continue;
            const char* from = whole + first + rows[place] * stride;
            char* to = out + place * row_bytes;
            const long long at = (long long)(i - place * words) * WORD - (long long)((size_t)from % LINE);
            if (at >= 0 && at + WORD <= row_bytes) {
                held[k] = *(const uint4*)(from + at);
                target[k] = to + at;
            } else {
                for (long long byte = max(at, 0LL); byte < min(at + WORD, row_bytes); byte++)
                    to[byte] = from[byte];
            }
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            if (!target[k]) continue;
            const unsigned parts[] = {held[k].x, held[k].y, held[k].z, held[k].w};
            if ((size_t)target[k] % WORD == 0) {
                *(uint4*)target[k] = held[k];
            } else if ((size_t)target[k] % 4 == 0) {
#pragma unroll
                for (int j = 0; j < 4; j++) ((unsigned*)target[k])[j] = parts[j];
            } else {
#pragma unroll
                for (int j = 0; j < WORD; j++) target[k][j] = parts[j / 4] >> j % 4 * 8;
            }
        }
    }
}
"""


def _twin(
    out: NDArray[Any],
    whole: NDArray[np.uint8],
    first: int,
    stride: int,
    row_bytes: int,
    rows: NDArray[np.int64],
    count: int,
    words: int,
    landed: NDArray[np.uint8],
    staged: NDArray[np.uint8],
    staged_words: int,
) -> None:
    landed[: 16 * staged_words] = staged[: 16 * staged_words]
    windows = np.lib.stride_tricks.sliding_window_view(whole, row_bytes)
    out.reshape(len(out), -1).view(np.uint8)[:count] = windows[first + rows[:count] * stride]


GATHER = Kernel(_SOURCE, twin=_twin)

_THREADS = 256
# Enough loads in flight to fill the link, on few enough multiprocessors to leave the model its GPU.
_LEAST_BLOCKS, _MOST_BLOCKS, _BYTES_A_BLOCK = 8, 32, 512 << 10
# A small batch goes with short steps, whose launches must not queue behind its reads.
_SMALL_BYTES, _SMALL_BLOCKS = 1 << 20, 4


def bound_gather(
    stream: Stream,
    out: Buffer,
    whole: Buffer,
    first: int,
    stride: int,
    rows: Buffer,
    along: tuple[Buffer, Buffer],
) -> Callable[[int], None]:
    """A function of a count. Below it, `out[i]` gets the bytes of `whole` from `first + rows[i] * stride`.

    It also copies the second of `along` to the first, which are whole words.
    """
    row_bytes = out.nbytes // len(out)
    words = (row_bytes + 127 + 127) // 128 * 8  # whole lines, wherever in one the row starts
    blocks = min(max(out.nbytes // _BYTES_A_BLOCK, _LEAST_BLOCKS), _MOST_BLOCKS)
    if out.nbytes <= _SMALL_BYTES:
        blocks = _SMALL_BLOCKS
    head = GATHER, blocks, _THREADS, out, whole, first, stride, row_bytes, rows
    tail = words, *along, along[0].nbytes // 16
    return lambda count: stream.launch(*head, count, *tail)
