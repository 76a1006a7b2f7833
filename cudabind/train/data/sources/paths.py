"""Finds the files that a source is given, also through a text file that lists them."""

import codecs
import errno
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

PathLike = str | os.PathLike[str]

_MOST_LISTED = 20


def listing(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _MOST_LISTED + 1))
    return ", ".join(first[:_MOST_LISTED]) + ", and more" * (len(first) > _MOST_LISTED) or "nothing"


def expanded(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a name such as "~data.npy"


def missing_file(path: Path, wanted_by: str = "") -> FileNotFoundError:
    if os.path.islink(path) and not os.path.exists(path):
        return FileNotFoundError(errno.ENOENT, f"{wanted_by}Broken link to {os.readlink(path)}", str(path))
    folder = next(each for each in (path, *path.parents) if os.path.isdir(each))
    cause = f"{wanted_by}No such file ({folder} has {listing(sorted(os.listdir(folder)))})"
    return FileNotFoundError(errno.ENOENT, cause, str(path))


def existing_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """One path or several, each of a file that is there."""
    found = list(map(expanded, [paths] if isinstance(paths, str | os.PathLike) else paths))
    if not found:
        raise ValueError("the list of files is empty")
    for path in found:
        if not path.is_file():
            raise missing_file(path)
    return found


_WORD = re.compile(r"""#.*|"([^"]*)"|'([^']*)'|(\S+)""")


def listed_files(path: Path) -> list[Path]:
    """Those that a text file names, as the `source` of Caffe's HDF5Data layer does."""
    found = []
    try:
        with open(path, encoding=_encoding_of(path)) as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise UnicodeError
                found += _files_on(line.strip(), path.parent, f"line {number} of {path}")
    except UnicodeError:
        raise OSError(f"{path} cannot be read as HDF5, nor as a list of files in UTF-8 or UTF-16") from None
    if not found:
        raise OSError(f"{path} cannot be read as HDF5, and lists no files")
    return found


def _encoding_of(path: Path) -> str:
    """Windows PowerShell's `>` writes UTF-16."""
    with open(path, "rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _files_on(line: str, folder: Path, where: str) -> list[Path]:
    """Caffe splits at any white space, but a line that names one file may have spaces in it."""
    if not line or line.startswith("#"):
        return []
    if whole := _find(line, folder, where):
        return [whole]
    names = [name for groups in _WORD.findall(line) if (name := "".join(groups))]
    files = [_find(name, folder, where) for name in names]
    if None in files:
        name = names[files.index(None)] if any(files) or len(names) == 1 else line
        raise missing_file(folder / expanded(name), f"{where} names {name!r}. ")
    return [file for file in files if file]


def _find(name: str, folder: Path, where: str) -> Path | None:
    """Caffe starts from the working directory, and a list that travels with its data from its own folder."""
    for path in map(expanded, (name, name.replace("\\", "/"))):
        if places := [place for place in (path, folder / path) if os.path.isfile(place)]:
            if not places[0].samefile(places[-1]):
                raise ValueError(
                    f"{where} is ambiguous: {name!r} is both in the working directory, {Path.cwd()}, and "
                    "beside the list. Write the whole path."
                )
            return places[0]
    return None
