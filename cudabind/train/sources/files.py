"""What sources on disk share: fields that run through several files, and errors that say what is there."""

import errno
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.train.sources.items import require_like
from cudabind.train.sources.loaders import Loaders
from cudabind.train.sources.protocol import Field
from cudabind.train.sources.rows import OrderSettings, RowSource, order_of

PathLike = str | os.PathLike[str]
Task = Callable[[], object]
Numbers = NDArray[np.int64]

_MOST_LISTED = 20


def listing(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _MOST_LISTED + 1))
    return ", ".join(first[:_MOST_LISTED]) + ", and more" * (len(first) > _MOST_LISTED) or "nothing"


def existing_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, each of a file that is there."""
    found = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not found:
        raise ValueError("the list of files is empty")
    for path in found:
        if not path.is_file():
            folder = next(each for each in (path, *path.parents) if each.is_dir())
            cause = f"No such file ({folder} has {listing(sorted(os.listdir(folder)))})"
            raise FileNotFoundError(errno.ENOENT, cause, str(path))
    return found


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


@dataclass(frozen=True, eq=False)
class MappedFile:
    path: Path
    mapping: mmap.mmap

    def require_whole(self) -> None:
        """Reading past the end of a file that has shrunk would kill the process, or give zeros."""
        if (size := self.mapping.size()) < len(self.mapping):
            raise OSError(f"{self.path} was truncated while in use, from {len(self.mapping)} to {size} bytes")


class Reader(Protocol):
    """Rows that cannot be mapped."""

    def __len__(self) -> int: ...

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> Iterable[Task]:
        """Functions that may run at once, and together set `out[places]` to these rows."""


@dataclass(frozen=True)
class Part:
    """A field's rows in one file."""

    name: str
    file: MappedFile
    row: Field
    rows: NDArray[Any] | Reader

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> Iterable[Task]:
        if isinstance(self.rows, np.ndarray):
            return [partial(out.__setitem__, places, self.rows[rows])]
        return self.rows.tasks(rows, out, places)


class _Column:
    def __init__(self, parts: Sequence[Part]) -> None:
        for part in parts:
            require_like(part.row, part.name, parts[0].row, parts[0].name)
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.rows) for part in parts)])
        self.arrays = [part.rows for part in parts if isinstance(part.rows, np.ndarray)]
        self.all_arrays = len(self.arrays) == len(parts)

    def _numbers(self, rows: Numbers) -> Numbers:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def files_with(self, rows: Numbers) -> list[MappedFile]:
        numbers = set(self._numbers(rows).tolist()) if len(self.parts) > 1 else {0}
        return [self.parts[number].file for number in numbers]

    def tasks(self, rows: Numbers, out: NDArray[Any]) -> Iterator[Task]:
        for number, places in grouped(self._numbers(rows)):
            yield from self.parts[number].tasks(rows[places] - self.starts[number], out, places)


def grouped(numbers: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Each number that occurs, with its positions."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


class _Contents:
    """Mapped fields go through one threaded gather, and the others through the loaders."""

    def __init__(self, columns: Sequence[_Column], threads: int | None) -> None:
        self._columns, self._loaders = columns, Loaders(threads)
        mapped = [column.arrays for column in columns if column.all_arrays]
        self._gather = RowGather(mapped) if mapped else None

    def load(self, rows: Numbers, out: Sequence[NDArray[Any]]) -> None:
        for file in {file for column in self._columns for file in column.files_with(rows)}:
            file.require_whole()
        pairs = list(zip(self._columns, out, strict=True))
        if self._gather is not None:
            self._gather.into([array for column, array in pairs if column.all_arrays])(rows)
        tasks = [
            task for column, array in pairs if not column.all_arrays for task in column.tasks(rows, array)
        ]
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
