"""Moves a solver's state into a snapshot and back, under a snapshot's names and in its order of axes."""

import json
import os
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Event, Stream
from cudabind.errors import Error, SnapshotError
from cudabind.train.batches import leaves
from cudabind.train.checksums import Checksums
from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.data.sources.rows import Start
from cudabind.train.distributed.exchanges.replica import ExchangeRunner
from cudabind.train.distributed.peers import Arrays, Peers
from cudabind.train.model import Model
from cudabind.train.optim.parameters import Parameters
from cudabind.train.optim.update import Update
from cudabind.train.snapshots.extras import OPTIMIZER, Extras, States
from cudabind.train.snapshots.file import RankState, Snapshot
from cudabind.train.snapshots.packing import can_stay
from cudabind.train.snapshots.positions import progress_of, resumed_position


class Piece(NamedTuple):
    """A stored array, of which `buffer` has the elements in `cut`, or all. `shape` is as in memory."""

    buffer: Buffer
    shape: tuple[int, ...]
    axes: Sequence[int] | None = None  # the transposition that gives the stored order
    cut: slice | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.axes is None else tuple(self.shape[axis] for axis in self.axes)

    def as_stored(self, values: Any) -> Any:
        """Of an array or a buffer, which has its elements or their bytes."""
        if (values.shape, values.dtype) != (self.shape, dtype := self.buffer.dtype):
            is_buffer = isinstance(values, Buffer)
            values = values.view(self.shape, dtype) if is_buffer else values.view(dtype).reshape(self.shape)
        return values if self.axes is None else values.transpose(self.axes)

    def restore(self, stored: Any, stream: Stream, timeout: float | None) -> None:
        values = stored if self.axes is None else stored.transpose(np.argsort(self.axes).tolist())
        if self.cut is not None and isinstance(values, Buffer):
            values = (values if values.contiguous else stream.upload(values)).view(-1)[self.cut]
        elif self.cut is not None:
            values = values.reshape(-1)[self.cut]
        stream.copy(self.buffer, values, timeout=timeout)


Section = dict[str, Piece]
Axes = Mapping[str, Sequence[int]]


def whole(buffers: Mapping[str, Buffer], axes: Axes) -> Section:
    return {name: Piece(it, it.shape, axes.get(name)) for name, it in buffers.items()}


def by_parameter(prefix: str, flat: Buffer, parameters: Parameters, axes: Axes, start: int = 0) -> Section:
    """`flat` is laid out as the weights are from element `start` on, and may end before they do."""
    section = {}
    for name, shape in parameters.shapes.items():
        span = parameters.span(name)
        first, last = (min(max(edge - start, 0), flat.size) for edge in (span.start, span.stop))
        skipped = first + start - span.start
        cut = None if last - first == span.stop - span.start else slice(skipped, skipped + last - first)
        section[prefix + name] = Piece(flat[first:last], shape, axes.get(name), cut)
    return section


class Outline(NamedTuple):
    """What a snapshot is to hold, as far as that takes no wait for the device."""

    sections: dict[str, Section]
    weights: dict[str, Any]  # views, as they are stored
    optimizer: dict[str, Any]
    naming: dict[str, Any]


