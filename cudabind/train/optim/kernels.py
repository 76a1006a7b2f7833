"""The kernels of an update's two passes, and their NumPy twins."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.train.optim.parameters import ALIGNMENT, UNTOUCHED, for_each_real
from cudabind.train.optim.tally import READ_SCALAR

THREADS, UNROLL, MOST_BLOCKS = 256, 4, 1024

# Indices into `counters`. A stamp never goes back, as an iteration may. Arrivals count the blocks.
ITERATION, UPDATES, STAMP, ARRIVALS = range(4)
# Indices into `factors`: for the gradient, whether to update at all, and the rate.
SCALE, FINITE, RATE = range(3)
RULES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW")

PRELUDE = f"""
enum {{ ITERATION, UPDATES, STAMP, ARRIVALS }};
enum {{ SCALE, FINITE, RATE }};
constexpr int LANES = 16 / sizeof(REAL), THREADS = {THREADS}, UNROLL = {UNROLL};
constexpr int VECTORS_A_CHUNK = {ALIGNMENT} / 16;
struct alignas(16) Vector {{ REAL lane[LANES]; }};
"""

# The first pass reads the gradient, and works out what the second needs.
_MEASURE = """
__device__ double sum_over_block(double mine) {
    __shared__ double warps[THREADS / 32];
    for (int half = 16; half; half /= 2) mine += __shfl_xor_sync(~0u, mine, half);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = mine;
    __syncthreads();
    double sum = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) sum += warps[warp];
    return sum;
}

__device__ bool touched(float g) { return __float_as_uint(g) != 1u << 31; }
__device__ bool touched(double g) { return __double_as_longlong(g) != 1ull << 63; }

