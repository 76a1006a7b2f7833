"""Refuses HDF5 files that would give wrong rows without complaint, and explains links that lead nowhere."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cudabind.train.data.sources.paths import existing_files, listing

_MOST_LINKS = 16  # in a chain, as in HDF5

_Words = list[str | int]

# By device and inode: the number that HDF5 gives a file until all its handles are closed, and its time then.
_first_seen: dict[tuple[int, int], tuple[object, int]] = {}


def open_file(path: Path) -> Any:
    import h5py

    try:
        file = h5py.File(path, "r")
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise type(error)(
                f"{path} is open for writing elsewhere: close it there first. {error}"
            ) from error
        raise type(error)(f"{path} cannot be read as HDF5: {error}") from error
    require_current(file)
    return file


def require_current(file: Any) -> None:
    """All of a process's handles on one file share HDF5's caches, which may not be what the file holds."""
    if file.mode != "r":
        raise OSError(f"{file.filename} is open for writing in this process: close that h5py.File first")
    status = os.stat(file.filename)
    key, now = (status.st_dev, status.st_ino), (file.id.fileno, status.st_mtime_ns)
    if _first_seen.setdefault(key, now)[0] != now[0]:
        _first_seen[key] = now
    if _first_seen[key] != now or file.id.get_filesize() != status.st_size:
        raise OSError(
            f"{file.filename} was written to while this process had it open, and HDF5 would give stale rows: "
            "first close the earlier HDF5Source or h5py.File"
        )


def require_data(dataset: Any, what: str) -> list[Path]:
    """Of a dataset whose bytes lie elsewhere. Returns the files that hold them."""
    if dataset.is_virtual:
        return list(_virtual_sources(dataset, what))
    return list(_raw_files(dataset, what)) if dataset.external else []


def _virtual_sources(virtual: Any, what: str) -> Iterator[Path]:
    """HDF5 would give the fill value for the rows of a file or a dataset that is not there."""
    folder = Path(virtual.file.filename).parent
    by_file = defaultdict[str, set[str]](set)
    for it in virtual.virtual_sources():
        if not ("%" in it.file_name + it.dset_name or "HDF5_VDS_PREFIX" in os.environ):
            by_file[it.file_name].add(it.dset_name)  # HDF5 alone knows where the others are
    for file_name, names in by_file.items():
        places = [folder / file_name, Path(file_name), folder / Path(file_name).name]
        if file_name == ".":
            places = [Path(virtual.file.filename)]
        (path,) = existing_files(next(filter(Path.exists, places), places[0]))
        with open_file(path) as file:
            for name in names:
                if not hasattr(source := file.get(name), "is_virtual"):
                    require_no_broken_link(file, name, f"{name!r} in {path}, which {what} needs,")
                    raise KeyError(
                        f"no dataset {name!r} in {path}, which has {listing(file)}: {what} needs it"
                    )
                yield from require_data(source, what)
        if file_name != ".":
            yield path


def _raw_files(dataset: Any, what: str) -> Iterator[Path]:
    """HDF5 would give zeros for what a raw file lacks. It does report a missing one."""
    folder, left = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())), dataset.nbytes
    for name, offset, size in dataset.external:
        path, needed = folder / name, min(size, left)
        if needed and path.is_file():
            if (found := path.stat().st_size) < offset + needed:
                raise OSError(
                    f"{path} is truncated: it has {found} bytes, and {what} needs {offset + needed}"
                )
            yield path
        left -= needed


def require_same_samples(groups: Sequence[tuple[str, list[str]]]) -> None:
    """Otherwise a sample that one group lacks would shift its labels against the other's images."""
    for (first, firsts), (second, seconds) in itertools.pairwise(groups):
        if (place := _first_mismatch(list(map(_words, firsts)), list(map(_words, seconds)))) is not None:
            one, other = firsts[place], seconds[place]
            raise ValueError(f"the samples do not match: {first} has {one!r} where {second} has {other!r}")


def _words(name: str) -> _Words:
    return [int(number) if number else word for number, word in re.findall(r"([0-9]+)|([^\W0-9_]+)", name)]


def _first_mismatch(firsts: list[_Words], seconds: list[_Words]) -> int | None:
    """Pairs "t1_007" with "seg_7", and "ant_image" with "ant_mask"."""
    if len(firsts) == 1:  # where nothing shows which part of a name is the sample's
        one, other = _numbers(firsts[0]), _numbers(seconds[0])
        return 0 if one and other and set(one).isdisjoint(other) else None
    if _keys(firsts) == _keys(seconds):
        return None
    pairs = zip(_keys(_without_shared_ends(firsts)), _keys(_without_shared_ends(seconds)), strict=True)
    return next((place for place, (a, b) in enumerate(pairs) if a != b), None)


def _numbers(words: _Words) -> tuple[int, ...]:
    return tuple(word for word in words if isinstance(word, int))


def _keys(names: list[_Words]) -> Sequence[object]:
    """The numbers alone, if they tell the names apart."""
    numbers = list(map(_numbers, names))
    return numbers if all(numbers) and len(set(numbers)) == len(names) else names


def _without_shared_ends(names: list[_Words]) -> list[_Words]:
    for _ in ("from the front", "from the back"):
        shared = list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False)))
        names = [words[len(shared) :][::-1] for words in names]
    return names


def require_no_broken_link(group: Any, name: str, what: str) -> None:
    """For a name that could not be opened, which h5py reports as if it were not there."""
    import h5py

    soft = None
    for _ in range(_MOST_LINKS):
        group = group.file if name.startswith("/") else group
        for step in filter(None, name.split("/")):
            encoded = step.encode(errors="surrogateescape")
            if not (isinstance(group, h5py.Group) and group.id.links.exists(encoded)):
                link = None
                break
            if (member := group.get(step)) is None:
                link = group.get(step, getlink=True)
                break
            group = member
        else:
            return
        if isinstance(link, h5py.ExternalLink):
            raise KeyError(
                f"{what} is behind a broken external link: {posixpath.join(group.name, step)} points to "
                f"{link.path!r} in {link.filename}. That file is missing, is open for writing, or lacks it."
            )
        if not isinstance(link, h5py.SoftLink):
            break
        soft = name = link.path
    if soft is not None:
        raise KeyError(f"{what} is behind a broken soft link, which points to {soft!r}")
