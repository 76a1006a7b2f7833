"""Batches from .npy files."""

import mmap
import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from cudabind.train.sources.files import FileSource, MappedFile, Part, PathLike, existing_files
from cudabind.train.sources.protocol import row_field
from cudabind.train.sources.rows import OrderSettings


class NpySource(FileSource):
    """Batches from .npy files, which are mapped and so may be larger than memory.

    `fields` has a path for each field, or a list of paths for a field that runs through several files.
    `order` is as for `ArraySource`.
    """

    def __init__(
        self,
        fields: PathLike | Sequence[PathLike | Iterable[PathLike]],
        batch_size: int,
        **order: Unpack[OrderSettings],
    ) -> None:
        given = [fields] if isinstance(fields, str | os.PathLike) else fields
        parts = [[_map(path) for path in existing_files(paths)] for paths in given]
        if not parts:
            raise ValueError("a source needs at least one file")
        super().__init__(parts, batch_size, 1, order)


def _map(path: Path) -> Part:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise _explained(path, str(error)) from error
    if not array.ndim:
        raise ValueError(f"{path} is 0-d, and has no rows")
    assert isinstance(array.base, mmap.mmap)
    row = row_field(array.shape[1:], array.dtype, str(path))
    return Part(str(path), MappedFile(path, array.base), row, np.asarray(array))


def _explained(path: Path, cause: str) -> Exception:
    if "Python objects" in cause:
        return TypeError(f"{path} holds Python objects: convert it to a dtype of fixed size")
    if "EOF" in cause or "greater than file size" in cause:
        return ValueError(f"{path} is truncated: it ends after {path.stat().st_size} bytes")
    if zipfile.is_zipfile(path):
        return ValueError(
            f"{path} is an .npz archive, which cannot be mapped: give its arrays to ArraySource"
        )
    return ValueError(f"{path} is not an .npy file: {cause}")
