"""Means over batches, weighted by what each counts and kept on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream

_THREADS = 128
_SCALAR_TYPES = ("float32", "float64", "int32", "int64")
_CODES = {np.dtype(name): code for code, name in enumerate(_SCALAR_TYPES)}  # a dtype's name is slow to get

READ_SCALAR = """
__device__ double scalar(const void* at, int type, size_t i = 0) {
    if (type < 2) return type ? ((const double*)at)[i] : ((const float*)at)[i];
    return type == 2 ? ((const int*)at)[i] : ((const long long*)at)[i];
}
"""


def typed(scalar: Buffer | None) -> tuple[Buffer | None, int]:
    """The arguments of a kernel's `scalar`."""
    return scalar, 0 if scalar is None else _CODES[scalar.dtype]


def require_numbers(value: object, what: str) -> Buffer:
    if not isinstance(value, Buffer) or value.dtype not in _CODES:
        raise TypeError(f"{what} must be a Buffer of {' or '.join(_SCALAR_TYPES)}, not {value!r}")
    return value


def require_scalar(value: object, what: str, *, whole: bool = False) -> Buffer:
    """With `whole`, integers will do."""
    types = _SCALAR_TYPES if whole else _SCALAR_TYPES[:2]
    if not isinstance(value, Buffer) or value.size != 1 or _CODES.get(value.dtype, 4) >= len(types):
        raise TypeError(f"{what} must be a one-element Buffer of {' or '.join(types)}, not {value!r}")
    return value


@np.errstate(all="ignore")
def _add_mean(
    tally: NDArray[Any],
    mean: NDArray[Any],
    mean_type: int,
    size: int,
    count: Any,
    count_type: int,
    weight: float,
) -> None:
    if weight := weight if count is None else count.item():
        tally[:size] += mean.ravel().astype(np.float64) * weight
        tally[size] += weight


ADD_MEAN = Kernel(
    READ_SCALAR
    + """
    __global__ void add_mean(double* tally, const void* mean, int mean_type, size_t size, const void* count,
                             int count_type, double weight) {
        if (count) weight = scalar(count, count_type);
        if (!weight) return;  // the mean of nothing may be NaN
        size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
        if (i <= size) tally[i] += i < size ? weight * scalar(mean, mean_type, i) : weight;
    }
    """,
    twin=_add_mean,
)


def add_mean(stream: Stream, tally: Buffer, mean: Buffer, count: Buffer | float) -> None:
    """A tally is of float64s: the weighted sum of each element, and then the sum of the counts."""
    weight = (*typed(count), 0) if isinstance(count, Buffer) else (*typed(None), count)
    stream.launch(ADD_MEAN, mean.size // _THREADS + 1, _THREADS, tally, *typed(mean), mean.size, *weight)
