"""Enqueues one step: its forward and backward passes, the sharing and the update."""

from collections.abc import Callable
from contextlib import suppress

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.errors import Error
from cudabind.train.exchanges import AverageGradients, Exchange
from cudabind.train.model import Batch, Model, require_scalar
from cudabind.train.stepping.segments import Segment, key_of
from cudabind.train.stepping.tally import add_mean
from cudabind.train.stepping.update import Update


class Passes:
    """Where nothing comes between the backward pass and the update, a whole step is one graph."""

    def __init__(
        self,
        model: Model,
        update: Update,
        stream: Stream,
        comm: Comm | None,
        exchange: Exchange | None,
        iter_size: int,
        gradients_are_watched: bool,
    ) -> None:
        self._model, self._update, self._stream, self._iter_size = model, update, stream, iter_size
        self._share = None
        if comm is not None and (exchange is not None or comm.size > 1):
            self._share = (exchange or AverageGradients()).start(model.parameters, comm, stream)
        self._fused = iter_size == 1 and self._share is None and not gradients_are_watched
        self._sharing_is_capturable = comm is None or comm.capturable
        self.of_model = Segment(stream, model)
        # Apart, since all ranks must capture a collective in the same step, whatever their batches.
        self._ending = Segment(stream)
        self._rows_on_device = stream.device.empty(1, "int64", stream)
        self._rows_sent: int | None = None
        self.count = self.rows = 0  # of this step so far
        self._unit = 0.0  # the gradient so far is the sum over its rows, divided by this

    def use_graphs(self, wanted: bool) -> None:
        self.of_model.enabled = wanted
        self.of_model.clear()
        # Once ranks share, that part stays as it is: all must replay a collective, or none.
        if self._share is None or self._rows_sent is None:
            self._ending.enabled = wanted and (self._share is None or self._sharing_is_capturable)
            self._ending.clear()

    def add(self, batch: Batch) -> None:
        if rows := len(batch[0]):
            self._change_unit(rows)
            self.of_model.run("train", key_of(batch), self._backward, batch)
        self.count += 1
        self.rows += rows

    def _change_unit(self, rows: float) -> None:
        """So that a short batch counts by its rows. Full batches need no pass for that."""
        if self._unit and self._unit != rows:
            self._update.rescale(self._unit / rows)
        self._unit = rows

    def _backward(self, batch: Batch) -> None:
        loss = require_scalar(self._model.forward_backward(self._stream, batch), "forward_backward's loss")
        if self._fused:
            self._update.enqueue(loss)
        else:
            add_mean(self._stream, self._update.loss_tally, loss, len(batch[0]))

    def finish(self, gradients_ready: Callable[[], object] | None) -> None:
        if not (self._fused and self.rows):
            self._change_unit(self.rows / self._iter_size)
            if self._share is not None and self._rows_sent != self.rows:
                self._stream.fill(self._rows_on_device, self.rows)
                self._rows_sent = self.rows
            if gradients_ready is None:
                self._ending.run("both", None, self._share_and_update)
            else:
                if self._share is not None:
                    self._ending.run("share", None, self._share, self._rows_on_device)
                gradients_ready()
                self._ending.run("update", None, self._update.enqueue)

    def _share_and_update(self) -> None:
        if self._share is not None:
            self._share(self._rows_on_device)
        self._update.enqueue()

    def begin_next(self) -> None:
        self.count = self.rows = self._unit = 0

    def discard(self, iteration: int) -> None:
        """What a broken step left behind must not be added into the next."""
        self.begin_next()
        with suppress(Error):
            self._update.start_afresh(iteration)

    def close(self) -> None:
        self.of_model.clear()
        self._ending.clear()
