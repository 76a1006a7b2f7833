"""Gathers rows of host arrays on several C threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cudabind._native import ffi, lib
from cudabind.core.layout import native
from cudabind.core.threads import threads_for

_BYTES_A_THREAD = 96 << 10  # less than this is gathered sooner than a thread wakes

_BYTES, _INDICES = ffi.typeof("char[]"), ffi.typeof("int64_t[]")


def gather_rows(outs: Sequence[NDArray[Any]], arrays: Sequence[NDArray[Any]], rows: ArrayLike) -> None:
    """Set `out[i] = array[rows[i]]` in each pair of arrays, without the GIL. Returns when it is done.

    Rows count from 0. The arrays have the same length, and any layout or byte order, but only contiguous
    rows in the byte order of their `out` take the threaded path. An `out` may have rows to spare.
    """
    # One C call for all, since each release of the GIL may cost a wait to get it back.
    indices = np.asarray(rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError("rows must be a one-dimensional array of integers")
    if isinstance(arrays, np.ndarray) or len(outs) != len(arrays) or not arrays:
        raise TypeError("outs and arrays must be lists or tuples of arrays, with one out for each array")
    indices, count, length = indices.astype(np.int64), len(indices), len(arrays[0])
    fields, others, row_bytes = [], [], 0
    for out, array in zip(outs, arrays, strict=False):
        if len(array) != length or len(out) < count or out.shape[1:] != array.shape[1:]:
            raise ValueError(f"size mismatch: {count} rows of shape {array.shape} do not fit {out.shape}")
        same = out.dtype == array.dtype
        if not (same or native(out.dtype) == native(array.dtype)) or array.dtype.hasobject:
            raise TypeError(f"dtype mismatch: cannot gather {array.dtype} into {out.dtype}")
        if not (flags := out.flags).writeable:
            raise ValueError("an out is read-only")
        first = array[:1]
        if same and flags.c_contiguous and first.flags.c_contiguous:
            dst, src = ffi.from_buffer(_BYTES, out), ffi.from_buffer(_BYTES, first)
            fields.append((dst, src, array.strides[0], first.nbytes))
            row_bytes += first.nbytes
        else:
            others.append((out, array))
    if others and any(np.may_share_memory(out, array) for out in outs for array in arrays):
        raise ValueError("an out overlaps an array")
    threads = threads_for(count * row_bytes, _BYTES_A_THREAD)
    code = lib.cb_gather(fields, len(fields), length, ffi.from_buffer(_INDICES, indices), count, threads)
    if code == lib.CB_OVERLAP:
        raise ValueError("an out overlaps an array")
    if code != lib.CB_GATHERED:
        raise IndexError(f"row {indices[code]} is outside an array of {length} rows")
    for out, array in others:
        out[:count] = array[indices]
