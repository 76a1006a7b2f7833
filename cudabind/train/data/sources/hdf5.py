"""Batches from HDF5 files, with a reader for each kind of storage."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from cudabind.train.checks import library
from cudabind.train.data.sources import hdf5_checks as checks
from cudabind.train.data.sources.files import (
    FileSource,
    MappedFile,
    Numbers,
    Part,
    Task,
    WatchedFile,
    grouped,
    opening,
    require_equal_lengths,
    unchanged,
)
from cudabind.train.data.sources.items import require_like
from cudabind.train.data.sources.loaders import raise_if_abandoned
from cudabind.train.data.sources.paths import PathLike, existing_files, listed_files, listing
from cudabind.train.data.sources.protocol import Field, bytes_of, row_field
from cudabind.train.data.sources.rows import OrderSettings

# Reading a row means decoding its whole chunk, so small datasets, such as labels, are decoded once.
_MOST_BYTES_DECODED = 256 << 20
# A file with such a name is damaged if it is not HDF5. Any other is a list.
_SUFFIXES = ".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat"
_DEFLATE, _SHUFFLE = 1, 2  # HDF5's numbers for these filters
_MOST_SELECTED = 256  # HDF5's time for a selection grows with the square of its pieces


class HDF5Source(FileSource):
    """Batches from one HDF5 file, or from several that count as joined end to end.

    Making the source waits while the files are opened and small chunked datasets are decoded. They stay open
    until `close`, and reading a file that has been written to raises `OSError`. The errors below also cover a
    virtual dataset's sources and external raw files, but not those of a group's samples.

    Groups must hold the same samples. Names are compared without the words and numbers that all of a group's
    start or end with, and by their numbers alone if those tell them apart. So `t1_007` goes with `seg_7`, and
    `ant_image` with `ant_mask`. Groups of one sample are refused only if their numbers differ.

    A file is taken for a list of files, as Caffe has them, if it is not HDF5 and does not end in `.h5`,
    `.hdf5`, `.hdf`, `.he5`, `.nc` or `.mat`. A list is UTF-8, or UTF-16 with a byte order mark, with any line
    endings. Blank lines and `#` comments are skipped. A line may hold several names with white space between
    them, so quote those that have spaces. Backslashes may separate folders.

    Args:
        files: A path, or a list of paths.
        names: For each field, the name of a dataset, or of a group with one dataset a sample.
        batch_size: The rows of one rank's batch.
        threads: How many inflate gzip's chunks. By default the number is tuned.
        **order: `shuffle`, `seed`, `rank`, `size`, `epochs` and `drop_last`, as for `ArraySource`.

    Raises:
        Unavailable: h5py is missing. Install the `hdf5` extra.
        FileNotFoundError: A file is missing, or is a broken link. The message lists the files that are there
            or gives the link's target, and names the line of a list.
        KeyError: A dataset is missing, or is behind a broken external or soft link.
        OSError: A file is truncated, is not HDF5, or is open for writing.
        ValueError: The fields differ in length, or the files' rows differ in shape.
        TypeError: The files differ in dtype, or hold Python objects.
    """

    def __init__(
        self,
        files: PathLike | Iterable[PathLike],
        names: str | Sequence[str],
        batch_size: int,
        *,
        threads: int | None = None,
        **order: Unpack[OrderSettings],
    ) -> None:
        names = [names] if isinstance(names, str) else list(names)
        if not names:
            raise ValueError("a source needs the name of at least one dataset")
        opener = _Opener()
        with opening():
            paths = [path for given in existing_files(files) for path in opener.files_in(given)]
            with unchanged(paths):
                by_file = [opener.parts(path, names) for path in paths]
        # A group without samples cannot say what a row is.
        by_file = [parts for parts in by_file if len(parts[0].rows)] or by_file[:1]
        super().__init__(list(zip(*by_file, strict=True)), batch_size, threads, order)


class _Opener:
    """A file stays open in h5py only as long as a reader refers to one of its objects."""

    def __init__(self) -> None:
        self._h5py = library("h5py", "HDF5Source needs h5py", "hdf5")
        self._room = _MOST_BYTES_DECODED
        self._map = cache(lambda name: MappedFile(Path(name)))

    def files_in(self, path: Path) -> list[Path]:
        is_data = path.suffix.lower() in _SUFFIXES or self._h5py.is_hdf5(path)
        return [path] if is_data else listed_files(path)

    def parts(self, path: Path, names: Sequence[str]) -> list[Part]:
        file = checks.open_file(path)
        parts = [self._part(file, name, f"{name!r} in {path}") for name in names]
        require_equal_lengths([(part.name, len(part.rows)) for part in parts])
        checks.require_same_samples(
            [(it.name, it.rows.names) for it in parts if isinstance(it.rows, Samples)]
        )
        return parts

    def _part(self, file: Any, name: str, what: str) -> Part:
        if (found := file.get(name)) is None or isinstance(found, self._h5py.Datatype):
            checks.require_no_broken_link(file, name, what)
            raise KeyError(f"no dataset {name!r} in {file.filename}, which has {listing(self._names(file))}")
        checks.require_current(found.file)  # another file, behind an external link
        mapped = self._map(found.file.filename)
        files: list[WatchedFile] = [mapped]
        if isinstance(found, self._h5py.Group):
            samples = Samples(found, what)
            return Part(what, files, samples.row, samples)
        if not found.shape:
            raise ValueError(f"{what} is 0-d, and has no rows")
        files += map(WatchedFile, set(checks.require_data(found, what)))
        row = row_of(found, 1, what)
        if (offset := offset_of(found)) is not None:
            return Part(what, files, row, np.ndarray(found.shape, found.dtype, mapped.mapping, offset))
        if (nbytes := len(found) * bytes_of(row)) <= min(self._room, _MOST_BYTES_DECODED // 4):
            self._room -= nbytes
            with naming(what):
                return Part(what, files, row, found[()].astype(row.dtype, copy=False))
        return Part(what, files, row, for_dataset(found, what))

    def _names(self, file: Any) -> Iterator[str]:
        """Level by level, so that a group's many samples come last."""
        groups = [file]
        for group in groups:
            for name, member in group.items():
                yield f"{group.name}/{name}".lstrip("/")
                if isinstance(member, self._h5py.Group):
                    groups.append(member)


