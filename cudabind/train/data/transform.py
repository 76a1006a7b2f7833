"""Caffe's image transform, as settings."""

import math
import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_OUTPUTS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, kw_only=True, eq=False)
class Transform:
    """`(pixel - mean) * scale`, or `(pixel - mean) / std`, after a crop and a mirror, in one kernel.

    `crop` is a side, or a height and a width. In training its place is random, and `mirror` flips half of
    the images left to right. Otherwise the crop is centred, and nothing is flipped.

    `mean` and `std` are in the pixels' own units, as one value or one a channel. Either may also be an
    image like the source's, which is cropped and flipped with them.

    Images come as `layout`, or without a channel axis, and leave as `out_layout` in `dtype`. No layout
    means HWC, but refuses images that look like CHW. Flat rows stay flat, and cannot be cropped or mirrored.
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
        crop_of(self)
        output_of(self)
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


def crop_of(transform: Transform) -> tuple[int, int] | None:
    if (crop := transform.crop) is None:
        return None
    sides = tuple(map(operator.index, crop if isinstance(crop, tuple | list) else (crop, crop)))
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(f"crop must be a positive side, or a height and a width, not {crop}")
    return sides[0], sides[1]


def output_of(transform: Transform) -> str:
    dtype = transform.dtype
    name = dtype if isinstance(dtype, str) and dtype in _OUTPUTS else np.dtype(dtype).name
    if name not in _OUTPUTS:
        raise TypeError(f"a transform gives one of {', '.join(_OUTPUTS)}, not {name}")
    return name
