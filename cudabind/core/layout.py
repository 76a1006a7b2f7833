"""Checks the shapes, dtypes and values that users pass."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from cudabind.errors import Unavailable

ShapeLike = SupportsIndex | Iterable[SupportsIndex]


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
    if isinstance(dtype, str) and dtype == "bfloat16":
        try:
            import ml_dtypes
        except ImportError as error:
            raise Unavailable("bfloat16 needs ml_dtypes: install cudabind's bfloat16 extra") from error
        dtype = ml_dtypes.bfloat16
    result = np.dtype(dtype)
    if result.hasobject or not result.itemsize or result.shape:
        raise TypeError(f"dtype {result} cannot go in a buffer: elements must be plain bytes of a fixed size")
    if not result.isnative:
        raise TypeError(f"dtype {result} cannot go in a buffer: use this machine's byte order")
    return result


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def fill_pattern(value: object, dtype: np.dtype[Any]) -> bytes:
    """The shortest pattern whose repetition gives `value`."""
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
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