def row_of(dataset: Any, axis: int, what: str) -> Field:
    return row_field(dataset.shape[axis:] + dataset.dtype.shape, dataset.dtype.base, what)


@contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{what} cannot be read: {error}") from error


def _is_stored_as_numpy_would(dataset: Any) -> bool:
    """Not, for example, a 12-bit integer, which HDF5 converts as it reads."""
    from h5py import h5t

    return bool(dataset.id.get_type() == h5t.py_create(dataset.dtype, logical=True))


def offset_of(dataset: Any) -> int | None:
    """Where in its file the dataset lies as a C-contiguous array, if it does."""
    plain = not (dataset.chunks or dataset.external or dataset.is_virtual)
    written = dataset.id.get_storage_size() == dataset.size * dataset.dtype.itemsize > 0
    return dataset.id.get_offset() if plain and written and _is_stored_as_numpy_would(dataset) else None


class Selected:
    """Through h5py, which reads any dataset, but on one thread at a time."""

    def __init__(self, dataset: Any, what: str) -> None:
        self._dataset, self._what = dataset, what

    def __len__(self) -> int:
        return len(self._dataset)

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> Iterator[Task]:
        order = np.argsort(rows)
        for start in range(0, len(order), _MOST_SELECTED):
            some = order[start : start + _MOST_SELECTED]
            yield partial(self._select, rows[some], out, places[some])

    def _select(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> None:
        first, end = rows[0], rows[-1] + 1
        with naming(self._what):
            out[places] = self._dataset[slice(first, end) if end - first == len(rows) else rows]


class Inflated(Selected):
    """Takes gzip's chunks raw, and inflates them outside h5py's lock."""

    def __init__(self, dataset: Any, what: str, shuffled: bool) -> None:
        super().__init__(dataset, what)
        self._shuffled, self._dtype, self._chunk = shuffled, dataset.dtype, dataset.chunks
        starts = map(range, itertools.repeat(0), dataset.shape[1:], dataset.chunks[1:])
        self._corners = list(itertools.product(*starts))

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> Iterator[Task]:
        for band, some in grouped(rows // self._chunk[0]):
            yield partial(self._read_band, band * self._chunk[0], rows[some], out, places[some])

    def _read_band(self, top: int, rows: Numbers, out: NDArray[Any], places: Numbers) -> None:
        for corner in self._corners:
            if (chunk := self._inflate((top, *corner))) is None:
                order = np.argsort(rows)
                return self._select(rows[order], out, places[order])
            window = out[:, *(slice(at, at + size) for at, size in zip(corner, chunk.shape[1:], strict=True))]
            window[places] = chunk[:, *map(slice, window.shape[1:])][rows - top]

    def _inflate(self, corner: tuple[int, ...]) -> NDArray[Any] | None:
        """None leaves the chunk to HDF5: one that skipped a filter, or a damaged one, which it reports."""
        with naming(self._what):
            skipped, raw = self._dataset.id.read_direct_chunk(corner)
        width = self._dtype.itemsize
        nbytes = math.prod(self._chunk) * width
        try:
            data = np.frombuffer(b"" if skipped else zlib_ng.decompress(raw, bufsize=nbytes), np.uint8)
        except zlib_ng.error:  # type: ignore[misc]  # its stub has this as an instance
            return None
        if len(data) != nbytes:
            return None
        if self._shuffled:
            data = np.ascontiguousarray(data.reshape(width, -1).T)
        return np.ndarray(self._chunk, self._dtype, data)


def for_dataset(dataset: Any, what: str) -> Selected:
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    if filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) and not dataset.dtype.shape:
        chunks = math.prod(
            -(-extent // size) for extent, size in zip(dataset.shape, dataset.chunks, strict=True)
        )
        if _is_stored_as_numpy_would(dataset) and dataset.id.get_num_chunks() == chunks:
            return Inflated(dataset, what, _SHUFFLE in filters)
    return Selected(dataset, what)


def _by_number(name: str) -> tuple[list[str | int], str]:
    """So that "2" comes before "10", and "image_2" before "image_10"."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


class Samples:
    """A group with one dataset a sample."""

    def __init__(self, group: Any, what: str) -> None:
        self._group, self._what = group, what
        as_written = group.id.get_create_plist().get_link_creation_order()
        self.names: list[str] = list(group) if as_written else sorted(group, key=_by_number)
        self.row = self._open(0)[1] if self.names else Field((), np.dtype(np.uint8))

    def __len__(self) -> int:
        return len(self.names)

    def _name(self, number: int) -> str:
        return f"sample {self.names[number]!r} of {self._what}"

    def _open(self, number: int) -> tuple[Any, Field]:
        """By h5py's low-level calls, which take a third of the time."""
        from h5py import h5d

        try:
            dataset = h5d.open(self._group.id, self.names[number].encode(errors="surrogateescape"))
        except KeyError as error:
            checks.require_no_broken_link(self._group, self.names[number], self._name(number))
            raise ValueError(f"{self._name(number)} is not a dataset") from error
        if dataset.shape is None:
            raise ValueError(f"{self._name(number)} has no data")
        return dataset, row_of(dataset, 0, self._name(number))

    def tasks(self, rows: Numbers, out: NDArray[Any], places: Numbers) -> list[Task]:
        return [partial(self._read, rows.tolist(), out, places.tolist())]  # threads would only queue for h5py

    def _read(self, rows: list[int], out: NDArray[Any], places: list[int]) -> None:
        from h5py import h5s, h5t

        for number, place in zip(rows, places, strict=True):
            raise_if_abandoned()
            dataset, row = self._open(number)
            require_like(row, self._name(number), self.row, self._name(0))
            element = np.dtype((out.dtype, dataset.dtype.shape))
            with naming(self._name(number)):
                dataset.read(h5s.ALL, h5s.ALL, out[place, ...], h5t.py_create(element))
