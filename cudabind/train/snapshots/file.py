"""A snapshot in host memory, and its safetensors file. The format is described in docs/snapshots.md."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from cudabind.errors import SnapshotError
from cudabind.train.distributed.peers import Arrays
from cudabind.train.optim.update import STEPS
from cudabind.train.snapshots.extras import CALLBACK, flattened, nested
from cudabind.train.snapshots.packing import register_bfloat16, unpack

VERSION = 2
PARTIAL = ".partial"
DTYPES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
)
_PLAIN = ("position", "random_state", "batch_size", "batches_per_epoch", "data")  # of a rank, in the header
_NAMING = ("frozen", "aliases", "dtypes", "loss_prefix")  # in the header, but not in version 1


@dataclass(frozen=True, kw_only=True, eq=False)
class RankState:
    """The part of a `Snapshot` that differs between ranks."""

    position: int | None
    """Of its batches, if they can seek."""
    losses: list[float]
    """Those over which its loss is smoothed."""
    random_state: Any
    buffers: Arrays
    exchange: Arrays = field(default_factory=dict)
    """What the exchange keeps, if anything."""
    batch_size: int | None = None
    batches_per_epoch: int | None = None
    data: dict[str, Any] | None = None
    """The length and the order of its data, and its first unseen row, as far as the source tells them."""
    states: dict[str, Arrays] = field(default_factory=dict)
    """Extra state and the callbacks', packed into arrays. What equals rank 0's is left out."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Snapshot:
    """All that resuming needs. Get one from `Solver.snapshot` or `Snapshot.read`."""

    iteration: int
    updates: int
    """The steps that were not skipped."""
    rule: str
    """The name of the optimizer's class, such as "Adam"."""
    weights: Arrays
    """By name, frozen ones included."""
    optimizer: Arrays
    """By "slot/name"."""
    ranks: list[RankState]
    frozen: list[str] = field(default_factory=list)
    """The names of the weights that are not trained."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names of tied weights and buffers, each with the name that is stored."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """For weights that are stored as float32 masters, the dtype in which the model holds them."""
    loss_prefix: str | None = None
    """How the names of a loss module's entries start. Empty without one, and None if that is not known."""

    def callback_state(self, name: str) -> Any:
        """What `state_dict` gave on rank 0, for the callback whose class has this name. A new copy."""
        states = _within(CALLBACK, self.ranks[0].states)
        if (packed := states.get(name, states.get(f"cudabind.{name}"))) is None:
            raise KeyError(f"the snapshot has no state for a callback {name!r}, only for {list(states)}")
        return unpack(packed)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Blocks until the file is on the disk. Whatever goes wrong, `path` holds the old file or the new."""
        path = Path(path).expanduser()
        tensors = _under("weights/", self.weights) | _under("optimizer/", self.optimizer)
        ranks = []
        for rank, own in enumerate(self.ranks):
            tensors |= _under(f"ranks/{rank}/buffers/", own.buffers)
            tensors |= _under(f"ranks/{rank}/exchange/", own.exchange)
            tensors |= _under(f"ranks/{rank}/states/", flattened(own.states))
            losses = list(map(repr, own.losses))  # as text, since JSON has no NaN
            ranks.append({name: getattr(own, name) for name in _PLAIN} | {"losses": losses})
        tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        require_storable({name: array.dtype for name, array in tensors.items()})
        fields = {"iteration": self.iteration, "updates": self.updates, "rule": self.rule, "ranks": ranks}
        fields |= {name: getattr(self, name) for name in _NAMING} | {"sound": is_sound(self)}
        header = json.dumps(fields)
        metadata = {"version": str(VERSION), "header": header, "checksum": _checksum(header, tensors)}
        try:
            _replace(path, tensors, _under("cudabind.", metadata))
        except (OSError, safetensors.SafetensorError) as error:
            raise SnapshotError(f"{path} could not be written: {error}") from error

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check a whole file, and block until that is done. Needs no device."""
        path = os.path.expanduser(path)
        try:
            open(path, "rb").close()  # safetensors' own errors do not tell a folder or a permission
            with safetensors.safe_open(path, "numpy") as file:
                metadata = _within("cudabind.", file.metadata() or {})
                _require_known(path, metadata.get("version"))
                names = file.keys()
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    register_bfloat16()
                tensors = {name: file.get_tensor(name) for name in names}
        except OSError as error:
            raise SnapshotError(f"{path} cannot be read: {error.strerror or error}") from error
        except (safetensors.SafetensorError, AttributeError) as error:  # the second is for an odd dtype
            raise SnapshotError(f"{path} is corrupt, cut short or no safetensors file: {error}") from error
        if metadata.get("checksum") != _checksum(header := metadata.get("header", ""), tensors):
            raise SnapshotError(f"{path} is corrupt: its checksum does not match")
        fields = json.loads(header)
        ranks = [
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
            iteration=fields["iteration"],
            updates=fields["updates"],
            rule=fields["rule"],
            weights=_within("weights/", tensors),
            optimizer=optimizer,
            ranks=ranks,
            **{name: fields[name] for name in _NAMING if name in fields},
        )

    def __repr__(self) -> str:
        return f"Snapshot(iteration {self.iteration}, {self.rule}, {len(self.ranks)} rank(s))"


def require_storable(dtypes: Mapping[str, np.dtype[Any]]) -> None:
    for name, dtype in dtypes.items():
        if dtype.name not in DTYPES:
            raise SnapshotError(
                f"a snapshot cannot hold {name!r}, which is {dtype}: only {', '.join(DTYPES)}"
            )


def first_with_nan(arrays: Arrays) -> str | None:
    return next((name for name, array in arrays.items() if (array != array).any()), None)


def is_sound(snapshot: Snapshot) -> bool:
    """Whether it has no NaN, and no infinity in a trained weight. Masks and observers have them elsewhere."""
    frozen = set(snapshot.frozen)
    return not any(first_with_nan(own.buffers) for own in snapshot.ranks) and all(
        (array == array if name in frozen else np.isfinite(array)).all()
        for name, array in snapshot.weights.items()
    )


def is_marked_unsound(path: Path) -> bool:
    """Reads only the header. A file that has none is left for `read` to refuse."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})["cudabind.header"])["sound"] is False
    except (OSError, safetensors.SafetensorError, KeyError, ValueError):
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


def _checksum(header: str, tensors: Arrays) -> str:
    crc = zlib.crc32(header.encode())
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _replace(path: Path, tensors: Arrays, metadata: dict[str, str]) -> None:
    # A folder, since safetensors has a temporary file of its own, which a kill would leave nameless.
    folder = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    folder.mkdir()
    try:
        safetensors.numpy.save_file(tensors, new := folder / "new", metadata)
        new.chmod(folder.stat().st_mode & 0o666)  # by the umask, where safetensors makes it private
        _flush(new)
        new.replace(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
