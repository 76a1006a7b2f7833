"""A run's files in its snapshot folder: their names, the lock against a second run, and which are kept."""

import errno
import fcntl
import gc
import os
import re
import shutil
import weakref
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from cudabind.errors import SnapshotError
from cudabind.train.snapshots.file import is_marked_unsound, writing
from cudabind.train.user_code import warn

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
            warn(f"{self._path} cannot be locked, so a second run there would go unnoticed: {error}")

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


class _NotReplaced(Exception):
    pass


class Folder:
    def __init__(self, path: Path, prefix: str, keep: int | None) -> None:
        self._path, self._prefix, self._keep = path, prefix, keep
        self._name = rf"{re.escape(prefix)}_([0-9]+)\.safetensors"

    def by_iteration(self) -> dict[int, Path]:
        paths = self._path.iterdir() if self._path.is_dir() else ()
        return dict(
            sorted((int(it[1]), path) for path in paths if (it := re.fullmatch(self._name, path.name)))
        )

    def sound(self) -> dict[int, Path]:
        return {at: path for at, path in self.by_iteration().items() if not is_marked_unsound(path)}

    def path_of(self, iteration: int) -> Path:
        return self._path / f"{self._prefix}_{iteration:08}.safetensors"

    def claim(self, owner: object) -> Lock:
        """Only with the lock is an unfinished write known to be that of a dead run."""
        lock_path = self._path / f".{self._prefix}.lock"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                lock = Lock(lock_path, owner)
            except SnapshotError:
                gc.collect()  # the holder may be a dropped solver that only a cycle keeps
                lock = Lock(lock_path, owner)
        except OSError as error:
            raise SnapshotError(f"snapshots cannot be written to {self._path}: {error}") from error
        for path in self._path.iterdir():
            if re.fullmatch(rf"{self._name}\.[0-9a-f]{{8}}\.partial", path.name):
                with suppress(OSError):
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)  # version 0.1 left folders
                warn(f"an earlier run was killed while it wrote {path}, which has been removed")
        return lock

    def to_resume(self) -> int | None:
        """The iteration of the latest sound snapshot or, failing that, of the latest."""
        paths = self.by_iteration()
        if (chosen := max(self.sound() or paths, default=None)) is not None and chosen != max(paths):
            warn(f"{paths[max(paths)]} has non-finite values, so the run resumes from {paths[chosen]}")
        return chosen

    def allow_unsound(self, iteration: int) -> None:
        """Raises if a snapshot with non-finite values would replace a sound one."""
        if (path := self.path_of(iteration)).exists() and not is_marked_unsound(path):
            raise _NotReplaced(f"{path} is not replaced by one with non-finite values")

    def add(self, iteration: int, saving: Future[None]) -> None:
        """Wait for its file. Unsound ones are counted apart, to neither displace others nor fill the disk."""
        try:
            with writing(self.path_of(iteration)):
                saving.result()
        except _NotReplaced as refusal:
            warn(str(refusal))
            return
        if (keep := self._keep) is None:
            return
        paths = {at: path for at, path in self.by_iteration().items() if at <= iteration}
        sound = sorted(paths.keys() & self.sound().keys())
        kept = {*sound[-keep:], *list(paths)[-keep:]}
        for at in paths.keys() - kept:
            paths[at].unlink(missing_ok=True)
