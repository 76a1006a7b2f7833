"""Writes a file beside its path, and puts it there whole."""

from __future__ import annotations

import errno
import itertools
import os
import stat
import threading
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any


class _Order:
    """Of the files that are being written for one path."""

    def __init__(self) -> None:
        self.lock, self.latest = threading.Lock(), -1


_orders: weakref.WeakValueDictionary[Path, _Order] = weakref.WeakValueDictionary()
_numbers = itertools.count()
os.register_at_fork(after_in_child=_orders.clear)


def checked_path(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(given)).absolute()
    if os.fspath(given).endswith("/") or path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, and would be replaced by one")
    return path.parent.resolve(strict=True) / path.name


class NewFile:
    """It gets its name only once it is whole and on the disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._partial = path, path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        self._descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._order, self._number = _orders.setdefault(path, _Order()), next(_numbers)
        with suppress(OSError):  # a private file stays private
            os.fchmod(self._descriptor, stat.S_IMODE(path.stat().st_mode))

    def write(self, data: Any, offset: int) -> None:
        rest, start = memoryview(data), offset
        while rest:
            written = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        # The disk then works while we do. Pages that are not written yet stay in the cache.
        os.posix_fadvise(self._descriptor, start, offset - start, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        os.fsync(self._descriptor)

    def rename(self) -> None:
        with self._order.lock:
            if self._number > self._order.latest:  # or a later call's file is there already
                self._partial.replace(self._path)
                self._order.latest = self._number
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *rest: object) -> None:
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(self._path)
        self._partial.unlink(missing_ok=True)
        os.close(self._descriptor)
