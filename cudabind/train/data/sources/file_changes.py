"""Notices that a file has been written to since a source opened it."""

import errno
import fcntl
import mmap
import os
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path

_TICK_SECONDS = 0.02  # before Linux 6.13, writes within one tick of its clock get the same time
_DIRTY_SECONDS = 600  # after which Linux has long written a page back, by default in 30 s
_NEARBY = 64
_FEW = 8  # files, which are checked sooner one by one
_REMEDY = "Make a new source. To replace a file that is in use, write a new one and rename it."

_stamp_of = attrgetter("st_mtime_ns", "st_size", "st_ino")
_descriptor, _first_stamp = attrgetter("_descriptor"), attrgetter("_stamp")


class WatchedFile:
    """One that is read by its name, so that another file under that name is a change too."""

    _descriptor = -1

    def __init__(self, path: Path, status: os.stat_result | None = None) -> None:
        self.path, self.opened = path.absolute(), status or path.stat()
        self._stamp = _stamp_of(self.opened)
        if 0 <= (age := time.time() - self.opened.st_mtime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)
        if age < _DIRTY_SECONDS:
            _expose_mapped_writes(path)

    def _status(self) -> os.stat_result:
        return self.path.stat()

    def require_unchanged(self) -> None:
        """A write sets the time before it changes a byte, so rows that were read before this are sound."""
        if _stamp_of(now := self._status()) == self._stamp:
            return
        if now.st_size < self.opened.st_size:
            sizes = f"from {self.opened.st_size} to {now.st_size} bytes"
            raise OSError(f"{self.path} was truncated while in use, {sizes}. {_REMEDY}")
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
        opened = self.opened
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


@contextmanager
def unchanged(paths: Iterable[Path]) -> Iterator[None]:
    """For a block that opens each file more than once, and must not get one's header and another's rows."""
    files = list(map(WatchedFile, paths))
    yield
    require_unchanged(files)


def require_unchanged(files: Sequence[WatchedFile]) -> None:
    """The usual case takes no Python frame for each file, of which a batch may have a hundred."""
    if len(files) > _FEW:
        with suppress(OSError):  # a descriptor that has yet to be found, or a file without one
            now = map(_stamp_of, map(os.fstat, map(_descriptor, files)))
            if list(now) == list(map(_first_stamp, files)):
                return
    for file in files:
        file.require_unchanged()


def _expose_mapped_writes(path: Path) -> None:
    """A write through a mapping sets the file's time only if its page is clean, so make all of them that."""
    with suppress(OSError), open(path, "rb") as file:
        if _may_have_a_writer(file.fileno()):
            os.fdatasync(file.fileno())


def _may_have_a_writer(descriptor: int) -> bool:
    """Linux grants a read lease only on a file that nobody has open or mapped for writing."""
    try:
        # A writer that comes in this instant would otherwise end this process with SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return True
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _descriptors_from(guess: int) -> Iterator[int]:
    """A new one is the lowest that is free, so it is seldom far from the one before it."""
    yield from range(guess, guess + _NEARBY)
    yield from map(int, os.listdir("/proc/self/fd"))
