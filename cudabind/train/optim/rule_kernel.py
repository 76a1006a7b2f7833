"""The second of an update's two passes: scaling, clipping, decay, the rule and clearing, all at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Kernel
from cudabind.train.optim.norm_kernel import PRELUDE, STAMP
from cudabind.train.optim.parameters import REALS, UNTOUCHED

RULES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW")

# A slot keeps `keep` of itself and takes `take` of the news. 1 - keep would lose digits in float32.
_SOURCE = """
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


APPLY_RULE = {
    dtype: Kernel(f"enum {{ {', '.join(RULES)} }};{PRELUDE}{_SOURCE}".replace("REAL", real), twin=_apply_rule)
    for dtype, real in REALS.items()
}
