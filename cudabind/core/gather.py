"""Gathers rows of a host array on several C threads."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind._native import ffi, lib
from cudabind.core.layout import native

_BYTES_A_THREAD = 160 << 10  # less than this is copied sooner than a thread wakes
_SPARE_CORES = 2  # for the threads that drive the GPU


def gather_rows(out: NDArray[Any], array: NDArray[Any], rows: ArrayLike) -> None:
    """Set `out[i] = array[rows[i]]`, without holding the GIL. Returns when it is done.

    Rows count from 0. `array` may have any layout and byte order, but only contiguous rows in this
    machine's byte order take the threaded path.
    """
    indices = np.asarray(rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError("rows must be a one-dimensional array of integers")
    if not array.ndim or out.shape != (len(indices), *array.shape[1:]):
        raise ValueError(f"size mismatch: {len(indices)} rows of shape {array.shape} do not fit {out.shape}")
    if native(out.dtype) != native(array.dtype) or array.dtype.hasobject:
        raise TypeError(f"dtype mismatch: cannot gather {array.dtype} into {out.dtype}")
    if not out.flags.writeable or np.may_share_memory(out, array) or np.may_share_memory(out, indices):
        raise ValueError("out must be writable, and apart from the array and the rows")
    if not len(indices):
        return
    indices = indices.astype(np.int64)
    if out.dtype == array.dtype and out.flags.c_contiguous and array[:1].flags.c_contiguous:
        threads = min(out.nbytes // _BYTES_A_THREAD, len(os.sched_getaffinity(0)) - _SPARE_CORES)
        source = (array.ctypes.data, len(array), array.strides[0])
        chosen = ffi.from_buffer("int64_t[]", indices)
        if lib.cb_gather(out.ctypes.data, *source, chosen, len(out), out.nbytes // len(out), threads) < 0:
            return
    if (outside := indices[(indices < 0) | (indices >= len(array))]).size:
        raise IndexError(f"row {outside[0]} is outside an array of {len(array)} rows")
    out[...] = array[indices]
