"""Notices that a file has been written to since a source opened it."""

import errno
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_TICK_SECONDS = 0.02  # before Linux 6.13, writes within one tick of its clock get the same time
_NEARBY = 64
_REMEDY = "Make a new source. To replace a file that is in use, write a new one and rename it."


class WatchedFile:
    """One that is read by its name, so that another file under that name is a change too."""

    def __init__(self, path: Path, status: os.stat_result | None = None) -> None:
        self.path, self._opened = path.absolute(), status or path.stat()
        if 0 <= (age := time.time() - self._opened.st_mtime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)

    def _status(self) -> os.stat_result:
        return self.path.stat()

    def require_unchanged(self) -> None:
        """A write sets the time before it changes a byte, so rows that were read before this are sound."""
        then, now = self._opened, self._status()
        if now.st_size < then.st_size:
            sizes = f"from {then.st_size} to {now.st_size} bytes"
            raise OSError(f"{self.path} was truncated while in use, {sizes}. {_REMEDY}")
        if now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size or now.st_ino != then.st_ino:
            raise OSError(f"{self.path} was written to while in use. {_REMEDY}")


class MappedFile(WatchedFile):
    """It stays the same file when it is renamed, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            status, self._descriptor = os.fstat(file.fileno()), file.fileno() + 1
            self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        super().__init__(path, status)

    def _status(self) -> os.stat_result:
        """The mapping has a descriptor, but hides it. One more would halve the files that fit `ulimit -n`."""
        opened = self._opened
        try:
            status = os.fstat(self._descriptor)
            if status.st_ino == opened.st_ino and status.st_dev == opened.st_dev:
                return status
        except OSError:
            pass
        for descriptor in _descriptors_from(self._descriptor):
            with suppress(OSError):
                if os.path.samestat(status := os.fstat(descriptor), opened):
                    self._descriptor = descriptor
                    return status
        raise OSError(errno.ESTALE, "The file was removed from its server while in use", str(self.path))


def _descriptors_from(guess: int) -> Iterator[int]:
    """A new one is the lowest that is free, so it is seldom far from the one before it."""
    yield from range(guess, guess + _NEARBY)
    yield from map(int, os.listdir("/proc/self/fd"))
