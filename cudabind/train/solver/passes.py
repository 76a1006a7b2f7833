"""Enqueues a step's forward and backward passes, weights their gradients, and hands those on."""

from collections.abc import Callable
from contextlib import suppress

from cudabind.errors import Error
from cudabind.train.batches import Batch, rows_of
from cudabind.train.distributed.exchanges.replica import ExchangeRunner, Marks, Readiness
from cudabind.train.distributed.peers import Peers
from cudabind.train.model import Model, framework_of
from cudabind.train.optim.tally import add_mean, require_scalar
from cudabind.train.optim.update import Update
from cudabind.train.segments import Segment
from cudabind.train.solver.graphs import Graphs, ModelSegment, can_capture
from cudabind.train.solver.weighting import Weighting


class Passes:
    """Where nothing comes between the backward pass and the update, a whole step is one graph.

    The gradients are `watched` if a callback has `on_gradients_ready`.
    """

    def __init__(
        self, model: Model, update: Update, peers: Peers, runner: ExchangeRunner | None, watched: bool
    ) -> None:
        stream, self.iter_size = update.stream, update.iter_size
        self._model, self.update, self._stream, self.peers, self.runner = model, update, stream, peers, runner
        self._readiness = Readiness(stream) if runner is None else runner.readiness
        self.repeats = self.iter_size == 1 and not watched and update.capturable  # a step may, whole
        self._direct = self.repeats and runner is None  # the update takes the one pass's loss and count
        self.fused = self._direct  # and is in its graph
        # The all-reduce by which the ranks agree on each step, if there are several.
        self.control = runner.control if runner is not None and peers.shared else None
        self.of_model, self._ending = ModelSegment(stream, model, peers.guard, peers.timeout), Segment(stream)
        count = getattr(model, "loss_count", None)
        self._loss_count = None if count is None else require_scalar(count, "loss_count", whole=True)
        self._weighting = None
        if self._loss_count is not None and not self._direct:
            self._weighting = Weighting(self._loss_count, model, update, peers, runner)
        self._splitting = self._weighting.splitting if self._weighting else framework_of(None)
        self._had_last_pass = False  # whether the gradient is that of the step's last pass, not put aside
        self.count = self.rows = 0  # of this step so far
        self.counted = False  # whether the other ranks know this step's rows
        self._unit = 0.0  # the gradient so far is the sum over its rows, divided by this

    @property
    def has_terms(self) -> bool:
        """Whether the loss has several, which its framework merges in each step."""
        return self._weighting is not None and self._splitting._has_terms

    def use_graphs(self, wanted: Graphs) -> None:
        self.of_model.use_graphs(wanted)
        self._ending.enabled = bool(wanted) and can_capture(self._stream) and self.update.capturable
        self._ending.clear()

    def unfuse(self) -> None:
        """For good, so that an update can wait while its pass runs. Graphs of both kinds might not fit."""
        self.fused = False
        self.of_model.clear()

    def add(self, batch: Batch) -> None:
        rows, self._readiness.marks = rows_of(batch), {}
        if last := self.count + 1 == self.iter_size:
            self._count(self.rows + rows)
        if rows:
            self._change_unit(rows)
            self._readiness.marks = self.of_model.run_pass(True, batch, self._backward)
            self._had_last_pass = last
            if self._weighting is not None and not last:
                self._weighting.put_aside()
                self._readiness.marks = {}
        self.count += 1
        self.rows += rows

    def _count(self, rows: int) -> None:
        """Ahead of the last pass, so that its gradients can be weighted as they come."""
        if self.runner is None:
            return
        if self.counted:
            self.runner.control.require_rows(rows)
        else:
            self.counted, self._readiness.marks = True, {}
            self.runner.control.count(rows)

    def _change_unit(self, rows: float) -> None:
        """So that a short batch counts by its rows. Full batches need no pass for that."""
        if self._unit and self._unit != rows and self._weighting is None:
            self.update.rescale(self._unit / rows)
            self._readiness.marks = {}
        self._unit = rows

    def _backward(self, batch: Batch) -> Marks:
        parameters, marks = self._model.parameters, self._readiness.begin()
        try:
            parameters._listener = self._readiness.note if self._readiness.group_of else None
            # Only here: whoever else calls the model gets its whole gradient.
            self._splitting._splits_loss = True
            loss = require_scalar(
                self._model.forward_backward(self._stream, batch), "forward_backward's loss"
            )
        finally:
            parameters._listener, self._splitting._splits_loss = None, False
        if self.fused:
            self.update.enqueue(loss, self._loss_count)
        else:
            weight = 1 if self._direct else self._loss_count or rows_of(batch)
            add_mean(self._stream, self.update.loss_tally, loss, weight)
        return marks

    def finish(self, gradients_ready: Callable[[], object] | None) -> None:
        """Make the gradient `iter_size` times its mean, exchange it, and update."""
        if self._direct and self.rows:
            if not self.fused:
                self.update.enqueue(self.update.loss_tally[:1], self._loss_count)
            return
        self._change_unit(self.rows / self.iter_size)
        self._count(self.rows)
        if self._weighting is not None:
            self._weighting.finish(self._had_last_pass, self._readiness, self.update.loss_tally)
        if self.runner is not None:
            return self.runner.step(gradients_ready)
        if gradients_ready is not None:
            gradients_ready()
        self._ending.run("update", self.update.enqueue)

    def reset(self) -> None:
        self.count = self.rows = self._unit = 0
        self.counted, self._had_last_pass, self._readiness.marks = False, False, {}

    def discard(self) -> None:
        """What a broken step left behind must not be added into the next."""
        counted = self.counted and self.control is not None
        self.reset()
        self.counted = counted  # the other ranks do not count again
        with suppress(Error):
            if self._weighting is not None:
                self._weighting.discard()
            self.update.start_afresh(self.update.results.enqueued)

    def close(self) -> None:
        self.use_graphs(False)
        if self._weighting is not None:
            self._weighting.close()
        if self.runner is not None:
            self.runner.close()
