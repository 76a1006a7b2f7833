"""Checks the shapes, dtypes and values that users pass."""

import math
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cudabind.errors import Unavailable

ShapeLike = SupportsIndex | Iterable[SupportsIndex]

_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def as_extents(shape: ShapeLike) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"expected an integer or a sequence of integers, not {shape!r}") from None


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    extents = as_extents(shape)
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {extents} has a negative extent")
    return extents


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype in _ML_DTYPES:
        try:
            import ml_dtypes
        except ImportError as error:
            raise Unavailable(f"{dtype} needs ml_dtypes: install cudabind's bfloat16 extra") from error
        dtype = getattr(ml_dtypes, dtype)
    result = np.dtype(dtype)
    if result.hasobject or not result.itemsize or result.shape:
        raise TypeError(f"dtype {result} cannot go in a buffer: elements must be plain bytes of a fixed size")
    if not result.isnative:
        raise TypeError(f"dtype {result} cannot go in a buffer: use this machine's byte order")
    return result


Layout = tuple[tuple[int, ...], np.dtype[Any], int, int]  # shape, dtype, size and bytes


class Layouts:
    """Remembers the layouts that were asked for, where the shortcut to `of` finds them."""

    __slots__ = ("_known",)
    _MOST = 4096

    def __init__(self) -> None:
        self._known: dict[object, Layout] = {}

    def of(self, shape: ShapeLike, dtype: DTypeLike) -> Layout:
        extents, element = as_shape(shape), as_dtype(dtype)
        layout = extents, element, (size := math.prod(extents)), size * element.itemsize
        if len(self._known) >= self._MOST:
            self._known.clear()
        if type(shape) in (int, tuple):
            with suppress(TypeError):  # a dtype may be given as a list
                self._known[shape, dtype] = layout
        return layout


layouts = Layouts()


@dataclass(frozen=True, slots=True)
class Described:
    """Another library's array, which lives as long as `owner`."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for C order
    dtype: np.dtype[Any]
    readonly: bool
    owner: object

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        step = self.dtype.itemsize
        if self.strides is not None and self.nbytes:
            for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
                if extent != 1 and stride != step:
                    return False
                step *= extent
        return True

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # As raw elements, since not every dtype has a typestr.
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.dtype.itemsize}"}
        return {"version": 3, "data": (self.address, self.readonly), **layout}

    def numpy(self) -> NDArray[Any]:
        """For host memory. The array keeps the owner alive."""
        return np.asarray(self).view(self.dtype) if self.nbytes else np.empty(self.shape, self.dtype)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def fill_pattern(value: object, dtype: np.dtype[Any]) -> bytes:
    """The shortest pattern whose repetition gives `value`."""
    if dtype.kind not in "biufc" and dtype.name not in _ML_DTYPES:
        if value != 0:
            raise TypeError(f"a buffer of dtype {dtype} can be filled with 0 only")
        return b"\0"
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"a fill value must be a number, not {type(value).__name__}")
    try:
        element = np.array(value, dtype)
        if dtype.kind in "biu" and element.item() != value:
            raise ValueError
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"{value!r} does not fit dtype {dtype}") from None
    pattern = element.tobytes()
    while len(pattern) > 1 and pattern[: len(pattern) // 2] * 2 == pattern:
        pattern = pattern[: len(pattern) // 2]
    return pattern
