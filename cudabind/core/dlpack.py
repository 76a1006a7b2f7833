"""Writes and reads DLPack capsules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cudabind._native import ffi, lib
from cudabind.core import frameworks
from cudabind.core.layout import Described, as_dtype

if TYPE_CHECKING:
    from cudabind.core.buffer import Buffer

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13

_READ_ONLY = 1
# Each dtype's code and bits.
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
_NAMES = {coded: name for name, coded in _TYPES.items()}


def coded(dtype: np.dtype[Any]) -> tuple[int, int]:
    if (result := _TYPES.get(dtype.name)) is None:
        raise BufferError(f"dtype {dtype} cannot be exported through DLPack")
    return result


def write(buffer: Buffer, owner: object, place: tuple[int, int], versioned: bool) -> object:
    capsules: list[object] = []
    head = id(capsules), id(owner), versioned, _READ_ONLY * buffer.readonly, buffer._ptr
    if lib.cb_export(*head, *place, *coded(buffer.dtype), len(buffer.shape), buffer.shape):
        raise MemoryError
    return capsules[0]


def read(array: Any, stream: int | None) -> Described:
    """The producer orders `stream` after its own work."""
    frameworks.require_resolved(array)
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 3), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    flags = ffi.new("uint64_t *")
    if not (tensor := lib.cb_import(id(capsule), flags)):
        raise BufferError(f"{type(array).__name__}.__dlpack__ gave no unused capsule of DLPack 0.x or 1.x")
    if (name := _NAMES.get((tensor.type_code, tensor.bits))) is None or tensor.lanes != 1:
        raise TypeError(
            f"no dtype matches DLPack's type code {tensor.type_code} with {tensor.bits} bits "
            f"and {tensor.lanes} lane(s)"
        )
    dtype, axes = as_dtype(name), range(tensor.ndim)
    return Described(
        int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset,
        tuple(tensor.shape[axis] for axis in axes),
        tuple(tensor.strides[axis] * dtype.itemsize for axis in axes) if tensor.strides else None,
        dtype,
        # JAX's arrays are immutable, which its capsules do not say.
        bool(flags[0] & _READ_ONLY) or type(array).__module__.partition(".")[0] in ("jax", "jaxlib"),
        capsule,
    )
