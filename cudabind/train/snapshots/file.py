"""A snapshot, and its safetensors file. The format is described in docs/snapshots.md."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32, crc32_combine  # several times as fast as zlib's

from cudabind.core import Buffer, Stream
from cudabind.errors import BadFile, OutOfMemory, SnapshotError, Unavailable
from cudabind.files import Saving, TensorList, list_tensors, load_tensors, save_tensors
from cudabind.train.distributed.peers import Arrays
from cudabind.train.optim.update import STEPS
from cudabind.train.snapshots.extras import CALLBACK, flattened, nested
from cudabind.train.snapshots.packing import DTYPES, unpack

VERSION = 2
_PLAIN = ("position", "random_state", "batch_size", "batches_per_epoch", "data")  # of a rank, in the header
_LARGE = ("weights/", "optimizer/")  # the tensors that may stay on a device
# Version 1 has none of those after "ranks".
_HEADER = ("iteration", "updates", "rule", "ranks", "frozen", "aliases", "dtypes", "loss_prefix")


@dataclass(frozen=True, kw_only=True, eq=False)
class RankState:
    """The part of a `Snapshot` that differs between ranks."""

    position: int | None
    """Of its batches, if they can seek."""
    losses: list[float]
    """Those over which its loss is smoothed."""
    random_state: Any
    """Its model's `random_state`."""
    buffers: Arrays
    """Its model's buffers, by name."""
    exchange: Arrays = field(default_factory=dict)
    """What the exchange keeps, if anything."""
    batch_size: int | None = None
    """The rows of its full batches, if they came from a prefetcher."""
    batches_per_epoch: int | None = None
    """Of its source, if that is known."""
    data: dict[str, Any] | None = None
    """The length and the order of its data, and its first unseen row, as far as the source tells them."""
    states: dict[str, Arrays] = field(default_factory=dict)
    """Extra state and the callbacks', packed into arrays. What equals rank 0's is left out."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Snapshot:
    """All that resuming needs. Get one from `Solver.snapshot` or `Snapshot.read`."""

    iteration: int
    """The steps that had been taken."""
    updates: int
    """The steps that were not skipped."""
    rule: str
    """The name of the optimizer's class, such as "Adam"."""
    weights: Arrays
    """By name, frozen ones included."""
    optimizer: Arrays
    """By "slot/name"."""
    ranks: list[RankState]
    """Each rank's own state, by rank."""
    frozen: list[str] = field(default_factory=list)
    """The names of the weights that are not trained."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names of tied weights and buffers, each with the name that is stored."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """For weights that are stored as float32 masters, the dtype in which the model holds them."""
    loss_prefix: str | None = None
    """How the names of a loss module's entries start. Empty without one, and None if that is not known."""

    def callback_state(self, name: str) -> Any:
        """A new copy of what a callback's `state_dict` gave on rank 0.

        Args:
            name: The name of the callback's class.

        Raises:
            KeyError: The snapshot has no such state.
        """
        states = _within(CALLBACK, self.ranks[0].states)
        if name not in states:
            raise KeyError(f"the snapshot has no state for a callback {name!r}, only for {list(states)}")
        return unpack(states[name])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a file, and wait until it is on the disk.

        Args:
            path: Whatever goes wrong, this holds the old file or the new one.

        Raises:
            SnapshotError: The file cannot be written.
        """
        with writing(path):
            self._save(path, None).result()

    def _save(
        self,
        path: str | os.PathLike[str],
        stream: Stream | None,
        allow_unsound: Callable[[], object] = lambda: None,
    ) -> Saving:
        """Its tensors may be buffers, of which only the optimizer's state can wait."""
        tensors = _under("weights/", self.weights) | _under("optimizer/", self.optimizer)
        ranks = []
        for rank, own in enumerate(self.ranks):
            tensors |= _under(f"ranks/{rank}/buffers/", own.buffers)
            tensors |= _under(f"ranks/{rank}/exchange/", own.exchange)
            tensors |= _under(f"ranks/{rank}/states/", flattened(own.states))
            losses = list(map(repr, own.losses))  # as text, since JSON has no NaN
            ranks.append({name: getattr(own, name) for name in _PLAIN} | {"losses": losses})
        require_storable(tensors)
        fields = {name: getattr(self, name) for name in _HEADER} | {"ranks": ranks}
        start = json.dumps(fields)[:-1]  # now, since the model may change its random state in place
        digest = Digest({name: (it.shape, it.dtype.newbyteorder("=")) for name, it in tensors.items()})
        # Masks and observers have infinities in frozen weights and in buffers.
        frozen = {f"weights/{name}" for name in self.frozen}
        digest.must_be_finite = {f"weights/{name}" for name in self.weights} - frozen
        digest.must_be_numbers = frozen | {
            f"ranks/{rank}/buffers/{name}" for rank, own in enumerate(self.ranks) for name in own.buffers
        }

        def header() -> str:
            return f'{start}, "sound": {json.dumps(digest.sound)}}}'

        def finish() -> dict[str, str]:
            if not digest.sound:
                allow_unsound()
            return _under("cudabind.", {"header": header(), "checksum": digest.checksum(header())})

        metadata = _under("cudabind.", {"version": str(VERSION), "header": header()})
        unchanged = [
            name
            for name, it in tensors.items()
            if isinstance(it, np.ndarray | np.generic) or name.startswith("optimizer/")
        ]
        return save_tensors(
            path, tensors, stream, metadata, unchanged=unchanged, inspect=digest.add, finish=finish
        )

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check a whole file, and wait until that is done. Needs no device.

        Raises:
            SnapshotError: The file is unreadable or corrupt, is no snapshot, or has a newer format.
        """
        return cls._load(path, None)

    @classmethod
    def _load(cls, path: str | os.PathLike[str], stream: Stream | None) -> Self:
        """With a stream whose device has room, its weights and its optimizer's state are new buffers."""
        path = os.path.expanduser(path)
        try:
            with open(path, "rb") as file:  # once, since another may be renamed onto it meanwhile
                alias = f"/proc/self/fd/{file.fileno()}"
                metadata = _within("cudabind.", (listed := list_tensors(alias)).metadata)
                _require_known(path, metadata.get("version"))
                tensors, digest = _read(alias, listed, None if metadata["version"] == "1" else stream)
        except OSError as error:
            raise SnapshotError(f"{path} cannot be read: {error.strerror or error}") from error
        except BadFile as error:
            raise SnapshotError(str(error).replace(alias, path)) from None
        if metadata.get("checksum") != digest.checksum(header := metadata.get("header", "")):
            raise SnapshotError(f"{path} is corrupt: its checksum does not match")
        fields = json.loads(header)
        fields["ranks"] = ranks = [
            RankState(
                **{name: own.get(name) for name in _PLAIN},
                losses=list(map(float, own["losses"])),
                buffers=_within(f"ranks/{rank}/buffers/", tensors),
                exchange=_within(f"ranks/{rank}/exchange/", tensors),
                states=nested(_within(f"ranks/{rank}/states/", tensors)),
            )
            for rank, own in enumerate(fields["ranks"])
        ]
        optimizer = _within("optimizer/", tensors)
        if metadata["version"] == "1":
            from_version_1(optimizer, [own.exchange for own in ranks], fields["rule"], fields["updates"])
        return cls(
            weights=_within("weights/", tensors),
            optimizer=optimizer,
            **{name: fields[name] for name in _HEADER if name in fields},
        )

    def __repr__(self) -> str:
        return f"Snapshot(iteration {self.iteration}, {self.rule}, {len(self.ranks)} rank(s))"


