"""Refuses HDF5 files that would be read without complaint, but give wrong rows."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cudabind.train.sources.files import Part, existing_files, listing
from cudabind.train.sources.hdf5_readers import Samples


def open_file(path: Path) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise type(error)(f"{path} cannot be read as HDF5: {error}") from error


def require_virtual_sources(virtual: Any, what: str) -> None:
    """HDF5 would give the fill value for the rows of a file or a dataset that is not there."""
    folder = Path(virtual.file.filename).parent
    for file_name, name in {(it.file_name, it.dset_name) for it in virtual.virtual_sources()}:
        if "%" in file_name + name or "HDF5_VDS_PREFIX" in os.environ:  # HDF5 alone knows where those are
            continue
        places = [folder / file_name, Path(file_name), folder / Path(file_name).name]
        if file_name == ".":
            places = [Path(virtual.file.filename)]
        (path,) = existing_files(next(filter(Path.exists, places), places[0]))
        with open_file(path) as file:
            if name not in file:
                raise KeyError(f"no dataset {name!r} in {path}, which has {listing(file)}: {what} needs it")


def require_external_bytes(dataset: Any, what: str) -> None:
    """HDF5 would give zeros for what a raw file lacks. It does report a missing one."""
    folder, left = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())), dataset.nbytes
    for name, offset, size in dataset.external:
        path, needed = folder / name, min(size, left)
        if needed and path.is_file() and (found := path.stat().st_size) < offset + needed:
            raise OSError(f"{path} is truncated: it has {found} bytes, and {what} needs {offset + needed}")
        left -= needed


def require_same_samples(parts: Sequence[Part]) -> None:
    """Otherwise a sample that one group lacks would shift its labels against the other's images."""
    groups = [(part.name, part.rows.names) for part in parts if isinstance(part.rows, Samples)]
    for (first, firsts), (second, seconds) in itertools.pairwise(groups):
        for one, other, a, b in zip(firsts, seconds, _keys(firsts), _keys(seconds), strict=True):
            if a != b:
                raise ValueError(
                    f"the samples do not match: {first} has {one!r} where {second} has {other!r}"
                )


def _keys(names: list[str]) -> Sequence[object]:
    """The words and numbers that tell the names apart, or the numbers if they suffice.

    So "t1_007" goes with "seg_7", and "ant_image" with "ant_mask".
    """
    words = [
        [int(number) if number else word for number, word in re.findall(r"([0-9]+)|([^\W0-9_]+)", name)]
        for name in names
    ]
    for _ in ("from the front", "from the back"):
        shared = sum(1 for _ in itertools.takewhile(_all_alike, zip(*words, strict=False)))
        words = [each[shared:][::-1] for each in words]
    numbers = [tuple(word for word in each if isinstance(word, int)) for each in words]
    return numbers if all(numbers) and len(set(numbers)) == len(names) else words


def _all_alike(words: tuple[object, ...]) -> bool:
    return len(set(words)) == 1
