"""Gathers rows of host arrays on several C threads."""

import errno
import itertools
import math
import mmap
import resource
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import ArrayLike, NDArray

from cudabind._backends.threads import threads_for
from cudabind._engine import ShortGather
from cudabind._engine.values import native
from cudabind._native import ffi, lib

_BYTES_A_THREAD = 96 << 10  # less than this is gathered sooner than a thread wakes
_COLD_READS = 16  # for how long a file counts as not cached, once the disk has been at work

_BYTES, _POINTERS, _INDICES = map(ffi.typeof, ("char[]", "char *[]", "int64_t[]"))
_OVERLAP, _UNREADABLE = lib.CB_OVERLAP, lib.CB_UNREADABLE


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


class _Column:
    """Arrays that lie end to end."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        if not parts or not all(isinstance(part, np.ndarray) and part.ndim for part in parts):
            raise TypeError("each field must be an array with rows, or a list of such arrays")
        self.shape, self.dtype = parts[0].shape[1:], native(parts[0].dtype)
        for part in parts:
            if part.shape[1:] != self.shape:
                raise ValueError(
                    f"size mismatch: rows of {part.shape[1:]} cannot follow rows of {self.shape}"
                )
            if native(part.dtype) != self.dtype:
                raise TypeError(f"dtype mismatch: {part.dtype} cannot follow {self.dtype}")
        if self.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be gathered")
        self.parts = [part for part in parts if len(part)]
        self.starts = [0, *itertools.accumulate(map(len, self.parts))]
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        self.plain = all(
            part.dtype == self.dtype and (part.ndim == 2 or part[:1].flags.c_contiguous)
            for part in self.parts
        )
        self.mapped = any(map(_is_mapped, self.parts))
        self.table = ffi.new("cb_part[]", list(map(_described, self.parts, self.starts)))

    def index_into(self, out: NDArray[Any], rows: NDArray[np.int64]) -> None:
        numbers = np.searchsorted(self.starts, rows, side="right") - 1
        for number in np.unique(numbers):
            (places,) = np.nonzero(numbers == number)
            out[places] = self.parts[number][rows[places] - self.starts[number]]


def _described(part: NDArray[Any], first_row: int) -> tuple[object, ...]:
    addresses = (ffi.cast("char *", address) for address in (part.ctypes.data, *byte_bounds(part)))
    elements = (0, 0) if part[:1].flags.c_contiguous else (part.itemsize, part.strides[-1])
    return first_row, part.strides[0], *addresses, _is_mapped(part), *elements


class RowGather:
    """Copies chosen rows out of host arrays, on several threads and without the GIL. Keeps the arrays alive.

    Any layout and byte order is taken. Only contiguous or one-dimensional rows in this machine's byte order
    take the threaded path, on which a mapped file that has shrunk raises `OSError` in place of SIGBUS.

    Args:
        fields: Arrays with the same number of rows. A field may also be a list of arrays, which count as
            joined end to end.

    Raises:
        ValueError: The fields differ in length, or a field's parts in the shape of their rows.
        TypeError: A field is not an array, holds Python objects, or has parts of different dtypes.

    Examples:
        >>> out = np.empty(2, "int64")
        >>> read = cb.RowGather([np.arange(10, 20)]).into([out])
        >>> read([7, 0])
        >>> out.tolist()
        [17, 10]
    """

    def __init__(self, fields: Sequence[NDArray[Any] | Sequence[NDArray[Any]]]) -> None:
        if isinstance(fields, np.ndarray) or not fields:
            raise TypeError("fields must be a list or tuple of at least one array")
        self._columns = [_Column([it] if isinstance(it, np.ndarray) else it) for it in fields]
        lengths = [column.starts[-1] for column in self._columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"size mismatch: the fields differ in length: {lengths}")
        self._length = lengths[0]
        plain = [column for column in self._columns if column.plain]
        self._table = ffi.new("cb_field[]", [(it.table, len(it.parts), it.row_bytes) for it in plain])
        self._row_bytes = sum(column.row_bytes for column in plain)
        self.mapped: Final[bool] = any(column.mapped for column in self._columns)
        """Whether a field maps a file, so that a read may have to wait for the disk."""
        self._disk_reads, self._cold_reads = -1, 0

    def into(self, outs: Sequence[NDArray[Any]]) -> Callable[[ArrayLike], None]:
        """Return a function `read(rows)`, which sets `out[i] = field[rows[i]]` for each field.

        `read` waits for the copy, and raises `IndexError` for a row outside the arrays. Rows count from 0.

        Args:
            outs: A C-contiguous array in this machine's byte order for each field, which may have rows to
                spare. They are checked here, once, and `read` keeps them alive.

        Raises:
            ValueError: An out is read-only or not contiguous, or its rows have another shape.
            TypeError: An out has another dtype, or there is not one for each field.
        """
        if isinstance(outs, np.ndarray) or len(outs) != len(self._columns):
            raise TypeError("outs must be a list or tuple, with one array for each field")
        kept, others = [], []
        for out, column in zip(outs, self._columns, strict=True):
            if not out.ndim or out.shape[1:] != column.shape:
                raise ValueError(f"size mismatch: rows of {column.shape} do not fit {out.shape}")
            if out.dtype != column.dtype:
                raise TypeError(f"dtype mismatch: cannot gather {column.dtype} into {out.dtype}")
            if not ((flags := out.flags).writeable and flags.c_contiguous):
                raise ValueError("an out is read-only, or not C-contiguous")
            if column.plain:
                kept.append(ffi.from_buffer(_BYTES, out))
            else:
                others.append((out, column))
        if others and any(np.may_share_memory(*pair) for pair in itertools.product(outs, self._parts())):
            raise ValueError("an out overlaps an array")
        head, room = (self._table, ffi.new(_POINTERS, kept)), min(map(len, outs))

        def read(rows: ArrayLike) -> None:
            indices = np.asarray(rows)
            if indices.ndim != 1 or (indices.dtype.kind not in "iu" and indices.size):
                raise TypeError("rows must be a one-dimensional array of integers")
            if (count := len(indices)) > room:
                raise ValueError(f"size mismatch: {count} rows do not fit an out of {room}")
            indices = indices.astype(np.int64)
            numbers, threads = (
                ffi.from_buffer(_INDICES, indices),
                threads_for(count * self._row_bytes, _BYTES_A_THREAD),
            )
            # One C call for all, since each release of the GIL may cost a wait to get it back.
            cold = self.mapped and self._is_cold()
            code = lib.cb_gather(*head, len(kept), self._length, numbers, count, threads, self.mapped, cold)
            if code >= 0:
                raise IndexError(f"row {indices[code]} is outside an array of {self._length} rows")
            if code == _OVERLAP:
                raise ValueError("an out overlaps an array")
            if code == _UNREADABLE:
                raise OSError(errno.EIO, "a mapped file has been truncated, or its disk has failed")
            for out, column in others:
                column.index_into(out, indices)

        return (
            read if others or self.mapped else ShortGather(read, *head, self._length, room, self._row_bytes)
        )

    def _is_cold(self) -> bool:
        """Asking for rows ahead makes a disk several times faster, and the page cache a quarter slower."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._disk_reads = self._disk_reads, usage.ru_majflt + usage.ru_inblock
        self._cold_reads = self._cold_reads - 1 if before == self._disk_reads else _COLD_READS
        return self._cold_reads > 0

    def _parts(self) -> list[NDArray[Any]]:
        return [part for column in self._columns for part in column.parts]
