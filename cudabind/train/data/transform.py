"""Caffe's image transform: its settings, its kernel with a NumPy twin, and how it is fitted to a field."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.data.sources.protocol import Field, Source, fields_of, internals_of
from cudabind.train.data.sources.shuffling import Purpose, random_bits

_OUTPUTS = ("float32", "float16", "bfloat16")
THREADS, PIXELS_A_THREAD = 256, 4
_MOST_GRID_ROWS = 65535
_MOST_USUAL_CHANNELS = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Transform:
    """Settings of the kernel with which a `Prefetcher` crops, mirrors, normalises and transposes images.

    Pixels may be uint8, uint16, int16, float16 or float32, and the arithmetic is in float32. The images' size
    may change from batch to batch, unless `mean` or `std` is a whole image. Flat rows stay flat, and cannot
    be cropped or mirrored. A list with an array for each row cannot be transformed.

    Args:
        crop: A side, or a height and a width. The place is uniformly random.
        mirror: Whether to flip half of the images left to right.
        mean: Is subtracted, in the pixels' own units. One value, one a channel, or an image like the
            source's, which is cropped and flipped with them.
        scale: Gives `(pixel - mean) * scale`.
        std: Gives `(pixel - mean) / std`, and may have any of the mean's forms.
        dtype: Of the result. It is float32, float16, or `"bfloat16"` with that extra.
        training: If False, the crop is centred and nothing is flipped.
        layout: Of the source's images. None means HWC, but refuses images that look like CHW. Images without
            a channel axis get one.
        out_layout: Of the result.

    Raises:
        ValueError: Both `scale` and `std` are given, or a setting is out of range.
        TypeError: `dtype` is none of the three.

    Examples:
        >>> stream, images = cb.Device("host").stream(), np.full((2, 8, 8, 3), 30, "uint8")
        >>> transform = train.Transform(crop=4, mean=10, std=5)
        >>> with train.Prefetcher(train.ArraySource(images, 2), stream, transform=transform) as batches:
        ...     x = stream.download(next(batches)[0])
        >>> x.shape, x.max().item()
        ((2, 3, 4, 4), 4.0)
    """

    crop: int | tuple[int, int] | None = None
    mirror: bool = False
    mean: ArrayLike = 0
    scale: float | None = None
    std: ArrayLike | None = None
    dtype: DTypeLike = "float32"
    training: bool = True
    layout: Literal["HWC", "CHW"] | None = None
    out_layout: Literal["HWC", "CHW"] = "CHW"

    def __post_init__(self) -> None:
        _crop_of(self)
        _output_of(self)
        for name in ("layout", "out_layout"):
            if getattr(self, name) not in ("HWC", "CHW") and (name, self.layout) != ("layout", None):
                raise ValueError(f'{name} must be "HWC" or "CHW", not {getattr(self, name)!r}')
        if self.scale is not None and self.std is not None:
            raise ValueError(
                "give scale or std, not both. For uint8, mean and std are on the scale of 0 to 255."
            )
        if not np.isfinite(np.asarray(self.mean, float)).all():
            raise ValueError("mean must be finite")
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"scale must be finite, not {self.scale}")
        if self.std is not None and not (((std := np.asarray(self.std, float)) > 0) & np.isfinite(std)).all():
            raise ValueError(f"std must be positive and finite, not {self.std}")


def _crop_of(transform: Transform) -> tuple[int, int] | None:
    if (crop := transform.crop) is None:
        return None
    sides = tuple(map(operator.index, crop if isinstance(crop, tuple | list) else (crop, crop)))
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(f"crop must be a positive side, or a height and a width, not {crop}")
    return sides[0], sides[1]


def _output_of(transform: Transform) -> str:
    dtype = transform.dtype
    name = dtype if isinstance(dtype, str) and dtype in _OUTPUTS else np.dtype(dtype).name
    if name not in _OUTPUTS:
        raise TypeError(f"a transform gives one of {', '.join(_OUTPUTS)}, not {name}")
    return name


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

Transforms = Transform | Sequence[Transform | None] | Mapping[Any, Transform | None] | None


class FittedTransform:
    def __init__(self, transform: Transform, field: Field, source: Source | None) -> None:
        """Checks everything, and allocates nothing."""
        self._transform, self._field = transform, field
        if not field.shape:
            raise ValueError("a transform takes a batch of images or flat rows, not a 0-d array")
        self._batch_size, shape = field.shape[0], field.shape[1:]
        height, width, channels = _sides(transform, shape)
        out_height, out_width = _crop_of(transform) or (height, width)
        planar, layout = transform.layout == "CHW", transform.layout or "HWC"
        described = f"images of {height} x {width} with {channels} channel(s), read as {layout}"
        described = f"flat rows of {width}" if len(shape) == 1 else described
        if out_height > height or out_width > width:
            raise ValueError(f"the crop of {out_height} x {out_width} is larger than the {described}")
        if field.dtype.name not in INPUTS:
            raise TypeError(f"a transform takes one of {', '.join(INPUTS)}, not {field.dtype}")

        mean = np.asarray(transform.mean, np.float32)
        mean_is_image = mean.shape == shape
        self._mean = mean if mean_is_image else _per_channel(mean, channels, "mean", described)
        scale = 1 if transform.scale is None else transform.scale
        factors = scale / np.asarray(1 if transform.std is None else transform.std, float)
        std_is_image = factors.shape == shape
        self._factors = (
            factors.astype(np.float32) if std_is_image else _per_channel(factors, channels, "std", described)
        )

        out_planar = transform.out_layout == "CHW"
        out_shape = (channels, out_height, out_width) if out_planar else (out_height, out_width, channels)
        self.shape = (self._batch_size, *(shape if len(shape) == 1 else out_shape))
        self.dtype = _output_of(transform)
        self.nbytes = math.prod(self.shape) * (4 if self.dtype == "float32" else 2)
        self._kernel = KERNELS[field.dtype.name, self.dtype]
        self._blocks = -(-out_height * out_width // (THREADS * PIXELS_A_THREAD))
        self._rank: int = getattr(source, "rank", 0)
        self._size: int = getattr(source, "size", 1)
        # 63 bits, since a larger scalar takes a launch's slow way.
        self._key = int(random_bits(getattr(source, "seed", 0), Purpose.TRANSFORM).random_raw()) >> 1
        switches = planar, out_planar, mean_is_image, std_is_image, transform.training, transform.mirror
        self._settings = (height, width, channels, out_height, out_width, *map(bool, switches))

    def load(self, stream: Stream) -> None:
        """The transform can be launched in `stream`'s order afterwards."""
        self._kernel.load(stream.device)
        self._tables = [_uploaded(stream, values) for values in (self._mean, self._factors)]

    def for_field(self, field: Field) -> "FittedTransform":
        """For a batch of another shape. It has this one's draws and tables, so it allocates nothing."""
        if field == self._field:
            return self
        other = FittedTransform(self._transform, field, None)
        if (other._mean.shape, other._factors.shape) != (self._mean.shape, self._factors.shape):
            raise ValueError(
                f"a transform needs the same channels in every batch, but {field.shape} follows "
                f"{self._field.shape}"
            )
        other._kernel.load(self._tables[0].device)
        other._rank, other._size, other._key = self._rank, self._size, self._key
        other._batch_size, other._tables = self._batch_size, self._tables
        return other

    def launch(self, stream: Stream, out: Buffer, images: Buffer, index: int, rows: int) -> None:
        # Numbered as in the ranks' combined batch, so that a row's draw is the same for any number of ranks.
        first = index * self._batch_size * self._size + self._rank
        grid = self._blocks, min(rows, _MOST_GRID_ROWS)
        constants = self._size, self._key, *self._tables, *self._settings
        stream.launch(self._kernel, grid, THREADS, out, images, rows, first, *constants)


