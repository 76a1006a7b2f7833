"""bfloat16 and float16 weights, as roundings of the float32 masters that the solver updates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train import Parameters

HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_THREADS, _LANES = 256, 4

# Spelled out, since CUDA's headers may not be installed.
CONVERSIONS = """
__device__ float widened(unsigned short bits, bool ieee) {
    float value = __uint_as_float((unsigned)bits << 16);
    if (ieee) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ unsigned short narrowed(float value, bool ieee) {
    unsigned word = __float_as_uint(value);
    unsigned short bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    if (ieee) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

struct alignas(8) Halves { unsigned short lane[4]; };
"""

# A weight that differs from what was last rounded into it has been set by the user, and replaces its master.
_SOURCE = """
struct alignas(16) Floats { float lane[4]; };

__global__ void reconcile(float* masters, void* weights, void* rounded, size_t quads, bool ieee,
                          bool may_be_set) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= quads) return;
    Floats master = ((Floats*)masters)[i];
    Halves weight = {}, last = {};
    if (may_be_set) weight = ((Halves*)weights)[i], last = ((Halves*)rounded)[i];
    bool set = false, moved = !may_be_set;
    for (int k = 0; k < 4; k++) {
        if (weight.lane[k] != last.lane[k]) master.lane[k] = widened(weight.lane[k], ieee), set = true;
        weight.lane[k] = narrowed(master.lane[k], ieee);
        moved |= weight.lane[k] != last.lane[k];
    }
    if (set) ((Floats*)masters)[i] = master;
    if (set || moved) ((Halves*)weights)[i] = ((Halves*)rounded)[i] = weight;
}
"""


@np.errstate(all="ignore")
def _reconcile(
    masters: NDArray[Any],
    weights: NDArray[Any],
    rounded: NDArray[Any],
    quads: int,
    ieee: bool,
    may_be_set: bool,
) -> None:
    if may_be_set:
        np.copyto(masters, weights, "unsafe", where=weights.view(np.uint16) != rounded.view(np.uint16))
    weights[...] = rounded[...] = masters.astype(weights.dtype)


RECONCILE = Kernel(CONVERSIONS + _SOURCE, twin=_reconcile)


class Masters:
    """The parameters of each of `dtypes` must be neighbours in the flat buffers."""

    def __init__(self, parameters: Parameters, dtypes: Mapping[str, torch.dtype]) -> None:
        self._parameters, self._dtypes, device = parameters, dtypes, parameters.device
        self._parts: dict[torch.dtype, tuple[int, Buffer, Buffer, Buffer]] = {}
        for dtype in HALVES.keys() & dtypes.values():
            spans = [parameters.span(name) for name, each in dtypes.items() if each == dtype]
            start, end = spans[0].start, -(-spans[-1].stop // _LANES) * _LANES
            halves = (device.zeros(end - start, HALVES[dtype]) for _ in range(2))
            self._parts[dtype] = start, parameters.weights[start:end], next(halves), next(halves)
            RECONCILE.load(device)

    def __bool__(self) -> bool:
        return bool(self._parts)

    def weight(self, name: str) -> Buffer:
        """What the module computes with."""
        if (part := self._parts.get(self._dtypes[name])) is None:
            return self._parameters.weight(name)
        start, span = part[0], self._parameters.span(name)
        return part[2][span.start - start : span.stop - start].view(self._parameters.shapes[name])

    def reconcile(self, stream: Stream, may_be_set: bool) -> None:
        """Enqueue what takes a change on either side to the other. Only `may_be_set` reads the weights."""
        for dtype, (_, masters, weights, rounded) in self._parts.items():
            quads, ieee = masters.size // _LANES, dtype == torch.float16
            arguments = masters, weights, rounded, quads, ieee, may_be_set
            stream.launch(RECONCILE, -(-quads // _THREADS), _THREADS, *arguments)

    def close(self) -> None:
        self._parts.clear()
