"""The step loop."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Final, Literal, Self, cast

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.errors import Closed, NonFiniteGradient
from cudabind.train.callbacks import EACH_ITS_OWN, Callback, hooks_of
from cudabind.train.checks import at_least
from cudabind.train.exchanges import AverageGradients, Exchange
from cudabind.train.model import Batch, Evaluating, Model
from cudabind.train.optimizers import Optimizer
from cudabind.train.peers import Peers, aborting_at_timeout
from cudabind.train.snapshots.file import Snapshot
from cudabind.train.snapshots.state import State
from cudabind.train.stepping.evaluation import Evaluation, first_epoch, require_own
from cudabind.train.stepping.pacing import Pace
from cudabind.train.stepping.passes import Passes
from cudabind.train.stepping.results import Results
from cudabind.train.stepping.sharing import Exchanging
from cudabind.train.stepping.skipping import Skips
from cudabind.train.stepping.stopping import Stopped, Wishes
from cudabind.train.stepping.supply import Supply
from cudabind.train.stepping.traffic import Traffic
from cudabind.train.stepping.update import Update
from cudabind.train.stepping.wiring import require_wired
from cudabind.train.workers.crew import meet_workers, unhurried

_STALLED_SECONDS = 0.2  # after which a rank that is to stop goes on without its batch


class Solver:
    """Trains a model on batches of buffers, such as a `Prefetcher` yields.

    A step averages `iter_size` batches, and updates the weights. It is captured in a graph the second time
    that a batch has the same addresses and shapes, and is replayed from then on: the model's Python no
    longer runs. `graphs=False` keeps every step eager. A step waits for the device only if `run_ahead`
    earlier steps are still pending. `timeout` bounds those waits; a `Prefetcher` has its own for batches.

    A step whose gradient is not finite changes no weight. That raises `NonFiniteGradient` a few steps later,
    or with `nonfinite="warn"` warns. `cancel`, `stop`, and with `signals` Ctrl-C and SIGTERM, end a call
    between two steps. The loss is smoothed over `average_loss` steps.

    With `comm`, every rank must build a solver. That checks that their settings agree, broadcasts rank 0's
    weights, and waits for them. Steps then share through `exchange`, by default `AverageGradients`.
    A rank whose batches have ended takes part without rows, until those of all have. Under NCCL, worker
    threads also wait for each other, and before a capture for their stream, with the communicator's timeout.
    """

    def __init__(
        self,
        model: Model,
        batches: Iterable[Batch],
        optimizer: Optimizer,
        *,
        stream: Stream,
        comm: Comm | None = None,
        exchange: Exchange | None = None,
        max_iter: int | None = None,
        iter_size: int = 1,
        average_loss: int = 1,
        callbacks: Iterable[Callback] = (),
        cancel: threading.Event | None = None,
        signals: bool = True,
        nonfinite: Literal["raise", "warn"] = "raise",
        graphs: bool = True,
        run_ahead: int = 8,
        timeout: float | None = None,
    ) -> None:
        require_wired(model, batches, optimizer, stream, comm, exchange)
        self._skips = Skips(nonfinite)
        self.model: Final = model
        self.batches: Final = batches
        self.optimizer: Final = optimizer
        self.stream: Final = stream
        self.comm: Final = comm
        self.rank: Final = 0 if comm is None else comm.rank
        self.iter_size: Final = at_least(1, "iter_size", iter_size)
        self.timeout: Final = timeout
        self.max_iter = None if max_iter is None else at_least(0, "max_iter", max_iter)
        self.stopped = False  # whether the latest `step` or `solve` was ended early
        self._hooks = hooks_of(callbacks := list(callbacks))
        self._stepping = self._broken_off = self._closed = self._alone = False
        self._had_rows = self._was_at_end = False
        self._has_batch: bool | None = None  # as the other ranks have been told for this step
        self._idle_since: float | None = None
        self._supply = Supply(batches)
        self._results = Results(
            stream, at_least(1, "run_ahead", run_ahead), at_least(1, "average_loss", average_loss)
        )
        self._pace = Pace(self._results)
        self._wishes = Wishes(cancel, signals, self._pace)
        exchange = AverageGradients() if exchange is None and comm is not None and comm.size > 1 else exchange
        self._traffic = traffic = None if comm is None or exchange is None else Traffic(comm)
        self._shared = traffic is not None and traffic.shared
        sharded_over = traffic if getattr(exchange, "sharded", False) else None
        update = Update(model.parameters, optimizer, stream, iter_size, self._results, sharded_over)
        watched = bool(self._hooks["on_gradients_ready"])
        self._exchanging = exchanging = None
        if exchange is not None and traffic is not None:
            exchanging = Exchanging(
                exchange, model.parameters, traffic, stream, update, self._results, timeout
            )
            exchanging.use_graphs(graphs, eager_sharing=watched)
            self._exchanging = exchanging
        self._roll = exchanging.roll if exchanging is not None and self._shared else None
        self._passes = Passes(model, update, stream, exchanging, iter_size, watched)
        self._evaluation = Evaluation(cast(Evaluating, model), stream, self._passes.of_model)
        self._state = State(model, update, exchanging, self._results, self._supply, stream, comm, timeout)
        self.graphs = graphs
        settings = {
            "the optimizer": optimizer,
            "the exchange": exchange,
            "max_iter": self.max_iter,
            "iter_size": iter_size,
            "nonfinite": nonfinite,
            "graphs": graphs,
            "run_ahead": run_ahead,
            "having on_gradients_ready": watched,
            "callbacks": [term for each in callbacks for term in each._terms()],
        }
        try:
            self._wishes.open()
            if comm is not None:
                self._wishes.meeting = meet_workers(comm)
            self._state.start(settings)
            self._call("on_attach")
        except BaseException:
            self.close()
            raise

    @property
    def iteration(self) -> int:
        """How many steps have been enqueued, those of a restored snapshot included."""
        return self._results.enqueued

    @property
    def graphs(self) -> bool:
        """Can be set. That drops the graphs, so that a change to the model's Python takes effect."""
        return self._graphs

    @graphs.setter
    def graphs(self, wanted: bool) -> None:
        self._require_open()
        self._graphs = wanted
        self._passes.use_graphs(wanted)

    @property
    def loss(self) -> float | None:
        """This rank's smoothed loss, as far as the device has got, or None before that. Never waits."""
        return self._results.peek()

    @property
    def stopping(self) -> bool:
        """Whether this rank has been asked to stop in any way, or has heard that another has."""
        return self._wishes.any or (self._roll is not None and self._roll.wishing)

    @property
    def bytes_sent(self) -> int:
        """What this rank's steps have sent to the others, counted as a ring moves it."""
        return 0 if self._traffic is None else self._traffic.bytes_sent

    def stop(self) -> None:
        """End the `step` or `solve` that is under way, or else the next. Safe from any thread."""
        self._wishes.asked = True

    def step(self, n: int = 1) -> int:
        """Enqueue `n` steps, or fewer if the batches end or it is stopped. Return how many that was."""
        return self._run(at_least(0, "n", n), solving=False)

    def solve(self) -> None:
        """Step until `max_iter`, the end of the batches or a stop, and wait for the stream."""
        self._run(math.inf, solving=True)

    def settle(self) -> None:
        """Enqueue what gives all ranks the same weights, with all that each has learned. Every rank calls it.

        The end of `solve`, of the batches and of a `with` block do that, and so does a stop.
        """
        self._require_all_ranks("settling")
        if self._passes.count:
            raise ValueError("the ranks cannot settle in the middle of a step")
        if self._exchanging is not None and self._exchanging.unsettled:
            with aborting_at_timeout(self.comm):
                self._refresh_model()
                changed = self._exchanging.settle() | self._state.fill_unused_buffers(self._had_rows)
            if changed:
                self._call("on_settle")

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the stream, and pass on the results of all steps."""
        self._require_open()
        self.stream.synchronize(self.timeout if timeout is None else timeout)
        self._passes.of_model.caller_had_control = True
        self._collect(0)

    def read_loss(self, timeout: float | None = None) -> float:
        """Wait for the stream, and return this rank's smoothed loss."""
        self.synchronize(timeout)
        if (loss := self.loss) is None:
            raise ValueError("there is no loss before the first step")
        return loss

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Return the means of the model's `evaluate` over all rows of these batches, on this rank. Waits.

        Of a `Prefetcher`, the first epoch is taken.
        """
        if not hasattr(self.model, "evaluate"):
            raise TypeError(f"{type(self.model).__name__} has no method evaluate(stream, batch)")
        require_own(batches, self.batches, self.stream)
        self._catch_up()
        return self._evaluation.run(first_epoch(batches), self.timeout)

    def report(self, metrics: Mapping[str, float]) -> None:
        """Pass metrics of this iteration to the callbacks, for the log, the bar and the history."""
        self._call("on_metrics", metrics)

    def snapshot(self) -> Snapshot | None:
        """Wait, and copy all that resuming needs to the host. Every rank calls it; rank 0 gets it."""
        self._require_all_ranks("a snapshot")
        if self._passes.count:
            raise ValueError("a snapshot cannot be taken in the middle of a step")
        with unhurried(together=True), aborting_at_timeout(self.comm):
            self._catch_up()
            return self._state.take()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Take a snapshot and write it, atomically. Every rank calls it; rank 0 writes."""
        if (snapshot := self.snapshot()) is not None:
            with unhurried():
                snapshot.write(path)

    def restore(
        self, source: str | os.PathLike[str] | Snapshot, *, weights_only: bool = False, seek: bool = True
    ) -> None:
        """Go on from a snapshot, or with `weights_only` take just its weights and buffers. Waits.

        Every rank calls it. A corrupt, newer or mismatched one raises `SnapshotError`, and changes nothing.
        `seek=False` leaves the batches where they are, for a source that cannot get to the saved position.
        """
        self._require_all_ranks("restoring")
        if self._stepping and (self._passes.count or self._supply.held is not None):
            raise ValueError("a snapshot cannot be restored in the middle of a step")
        with aborting_at_timeout(self.comm):
            self._refresh_model()
            self._state.restore(source, weights_only, seek)
        if not weights_only:
            self._begin_next()
            self._skips.pending.clear()
            self._had_rows = bool(self._results.window)

    def _require_open(self) -> None:
        if self._closed:
            raise Closed("the Solver is closed")

    def _require_usable(self) -> None:
        self._require_open()
        if self._traffic is not None:
            self._traffic.require_own_thread()

    def _require_all_ranks(self, what: str) -> None:
        self._require_usable()
        if self._alone and self._shared:
            raise ValueError(
                f"{what} takes every rank, but this callback runs on one. Call a Snapshots' `request`, "
                f"or outside on_metrics {EACH_ITS_OWN}"
            )

    def _refresh_model(self) -> None:
        self._passes.of_model.caller_had_control = True
        self._passes.of_model.refresh(not self._passes.count, self.timeout)

    def _catch_up(self) -> None:
        self.synchronize()
        self._refresh_model()

    def _call(self, hook: str, *args: Any) -> None:
        for method in self._hooks[hook]:
            method(self, *args)

    def _call_all(self, hook: str, first: int = 0) -> None:
        """One callback's failure must not cost a later one its snapshot, unless that would be a bad one."""
        for number, method in enumerate(self._hooks[hook][first:], first + 1):
            try:
                method(self)
            except Exception as error:
                if not isinstance(error, NonFiniteGradient):
                    self._call_all(hook, number)
                raise

    def _run(self, most: float, solving: bool) -> int:
        self._require_usable()
        if self._stepping:
            raise ValueError("the solver is stepping already: neither a callback nor a second thread may")
        taken = 0
        with self._wishes.listening():
            self._stepping = self._broken_off = self._passes.of_model.caller_had_control = True
            self.stopped = False
            try:
                while taken < most and self._step(solving):
                    taken += 1
                # A lone rank can act at once on a wish that came during the last step.
                self.stopped |= not self._shared and self.stopping
                if taken < most or self.stopped:
                    self.settle()
                if solving or self.stopped:
                    self._wishes.grant()
                    self.synchronize()
                    if self.stopped:
                        Peers(self.comm, self.stream, self.timeout).part()
                    self._call_all("on_finish")
                else:  # the other ranks have yet to hear of it
                    self._wishes.signals.deferred = self._shared
                self._broken_off = False
            finally:
                self._stepping = False
        if self.stopped:
            self._wishes.end_worker()
        return taken

    def _step(self, solving: bool) -> bool:
        """After an exception that leaves the gradient sound, the next call goes on with the same step."""
        passes, results = self._passes, self._results
        at_end = solving and self.max_iter is not None and self.iteration >= self.max_iter
        if at_end and not self._shared:
            return False
        # Later on, the exchange's own calls tell.
        if self.comm is not None and (self._exchanging is None or passes.of_model.caller_had_control):
            self.comm.raise_if_failed()
        if not passes.count and not self._start_step(at_end):
            return False
        while self._has_batch and passes.count < self.iter_size and (batch := self._peek()) is not None:
            passes.of_model.refresh(not passes.count, self.timeout)
            try:
                passes.add(batch)
            except BaseException:
                if passes.of_model.began:
                    self._supply.held = None
                    passes.discard(self.iteration)
                raise
            self._supply.held = None
        if self.stopped:
            return False
        try:
            passes.finish(self._gradients_ready if self._hooks["on_gradients_ready"] else None)
            results.add(passes.rows > 0)
            self._had_rows |= passes.rows > 0
        except BaseException:
            passes.discard(self.iteration)
            raise
        self._begin_next()
        self._call_all("on_step_end")
        return True

    def _begin_next(self) -> None:
        self._passes.begin_next()
        self._has_batch = None

    def _start_step(self, at_end: bool) -> bool:
        if self._shared or self._wishes.crew is not None:
            self._pace.hold_back(self.timeout)
        self._collect(self._results.depth - 1)
        if self._roll is None:
            self.stopped = self.stopping
            if self.stopped or self._peek() is None:
                return False
            self._has_batch = True
        elif self._has_batch is None:
            batch = None if at_end else self._peek()
            rows = None if self.iter_size > 1 else len(batch[0]) if batch else 0
            overrun, self._was_at_end = at_end and self._was_at_end, False  # so max_iter is its alone
            goes_on, self.stopped = self._roll.call(batch is not None, rows, overrun or self._wishes.any)
            if not goes_on:
                return False
            self._was_at_end = at_end
            self._has_batch, self._passes.counted = self._roll.has_batch, rows is not None
        self._call("on_step_start")
        self._results.post(self.optimizer.rate(self.iteration))
        return True

    def _peek(self) -> Batch | None:
        try:
            batch = self._supply.peek(self._check_wait)
        except Exception as error:
            # A signal to the whole process group also ends a source's workers.
            if not isinstance(error, Stopped) and not self._wishes.signalled:
                raise
        else:
            self._idle_since = None
            return batch
        if not self._shared:  # or it goes on without the batch, until all ranks stop
            self.stopped = True
            if taken := self._passes.count:
                self._passes.discard(self.iteration)
                self._supply.go_back(taken)
        return None

    def _gradients_ready(self) -> None:
        self._call("on_gradients_ready")
        self._passes.of_model.refresh(between_steps=False, timeout=self.timeout)

    def _check_wait(self) -> None:
        if self.comm is not None:
            self.comm.raise_if_failed()
        if not (self.stopping or self._wishes.of_any_thread):
            return
        if not self._shared:
            if not self._passes.count:
                raise Stopped
        elif self._idle_since is None:  # until the stream is, it may be what the source waits for
            self._idle_since = time.monotonic() if self.stream.done() else None
        elif time.monotonic() - self._idle_since > _STALLED_SECONDS:
            self._wishes.asked |= not self.stopping  # or going without might pass for the end of the batches
            raise Stopped

    def _collect(self, most_pending: int) -> None:
        results, skips = self._results, self._skips
        # Ahead of a raise all are collected, so that one exception tells of them all.
        while results.enqueued - results.collected > (0 if skips.pending else most_pending):
            result = results.collect(self.timeout)
            if result.skipped:
                skips.note(result.iteration, self._state.spoiled_buffer)
            self._call("on_result", result)
        if skips.pending:
            skips.raise_pending(self._state.spoiled_buffer)

    def close(self) -> None:
        """Release the graphs and the optimizer's state, but nothing that was passed in.

        It waits only for a snapshot that is being written, and raises if that fails.
        """
        if self._closed:
            return
        with ExitStack() as closing:
            closing.callback(lambda: self._wishes.close(sys.exception()))
            closing.callback(self._release)
            for method in reversed(self._hooks["on_close"]):
                closing.callback(method, self)

    def _release(self) -> None:
        self._closed = True
        self._passes.close()
        if self._exchanging is not None:
            self._exchanging.close()
        self._results.close()
        self._exchanging = self._roll = None
        del self._passes, self._evaluation, self._state, self._supply
        self._hooks = hooks_of(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """Unless something has raised, first settles and waits for pending steps, so that nothing is lost."""
        try:
            if kind is None and not (self._broken_off or self._closed):
                unsettled = self._exchanging is not None and self._exchanging.unsettled
                if unsettled or self._results.enqueued > self._results.collected:
                    self.settle()
                    self.synchronize()
        finally:
            self.close()
