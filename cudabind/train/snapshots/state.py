"""Moves a solver's state: from rank 0 to the others, into a snapshot, and back."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.comm import Comm
from cudabind.core import Buffer, Stream
from cudabind.errors import SnapshotError
from cudabind.train.model import Model
from cudabind.train.snapshots.file import Arrays, RankState, Snapshot, first_with_nan
from cudabind.train.stepping.results import Results
from cudabind.train.stepping.supply import Supply
from cudabind.train.stepping.update import Update

Buffers = Mapping[str, Buffer]


class State:
    def __init__(
        self,
        model: Model,
        update: Update,
        results: Results,
        supply: Supply,
        stream: Stream,
        comm: Comm | None,
        timeout: float | None,
    ) -> None:
        self._model: Any = model
        self._update, self._results, self._supply = update, results, supply
        self._stream, self._comm, self._timeout = stream, comm, timeout
        self._rank, self._size = (0, 1) if comm is None else (comm.rank, comm.size)

    def start(self) -> None:
        self._update.start_afresh(0)
        if self._comm is not None:
            extra = [*self._optional("frozen").values(), *self._optional("buffers").values()]
            for buffer in (self._model.parameters.weights, *extra):
                if buffer.size:
                    self._comm.broadcast(buffer.view(-1, np.uint8), stream=self._stream)
            # The model's kernels load in the first step, which would deadlock with a pending collective.
            self._stream.synchronize(self._timeout)

    def _optional(self, name: str) -> Mapping[str, Any]:
        return getattr(self._model, name, {})

    def _sections(self) -> tuple[Buffers, Buffers, Buffers]:
        """The weights, the optimizer's state and the model's buffers, under their names in a snapshot."""
        parameters = self._model.parameters
        weights = {name: parameters.weight(name) for name in parameters.shapes}
        optimizer = {
            f"{slot}/{name}": flat[parameters.span(name)].view(shape)
            for slot, flat in self._update.state.items()
            for name, shape in parameters.shapes.items()
        }
        return weights | dict(self._optional("frozen")), optimizer, self._optional("buffers")

    def _axes(self) -> tuple[Mapping[str, Any], ...]:
        """For each of the sections."""
        axes = self._optional("axes")
        slots = {f"{slot}/{name}": each for slot in self._update.state for name, each in axes.items()}
        return axes, slots, axes

    def _download(self, buffers: Buffers, axes: Mapping[str, Any]) -> Arrays:
        arrays = {name: self._stream.download(each, self._timeout) for name, each in buffers.items()}
        return {
            name: array.transpose(axes[name]) if name in axes else array for name, array in arrays.items()
        }

    def spoiled_buffer(self) -> str | None:
        """A forward pass may have put its NaN into one, as batch norm does. Waits."""
        self._stream.synchronize(self._timeout)
        with suppress(ValueError):  # a model may have buffers that it cannot give, and need no snapshots
            return first_with_nan(self._download(self._optional("buffers"), {}))
        return None

    def take(self) -> Snapshot | None:
        """The stream must be idle."""
        sections, axes = self._sections(), self._axes()
        own = {
            "position": self._supply.position,
            "losses": list(self._results.window),
            "random_state": getattr(self._model, "random_state", None),
        }
        fields = self._from_every_rank(own)
        buffers = self._buffers_of_every_rank(self._download(sections[2], axes[2]))
        if self._rank:
            return None
        return Snapshot(
            iteration=self._results.enqueued,
            updates=self._update.read_updates(self._timeout),
            rule=self._update.rule,
            weights=self._download(sections[0], axes[0]),
            optimizer=self._download(sections[1], axes[1]),
            ranks=[RankState(**each, buffers=theirs) for each, theirs in zip(fields, buffers, strict=True)],
        )

    def _all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        """A row from each rank."""
        if self._comm is None or self._size == 1 or not array.size:
            return np.stack([array] * self._size)
        stream = self._stream
        out = stream.device.empty((self._size, *array.shape), array.dtype, stream)
        self._comm.all_gather(stream.upload(array, timeout=self._timeout), out=out, stream=stream)
        return stream.download(out, self._timeout)

    def _from_every_rank(self, value: object) -> list[Any]:
        text = json.dumps(value).encode()
        longest = int(self._all_gather(np.array([len(text)])).max())
        return [
            json.loads(row.tobytes()) for row in self._all_gather(np.frombuffer(text.ljust(longest), "u1"))
        ]

    def _buffers_of_every_rank(self, own: Arrays) -> list[Arrays]:
        if self._size == 1 or not own:
            return [own] * self._size
        layout = np.dtype(
            [(f"f{number}", each.dtype, each.shape) for number, each in enumerate(own.values())]
        )
        packed = np.frombuffer(b"".join(each.tobytes() for each in own.values()), np.uint8)
        rows = np.frombuffer(self._all_gather(packed).tobytes(), layout, self._size)
        return [
            {name: rows[f"f{number}"][rank, ...] for number, name in enumerate(own)}
            for rank in range(self._size)
        ]

    def restore(self, source: str | os.PathLike[str] | Snapshot, weights_only: bool, seek: bool) -> None:
        self._stream.synchronize(self._timeout)
        sections, axes = self._sections(), self._axes()
        with ExitStack() as undo:
            try:
                snapshot = source if isinstance(source, Snapshot) else Snapshot.read(source)
                arrays = self._fitted(source, snapshot, sections, axes, weights_only)
                if not weights_only:
                    self._set_random_state(source, snapshot.ranks[self._rank].random_state, undo)
            except SnapshotError as error:
                self._from_every_rank({"refused": str(error)})  # or the others would wait for this rank
                raise
            self._require_agreement(source, snapshot)
            own = snapshot.ranks[0 if weights_only else self._rank]
            if seek and not weights_only:
                self._supply.seek(own.position)
            undo.pop_all()
        for buffer, array in arrays:
            self._stream.copy(buffer, array, timeout=self._timeout)
        if not weights_only:
            self._update.start_afresh(snapshot.iteration, snapshot.updates)
            self._results.start_at(snapshot.iteration, own.losses)
        self._stream.synchronize(self._timeout)

    def _fitted(
        self,
        source: object,
        snapshot: Snapshot,
        sections: tuple[Buffers, ...],
        axes: tuple[Mapping[str, Any], ...],
        weights_only: bool,
    ) -> list[tuple[Buffer, NDArray[Any]]]:
        """Each buffer with what goes into it."""

        def mismatch(cause: str) -> SnapshotError:
            return SnapshotError(f"{source} does not match this solver: {cause}")

        if not weights_only and len(snapshot.ranks) != self._size:
            raise mismatch(f"it has {len(snapshot.ranks)} rank(s), not {self._size}. See weights_only.")
        if not weights_only and snapshot.rule != self._update.rule:
            raise mismatch(f"its rule is {snapshot.rule}, not {self._update.rule}. See weights_only.")
        stored = (
            snapshot.weights,
            snapshot.optimizer,
            snapshot.ranks[0 if weights_only else self._rank].buffers,
        )
        pairs = []
        for kind, buffers, arrays, orders in zip(
            ("weight", "state", "buffer"), sections, stored, axes, strict=True
        ):
            if weights_only and kind == "state":
                continue
            if odd := buffers.keys() ^ arrays.keys():
                name = min(odd)
                raise mismatch(f"it {'lacks the' if name in buffers else 'has an extra'} {kind} {name!r}")
            for name, buffer in buffers.items():
                array, order = arrays[name], orders.get(name, range(len(buffer.shape)))
                shape = tuple(buffer.shape[axis] for axis in order)
                if (array.shape, array.dtype) != (shape, buffer.dtype):
                    found, wanted = f"{array.shape} {array.dtype}", f"{shape} {buffer.dtype}"
                    raise mismatch(f"its {kind} {name!r} is {found}, not {wanted}")
                pairs.append((buffer, array.transpose(np.argsort(order))))
        return pairs

    def _set_random_state(self, source: object, state: object, undo: ExitStack) -> None:
        if state is not None and hasattr(self._model, "random_state"):
            undo.callback(setattr, self._model, "random_state", self._model.random_state)
            try:
                self._model.random_state = state
            except Exception as error:
                raise SnapshotError(
                    f"{source} has a random state that the model refuses: {error!r}"
                ) from error

    def _require_agreement(self, source: object, snapshot: Snapshot) -> None:
        """Each rank reads for itself, and two machines may have different files under one name."""
        losses = json.dumps([own.losses for own in snapshot.ranks])
        mine = {"iteration": snapshot.iteration, "mark": zlib.crc32(losses.encode())}
        for rank, theirs in enumerate(self._from_every_rank(mine)):
            if "refused" in theirs:
                raise SnapshotError(f"rank {rank} refused its snapshot: {theirs['refused']}")
            if theirs != mine:
                raise SnapshotError(f"{source} is not the snapshot that rank {rank} has read")
