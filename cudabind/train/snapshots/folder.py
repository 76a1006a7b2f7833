"""A run's files in its snapshot folder: their names, who may write them, and which are kept."""

import gc
import re
import shutil
import warnings
from pathlib import Path

from cudabind.errors import SnapshotError
from cudabind.train.snapshots.file import PARTIAL, Snapshot, is_marked_unsound, is_sound
from cudabind.train.snapshots.lock import Lock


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
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                lock = self._locked(owner)
            except SnapshotError:
                gc.collect()  # the holder may be a dropped solver that only a cycle keeps
                lock = self._locked(owner)
        except OSError as error:
            raise SnapshotError(f"snapshots cannot be written to {self._path}: {error}") from error
        for path in self._path.iterdir():
            if re.fullmatch(rf"{self._name}\.[0-9a-f]{{8}}{PARTIAL}", path.name):
                shutil.rmtree(path, ignore_errors=True)
                message = f"an earlier run was killed while it wrote {path}, which has been removed"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return lock

    def _locked(self, owner: object) -> Lock:
        lock = Lock(self._path / f".{self._prefix}.lock", owner)
        lock.acquire()
        return lock

    def to_resume(self) -> int | None:
        """The iteration of the latest sound snapshot or, failing that, of the latest."""
        paths = self.by_iteration()
        if (chosen := max(self.sound() or paths, default=None)) is not None and chosen != max(paths):
            message = f"{paths[max(paths)]} has non-finite values, so the run resumes from {paths[chosen]}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return chosen

    def add(self, snapshot: Snapshot) -> None:
        """Unsound snapshots are counted apart, so that they neither displace others nor fill the disk."""
        path = self.path_of(snapshot.iteration)
        if path.exists() and not is_marked_unsound(path) and not is_sound(snapshot):
            message = f"{path} is not replaced by one with non-finite values"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return
        snapshot.write(path)
        if (keep := self._keep) is None:
            return
        paths = {at: path for at, path in self.by_iteration().items() if at <= snapshot.iteration}
        sound = sorted(paths.keys() & self.sound().keys())
        kept = {*sound[-keep:], *list(paths)[-keep:]}
        for at in paths.keys() - kept:
            paths[at].unlink(missing_ok=True)
