"""Finds the files behind paths, folders and indexes, and which of them has each tensor."""

from __future__ import annotations

import difflib
import json
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cudabind.errors import BadFile
from cudabind.files.reading import OpenFile

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


@dataclass(frozen=True, kw_only=True)
class TensorList:
    """What safetensors files hold. Get one from `list_tensors`."""

    shapes: dict[str, tuple[int, ...]]
    """The shapes by name, in the order in which the tensors are stored."""
    dtypes: dict[str, np.dtype[Any]]
    """The dtypes by name, in the same order."""
    metadata: dict[str, str]
    """The metadata of all the files together."""


def list_tensors(paths: Paths) -> TensorList:
    """Return the names, shapes and dtypes that `load_tensors` would load. It reads only the headers.

    Args:
        paths: As for `load_tensors`.

    Raises:
        BadFile: A header or an index is corrupt, or a shard is missing.
        FileNotFoundError: A path does not exist.
    """
    with ExitStack() as stack:
        found = find_tensors(stack, paths, None)
        kinds = {name: file.kinds[name] for name, file in found.tensors.items()}
        return TensorList(
            shapes={name: kind.shape for name, kind in kinds.items()},
            dtypes={name: kind.dtype for name, kind in kinds.items()},
            metadata={key: value for file in found.files for key, value in file.metadata.items()},
        )


class Found:
    def __init__(self, given: list[Path]) -> None:
        self.files: list[OpenFile] = []
        self.tensors: dict[str, OpenFile] = {}  # in the order of the files, and of their contents
        self.unopened: list[str] = []  # the names in shards that were not needed
        self._given = given

    def add(self, file: OpenFile, names: Collection[str]) -> None:
        self.files.append(file)
        for name in names:
            if name not in file.kinds:
                raise BadFile(f"{file.path} lacks {name!r}, which its index puts there")
            if name in self.tensors:
                raise BadFile(f"{name!r} is in both {self.tensors[name].path} and {file.path}")
        self.tensors |= dict.fromkeys(sorted(names, key=file.starts.__getitem__), file)

    def lacking(self, name: str) -> BadFile:
        known = [*self.tensors, *self.unopened]
        alike = [each for each in known if each.endswith(f".{name}") or str(name).endswith(f".{each}")]
        hint = "".join(
            f". It has {each!r}" for each in alike[:1] or difflib.get_close_matches(str(name), known, 1)
        )
        return BadFile(f"{', '.join(map(str, self._given))} has no tensor {name!r}{hint}")


def find_tensors(stack: ExitStack, paths: Paths, wanted: Collection[str] | None) -> Found:
    """Opens the files, but of an index only the shards that have something `wanted`."""
    listed = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    if not (given := [Path(os.path.expanduser(os.fsdecode(path))) for path in listed]):
        raise ValueError("the list of files is empty")
    found = Found(given)
    for path in (each for one in given for each in _files_in(one)):
        if path.suffix != ".json":
            found.add(file := stack.enter_context(OpenFile(path)), file.kinds)
            continue
        for shard, names in _shards_of(path).items():
            if wanted is not None and not any(name in wanted for name in names):
                found.unopened += names
            elif not shard.exists():
                raise BadFile(f"{shard} is missing, but {path.name} puts {names[0]!r} there")
            else:
                found.add(stack.enter_context(OpenFile(shard)), names)
    return found


def _files_in(path: Path) -> list[Path]:
    if not stat.S_ISDIR(path.stat().st_mode):
        return [path]
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    # In the order in which transformers looks.
    usual = [name for name in ("model.safetensors", "model.safetensors.index.json") if name in names]
    if len(chosen := usual[:1] or indexes or files) != 1:
        listed = (
            f"has {', '.join(chosen)}: give the files that you mean" if chosen else "has no safetensors file"
        )
        raise BadFile(f"the folder {path} {listed}")
    return [path / chosen[0]]


def _shards_of(index: Path) -> dict[Path, list[str]]:
    shards: dict[str, list[str]] = {}
    try:
        for name, shard in json.loads(index.read_bytes())["weight_map"].items():
            shards.setdefault(shard, []).append(name)
        relative = [Path(shard) for shard in sorted(shards)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadFile(f"{index} is no index with a weight_map of names and files: {error}") from None
    for shard in relative:
        if shard.is_absolute() or ".." in shard.parts:
            raise BadFile(f"{index} names {shard}, which is outside its folder")
    return {index.parent / shard: shards[shard] for shard in sorted(shards)}
