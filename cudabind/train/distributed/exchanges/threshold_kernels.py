"""The kernels of threshold encoding.

A message is int32. Its header has how many elements were at the threshold or past it, and the threshold's
float32 bits. A bitmap follows with two bits an element, 1 for plus and 2 for minus, from the low bits up.
A sparse message instead has ±(index + 1) for the first so many of those elements as it has room for.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Kernel
from cudabind.train.optim.parameters import REALS

THREADS, HEADER = 256, 4
WANTED, STEP = range(2)  # in the header
THRESHOLD, PEAK, ROOM, LATELY = range(4)  # in the state, which is float64

# A threshold is cut to 8 significant bits, so that taking it from up to 65,536 times as much is exact.
_PRELUDE = f"""
enum {{ WANTED, STEP }};
enum {{ THRESHOLD, PEAK, ROOM, LATELY }};
constexpr int THREADS = {THREADS}, HEADER = {HEADER};
struct alignas(16) Quad {{ REAL lane[4]; }};

__device__ float step_of(const double* state) {{
    return __uint_as_float(__float_as_uint(state[THRESHOLD]) + 0x8000 & 0xffff0000);
}}

// Returns the sum over the block's earlier threads.
__device__ int scan(int mine, int& total) {{
    __shared__ int warps[THREADS / 32];
    int sum = mine, lane = threadIdx.x % 32;
    for (int shift = 1; shift < 32; shift *= 2) {{
        int earlier = __shfl_up_sync(~0u, sum, shift);
        if (lane >= shift) sum += earlier;
    }}
    __syncthreads();
    if (lane == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) {{
        if (warp == threadIdx.x / 32) sum += total;
        total += warps[warp];
    }}
    return sum - mine;
}}
"""

_ENCODE = """
// Moves the step's update from the weights to the residual, and from there to the bitmap. A block has a tile.
__global__ void encode(REAL* __restrict__ weights, const REAL* __restrict__ before,
                       REAL* __restrict__ residual, int* __restrict__ bitmap, int* counts,
                       const REAL* share, const double* state, int quads, int tile) {
    REAL step = step_of(state), factor = *share;
    int count = 0, end = min((blockIdx.x + 1) * tile, quads), total;
    #pragma unroll 2
    for (int i = blockIdx.x * tile + threadIdx.x; i < end; i += THREADS) {
        Quad now = ((Quad*)weights)[i], old = ((const Quad*)before)[i], rest = ((Quad*)residual)[i];
        unsigned codes = 0;
        #pragma unroll
        for (int k = 0; k < 4; k++) {
            REAL value = rest.lane[k] + factor * (now.lane[k] - old.lane[k]);
            int up = value >= step, down = value <= -step;
            rest.lane[k] = value - (up - down) * step;
            codes |= (up | down << 1) << 2 * k;
        }
        ((Quad*)weights)[i] = old;
        ((Quad*)residual)[i] = rest;
        ((unsigned char*)(bitmap + HEADER))[i] = codes;
        count += __popc(codes);
    }
    scan(count, total);
    if (!threadIdx.x) counts[blockIdx.x] = total;
}
"""

_PACK = """
// Writes the header. With room, it lists the bitmap in order, and gives back what does not fit.
__global__ void pack(int* message, const int* bitmap, const int* counts, REAL* residual,
                     const double* state, int quads, int tile, int tiles, int room) {
    int earlier = 0, all = 0, place, wanted, total;
    for (int other = threadIdx.x; other < tiles; other += THREADS) {
        all += counts[other];
        if (other < blockIdx.x) earlier += counts[other];
    }
    scan(earlier, place);
    scan(all, wanted);
    float step = step_of(state);
    if (!blockIdx.x && !threadIdx.x) *(int4*)message = make_int4(wanted, __float_as_int(step), 0, 0);
    if (!room) return;
    // A thread takes 8 quads at a time, which every length is a multiple of.
    const unsigned long long* words = (const unsigned long long*)(bitmap + HEADER);
    int end = min((blockIdx.x + 1) * tile, quads) / 8;
    for (int first = blockIdx.x * tile / 8; first < end; first += THREADS, place += total) {
        int word = first + threadIdx.x;
        unsigned long long codes = word < end ? words[word] : 0;
        for (int at = place + scan(__popcll(codes), total); codes; codes &= codes - 1, at++) {
            int bit = __ffsll(codes) - 1, index = word * 32 + bit / 2, sign = bit % 2 ? -1 : 1;
            if (at < room) message[HEADER + at] = sign * (index + 1);
            else residual[index] += sign * (REAL)step;
        }
    }
}
"""

_DECODE = """
// One message a launch, so that all ranks add in the same order.
__global__ void decode(REAL* weights, const int* message, int quads, int room) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    REAL step = __int_as_float(message[STEP]);
    if (room) {
        if (i >= min(message[WANTED], room)) return;
        int entry = message[HEADER + i];
        weights[abs(entry) - 1] += entry > 0 ? step : -step;
    } else if (int codes = i < quads ? ((const unsigned char*)(message + HEADER))[i] : 0) {
        Quad quad = ((Quad*)weights)[i];
        for (int k = 0; k < 4; k++) quad.lane[k] += ((codes >> 2 * k & 1) - (codes >> 2 * k + 1 & 1)) * step;
        ((Quad*)weights)[i] = quad;
    }
}
"""

_ADAPT = """
// By the fullest message, so that all ranks keep the same threshold. Each rise makes the next steps quiet
// for a while, and falling at once for that would leave it swinging, with every other message full.
__global__ void adapt(double* state, const int* messages, int length, int size, double fewest, double most,
                      double crowded, double decay, double least_threshold) {
    int wanted = 0;
    for (int rank = 0; rank < size; rank++) wanted = max(wanted, messages[(size_t)rank * length + WANTED]);
    state[PEAK] = fmax(state[PEAK], (double)wanted);
    state[LATELY] = fmax(0.75 * state[LATELY], (double)wanted);
    if (state[LATELY] < fewest) state[THRESHOLD] = fmax(state[THRESHOLD] * decay, least_threshold);
    if (wanted > most) state[THRESHOLD] /= wanted > crowded ? 0.5 : decay;
}
"""

Array = NDArray[Any]
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
_SIGNS = np.array([0, 1, -1, 0], np.int8)[np.arange(256)[:, None] >> _SHIFTS & 3]  # of each byte's elements


def _step_of(state: Array) -> np.float32:
    bits = state[THRESHOLD : THRESHOLD + 1].astype(np.float32).view(np.uint32)
    return np.float32((bits + 0x8000 & 0xFFFF0000).view(np.float32)[0])


def _signs_in(bitmap: Array) -> Array:
    return np.take(_SIGNS, bitmap[HEADER:].view(np.uint8), axis=0).reshape(-1)


def _encode(
    weights: Array, before: Array, residual: Array, bitmap: Array, counts: Array, share: Array, state: Array,
    quads: int, tile: int,
) -> None:  # fmt: skip
    residual += share * (weights - before)
    weights[...] = before
    step = _step_of(state)
    up, down = residual >= step, residual <= -step
    residual -= (up.view(np.int8) - down.view(np.int8)) * step
    bitmap[HEADER:] = np.packbits(np.stack([up, down], axis=1), bitorder="little").view(np.int32)
    counts[...] = [
        np.count_nonzero(part) for part in np.split(up | down, range(4 * tile, 4 * quads, 4 * tile))
    ]


def _pack(
    message: Array, bitmap: Array, counts: Array, residual: Array, state: Array, quads: int, tile: int,
    tiles: int, room: int,
) -> None:  # fmt: skip
    step = _step_of(state)
    message[:HEADER] = counts.sum(), step.view(np.int32), 0, 0
    if room:
        signs = _signs_in(bitmap)
        sent, rest = np.split(np.flatnonzero(signs), [room])
        message[HEADER : HEADER + len(sent)] = signs[sent] * (sent + 1)
        residual[rest] += signs[rest] * step


def _decode(weights: Array, message: Array, quads: int, room: int) -> None:
    step = message[STEP].view(np.float32)
    if room:
        entries = message[HEADER:][: message[WANTED]]
        weights[abs(entries) - 1] += np.where(entries > 0, step, -step)
    else:
        weights += _signs_in(message) * step


def _adapt(
    state: Array, messages: Array, length: int, size: int, fewest: float, most: float, crowded: float,
    decay: float, least_threshold: float,
) -> None:  # fmt: skip
    wanted = messages[:, WANTED].max()
    state[PEAK] = max(state[PEAK], wanted)
    state[LATELY] = max(0.75 * state[LATELY], wanted)
    if state[LATELY] < fewest:
        state[THRESHOLD] = max(state[THRESHOLD] * decay, least_threshold)
    if wanted > most:
        state[THRESHOLD] /= 0.5 if wanted > crowded else decay


def _kernels(source: str, twin: Any) -> dict[str, Kernel]:
    return {
        name: Kernel((_PRELUDE + source).replace("REAL", real), twin=twin) for name, real in REALS.items()
    }


ENCODE, PACK, DECODE = _kernels(_ENCODE, _encode), _kernels(_PACK, _pack), _kernels(_DECODE, _decode)
ADAPT = Kernel((_PRELUDE + _ADAPT).replace("REAL", "float"), twin=_adapt)
