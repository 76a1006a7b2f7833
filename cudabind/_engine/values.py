"""Checks the shapes, dtypes and values that users pass."""

import operator
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from cudabind.errors import Unavailable

DTypeLike: TypeAlias = "npt.DTypeLike | TorchDType"
ShapeLike = SupportsIndex | Iterable[SupportsIndex]


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


_ML_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
)
# Each dtype's code and bits.
DLPACK_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
DLPACK_NAMES = {coded: name for name, coded in DLPACK_TYPES.items()}
# What collectives reduce, in the order of NCCL's enums.
REDUCE_OPS = ("sum", "prod", "max", "min", "avg")
REDUCE_DTYPES = (
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", *_ML_DTYPES[:3],
)  # fmt: skip
FIRST_FLOAT8 = REDUCE_DTYPES.index("float8_e4m3fn")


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


def as_dtype(dtype: Any) -> np.dtype[Any]:
    if type(dtype).__module__ == "torch":
        if (name := str(dtype).removeprefix("torch.")) not in DLPACK_TYPES:
            raise TypeError(f"{dtype} cannot go in a buffer, since NumPy has no such dtype")
        dtype = name
    if isinstance(dtype, str) and dtype in _ML_DTYPES:
        try:
            import ml_dtypes
        except ImportError as error:
            raise Unavailable(f"{dtype} needs ml_dtypes: install cudabind's bfloat16 extra") from error
        dtype = getattr(ml_dtypes, dtype)
    result: np.dtype[Any] = np.dtype(dtype)
    if result.hasobject or not result.itemsize or result.shape:
        raise TypeError(f"dtype {result} cannot go in a buffer: elements must be plain bytes of a fixed size")
    if not result.isnative:
        raise TypeError(f"dtype {result} cannot go in a buffer: use this machine's byte order")
    return result


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_element(value: object, dtype: np.dtype[Any]) -> bytes:
    """For a fill: bytes whose repetition gives `value`."""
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
    return element.tobytes()
