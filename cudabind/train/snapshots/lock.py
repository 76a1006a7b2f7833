"""Keeps a second live run away from a folder's snapshots."""

import errno
import fcntl
import os
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

from cudabind.errors import SnapshotError

# The system's lock is the process's, so runs within one process are told apart here.
_held: dict[Path, "Lock"] = {}
os.register_at_fork(after_in_child=_held.clear)


class Lock:
    """Held for `owner` until `release`, or until the owner is dropped or the process ends in any way.

    It is a POSIX record lock. Unlike `flock`, a fork does not inherit it, so a DataLoader's workers that
    outlive a killed run do not keep it.
    """

    def __init__(self, path: Path, owner: object) -> None:
        self._path, self._owner = path.resolve(), weakref.ref(owner)
        self._descriptor: int | None = None
        self.release = weakref.finalize(owner, self._release)

    def acquire(self) -> None:
        try:
            if (holder := _held.setdefault(self._path, self)) is self:
                self._lock_file()
            elif holder._owner() is not self._owner():
                raise self._in_use("another solver of this process", "Close that solver")
        except BaseException:
            self.release()
            raise

    def _lock_file(self) -> None:
        while self._descriptor is None:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._lock(descriptor)
                with suppress(FileNotFoundError):  # the last holder may have removed it meanwhile
                    if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                        self._descriptor = descriptor
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, f"process {os.getpid()} on {os.uname().nodename}".encode())

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(descriptor, 200).decode(errors="replace")
                raise self._in_use(holder or "another process", "Let that run end") from None
            message = f"{self._path} cannot be locked, so a second run there would go unnoticed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _in_use(self, holder: str, remedy: str) -> SnapshotError:
        return SnapshotError(
            f"{self._path.parent} is in use by {holder}, and two runs would delete each other's snapshots. "
            f"{remedy}, or take another folder or prefix."
        )

    def _release(self) -> None:
        if _held.get(self._path) is self:
            if self._descriptor is not None:
                with suppress(OSError):
                    self._path.unlink()
                os.close(self._descriptor)
            del _held[self._path]