// Block 0 does the slow scalar work meanwhile. The last block to arrive adds up in a fixed order.
// For a part of the weights it runs twice: to fill `summary`, and with no vectors on the sum over all parts.
// `corrections` are Adam's two for each parameter: by its own `steps` if there are any, or else by UPDATES.
__global__ void measure(const REAL* __restrict__ grads, size_t vectors, const int* __restrict__ owners,
                        long long* stamps, double* partials, long long* counters, REAL* factors,
                        const double* rates, double* outcomes, int depth, const void* loss, int loss_type,
                        const void* count, int count_type, double* tally, int iter_size, double clip_norm,
                        double beta1, double beta2, REAL* steps, REAL* corrections, double* summary,
                        int parameters) {
    bool partial = summary && vectors;
    double counted = count ? scalar(count, count_type) : 1;
    long long stamp = counters[STAMP] + 1;
    int slot = counters[ITERATION] % depth;
    double squares = 0;
    if (blockIdx.x) {
        int marked = -1;
        size_t stride = (gridDim.x - 1) * (size_t)THREADS * UNROLL;
        for (size_t at = (blockIdx.x - 1) * THREADS * UNROLL + threadIdx.x; at < vectors; at += stride) {
            Vector g[UNROLL] = {};
            int owner[UNROLL];
            #pragma unroll
            for (int u = 0; u < UNROLL; u++) {
                size_t i = at + u * THREADS;
                owner[u] = i < vectors ? owners[i / VECTORS_A_CHUNK] : -1;
                if (i < vectors) g[u] = ((const Vector*)grads)[i];
            }
            #pragma unroll
            for (int u = 0; u < UNROLL; u++) {
                if (!counted) break;  // the gradient may be NaN, and counts as unused
                bool any = false;
                for (int k = 0; k < LANES; k++) {
                    squares += (double)g[u].lane[k] * g[u].lane[k];
                    any |= touched(g[u].lane[k]);
                }
                if (any && owner[u] >= 0 && owner[u] != marked) {
                    marked = owner[u];
                    if (stamps[marked] != stamp) stamps[marked] = stamp;
                }
            }
        }
    } else if (threadIdx.x == 0) {
        factors[RATE] = *(volatile const double*)&rates[slot];
    } else if (threadIdx.x == 32 && !partial) {
        tally[2] = loss ? scalar(loss, loss_type) : tally[0] / tally[1];
        tally[3] = loss ? counted : tally[1];
        tally[0] = tally[1] = 0;
    } else if (threadIdx.x >= 64 && (beta1 || beta2) && !partial) {
        for (int i = threadIdx.x - 64; i < 2 * parameters; i += THREADS - 64) {
            double t = (steps ? (double)steps[i / 2] : counters[UPDATES]) + 1;
            double rest = 1 - pow(i % 2 ? beta2 : beta1, t);
            corrections[i] = i % 2 ? sqrt(rest) : 1 / rest;
        }
    }
    squares = sum_over_block(squares);
    bool last = false;
    if (threadIdx.x == 0) {
        partials[blockIdx.x] = squares;
        __threadfence();
        last = atomicAdd((unsigned long long*)&counters[ARRIVALS], 1) == gridDim.x - 1;
        __threadfence();
    }
    if (!__syncthreads_or(last)) return;
    squares = 0;
    for (int block = threadIdx.x; block < gridDim.x; block += THREADS) squares += __ldcg(&partials[block]);
    squares = sum_over_block(squares);
    if (summary && !partial) squares = summary[0];
    for (int owner = threadIdx.x; (summary || steps) && owner < parameters; owner += THREADS) {
        bool used = summary && !partial ? summary[1 + owner] != 0 : __ldcg(&stamps[owner]) == stamp;
        if (partial) {
            summary[1 + owner] = used;
        } else if (used) {
            stamps[owner] = stamp;
            if (steps && isfinite(squares)) steps[owner] += 1;
        }
    }
    if (threadIdx.x) return;
    counters[ARRIVALS] = 0;
    if (partial) {
        summary[0] = squares;
        return;
    }
    double norm = sqrt(squares) / iter_size;
    ((double2*)outcomes)[2 * slot] = make_double2(__ldcg(&tally[2]), norm);
    outcomes[4 * slot + 2] = __ldcg(&tally[3]);
    factors[SCALE] = (norm > clip_norm ? clip_norm / norm : 1) / iter_size;
    factors[FINITE] = isfinite(norm);
    counters[ITERATION] += 1;
    counters[UPDATES] += isfinite(norm);
    counters[STAMP] = stamp;
}
"""


@np.errstate(all="ignore")
def _measure(
    grads: NDArray[Any],
    vectors: int,
    owners: NDArray[Any],
    stamps: NDArray[Any],
    partials: NDArray[Any],
    counters: NDArray[Any],
    factors: NDArray[Any],
    rates: NDArray[Any],
    outcomes: NDArray[Any],
    depth: int,
    loss: NDArray[Any] | None,
    loss_type: int,
    count: NDArray[Any] | None,
    count_type: int,
    tally: NDArray[Any],
    iter_size: int,
    clip_norm: float,
    beta1: float,
    beta2: float,
    steps: NDArray[Any] | None,
    corrections: NDArray[Any],
    summary: NDArray[Any] | None,
    parameters: int,
) -> None:
    counted, squares = 1 if count is None else count.item(), 0
    if vectors and counted:
        squares = np.einsum("i,i", grads, grads, dtype=np.float64)
        bits = grads.view(f"u{grads.itemsize}").reshape(-1, ALIGNMENT // grads.itemsize)
        stamps[owners[(bits != 1 << 8 * grads.itemsize - 1).any(axis=1)]] = counters[STAMP] + 1
    if summary is not None:
        if vectors:
            summary[0], summary[1:] = squares, stamps == counters[STAMP] + 1
            return
        squares, stamps[summary[1:] != 0] = summary[0], counters[STAMP] + 1
    slot, norm = counters[ITERATION] % depth, math.sqrt(squares) / iter_size
    mean, counted = (tally[0] / tally[1], tally[1]) if loss is None else (loss.item(), counted)
    outcomes[slot, :3] = mean, norm, counted
    tally[:2] = 0
    scale = (clip_norm / norm if norm > clip_norm else 1) / iter_size
    factors[:] = scale, math.isfinite(norm), rates[slot]
    if beta1 or beta2:
        t = np.float64(counters[UPDATES] if steps is None else steps) + 1
        corrections[:, 0], corrections[:, 1] = 1 / (1 - beta1**t), np.sqrt(1 - beta2**t)
    if steps is not None and math.isfinite(norm):
        steps += stamps == counters[STAMP] + 1
    counters[[ITERATION, UPDATES, STAMP]] += 1, math.isfinite(norm), 1


MEASURE = for_each_real(PRELUDE + READ_SCALAR + _MEASURE, _measure)

# The second pass: scaling, clipping, decay, the rule and clearing, all at once.
# A slot keeps `keep` of itself and takes `take` of the news. 1 - keep would lose digits in float32.
_APPLY_RULE = """
__global__ void apply_rule(REAL* weights, REAL* grads, REAL* first, REAL* second, size_t vectors,
                           const int* owners, const long long* stamps, const REAL* multipliers,
                           const long long* counters, const REAL* factors, const REAL* corrections, int rule,
                           REAL weight_decay, bool l1, REAL keep1, REAL take1, REAL keep2, REAL take2,
                           REAL eps) {
    size_t i = blockIdx.x * (size_t)THREADS + threadIdx.x;
    if (i >= vectors) return;
    int owner = owners[i / VECTORS_A_CHUNK];
    Vector ws = ((Vector*)weights)[i], gs = ((Vector*)grads)[i], hs = {}, ss = {}, cleared;
    if (first) hs = ((Vector*)first)[i];
    if (second) ss = ((Vector*)second)[i];
    bool wanted = (stamps[owner] == counters[STAMP]) & (factors[FINITE] != 0);
    REAL a = factors[RATE] * multipliers[2 * owner], decay = weight_decay * multipliers[2 * owner + 1];
    REAL scale = factors[SCALE], c1 = corrections[2 * owner], c2 = corrections[2 * owner + 1];
    #pragma unroll
    for (int k = 0; k < LANES; k++) {
        REAL &w = ws.lane[k], &h = hs.lane[k], &s = ss.lane[k];
        REAL pull = decay ? decay * (l1 ? (w > 0) - (w < 0) : w) : 0;
        REAL g = scale * gs.lane[k] + (rule == AdamW ? 0 : pull);
        if (rule == SGD || rule == Nesterov) {
            h = keep1 * h + a * g;
            w -= rule == SGD ? h : keep1 * h + a * g;
        } else if (rule == AdaGrad || rule == RMSProp) {
            h = keep1 * h + (rule == AdaGrad ? 1 : take1) * g * g;
            w -= a * g / (sqrt(h) + eps);
        } else if (rule == AdaDelta) {
            h = keep1 * h + take1 * g * g;
            REAL d = g * sqrt((s + eps) / (h + eps));
            s = keep2 * s + take2 * d * d;
            w -= a * d;
        } else {
            h = keep1 * h + take1 * g;
            s = keep2 * s + take2 * g * g;
            w -= a * (c1 * c2 * h / (sqrt(s) + (rule == AdamW ? c2 : 1) * eps) + (rule == AdamW ? pull : 0));
        }
        cleared.lane[k] = -0.0;
    }
    ((Vector*)grads)[i] = cleared;
    if (!wanted) return;
    ((Vector*)weights)[i] = ws;
    if (first) ((Vector*)first)[i] = hs;
    if (second) ((Vector*)second)[i] = ss;
}
"""


@np.errstate(all="ignore")
def _apply_rule(
    weights: NDArray[Any],
    grads: NDArray[Any],
    first: NDArray[Any] | None,
    second: NDArray[Any] | None,
    vectors: int,
    owners: NDArray[Any],
    stamps: NDArray[Any],
    multipliers: NDArray[Any],
    counters: NDArray[Any],
    factors: NDArray[Any],
    corrections: NDArray[Any],
    rule: int,
    weight_decay: float,
    l1: bool,
    keep1: float,
    take1: float,
    keep2: float,
    take2: float,
    eps: float,
) -> None:
    name, (scale, finite, rate) = RULES[rule], factors
    edges = np.searchsorted(owners, np.arange(len(stamps) + 1)) * (len(weights) // len(owners))
    for owner in np.flatnonzero(stamps == counters[STAMP]) if finite else ():
        span = slice(edges[owner], edges[owner + 1])
        w, g = weights[span], grads[span]
        h, s = (np.zeros((), w.dtype) if slot is None else slot[span] for slot in (first, second))
        a, decay = rate * multipliers[owner, 0], weight_decay * multipliers[owner, 1]
        pull = decay * (np.sign(w) if l1 else w) if decay else 0
        g *= scale
        if decay and name != "AdamW":
            g += pull
        if name in ("SGD", "Nesterov"):
            g *= a
            h *= keep1
            h = g if first is None else np.add(h, g, out=h)
            w -= h if name == "SGD" else keep1 * h + g
        elif name in ("AdaGrad", "RMSProp"):
            h[...] = keep1 * h + (1 if name == "AdaGrad" else take1) * g * g
            w -= a * g / (np.sqrt(h) + eps)
        elif name == "AdaDelta":
            h[...] = keep1 * h + take1 * g * g
            d = g * np.sqrt((s + eps) / (h + eps))
            s[...] = keep2 * s + take2 * d * d
            w -= a * d
        else:
            h[...] = keep1 * h + take1 * g
            s[...] = keep2 * s + take2 * g * g
            c1, c2 = corrections[owner]
            floor, pull = (c2 * eps, pull) if name == "AdamW" else (eps, 0)
            w -= a * (c1 * c2 * h / (np.sqrt(s) + floor) + pull)
    grads[...] = UNTOUCHED


APPLY_RULE = for_each_real(f"enum {{ {', '.join(RULES)} }};{PRELUDE}{_APPLY_RULE}", _apply_rule)
