"""Keeps the ranks' copies of a model the same. Calls are collective, and wait, unless they say otherwise."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cudabind.core import Buffer
from cudabind.train.checksums import Checksums
from cudabind.train.distributed.peers import Peers
from cudabind.train.model import Model, framework_of, untrained_of, weights_of


class Replicas:
    def __init__(self, model: Model, peers: Peers) -> None:
        self._model, self._peers, self._stream = model, peers, peers.stream
        self._checksums = Checksums(peers.stream)
        # For comparisons in the middle of a run, which the communicator's timeout bounds, not the solver's.
        self.patient = Peers(peers.comm, peers.stream, None)
        self._drifted: str | None = None
        self.replaced: list[tuple[Buffer, Buffer]] = []  # a buffer, and what `settle` has replaced in it

    def start(self, settings: Mapping[str, object]) -> None:
        """Refuse ranks that differ in what they train and how, and give all rank 0's values."""
        model: Any = self._model
        parameters, axes = model.parameters, getattr(model, "axes", {})
        extra = {**getattr(model, "frozen", {}), **getattr(model, "buffers", {})}
        layout = {
            f"parameter {number}": (name, shape, parameters.dtype, axes.get(name, ()))
            for number, (name, shape) in enumerate(parameters.shapes.items())
        }
        layout |= {
            f"buffer {number}": (name, each.shape, each.dtype, axes.get(name, ()))
            for number, (name, each) in enumerate(extra.items())
        }
        factors = {
            f"{kind}[{name!r}]": factor
            for kind in ("lr_mult", "decay_mult")
            for name, factor in getattr(parameters, kind).items()
        }
        self._peers.require_same({**settings, **layout, **factors})
        self._broadcast((parameters.weights, *extra.values()), 0)
        # The model's kernels load in the first step, which would wait for a pending collective.
        self._stream.synchronize(self._peers.timeout)

    def _broadcast(self, buffers: Iterable[Buffer], root: int) -> None:
        for buffer in buffers:
            if buffer.size:
                with self._peers.together():
                    self._peers.comm.broadcast(buffer, root, stream=self._stream)
        framework_of(self._model)._weights_changed()

    def _differing(self, untrained: Mapping[str, Buffer], peers: Peers) -> dict[str, Buffer]:
        """Of the weights and of `untrained`. One whose size follows a rank's own batches is left out."""
        buffers = {**weights_of(self._model), **untrained}
        with peers.aborting_at_timeout():
            sums = self._checksums.of(buffers, peers.timeout)
            own = {name: (it.nbytes, sum) for (name, it), sum in zip(buffers.items(), sums, strict=True)}
            first, *others = peers.from_every_rank(own)
        return {
            name: buffers[name]
            for name, (nbytes, sum) in first.items()
            if all(name in other and other[name][0] == nbytes for other in others)
            and any(other[name][1] != sum for other in others)
        }

    def _note_drift(self, differing: Iterable[str]) -> None:
        self._drifted = next((it for it in differing if it in self._model.parameters.shapes), None)

    def raise_if_drifted(self) -> None:
        """Local."""
        name, self._drifted = self._drifted, None
        if name is not None:
            raise ValueError(
                f"the ranks' copies of {name!r} have drifted apart: make every change to weights, "
                "gradients or the learning rate on all ranks alike, in callbacks and in the model itself"
            )

    def require_same_weights(self) -> None:
        self._note_drift(self._differing({}, self.patient))
        self.raise_if_drifted()

    def settle(self, had_rows: bool, ending: bool) -> bool:
        """All take the buffers of the first rank that has had rows. Return whether rank 0's changed.

        If a run is `ending`, its caller must call `raise_if_drifted`.
        """
        differing = self._differing(untrained_of(self._model), self._peers)
        self._note_drift(differing)
        if not ending:
            self.raise_if_drifted()
        if not differing:
            return False
        trained = self._peers.from_every_rank(had_rows)
        root = trained.index(any(trained))
        if ending and had_rows and self._peers.rank != root:
            self.replaced = [(each, self._stream.upload(each)) for each in differing.values()]
        self._broadcast(differing.values(), root)
        return root != 0

    def take_rank_0s(self) -> None:
        self._broadcast(self._differing(untrained_of(self._model), self.patient).values(), 0)

    @contextmanager
    def as_rank_0(self) -> Iterator[None]:
        """In the block, every rank has rank 0's weights and buffers. Then it gets its own back."""
        differing = self._differing(untrained_of(self._model), self.patient).values()
        with self._restoring(differing if self._peers.rank else ()):
            self._broadcast(differing, 0)
            self._stream.synchronize()  # an evaluation may load kernels
            yield

    @contextmanager
    def as_before_settling(self) -> Iterator[None]:
        """For a run's last snapshot, from which each rank goes on as if it had not stopped. Local."""
        with self._restoring(buffer for buffer, _ in self.replaced):
            for buffer, own in self.replaced:
                self._stream.copy(buffer, own)
            yield

    @contextmanager
    def _restoring(self, buffers: Iterable[Buffer]) -> Iterator[None]:
        saved = [(each, self._stream.upload(each)) for each in buffers]
        try:
            yield
        finally:
            for buffer, contents in saved:
                self._stream.copy(buffer, contents)
            framework_of(self._model)._weights_changed()
