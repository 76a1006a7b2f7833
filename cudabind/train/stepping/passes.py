"""Enqueues one step: its forward and backward passes, the sharing and the update."""

from collections.abc import Callable
from contextlib import suppress

from cudabind.core import Stream
from cudabind.errors import Error
from cudabind.train.model import Batch, Model, require_scalar
from cudabind.train.stepping.readiness import Marks, Readiness
from cudabind.train.stepping.segments import Segment, key_of
from cudabind.train.stepping.sharing import Exchanging
from cudabind.train.stepping.tally import add_mean
from cudabind.train.stepping.update import Update


class Passes:
    """Where nothing comes between the backward pass and the update, a whole step is one graph."""

    def __init__(
        self,
        model: Model,
        update: Update,
        stream: Stream,
        exchanging: Exchanging | None,
        iter_size: int,
        gradients_are_watched: bool,
    ) -> None:
        self._model, self._update, self._stream, self._iter_size = model, update, stream, iter_size
        self._exchanging = exchanging
        self._readiness = Readiness(stream) if exchanging is None else exchanging.readiness
        self._fused = iter_size == 1 and exchanging is None and not gradients_are_watched
        unison = None if exchanging is None else exchanging.traffic.unison
        self.of_model, self._ending = Segment(stream, model, unison=unison), Segment(stream)
        self.count = self.rows = 0  # of this step so far
        self.counted = False  # whether the other ranks know this step's rows
        self._unit = 0.0  # the gradient so far is the sum over its rows, divided by this

    def use_graphs(self, wanted: bool) -> None:
        for segment in (self.of_model, self._ending):
            segment.enabled = wanted
            segment.clear()

    def add(self, batch: Batch) -> None:
        rows, self._readiness.marks = len(batch[0]), {}
        if self.count + 1 == self._iter_size:
            self._count(self.rows + rows)
        if rows:
            self._change_unit(rows)
            self._readiness.marks = self.of_model.run("train", key_of(batch), self._backward, batch)
        self.count += 1
        self.rows += rows

    def _count(self, rows: int) -> None:
        """Ahead of the last pass, so that its gradients can be weighted as they come."""
        if self._exchanging is None:
            return
        if self.counted:
            self._exchanging.roll.require_rows(rows)
        else:
            self.counted, self._readiness.marks = True, {}
            self._exchanging.roll.count(rows)

    def _change_unit(self, rows: float) -> None:
        """So that a short batch counts by its rows. Full batches need no pass for that."""
        if self._unit and self._unit != rows:
            self._update.rescale(self._unit / rows)
            self._readiness.marks = {}
        self._unit = rows

    def _backward(self, batch: Batch) -> Marks:
        parameters, marks = self._model.parameters, self._readiness.begin()
        try:
            parameters._listener = self._readiness.note if self._readiness.group_of else None
            loss = require_scalar(
                self._model.forward_backward(self._stream, batch), "forward_backward's loss"
            )
        finally:
            parameters._listener = None
        if self._fused:
            self._update.enqueue(loss)
        else:
            add_mean(self._stream, self._update.loss_tally, loss, len(batch[0]))
        return marks

    def finish(self, gradients_ready: Callable[[], object] | None) -> None:
        if self._fused and self.rows:
            return
        self._change_unit(self.rows / self._iter_size)
        if self._exchanging is not None:
            self._count(self.rows)
            return self._exchanging.step(gradients_ready)
        if gradients_ready is not None:
            gradients_ready()
        self._ending.run("update", None, self._update.enqueue)

    def begin_next(self) -> None:
        self.count = self.rows = self._unit = 0
        self.counted, self._readiness.marks = False, {}

    def discard(self, iteration: int) -> None:
        """What a broken step left behind must not be added into the next."""
        counted = self.counted and self._exchanging is not None and self._exchanging.roll.shared
        self.begin_next()
        self.counted = counted  # the other ranks do not count again
        with suppress(Error):
            self._update.start_afresh(iteration)

    def close(self) -> None:
        self.use_graphs(False)