def fitted(given: Transforms, source: Source) -> dict[int, FittedTransform]:
    """By the number of the field."""
    fields = fields_of(source)
    known = internals_of(source)
    paths = [""] * len(fields) if known._paths is None else known._paths
    each = given.values() if isinstance(given, Mapping) else given if isinstance(given, Sequence) else [given]
    if not all(transform is None or isinstance(transform, Transform) for transform in each):
        raise TypeError(
            f"transform must be a train.Transform, or a sequence or mapping of them and None, not {given!r}"
        )
    if not fields and not known._batch_size:
        return {}
    if isinstance(given, Sequence) and len(each) != len(fields):
        raise ValueError(f"there are {len(each)} transforms for {len(fields)} fields: give None to skip one")
    numbers = [_number_of(key, paths) for key in given] if isinstance(given, Mapping) else range(len(each))
    chosen = {number: it for number, it in zip(numbers, each, strict=True) if it is not None}
    if chosen and max(chosen) >= len(paths):
        raise ValueError("a transform takes one array for the whole batch, ahead of any list of rows in it")
    return {number: FittedTransform(it, fields[number], source) for number, it in chosen.items()}


def _number_of(key: object, paths: Sequence[str]) -> int:
    if (path := f"[{key!r}]") not in paths:
        raise ValueError(f"there is a transform for {key!r}, but the batch's arrays are {paths}")
    return paths.index(path)


def _uploaded(stream: Stream, values: NDArray[np.float32]) -> Buffer:
    """Not from pageable memory, for which the stream would keep a ring."""
    pinned = stream.device.pinned(values.shape, values.dtype)
    pinned.numpy()[...] = values
    return stream.upload(pinned)


def _sides(transform: Transform, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Height, width and channels."""
    if not 1 <= len(shape) <= 3 or not 0 < math.prod(shape) < 2**31:
        raise ValueError(
            f"a transform takes images or flat rows of 1 to 2**31 - 1 values, not rows of {shape}"
        )
    if len(shape) == 1:
        if transform.crop is not None or transform.mirror:
            raise ValueError(f"flat rows of {shape} cannot be cropped or mirrored: reshape them into images")
        return 1, shape[0], 1
    if len(shape) == 2:
        return shape[0], shape[1], 1
    if transform.layout is None and shape[0] <= _MOST_USUAL_CHANNELS < shape[2]:
        raise ValueError(f'images of {shape} look as if channels come first: give layout="CHW", or "HWC"')
    return (shape[1], shape[2], shape[0]) if transform.layout == "CHW" else (shape[0], shape[1], shape[2])


def _per_channel(values: NDArray[Any], channels: int, name: str, described: str) -> NDArray[np.float32]:
    if values.squeeze().shape not in ((), (channels,)):
        raise ValueError(f"a {name} of shape {values.shape} does not fit {described}")
    return np.full(channels, values.squeeze(), np.float32)
