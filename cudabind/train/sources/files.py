"""What sources on disk share: fields that run through several files, none of which may change."""

import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.train.sources.file_changes import WatchedFile
from cudabind.train.sources.items import require_like
from cudabind.train.sources.loaders import Loaders
from cudabind.train.sources.mapped_rows import MappedRows, is_plain
from cudabind.train.sources.paths import listing
from cudabind.train.sources.protocol import Field
from cudabind.train.sources.rows import OrderSettings, RowSource, order_of

Task = Callable[[], object]
Numbers = NDArray[np.int64]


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


@dataclass(frozen=True)
class Part:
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
        self.arrays = [part.rows for part in parts if isinstance(part.rows, np.ndarray)]
        self.all_arrays = len(self.arrays) == len(parts) and all(map(is_plain, self.arrays))
        self._readers = [] if self.all_arrays else [_reader_of(part.rows) for part in parts]

    def _numbers(self, rows: Numbers) -> Numbers:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def files_with(self, rows: Numbers) -> list[WatchedFile]:
        numbers = set(self._numbers(rows).tolist()) if len(self.parts) > 1 else {0}
        return [file for number in numbers for file in self.parts[number].files]

    def tasks(self, rows: Numbers, out: NDArray[Any]) -> Iterator[Task]:
        for number, places in grouped(self._numbers(rows)):
            yield from self._readers[number].tasks(rows[places] - self.starts[number], out, places)


def _reader_of(rows: NDArray[Any] | Reader) -> Reader:
    return MappedRows(rows) if isinstance(rows, np.ndarray) else rows


def grouped(numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each number that occurs, with its positions."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


class _Contents:
    """Plain arrays go through one threaded gather, and the others through the loaders."""

    def __init__(self, columns: Sequence[_Column], threads: int | None) -> None:
        self._columns, self._loaders = columns, Loaders(threads)
        mapped = [column.arrays for column in columns if column.all_arrays]
        self._gather = RowGather(mapped) if mapped else None
        self._has_unmapped = any(len(column.arrays) < len(column.parts) for column in columns)

    def load(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        files = {file for column in self._columns for file in column.files_with(rows)}
        if self._has_unmapped:  # HDF5 is not to parse a file that has changed under it
            _require_unchanged(files)
        try:
            self._read(rows, out)
        except Exception as error:
            _require_unchanged(files)  # which would be the cause
            if isinstance(error, OSError) and error.errno == errno.EIO:
                error.add_note(f"The batch is from {listing(sorted(str(file.path) for file in files))}.")
            raise
        _require_unchanged(files)

    def _read(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        pairs = list(zip(self._columns, out, strict=True))
        if self._gather is not None:
            self._gather.into([array for column, array in pairs if column.all_arrays])(rows)
        tasks = [
            task for column, array in pairs if not column.all_arrays for task in column.tasks(rows, array)
        ]
        if tasks:
            self._loaders.run(lambda number: tasks[number](), len(tasks))


def _require_unchanged(files: Iterable[WatchedFile]) -> None:
    for file in files:
        file.require_unchanged()


class FileSource(RowSource):
    def __init__(
        self, fields: Sequence[Sequence[Part]], batch_size: int, threads: int | None, order: OrderSettings
    ) -> None:
        columns = [_Column(parts) for parts in fields]
        require_equal_lengths([(column.parts[0].name, int(column.starts[-1])) for column in columns])
        self._contents: _Contents | None = _Contents(columns, threads)
        rows = int(columns[0].starts[-1])
        super().__init__(order_of(rows, batch_size, order), [column.parts[0].row for column in columns])

    def _load(self, rows: Numbers, out: Sequence[NDArray[Any]], epoch: int) -> None:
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
