"""Batches from .npy files."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

import numpy as np

from cudabind.train.data.sources.files import FileSource, MappedFile, Part, opening, unchanged
from cudabind.train.data.sources.paths import PathLike, existing_files, listing
from cudabind.train.data.sources.protocol import row_field
from cudabind.train.data.sources.rows import OrderSettings


class NpySource(FileSource):
    """Batches from `.npy` files, which are mapped and so may be larger than memory.

    Making the source waits for the files' headers. They stay mapped until `close`, and reading a file that
    has been written to raises `OSError`.

    Args:
        fields: A tuple with one entry for each field, or one such entry. An entry is a path, or a list of
            paths whose files count as joined end to end.
        batch_size: The rows of one rank's batch.
        **order: `shuffle`, `seed`, `rank`, `size`, `epochs` and `drop_last`, as for `ArraySource`.

    Raises:
        FileNotFoundError: A file is missing, or is a broken link. The message lists the files that are there,
            or gives the link's target.
        ValueError: A file is truncated or is no `.npy` file, the fields differ in length, or the rows of one
            field's files differ in shape.
        TypeError: One field's files differ in dtype, or a file holds Python objects.
    """

    def __init__(
        self,
        fields: PathLike | Iterable[PathLike] | tuple[PathLike | Iterable[PathLike], ...],
        batch_size: int,
        **order: Unpack[OrderSettings],
    ) -> None:
        with opening():
            given = fields if isinstance(fields, tuple) else (fields,)
            parts = [[_map(path) for path in existing_files(paths)] for paths in given]
        if not parts:
            raise ValueError("a source needs at least one file")
        if not isinstance(fields, tuple) and len({part.row for part in parts[0]}) > 1:
            rows = listing(f"{part.name} has {part.row.dtype} rows of {part.row.shape}" for part in parts[0])
            raise ValueError(f"a list of files is one field, but {rows}. For several fields, give a tuple.")
        super().__init__(parts, batch_size, 1, order)


def _map(path: Path) -> Part:
    try:
        with unchanged([path]):
            file, array = MappedFile(path), np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise _explained(path, str(error)) from error
    if not array.ndim:
        raise ValueError(f"{path} is 0-d, and has no rows")
    row = row_field(array.shape[1:], array.dtype, str(path))
    rows = np.ndarray(
        array.shape, array.dtype, file.mapping, array.offset, order="F" if np.isfortran(array) else "C"
    )
    return Part(str(path), [file], row, rows)


def _explained(path: Path, cause: str) -> Exception:
    if "Python objects" in cause:
        return TypeError(f"{path} holds Python objects: convert it to a dtype of fixed size")
    if any(sign in cause for sign in ("EOF", "empty file", "greater than file size")):
        return ValueError(f"{path} is truncated: it ends after {path.stat().st_size} bytes")
    if zipfile.is_zipfile(path):
        return ValueError(
            f"{path} is an .npz archive, which cannot be mapped: give its arrays to ArraySource"
        )
    return ValueError(f"{path} is not an .npy file: {cause}")
