"""What sources on disk share: fields that run through several files, none of which may change."""

import errno
import fcntl
import math
import mmap
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.train.data.sources.items import require_like
from cudabind.train.data.sources.loaders import Loaders
from cudabind.train.data.sources.paths import listing
from cudabind.train.data.sources.protocol import Field
from cudabind.train.data.sources.rows import OrderSettings, RowSource, order_of

_TICK_SECONDS = 0.02  # before Linux 6.13, writes within one tick of its clock get the same time
_DIRTY_SECONDS = 600  # after which Linux has long written a page back, by default in 30 s
_NEARBY = 64
_FEW = 8  # files, which are checked sooner one by one
_REMEDY = "Make a new source. To replace a file that is in use, write a new one and rename it."

_stamp_of = attrgetter("st_mtime_ns", "st_size", "st_ino")
_descriptor, _first_stamp = attrgetter("_descriptor"), attrgetter("_stamp")


Task = Callable[[], object]
Numbers = NDArray[np.int64]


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
        try:
            # A writer that comes in this instant would otherwise end this process with SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            # Linux grants a read lease only on a file that nobody has open or mapped for writing.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            os.fdatasync(file)
        else:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _descriptors_from(guess: int) -> Iterator[int]:
    """A new one is the lowest that is free, so it is seldom far from the one before it."""
    yield from range(guess, guess + _NEARBY)
    yield from map(int, os.listdir("/proc/self/fd"))


def as_native(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Views that RowGather's threads can copy straight into a batch, or none if there are no such views.

    If their dtype is not that of the arrays, the batch then needs `swap_bytes`.
    """
    dtype = arrays[0].dtype
    native = dtype.newbyteorder("=")
    # A record may have fields of both orders.
    if (dtype != native and dtype.names) or any(
        it.dtype != dtype or not it.flags.c_contiguous for it in arrays
    ):
        return []
    return [array.view(native) for array in arrays]


def swap_bytes(batch: NDArray[Any]) -> None:
    """A cast is several times faster than `byteswap`, and in one dimension needs no copy."""
    flat = batch.reshape(-1)
    flat[...] = flat.view(flat.dtype.newbyteorder())


class MappedRows:
    """Gathers the rows' raw elements in the file's order, and converts that copy.

    It reads through RowGather, since NumPy would die of SIGBUS if the file shrank.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._is_fortran = array, np.isfortran(array)
        table = array.reshape(len(array), math.prod(array.shape[1:]), order="A")
        self._raw = table.view(f"S{array.itemsize}")
        self._gather = RowGather([self._raw])

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> list[Task]:
        return [partial(self._read, rows, out, places)]

    def _read(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> None:
        raw = np.empty((len(rows), self._raw.shape[1]), self._raw.dtype)
        self._gather.into([raw])(rows)
        shape = len(rows), *self._array.shape[1:]
        out[places] = raw.view(self._array.dtype).reshape(shape, order="F" if self._is_fortran else "C")


@contextmanager
def opening() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if errno.EMFILE in (error.errno, getattr(error.__cause__, "errno", None)):
            error.add_note(
                "A source keeps each of its files open, some twice: raise the limit with `ulimit -n`."
            )
        raise


class Reader(Protocol):
    """Rows that cannot be mapped."""

    def __len__(self) -> int: ...

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> Iterable[Task]:
        """Functions that may run at once, and together set `out[places]` to these rows."""


class Part(NamedTuple):
    """A field's rows in one file."""

    name: str
    files: Sequence[WatchedFile]  # all that its bytes come from
    row: Field
    rows: NDArray[Any] | Reader


class _Column:
    def __init__(self, parts: Sequence[Part]) -> None:
        for part in parts:
            require_like(part.row, part.name, parts[0].row, parts[0].name)
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.rows) for part in parts)])
        arrays = [part.rows for part in parts if isinstance(part.rows, np.ndarray)]
        self.is_mapped = len(arrays) == len(parts)
        self.arrays = as_native(arrays) if self.is_mapped else []  # if one gather can take them
        self.swapped = bool(self.arrays) and self.arrays[0].dtype != arrays[0].dtype
        others = [] if self.arrays else [part.rows for part in parts]
        self._readers = [MappedRows(it) if isinstance(it, np.ndarray) else it for it in others]

    def tasks(self, rows: Numbers, out: NDArray[Any]) -> Iterator[Task]:
        for number, places in grouped(_numbers(self.starts, rows)):
            yield from self._readers[number].tasks(rows[places] - self.starts[number], out, places)


def _numbers(starts: Numbers, rows: Numbers) -> Numbers:
    """Of the spans that hold these rows."""
    return starts[1:].searchsorted(rows, "right")


def grouped(numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each number that occurs, with its positions."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


class _Contents:
    """Plain arrays go through one threaded gather, and the others through the loaders."""

    def __init__(self, columns: Sequence[_Column], threads: int | None) -> None:
        self._columns, self._loaders = columns, Loaders(threads)
        mapped = [column.arrays for column in columns if column.arrays]
        self._gather = RowGather(mapped) if mapped else None
        self._has_unmapped = not all(column.is_mapped for column in columns)
        # Which files each span of rows comes from, looked up once for all fields.
        self._starts = np.unique(np.concatenate([column.starts for column in columns]))
        parts = [[it.parts[number] for number in _numbers(it.starts, self._starts[:-1])] for it in columns]
        self._files = [{file for it in span for file in it.files} for span in zip(*parts, strict=True)]

    def load(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        spans = [0] if len(self._files) == 1 else set(_numbers(self._starts, rows).tolist())
        files = list({file for span in spans for file in self._files[span]})
        if self._has_unmapped:  # HDF5 is not to parse a file that has changed under it
            require_unchanged(files)
        try:
            self._read(rows, out)
        except Exception as error:
            require_unchanged(files)  # which would be the cause
            if isinstance(error, OSError) and error.errno == errno.EIO:
                error.add_note(f"The batch is from {listing(sorted(str(file.path) for file in files))}.")
            raise
        require_unchanged(files)

    def _read(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        pairs = list(zip(self._columns, out, strict=True))
        if self._gather is not None:
            self._gather.into([array for column, array in pairs if column.arrays])(rows)
        for column, array in pairs:
            if column.swapped:
                swap_bytes(array[: len(rows)])
        tasks = [task for column, array in pairs if not column.arrays for task in column.tasks(rows, array)]
        if tasks:
            self._loaders.run(lambda number: tasks[number](), len(tasks))


class FileSource(RowSource):
    def __init__(
        self, fields: Sequence[Sequence[Part]], batch_size: int, threads: int | None, order: OrderSettings
    ) -> None:
        columns = [_Column(parts) for parts in fields]
        require_equal_lengths([(column.parts[0].name, int(column.starts[-1])) for column in columns])
        self._contents: _Contents | None = _Contents(columns, threads)
        rows = int(columns[0].starts[-1])
        super().__init__(order_of(rows, batch_size, order), [column.parts[0].row for column in columns])

    def _load(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        contents = self._contents
        self._require_open()
        assert contents is not None
        contents.load(rows, out)

    def _release(self) -> None:
        self._contents = None


def require_equal_lengths(lengths: Sequence[tuple[str, int]]) -> None:
    if len({rows for _, rows in lengths}) > 1:
        each = ", ".join(f"{name} has {rows} rows" for name, rows in lengths)
        raise ValueError(f"size mismatch: the fields differ in length: {each}")
