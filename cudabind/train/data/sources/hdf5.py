"""Batches from HDF5 files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from cudabind.errors import Unavailable
from cudabind.train.data.sources import hdf5_checks as checks
from cudabind.train.data.sources import hdf5_readers as readers
from cudabind.train.data.sources.file_changes import MappedFile, WatchedFile, unchanged
from cudabind.train.data.sources.files import FileSource, Part, opening, require_equal_lengths
from cudabind.train.data.sources.hdf5_links import require_no_broken_link
from cudabind.train.data.sources.paths import PathLike, existing_files, listed_files, listing
from cudabind.train.data.sources.protocol import bytes_of
from cudabind.train.data.sources.rows import OrderSettings

# Reading a row means decoding its whole chunk, so small datasets, such as labels, are decoded once.
_MOST_BYTES_DECODED = 256 << 20
# A file with such a name is damaged if it is not HDF5. Any other is a list.
_SUFFIXES = ".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat"


class HDF5Source(FileSource):
    """Batches from one HDF5 file, or from several that count as joined end to end. Needs h5py.

    A text file among `files` stands for those that it lists, as in Caffe.
    `names` has a name for each field: of a dataset, or of a group with one dataset a sample. Contiguous
    datasets are mapped. `threads` threads inflate gzip's chunks; by default their number is tuned.
    The other keywords are as for `ArraySource`. The files stay open until `close`, and reading one that has
    been written to raises OSError.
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
        try:
            import h5py
        except ImportError as error:
            raise Unavailable("HDF5Source needs h5py: install cudabind's hdf5 extra") from error
        self._h5py = h5py
        self._room = _MOST_BYTES_DECODED
        self._mapped: dict[str, MappedFile] = {}

    def files_in(self, path: Path) -> list[Path]:
        is_data = path.suffix.lower() in _SUFFIXES or self._h5py.is_hdf5(path)
        return [path] if is_data else listed_files(path)

    def parts(self, path: Path, names: Sequence[str]) -> list[Part]:
        file = checks.open_file(path)
        parts = [self._part(file, name, f"{name!r} in {path}") for name in names]
        require_equal_lengths([(part.name, len(part.rows)) for part in parts])
        checks.require_same_samples(parts)
        return parts

    def _part(self, file: Any, name: str, what: str) -> Part:
        if (found := file.get(name)) is None or isinstance(found, self._h5py.Datatype):
            require_no_broken_link(file, name, what)
            raise KeyError(f"no dataset {name!r} in {file.filename}, which has {listing(self._names(file))}")
        checks.require_current(found.file)  # another file, behind an external link
        mapped = self._map(found.file.filename)
        files: list[WatchedFile] = [mapped]
        if isinstance(found, self._h5py.Group):
            samples = readers.Samples(found, what)
            return Part(what, files, samples.row, samples)
        if not found.shape:
            raise ValueError(f"{what} is 0-d, and has no rows")
        files += map(WatchedFile, set(checks.require_data(found, what)))
        row = readers.row_of(found, 1, what)
        if (offset := readers.offset_of(found)) is not None:
            return Part(what, files, row, np.ndarray(found.shape, found.dtype, mapped.mapping, offset))
        if (nbytes := len(found) * bytes_of(row)) <= min(self._room, _MOST_BYTES_DECODED // 4):
            self._room -= nbytes
            with readers.naming(what):
                return Part(what, files, row, found[()].astype(row.dtype, copy=False))
        return Part(what, files, row, readers.for_dataset(found, what))

    def _map(self, name: str) -> MappedFile:
        if name not in self._mapped:
            self._mapped[name] = MappedFile(Path(name))
        return self._mapped[name]

    def _names(self, file: Any) -> Iterator[str]:
        """Level by level, so that a group's many samples come last."""
        groups = [file]
        for group in groups:
            for name, member in group.items():
                yield f"{group.name}/{name}".lstrip("/")
                if isinstance(member, self._h5py.Group):
                    groups.append(member)