class Digest:
    """A snapshot's checksum, and whether it is sound, from pieces of its tensors that come in any order.

    `add` is the `inspect` of `load_tensors` and `save_tensors`.
    """

    def __init__(self, tensors: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        self._tensors = tensors
        self._pieces: dict[str, list[tuple[int, int, int]]] = {name: [] for name in tensors}
        self.must_be_finite: set[str] = set()
        self.must_be_numbers: set[str] = set()
        self.sound = True

    def add(self, name: str, offset: int, data: NDArray[np.uint8]) -> None:
        self._pieces[name].append((offset, len(data), crc32(data.data)))
        if name in self.must_be_finite or name in self.must_be_numbers:
            values = data.view(self._tensors[name][1])
            if not (np.isfinite(values) if name in self.must_be_finite else values == values).all():
                self.sound = False

    def checksum(self, header: str) -> str:
        crc = crc32(header.encode())
        for name, (shape, dtype) in sorted(self._tensors.items()):
            crc = crc32(f"{name} {_name_of(dtype)} {list(shape)}".encode(), crc)
            for _, nbytes, own in sorted(self._pieces[name]):
                crc = crc32_combine(crc, own, nbytes)
        return f"{crc:08x}"


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which is slow to get


def _read(path: str, listed: TensorList, stream: Stream | None) -> tuple[dict[str, Any], Digest]:
    layouts = {name: (shape, listed.dtypes[name]) for name, shape in listed.shapes.items()}
    small = {name: np.empty(*it) for name, it in layouts.items() if not name.startswith(_LARGE)}

    def load(stream: Stream | None) -> tuple[dict[str, Any], Digest]:
        digest = Digest(layouts)
        return load_tensors(path, stream, list(layouts), small, inspect=digest.add), digest

    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts.values())
    with suppress(OutOfMemory):  # another process may have been quicker
        if stream is not None and stream.device.has_room(nbytes):
            return load(stream)
    return load(None)


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"{os.path.expanduser(path)} could not be written: {error}") from error


