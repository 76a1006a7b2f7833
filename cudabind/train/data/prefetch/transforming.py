"""Fits a `Transform` to a field, and launches it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Stream
from cudabind.train.data.prefetch.transform_kernel import INPUTS, KERNELS, PIXELS_A_THREAD, THREADS
from cudabind.train.data.sources import Field, Source
from cudabind.train.data.sources.filling import fields_of
from cudabind.train.data.sources.protocol import internals_of
from cudabind.train.data.sources.shuffling import Purpose, random_bits
from cudabind.train.data.transform import Transform, crop_of, output_of

_MOST_GRID_ROWS = 65535
_MOST_USUAL_CHANNELS = 4

Transforms = Transform | Sequence[Transform | None] | Mapping[Any, Transform | None] | None


class FittedTransform:
    def __init__(self, transform: Transform, field: Field, source: Source | None) -> None:
        """Checks everything, and allocates nothing."""
        self._transform, self._field = transform, field
        if not field.shape:
            raise ValueError("a transform takes a batch of images or flat rows, not a 0-d array")
        self._batch_size, shape = field.shape[0], field.shape[1:]
        height, width, channels = _sides(transform, shape)
        out_height, out_width = crop_of(transform) or (height, width)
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
        self.dtype = output_of(transform)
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
