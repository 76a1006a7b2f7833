"""Pageable memory for workspaces: mapped files, and ordinary memory for what they spill."""

import mmap
import os
import tempfile
import warnings
from typing import IO

import numpy as np

from cudabind._engine import Storage, buffer_in, device_state, layout_of
from cudabind.core import Buffer, Device


def _buffer_over(device: Device, mapping: mmap.mmap) -> Buffer:
    array = np.frombuffer(mapping, np.uint8)
    storage = Storage(device_state(device), array)
    return buffer_in(storage, array.ctypes.data, layout_of(array.shape, array.dtype), False)


def pageable(device: Device, nbytes: int) -> Buffer:
    return _buffer_over(device, mmap.mmap(-1, nbytes or 1, mmap.MAP_PRIVATE))[:nbytes]


def existing_size(path: str | os.PathLike[str], needed: int) -> int:
    if (size := os.path.getsize(path)) < needed:
        raise ValueError(f"{os.fspath(path)} has {size:,} bytes, but the workspace needs {needed:,}")
    return size


def map_existing(device: Device, path: str | os.PathLike[str], nbytes: int) -> Buffer:
    """Copy-on-write, so that the file never changes."""
    with open(path, "rb") as file:
        return _buffer_over(device, mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_COPY))


class NewFile:
    """A file that this workspace made: at `path`, or else a temporary one for each size."""

    def __init__(self, device: Device, path: str | os.PathLike[str] | None) -> None:
        self._device = device
        self.spilled = 0  # the bytes of the latest cycle that are not in the file
        self._file: IO[bytes] | None = None
        if path is not None:
            try:
                self._file = open(path, "xb+", buffering=0)  # noqa: SIM115
            except FileExistsError as error:
                error.add_note("A workspace never overwrites a file. To read this one, pass existing=True.")
                raise

    def map(self, nbytes: int) -> Buffer:
        if self._file is not None:
            return self._map(self._file, nbytes)
        with tempfile.TemporaryFile(prefix="cudabind-") as file:
            return self._map(file, nbytes)

    def _map(self, file: IO[bytes], nbytes: int) -> Buffer:
        # Now a full disk is an error. With a sparse file it would be a crash at some later write.
        os.posix_fallocate(file.fileno(), 0, nbytes)
        return _buffer_over(self._device, mmap.mmap(file.fileno(), nbytes))

    def close(self) -> None:
        if self._file is None or self._file.closed:
            return
        self._file.close()
        if self.spilled:
            warnings.warn(
                f"{self._file.name} lacks {self.spilled:,} bytes of its workspace's last cycle, which did "
                'not fit: give a larger nbytes, or overflow="fail"',
                RuntimeWarning,
                stacklevel=3,
            )

    __del__ = close
