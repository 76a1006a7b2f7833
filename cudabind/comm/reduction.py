"""The kernel with which the in-process transport folds one rank's buffer into another's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind._engine import Buffer, Stream
from cudabind._engine.values import FIRST_FLOAT8, REDUCE_DTYPES, REDUCE_OPS
from cudabind.core.kernel import Kernel
from cudabind.libs.handle import dtype_name

# One kernel for every dtype and op, so that it can be loaded before the first collective. It spells
# out the narrow floats, since cuda_fp16.h may not be installed.
_SOURCE = r"""
enum { SUM, PROD, MAX, MIN, AVG };
struct Half { unsigned short bits; };
struct Bfloat { unsigned short bits; };
template <int MANTISSA, int BIAS, int LARGEST> struct Float8 { unsigned char bits; };

template <class T> __device__ T widen(T value) { return value; }
__device__ float widen(Bfloat value) { return __uint_as_float((unsigned)value.bits << 16); }
__device__ float widen(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

template <int M, int BIAS, int LARGEST> __device__ float widen(Float8<M, BIAS, LARGEST> value) {
    int bits = value.bits & 127, exponent = bits >> M, fraction = bits & (1 << M) - 1;
    float wide = ldexpf(exponent ? fraction + (1 << M) : fraction, max(exponent, 1) - BIAS - M);
    if (bits > LARGEST) wide = __uint_as_float(fraction ? 0x7fc00000 : 0x7f800000);
    return value.bits & 128 ? -wide : wide;
}

template <class T> __device__ void store(T& item, T value) { item = value; }
__device__ void store(Half& item, float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(item.bits) : "f"(value));
}
__device__ void store(Bfloat& item, float value) {
    unsigned bits = __float_as_uint(value);
    item.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// As in NCCL, 8-bit floats saturate.
template <int M, int BIAS, int LARGEST> __device__ void store(Float8<M, BIAS, LARGEST>& item, float value) {
    float magnitude = fminf(fabsf(value), 65536);
    int exponent = max((int)(__float_as_uint(magnitude) >> 23) - 127, 1 - BIAS);
    int bits = (exponent + BIAS - 1 << M) + (int)rintf(ldexpf(magnitude, M - exponent));
    item.bits = value != value ? 127 : min(bits, LARGEST) | __float_as_uint(value) >> 31 << 7;
}

template <class T>
__device__ void fold_as(void* total, const void* part, size_t i, size_t j, int op, int rank, int size) {
    auto a = widen(((T*)total)[i]), b = widen(((const T*)part)[j]);
    using Wide = decltype(a);
    constexpr bool integer = Wide(0.5) == 0;
    Wide result = a + b;
    if (op == PROD) result = a * b;
    if (op == MAX) result = a > b || b != b ? a : b;
    if (op == MIN) result = a < b || b != b ? a : b;
    // As in NCCL, floats are divided before they can overflow, and integers after they are summed.
    if (op == AVG && !integer) result = (rank == 1 ? a / size : a) + b / size;
    if (op == AVG && integer && rank == size - 1) result /= size;
    store(((T*)total)[i], result);
}

__global__ void fold(void* total, const void* part, size_t count, int step, int dtype, int op, int rank,
                     int size) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x, j = i * step;
    if (i >= count) return;
    switch (dtype) {
        case 0: return fold_as<signed char>(total, part, i, j, op, rank, size);
        case 1: return fold_as<unsigned char>(total, part, i, j, op, rank, size);
        case 2: return fold_as<int>(total, part, i, j, op, rank, size);
        case 3: return fold_as<unsigned>(total, part, i, j, op, rank, size);
        case 4: return fold_as<long long>(total, part, i, j, op, rank, size);
        case 5: return fold_as<unsigned long long>(total, part, i, j, op, rank, size);
        case 6: return fold_as<Half>(total, part, i, j, op, rank, size);
        case 7: return fold_as<float>(total, part, i, j, op, rank, size);
        case 8: return fold_as<double>(total, part, i, j, op, rank, size);
        case 9: return fold_as<Bfloat>(total, part, i, j, op, rank, size);
        case 10: return fold_as<Float8<3, 7, 0x7e>>(total, part, i, j, op, rank, size);
        case 11: return fold_as<Float8<2, 15, 0x7b>>(total, part, i, j, op, rank, size);
    }
}
"""

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin}
_LARGEST_FLOAT8 = (448, 57344)


@np.errstate(all="ignore")
def _fold(
    total: NDArray[Any], part: NDArray[Any], count: int, step: int, dtype: int, op: int, rank: int, size: int
) -> None:
    narrow = total.dtype.kind not in "iu" and total.itemsize <= 2
    a, b = (each.astype(np.float32) if narrow else each for each in (total, part))
    if REDUCE_OPS[op] != "avg":
        result = _UFUNCS[REDUCE_OPS[op]](a, b)
    elif a.dtype.kind == "f":
        result = (a / size if rank == 1 else a) + b / size
    else:
        result = a + b
        if rank == size - 1:
            wide = result.astype(f"{total.dtype.kind}8")
            result = (wide - np.fmod(wide, size)) // size  # C rounds towards zero
    if dtype >= FIRST_FLOAT8:
        largest = _LARGEST_FLOAT8[dtype - FIRST_FLOAT8]
        result = np.clip(result, -largest, largest)
    total[...] = result


FOLD = Kernel(_SOURCE, twin=_fold)


def _launch(stream: Stream, total: Buffer, part: Buffer, step: int, op: str, rank: int, size: int) -> None:
    scalars = total.size, step, REDUCE_DTYPES.index(dtype_name(total.dtype)), REDUCE_OPS.index(op), rank, size
    stream.launch(FOLD, -(-total.size // 256), 256, total.view(-1), part.view(-1), *scalars)


def fold(stream: Stream, total: Buffer, part: Buffer, op: str, rank: int, size: int) -> None:
    """Fold in the part of `rank`. `total` starts as rank 0's part, and the others follow in order."""
    _launch(stream, total, part, 1, op, rank, size)


def multiply(stream: Stream, buffer: Buffer, scalar: Buffer) -> None:
    _launch(stream, buffer, scalar, 0, "prod", 0, 1)