def require_storable(tensors: Mapping[str, Buffer | NDArray[Any]]) -> None:
    for name, tensor in tensors.items():
        if _name_of(dtype := tensor.dtype) not in DTYPES:
            raise SnapshotError(
                f"a snapshot cannot hold {name!r}, which is {dtype}: only {', '.join(DTYPES)}"
            )


def is_marked_unsound(path: Path) -> bool:
    """Reads only the header. A file that has none is left for `read` to refuse."""
    try:
        return json.loads(list_tensors(path).metadata["cudabind.header"])["sound"] is False
    except (OSError, KeyError, ValueError, Unavailable):
        return False


def _require_known(path: object, version: str | None) -> None:
    if version is None:
        raise SnapshotError(f"{path} is a safetensors file, but no cudabind snapshot")
    if version.isdecimal() and int(version) > VERSION:
        raise SnapshotError(
            f"{path} has format version {version}, which is newer than this cudabind's {VERSION}: upgrade"
        )
    if version not in map(str, range(1, VERSION + 1)):
        raise SnapshotError(f"{path} is corrupt: its format version is {version!r}")


def _under(prefix: str, items: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: item for name, item in items.items()}


def _within(prefix: str, items: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): item for name, item in items.items() if name.startswith(prefix)}


def from_version_1(optimizer: Arrays, exchanges: list[Arrays], rule: str, updates: int) -> None:
    """Bring its tensors up to date.

    Format 1 had one count of AdamW's steps for all parameters, and averaging weighed ranks by their rows.
    """
    if rule == "AdamW":
        _add_steps(optimizer, updates)
    for state in exchanges:
        if rule == "AdamW" and "updates" in state:
            _add_steps(state, state["updates"].item())
        if "rows" in state and any(name.startswith("last mean/") for name in state):
            state["counts"] = state.pop("rows").astype(np.float64)


def _add_steps(state: Arrays, updates: int) -> None:
    """A parameter whose state is still blank has never been updated."""
    for key, squares in list(state.items()):
        slot, _, name = key.partition("/")
        if slot == "squares":
            state[f"{STEPS}/{name}"] = np.array(updates if squares.any() else 0, squares.dtype)