class State:
    def __init__(
        self,
        model: Model,
        update: Update,
        runner: ExchangeRunner | None,
        batches: PeekableBatches,
        peers: Peers,
    ) -> None:
        self._model: Any = model
        self._update, self._runner, self._batches, self._peers = update, runner, batches, peers
        self._stream, self._results, self._timeout = update.stream, update.results, update.timeout
        self._is_split = update.sharded and peers.size > 1  # the optimizer's state, among the ranks
        self.extras = Extras(model, update, peers)
        self.copying: Event | None = None  # behind a snapshot's copy of the optimizer's state
        self._checksums: Checksums | None = None  # of frozen weights
        with suppress(ValueError):  # a model may have some that it cannot give, and need no snapshots
            if _bytes_on_device(self._optional("frozen")):
                self._checksums = Checksums(update.stream)
        self._frozen: dict[str, tuple[object, NDArray[Any]]] = {}  # copies, each with what it was made of

    def wait_for_copy(self) -> None:
        """Before anything writes the optimizer's state. The stream waits, not the host."""
        if (copying := self.copying) is not None:
            self._stream.wait(copying)
            self.copying = None

    def _optional(self, name: str) -> Mapping[str, Any]:
        return getattr(self._model, name, {})

    def _sections(self) -> dict[str, Section]:
        parameters, axes = self._model.parameters, self._optional("axes")
        frozen, buffers = (whole(self._optional(name), axes) for name in ("frozen", "buffers"))
        weights = by_parameter("", parameters.weights, parameters, axes) | frozen
        optimizer: Section = {}
        for slot, flat in self._update.state.items():
            optimizer |= by_parameter(f"{slot}/", flat, parameters, axes, self._update.part.start)
        optimizer |= whole(self._update.steps_by_name, {})
        kept: Section = {}
        for name, (buffer, split) in self._runner.kept.items() if self._runner else ():
            kept |= by_parameter(f"{name}/", buffer, parameters, axes) if split else whole({name: buffer}, {})
        return {"weight": weights, "state": optimizer, "buffer": buffers, "exchange state": kept}

    def _stored(self, section: Section, on_device: bool = False) -> Arrays:
        """Downloaded or, `on_device`, as views of the buffers that can stay there."""
        stream, arrays = self._stream, {}
        for name, it in section.items():
            stays = on_device and can_stay(it.buffer, stream)
            arrays[name] = it.as_stored(it.buffer if stays else stream.download(it.buffer, self._timeout))
        return arrays

    def spoiled_buffer(self) -> str | None:
        """A forward pass may have put its NaN into one, as batch norm does. Waits."""
        self._stream.synchronize(self._timeout)
        with suppress(ValueError):  # a model may have buffers that it cannot give, and need no snapshots
            arrays = self._stored(whole(self._optional("buffers"), {}))
            return next((name for name, array in arrays.items() if (array != array).any()), None)
        return None

    def outline(self) -> Outline:
        sections = self._sections()
        weights, optimizer = (
            {name: it.as_stored(it.buffer) for name, it in sections[kind].items() if it.cut is None}
            for kind in ("weight", "state")
        )
        naming: dict[str, Any] = {name: dict(self._optional(name)) for name in ("aliases", "dtypes")}
        naming |= {
            "frozen": list(self._optional("frozen")),
            "loss_prefix": getattr(self._model, "loss_prefix", None),
        }
        return Outline(sections, weights, optimizer, naming)

    def _with_frozen_on_host(self, outline: Outline) -> dict[str, Any]:
        """A frozen one crosses the link again only if its checksum has changed."""
        weights = outline.weights
        frozen = {name: outline.sections["weight"][name].buffer for name in outline.naming["frozen"]}
        if self._checksums is None or not _bytes_on_device(frozen):
            return weights
        earlier, self._frozen = self._frozen, {}
        for name, checksum in zip(frozen, self._checksums.of(frozen, self._timeout), strict=True):
            it = weights[name]
            mark, (known, copy) = (checksum, it.shape, it.strides, it.dtype), earlier.pop(name, (None, it))
            weights[name] = copy if known == mark else self._stream.download(it, self._timeout)
            self._frozen[name] = mark, weights[name]
        return weights

    def take(self, outline: Outline) -> Snapshot | None:
        """In host memory. The stream must be idle."""
        snapshot = self._collect(outline, in_place=False)
        self._peers.barrier()  # or to the other ranks, a long copy would look like a stop that does not come
        return snapshot

    def save(
        self, outline: Outline, path: str | os.PathLike[str], allow_unsound: Callable[[], object]
    ) -> Future[None] | None:
        """As `take`, but the largest tensors go from the device to the file while the steps go on."""
        saving: Future[None] | None = None
        if (snapshot := self._collect(outline, in_place=True)) is not None:
            try:
                saving = started = snapshot._save(path, self._stream, allow_unsound)
            except (OSError, ValueError, SnapshotError) as error:  # or the other ranks would wait
                (saving := Future[None]()).set_exception(error.with_traceback(None))
            else:
                self.wait_for_copy()
                self.copying = started.copied
            if _bytes_on_device([it for name, it in snapshot.ranks[0].states.items() if name != OPTIMIZER]):
                self._stream.synchronize(self._timeout)  # a callback may write its state on another stream
        self._peers.barrier()
        return saving

    def _collect(self, outline: Outline, in_place: bool) -> Snapshot | None:
        """On rank 0, a snapshot. `in_place`, its weights and its optimizer's state are still the buffers.

        So is the rest, as far as it can be, if the device has room to copy that too.
        """
        sections, peers, update = outline.sections, self._peers, self._update
        in_place &= not peers.rank
        own = {
            "losses": list(self._results.window),
            "random_state": getattr(self._model, "random_state", None),
        }
        with peers.telling_of(Exception):
            extra = self.extras.take(self._stream if in_place else None)
        own |= progress_of(self._batches, peers.rank)
        fields = peers.unless_refused(own, "rank {rank} could not give its state: {cause}")
        on_device = in_place and self._has_room(outline, extra)
        extras = self.extras.gather(extra, on_device)
        buffers, kept = (self._of_each_rank(sections[it], on_device) for it in ("buffer", "exchange state"))
        optimizer = self._joined(sections["state"], on_device) if self._is_split else outline.optimizer
        if peers.rank:
            return None
        return Snapshot(
            iteration=self._results.enqueued,
            updates=self._stream.download(update.updates, self._timeout).item(),
            rule=update.rule,
            weights=self._with_frozen_on_host(outline) if in_place else self._stored(sections["weight"]),
            optimizer=optimizer if in_place or self._is_split else self._stored(sections["state"]),
            ranks=[
                RankState(**each, buffers=theirs, exchange=own, states=states)
                for each, theirs, own, states in zip(fields, buffers, kept, extras, strict=True)
            ],
            **outline.naming,
        )

    def _has_room(self, outline: Outline, extra: States) -> bool:
        """For a copy of all but the frozen weights. What is gathered from several ranks is there twice."""
        size, sections = self._peers.size, outline.sections
        own = sum(it.buffer.nbytes for kind in ("buffer", "exchange state") for it in sections[kind].values())
        state, times = _bytes_on_device(self._update.state), 1 if size == 1 else 2 * size
        nbytes = self._model.parameters.weights.nbytes + _bytes_on_device(extra)
        return self._stream.device.has_room(nbytes + own * times + state * (times if self._is_split else 1))

    def _of_each_rank(self, section: Section, on_device: bool) -> list[Arrays]:
        """For rank 0. The others get none."""
        stream = self._stream
        if self._peers.size == 1:
            return [self._stored(section, on_device)]
        names = sorted(section, key=lambda name: -section[name].buffer.dtype.itemsize)  # so all are aligned
        buffers = [section[name].buffer for name in names]
        parts = [(it if it.contiguous else stream.upload(it)).view(it.nbytes, np.uint8) for it in buffers]
        edges = accumulate(map(len, parts), initial=0)
        spans = {name: slice(*span) for name, span in zip(names, pairwise(edges), strict=True)}
        rows = self._peers.gather(parts, on_device)
        return [
            {name: it.as_stored(rows[rank][spans[name]]) for name, it in section.items()}
            for rank in range(len(rows))
        ]

    def _joined(self, section: Section, on_device: bool) -> Arrays:
        """On rank 0, the whole of an optimizer's state that is split among the ranks."""
        parameters = self._model.parameters
        arrays = self._stored(whole(self._update.steps_by_name, {}), on_device)
        for slot, part in self._update.state.items():
            if len(rows := self._peers.gather([part.view(-1, np.uint8)], on_device)):
                flat = Piece(part, (part.size * len(rows),)).as_stored(rows)
                for name in parameters.shapes:
                    key = f"{slot}/{name}"
                    arrays[key] = section[key].as_stored(flat[parameters.span(name)])
        return arrays

    def restore(self, source: str | os.PathLike[str] | Snapshot, weights_only: bool, seek: bool) -> None:
        try:
            self._restore(source, weights_only, seek)
        except SnapshotError as error:
            traceback.clear_frames(error.__traceback__)  # which hold the file's tensors
            raise
        finally:
            with suppress(Error):  # it would only hide the cause
                self._stream.device.trim(wait=False)  # or other frameworks could not have their room

    def _restore(self, source: str | os.PathLike[str] | Snapshot, weights_only: bool, seek: bool) -> None:
        self.wait_for_copy()
        self._stream.synchronize(self._timeout)
        sections, rank = self._sections(), self._peers.rank
        with ExitStack() as undo:
            with self._peers.telling_of(SnapshotError, Warning):
                snapshot = source if isinstance(source, Snapshot) else Snapshot._load(source, self._stream)
                own = snapshot.ranks[0 if weights_only else rank % len(snapshot.ranks)]
                try:
                    arrays = self._fitted(snapshot, own, sections, weights_only)
                    position = self._position(snapshot) if seek and not weights_only else (None, None)
                except ValueError as error:
                    raise SnapshotError(f"{source} does not match this solver: {error}") from None
                if not weights_only and rank < len(snapshot.ranks):  # a new rank keeps its own seed
                    self._set_random_state(source, own.random_state, undo)
                self.extras.restore(source, [each.states for each in snapshot.ranks], weights_only, undo)
            self._require_agreement(source, snapshot)
            self._batches.seek(*position)
            undo.pop_all()
        if not weights_only:
            self._update.start_afresh(snapshot.iteration, snapshot.updates)
            self._results.start_at(snapshot.iteration, own.losses)
        if self._runner is not None:
            self._runner.reset(pending=bool(own.exchange) and not weights_only)
        for piece, stored in arrays:
            piece.restore(stored, self._stream, self._timeout)
        self._stream.synchronize(self._timeout)

    def _position(self, snapshot: Snapshot) -> tuple[int | None, Start | None]:
        try:
            return resumed_position(snapshot.ranks, self._peers.rank, self._peers.size, self._batches)
        except ValueError as error:
            raise ValueError(
                f"{error}. Resume with the data and the batches that it had, or give seek=False to keep all "
                "else and start these batches where they are."
            ) from None

    def _fitted(
        self, snapshot: Snapshot, own: RankState, sections: dict[str, Section], weights_only: bool
    ) -> list[tuple[Piece, Any]]:
        """Each piece with what goes into it. A rank's own state comes last, and so overrides rank 0's."""
        stored = {"weight": snapshot.weights, "buffer": own.buffers}
        if not weights_only:
            if snapshot.rule != self._update.rule:
                raise ValueError(f"its rule is {snapshot.rule}, not {self._update.rule}. See weights_only.")
            stored["state"] = snapshot.optimizer
        if own.exchange and not weights_only:
            if len(snapshot.ranks) != self._peers.size:
                raise ValueError(
                    f"its exchange has state on each of {len(snapshot.ranks)} rank(s), and cannot go on with "
                    f"{self._peers.size}. See weights_only."
                )
            if _slots(own.exchange) != _slots(sections["exchange state"]):
                raise ValueError("it holds the state of another exchange. See weights_only.")
            stored["exchange state"] = own.exchange
        pairs = []
        for kind, arrays in stored.items():
            if odd := sections[kind].keys() ^ arrays.keys():
                name = min(odd)
                raise ValueError(f"it {'has an extra' if name in arrays else 'lacks the'} {kind} {name!r}")
            for name, piece in sections[kind].items():
                array = arrays[name]
                if (array.shape, array.dtype) != (piece.stored_shape, piece.buffer.dtype):
                    wanted = f"{piece.stored_shape} {piece.buffer.dtype}"
                    raise ValueError(f"its {kind} {name!r} is {array.shape} {array.dtype}, not {wanted}")
                if piece.buffer.size:
                    pairs.append((piece, array))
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
        ranks = self._peers.unless_refused(mine, "rank {rank} refused its snapshot: {cause}")
        for rank, theirs in enumerate(ranks):
            if theirs != mine:
                raise SnapshotError(f"{source} is not the snapshot that rank {rank} has read")


def _bytes_on_device(tree: object) -> int:
    return sum(each.nbytes for each in leaves(tree) if isinstance(each, Buffer))


def _slots(names: Mapping[str, object]) -> set[str]:
    return {name.partition("/")[0] for name in names}
