"""The kernel behind `Transform`, and its NumPy twin."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Kernel

THREADS, PIXELS_A_THREAD = 256, 4

_SOURCE = """
struct uint8 { unsigned char bits; __device__ float get() const { return bits; } };
struct uint16 { unsigned short bits; __device__ float get() const { return bits; } };
struct int16 { short bits; __device__ float get() const { return bits; } };
struct float32 {
    float bits;
    __device__ float get() const { return bits; }
    __device__ void set(float x) { bits = x; }
};
struct float16 {
    unsigned short bits;
    __device__ float get() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
    __device__ void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};
struct bfloat16 {
    unsigned short bits;
    __device__ void set(float x) {
        const unsigned wide = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

// SplitMix64, which gives any draw of its stream without the earlier ones.
__device__ unsigned long long draw(unsigned long long key, unsigned long long sample) {
    unsigned long long z = key + (sample + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

__global__ void transform(void* __restrict__ outs, const void* __restrict__ images, unsigned count,
                          size_t first_sample, size_t sample_step, size_t key,
                          const float* __restrict__ mean, const float* __restrict__ factors,
                          unsigned height, unsigned width, unsigned channels, unsigned out_height,
                          unsigned out_width, bool planar, bool out_planar, bool mean_is_image,
                          bool std_is_image, bool training, bool mirror) {
    const unsigned area = height * width, out_area = out_height * out_width;
    const unsigned first = blockIdx.x * blockDim.x * PIXELS + threadIdx.x;
    for (unsigned n = blockIdx.y; n < count; n += gridDim.y) {
        unsigned top = (height - out_height) / 2, left = (width - out_width) / 2;
        bool flip = false;
        if (training) {
            const unsigned long long z = draw(key, first_sample + n * sample_step);
            top = (z >> 33) * (height - out_height + 1) >> 31;
            left = (z >> 2 & 0x7fffffff) * (width - out_width + 1) >> 31;
            flip = mirror && z & 1;
        }
        const IN* image = (const IN*)images + (size_t)n * area * channels;
        OUT* out = (OUT*)outs + (size_t)n * out_area * channels;
        unsigned from[PIXELS];
#pragma unroll
        for (int k = 0; k < PIXELS; k++) {
            const unsigned pixel = min(first + k * blockDim.x, out_area - 1);
            const unsigned y = pixel / out_width, x = pixel - y * out_width;
            from[k] = (top + y) * width + left + (flip ? out_width - 1 - x : x);
        }
        for (unsigned c = 0; c < channels; c++) {
            float values[PIXELS];
#pragma unroll
            for (int k = 0; k < PIXELS; k++) {
                const unsigned at = planar ? c * area + from[k] : from[k] * channels + c;
                const float centred = image[at].get() - mean[mean_is_image ? at : c];
                values[k] = centred * factors[std_is_image ? at : c];
            }
#pragma unroll
            for (int k = 0; k < PIXELS; k++) {
                const unsigned pixel = first + k * blockDim.x;
                const unsigned at = out_planar ? c * out_area + pixel : pixel * channels + c;
                if (pixel < out_area) out[at].set(values[k]);
            }
        }
    }
}
"""


def _draw(key: int, sample: int) -> int:
    z = (key + (sample + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _as_hwc(array: NDArray[Any], height: int, width: int, channels: int, planar: bool) -> NDArray[Any]:
    if planar:
        return array.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
    return array.reshape(-1, height, width, channels)


def _twin(
    outs: NDArray[Any],
    images: NDArray[Any],
    count: int,
    first_sample: int,
    sample_step: int,
    key: int,
    mean: NDArray[np.float32],
    factors: NDArray[np.float32],
    height: int,
    width: int,
    channels: int,
    out_height: int,
    out_width: int,
    planar: bool,
    out_planar: bool,
    mean_is_image: bool,
    std_is_image: bool,
    training: bool,
    mirror: bool,
) -> None:
    images = _as_hwc(images, height, width, channels, planar)
    outs = _as_hwc(outs, out_height, out_width, channels, out_planar)
    if mean_is_image:
        mean = _as_hwc(mean, height, width, channels, planar)[0]
    if std_is_image:
        factors = _as_hwc(factors, height, width, channels, planar)[0]
    top, left, flip = (height - out_height) // 2, (width - out_width) // 2, False
    for n in range(count):
        if training:
            z = _draw(key, first_sample + n * sample_step)
            top = (z >> 33) * (height - out_height + 1) >> 31
            left = (z >> 2 & 0x7FFFFFFF) * (width - out_width + 1) >> 31
            flip = mirror and bool(z & 1)
        window = np.s_[top : top + out_height, left : left + out_width]
        with np.errstate(all="ignore"):  # a GPU overflows to infinity in silence
            result = images[n][window].astype(np.float32) - (mean[window] if mean_is_image else mean)
            result *= factors[window] if std_is_image else factors
            outs[n] = result[:, ::-1] if flip else result


INPUTS = ("uint8", "uint16", "int16", "float16", "float32")
KERNELS = {
    (source, result): Kernel(
        _SOURCE, twin=_twin, options=[f"-DIN={source}", f"-DOUT={result}", f"-DPIXELS={PIXELS_A_THREAD}"]
    )
    for source in INPUTS
    for result in ("float32", "float16", "bfloat16")
}
