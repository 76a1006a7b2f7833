"""The solver: its set-up, a call of `step` from top to bottom, its other calls and its end."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Final, Literal, Self, cast

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.errors import CaptureError, Closed, Error
from cudabind.train.batches import Batch
from cudabind.train.checks import at_least, checked_timeout
from cudabind.train.data.peekable import PeekableBatches, require_delivery
from cudabind.train.data.sources.same_rows import require_own_rows
from cudabind.train.distributed.exchanges.gradients import AverageGradients
from cudabind.train.distributed.exchanges.replica import Exchange, ExchangeRunner
from cudabind.train.distributed.peers import Peers
from cudabind.train.distributed.replicas import Replicas
from cudabind.train.model import Evaluating, Model, framework_of
from cudabind.train.optim.results import Results
from cudabind.train.optim.rules import Optimizer
from cudabind.train.optim.update import Update
from cudabind.train.snapshots.file import Snapshot, writing
from cudabind.train.snapshots.state import Outline, State
from cudabind.train.solver.evaluation import Evaluation, Totals, require_own, until
from cudabind.train.solver.graphs import Graphs, can_capture
from cudabind.train.solver.hooks import EACH_ITS_OWN, Callback, Hooks
from cudabind.train.solver.intake import Intake
from cudabind.train.solver.passes import Passes
from cudabind.train.solver.skipping import Skips
from cudabind.train.solver.steady import SteadySteps
from cudabind.train.solver.stopping import Pace, StopRequests
from cudabind.train.worker_group import unhurried, wait_for_workers

_STEPS_BETWEEN_COMPARISONS = 500  # of the ranks' weights


class Solver:
    """Trains a model. Each step takes batches, runs the model's passes, and updates the weights.

    The solver keeps alive all that it was given, and its graphs keep their batches until `close`. Leaving a
    `with` block first settles and waits for the pending steps, unless something has raised.

    Building a solver loads kernels, which may wait for the device. With `comm`, every rank must build one,
    and waits for the others while they compare their settings and receive rank 0's weights and buffers.

    Args:
        model: What is trained.
        batches: Batches of buffers, such as a `Prefetcher` for `stream` yields.
        optimizer: An update rule, or a `cudabind.torch.TorchOptimizer`.
        stream: Where the steps are enqueued.
        comm: This rank's communicator, for data-parallel training.
        exchange: How the ranks share what they learn. With several, the default is `AverageGradients()`.
        max_iter: The iteration at which `solve` ends.
        iter_size: The batches of a step. Their gradients are averaged by their counts, and then clipped. At
            the end of the data, a step takes what is left.
        average_loss: The steps over which the loss is smoothed.
        callbacks: They are called in this order.
        cancel: Setting this event stops the solver, as `stop` does.
        signals: Whether Ctrl-C and SIGTERM are held until a step's end, and stop the solver there.
        nonfinite: Whether a step with a non-finite gradient raises `NonFiniteGradient` or gives a
            `RuntimeWarning`. Either way it changes no weight.
        graphs: With "auto", steps are replayed as graphs where that is known to give the same result. True is
            your promise of that for any model, and False keeps every step eager.
        run_ahead: A step waits for the device only if this many are pending, or on a worker if steps are
            slow.
        timeout: The most seconds for each wait for the device, also behind a `Prefetcher` whose slots are all
            in use. The prefetcher has its own timeout for its source.

    Attributes:
        rank: The communicator's rank, or 0 without one.

    Raises:
        TypeError: The model, the optimizer, the exchange or a callback is of the wrong kind.
        ValueError: The model or the prefetcher does not belong to `stream`, or the ranks would train on the
            same rows. Or the ranks differ in their optimizer, exchange, `max_iter`, `iter_size`, `nonfinite`,
            `graphs`, `run_ahead` or `Snapshots`, or in the names, shapes, dtypes or factors of their
            parameters and buffers. The message shows both values. Functions are compared by name only.

    Examples:
        >>> stream = cb.Device("host").stream()
        >>> class Slope:
        ...     parameters, loss = train.Parameters("host", {"w": 1}), stream.device.zeros(1, "float32")
        ...
        ...     def forward_backward(self, stream, batch):
        ...         stream.copy(self.parameters.grad("w"), batch[0])
        ...         return self.loss
        >>> batches = [(stream.upload(np.float32([2])),)] * 3
        >>> with train.Solver(Slope(), batches, train.SGD(0.5), stream=stream) as solver:
        ...     solver.solve()
        >>> solver.iteration, stream.download(Slope.parameters.weight("w")).item()
        (3, -3.0)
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
        graphs: bool | Literal["auto"] = "auto",
        run_ahead: int = 8,
        timeout: float | None = None,
    ) -> None:
        _require_wired(model, batches, optimizer, stream, comm, exchange)
        self._framework = framework_of(model)
        self._skips, graphs = Skips(nonfinite, getattr(model, "_scales_loss", False)), _checked(graphs)
        if comm is not None:
            self._framework._join(comm.size)
        self.model: Final[Model] = model
        self.batches: Final[Iterable[Batch]] = batches
        self.optimizer: Final[Optimizer] = optimizer
        self.stream: Final[Stream] = stream
        self.comm: Final[Comm | None] = comm
        self.rank: Final[int] = 0 if comm is None else comm.rank
        self.iter_size: Final[int] = at_least(1, "iter_size", iter_size)
        self.timeout: Final[float | None] = checked_timeout(timeout)
        self.max_iter: int | None = None if max_iter is None else at_least(0, "max_iter", max_iter)
        """The iteration at which `solve` ends. Can be set, alike on all ranks."""
        self._hooks = Hooks(callbacks := list(callbacks))
        self._stepping = self._broken_off = self._closed = self._alone = self._had_rows = False
        self._calls = 0  # under way, the last of which ends with a `close` that came meanwhile
        self._closing = False
        self._unfinished = False  # whether there have been steps since the last `on_finish`
        self._watches = [each._change_watch for each in callbacks if each._change_watch is not None]
        self._call_ends_at: int | None = None  # for `step`
        self._peekable = PeekableBatches(batches)
        self._results = Results(
            stream, at_least(1, "run_ahead", run_ahead), at_least(1, "average_loss", average_loss)
        )
        self._stop_requests = StopRequests(cancel, signals, Pace(self._results))
        exchange = AverageGradients() if exchange is None and comm is not None and comm.size > 1 else exchange
        self._peers = peers = Peers(comm, stream, timeout)
        self._shared = peers.shared
        sharded_over = peers if getattr(exchange, "sharded", False) else None
        make, watched = optimizer._update_for(model) or Update, self._hooks.watch_gradients
        update: Update = make(
            model.parameters, optimizer, stream, iter_size, self._results, sharded_over, timeout
        )
        self._update = update
        capturing = bool(graphs) and can_capture(stream)
        runner = None if exchange is None else ExchangeRunner(exchange, peers, update, capturing, watched)
        self._runner, self._passes = runner, Passes(model, update, peers, runner, watched)
        self._segment = self._passes.of_model
        this = weakref.proxy(self)  # a cycle would keep a dropped solver's memory
        self._segment.passes_ahead = lambda: this._intake.passes_ahead(
            this.iteration, this.max_iter, this._call_ends_at or 0
        )
        if comm is not None:
            self._replicas = Replicas(model, peers)
        self._evaluation = Evaluation(cast(Evaluating, model), stream, self._segment)
        self._state = State(model, update, runner, self._peekable, self._peers)
        self._state.extras.callbacks = callbacks
        self._in_lockstep = runner is not None and self._shared and runner.in_lockstep
        self._intake = Intake(self._peekable, self._passes, self._stop_requests)
        self._steady = SteadySteps(self._passes, self._peekable, lambda *ahead: this._quiet_steps(*ahead))
        self.graphs = graphs
        settings = {
            "the optimizer": optimizer,
            "the optimizer's groups": update.common_settings,
            "the exchange": exchange,
            "max_iter": self.max_iter,
            "iter_size": iter_size,
            "nonfinite": nonfinite,
            "graphs": graphs,
            "run_ahead": run_ahead,
            "having a loss_count": getattr(model, "loss_count", None) is not None,
            "having on_gradients_ready": watched,
            "callbacks": [it for each in callbacks for it in each._common_settings()],
        }
        try:
            self._stop_requests.open()
            with self._call():
                update.start_afresh(0)
                if comm is not None:
                    self._stop_requests.built_at = wait_for_workers(comm)
                    self._replicas.start(settings)
                    require_own_rows(self._peekable.source, comm.rank, self._peers.from_every_rank)
                    self._intake.join_ranks()
                for watch in self._watches:
                    watch.attach(self)
                self._hooks.call("on_attach", self)
                self._state.extras.attached()
            self._require_open()
        except BaseException:
            self.close()
            raise

    @property
    def iteration(self) -> int:
        """How many steps have been enqueued, those of a restored snapshot included."""
        return self._results.enqueued

    @property
    def graphs(self) -> bool | Literal["auto"]:
        """As it was given. Setting it, even to its value, drops the model's graphs, but not an exchange's."""
        return self._graphs

    @graphs.setter
    def graphs(self, wanted: bool | Literal["auto"]) -> None:
        self._require_open()
        self._graphs = _checked(wanted)
        self._passes.use_graphs(self._graphs)

    @property
    def replaying(self) -> bool:
        """Whether the latest training pass was replayed as a graph."""
        self._require_open()
        return self._segment.why_eager is None

    @property
    def replay_status(self) -> str:
        """A sentence that says whether steps are replayed and, if not, why and at which line."""
        if self.replaying:
            return "Steps are replayed as graphs."
        if not self._segment.why_eager:
            return "No step has run yet."
        return f"Steps run eagerly, because {self._segment.why_eager}."

    @property
    def loss(self) -> float | None:
        """This rank's smoothed loss, as far as the device has got, or None before that. Never waits."""
        return self._results.peek()

    @property
    def stopping(self) -> bool:
        """Whether this rank has been asked to stop in any way, or has heard that another has."""
        return self._intake.stopping

    @property
    def stopped(self) -> bool:
        """Whether the latest `step` or `solve` was ended early by a stop."""
        return self._intake.stopped

    @property
    def bytes_sent(self) -> int:
        """What this rank's steps have sent to the others, counted as a ring of N ranks moves it.

        That is 2(N - 1)/N of an all-reduce's buffer, and (N - 1)/N of any other collective's whole buffer.
        Padding and each step's control all-reduce count. The start-up, snapshots, comparisons of the replicas
        and NCCL's own framing do not.
        """
        return self._peers.bytes_sent

    # Stepping

    def stop(self) -> None:
        """End the `step` or `solve` that is under way, or else the next. Never waits, and is thread-safe."""
        self._stop_requests.asked = True

    def step(self, n: int = 1) -> int:
        """Enqueue steps. Waits for batches, for the device as `run_ahead` requires, and after a stop.

        After an exception from a source, a schedule or a callback, the next call goes on without losing a
        batch. One from an eager pass of the model, or from `on_gradients_ready`, discards that step's batches
        and gradient. Under NCCL, worker threads may also wait for each other and for their stream, with the
        communicator's timeout. All ranks must make as many calls that meet the end of the batches.

        Args:
            n: How many. `max_iter` does not limit them.

        Returns:
            The number of steps, which is less than `n` if the batches ended or a stop came before the last.
            A stop during the last step shows only in `stopped`.

        Raises:
            NonFiniteGradient: An earlier step was skipped for its gradient. The solver can go on.
            CaptureError: `graphs` is True, and the step cannot be captured.
            Timeout: The device, the prefetcher or another rank took too long.
        """
        return self._run(at_least(0, "n", n), solving=False)

    def solve(self) -> None:
        """Step until `max_iter`, the end of the batches or a stop, and wait. Raises as `step` does."""
        self._run(math.inf, solving=True)

    def _run(self, most: float, solving: bool) -> int:
        """As in `_call`, which would show in a short step."""
        self._calls += 1
        try:
            if self._closing:
                raise Closed("the Solver is closed")
            return self._run_steps(most, solving)
        finally:
            self._calls -= 1
            if self._closing:
                self.close()

    def _run_steps(self, most: float, solving: bool) -> int:
        self._peers.require_own_thread()
        if self._stepping:
            raise ValueError("the solver is stepping already: neither a callback nor a second thread may")
        if self.stream.capturing:
            raise CaptureError("a solver cannot step during a capture: it captures its steps by itself")
        self._peekable.flush()  # which refuses to be in a sequence
        intake = self._intake
        self._call_ends_at = None if solving else self.iteration + int(most)
        with self._stop_requests.listening(), self._framework._solver_call():
            self._stepping = self._broken_off = self._segment.caller_had_control = True
            intake.stopped = False
            try:
                taken = self._take_steps(most, solving)
                # A lone rank can act at once on a stop request that came during the last step.
                intake.stopped |= not self._shared and intake.stopping
                if taken < most or intake.stopped:
                    self._settle()
                self._unfinished = not (solving or intake.stopped)
                if solving or intake.stopped:
                    self._stop_requests.grant()
                    self.synchronize()
                    if intake.stopped:
                        self._peers.barrier(ends_a_stop=True)
                    self._hooks.call_all("on_finish", self)
                else:  # the other ranks have yet to hear of it
                    self._stop_requests.signals.deferred = self._shared
                    self._segment.give_control()
                if self._shared:  # only now, so that the last snapshot is written
                    self._replicas.raise_if_drifted()
                self._broken_off = False
            finally:
                self._stepping = False
                if self._shared:
                    self._replicas.replaced.clear()
        if intake.stopped:
            self._stop_requests.end_worker()
        return taken

    def _take_steps(self, most: float, solving: bool) -> int:
        intake, steady, batches = self._intake, self._steady, self._peekable
        taken, begun = 0, False
        try:
            while taken < most and self._step(solving, begun):
                repeated, begun = self._repeat_step(most - taken - 1)
                taken += 1 + repeated
        except BaseException as error:
            with suppress(Error):  # it would only hide the cause
                steady.break_promise(error)
                if isinstance(error, Exception):  # or it could wait for the others
                    intake.flush()
            raise
        finally:
            batches.slot = batches.note = None
            steady.leave_core()
        intake.flush()
        return taken

    def _step(self, solving: bool, begun: bool) -> bool:
        """Return whether there was one. One that an exception broke off goes on, if its gradient is sound."""
        intake, passes, results, hooks = self._intake, self._passes, self._results, self._hooks
        at_end = solving and not begun and self.max_iter is not None and results.enqueued >= self.max_iter
        if at_end and not self._shared:
            return False
        if self.comm is not None and (self._runner is None or self._segment.caller_had_control):
            self.comm.raise_if_failed()  # later on, the exchange's own calls tell

        # Take a batch.
        if not (begun or passes.count):
            if not self._begin_step(at_end):
                return False
            self._start_step()
        self._segment.refresh(not passes.count)  # a rank without a batch also takes in a callback's change

        # Run the passes, exchange and update. If an earlier step did just the same, that is one call.
        if self._state.copying is not None:
            self._steady.pause()
        if self._steady.repeat():
            self._had_rows = True
        elif self._steady.take_as_usual(self._passes_and_update):
            results.add()
            self._had_rows |= passes.rows > 0
            passes.reset()
        else:
            return not intake.stopped and self._begin_step(at_end)  # in which the ranks agree to stop
        intake.reset()

        # Report. The step's result follows in `_collect`, once the device has it.
        if self._in_lockstep and not results.enqueued % _STEPS_BETWEEN_COMPARISONS:
            self._replicas.require_same_weights()
        if hooks.methods["on_step_end"]:
            hooks.call_all("on_step_end", self)
        return True

    def _begin_step(self, at_end: bool) -> bool:
        if self._shared or self._stop_requests.group is not None:
            self._stop_requests.pace.hold_back(self.timeout)
        self._collect(self._results.depth - 1)
        return self._intake.begin(at_end)

    def _start_step(self) -> None:
        hooks, results = self._hooks, self._results
        if hooks.methods["on_step_start"]:
            if not hooks.are_quiet(self, results.enqueued, at_start=True):
                self._intake.flush()
            hooks.call("on_step_start", self)
        if callable(self.optimizer.lr):  # a schedule may touch the module too
            self._framework._give_control(self.timeout)
        results.post(self._update.rate(results.enqueued))

    def _passes_and_update(self) -> bool:
        """Return False if the step was given up for want of a batch."""
        intake, passes = self._intake, self._passes
        if passes.fused and self._state.copying is not None and not self._state.copying.done():
            passes.unfuse()  # or the whole step would wait for a snapshot
        if passes.fused:
            self._state.wait_for_copy()
        while (batch := intake.next_batch()) is not None:
            self._run_pass(batch)
        if not intake.confirm():
            return False
        self._state.wait_for_copy()
        try:
            passes.finish(self._gradients_ready if self._hooks.watch_gradients else None)
            self._framework._weights_changed(self._update.finite)
        except BaseException:
            passes.discard()
            raise
        return True

    def _run_pass(self, batch: Batch) -> None:
        passes, segment = self._passes, self._segment
        if passes.count or segment.caller_had_control:
            segment.refresh(not passes.count)
        try:
            passes.add(batch)
        except BaseException:
            if segment.began:
                self._peekable.held = None
                passes.discard()
            raise
        self._peekable.held = None

    def _gradients_ready(self) -> None:
        try:
            self._framework._gradients_count(True)
            self._hooks.call("on_gradients_ready", self)
        finally:
            self._framework._gradients_count(False)
        self._segment.refresh(between_steps=False)

    def _collect(self, most_pending: int) -> None:
        """Pass on results, and wait for them, until no more than so many steps are pending."""
        results, skips = self._results, self._skips
        # Ahead of a raise all are collected, so that one exception tells of them all.
        while results.enqueued - results.collected > (0 if skips.pending else most_pending):
            result = results.collect(self.timeout, self._hooks.want_results)
            if result is not None and result.skipped:
                skips.unnoted.append(result)
            while skips.unnoted and self._steady.pause():
                skips.note(skips.unnoted.pop(0), self._state.spoiled_buffer)
            if result is not None:
                self._hooks.call("on_result", self, result)
        self._segment.raise_if_work_escaped()
        if skips.pending:
            skips.raise_pending(self._state.spoiled_buffer)

    def _repeat_step(self, most: float) -> tuple[int, bool]:
        """After a steady step, take more without deciding anew, while only the batch and the rate change.

        Returns how many, and whether it has begun one more, which has changed after all.
        """
        batches, steady, hooks, taken = self._peekable, self._steady, self._hooks, 0
        if not (most and batches.prefetcher and steady.has_repeated and self._quiet_steps(0, 1)):
            return 0, False
        steps = zip(self._while_unchanged(most), batches.prefetcher._open().untouched, strict=False)
        try:
            for _, (batches.held, batches.note, batches.slot) in steps:
                self._start_step()
                if not steady.repeat_again():
                    return taken, True
                taken += 1
                if hooks.methods["on_step_end"]:
                    hooks.call_all("on_step_end", self)
        finally:
            if batches.held is not None:
                self._intake.begin_as_before()
        return taken, False

    def _while_unchanged(self, most: float) -> Iterator[None]:
        """Stands in for `_begin_step`, for as long as that would decide just as it last did."""
        quiet, most_pending, max_iter = 0, self._results.depth - 1, self.max_iter
        while self.max_iter is max_iter:
            self._collect(most_pending)
            if not (self._intake.repeats() and (quiet := quiet or self._quiet_steps(1, most))):
                return
            quiet -= 1
            yield

    def _quiet_steps(self, after: int, most: float) -> int:
        """How many steps this call is sure to take `after` so many, with only quiet callbacks before each."""
        iteration, end = self._results.enqueued + after, self._call_ends_at or self.max_iter
        most = min(
            most, -iteration % _STEPS_BETWEEN_COMPARISONS, math.inf if end is None else end - iteration
        )
        if most <= 0 or not self._segment.is_quiet:
            return 0
        return self._hooks.quiet_steps(self, iteration, int(most))

    # Between steps

    def settle(self) -> None:
        """Give all ranks the same weights and buffers. Every rank calls it, and waits for the others.

        The weights have all that each rank has learned, and the buffers are those of the first that has had
        rows. The end of `solve`, of the batches and of a `with` block do that, and so does a stop.

        Raises:
            ValueError: The ranks' weights have drifted apart, or a step is under way.
        """
        self._settle(asked=True)

    def _settle(self, asked: bool = False) -> None:
        self._require_all_ranks("settling")
        if self._passes.count:
            raise ValueError("the ranks cannot settle in the middle of a step")
        if (runner := self._runner) is None or not (asked or runner.unsettled):
            return
        with self._call():
            with self._peers.aborting_at_timeout():
                self._state.wait_for_copy()
                self._refresh_model()
                for watch in self._watches:  # which know the cause of a difference between the ranks
                    self.stream.synchronize(self.timeout)
                    watch.raise_if_changed(self)
                changed = runner.unsettled and runner.settle()
                self._framework._weights_changed()
                if self._shared:
                    changed |= self._replicas.settle(self._had_rows, self._stepping and not asked)
            if changed:
                self._hooks.call("on_settle", self)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the stream, and pass the results of all steps to the callbacks.

        Args:
            timeout: The most seconds to wait. By default the solver's.

        Raises:
            NonFiniteGradient: A step was skipped for its gradient.
            Timeout: The stream took too long.
        """
        with self._call():
            self._steady.leave_core()
            self.stream.synchronize(self.timeout if timeout is None else timeout)
            self._segment.caller_had_control = True
            self._collect(0)

    def read_loss(self, timeout: float | None = None) -> float:
        """Wait as `synchronize` does, and return this rank's smoothed loss.

        Raises:
            ValueError: No step has given a loss yet.
        """
        self.synchronize(timeout)
        if (loss := self.loss) is None:
            raise ValueError("there is no loss before the first step")
        return loss

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """Run the model's `evaluate` on this rank's batches, and wait for the result.

        Args:
            batches: Batches of buffers. Of a `Prefetcher`, the first epoch is taken.

        Returns:
            Each metric by name, over all that the batches count, as a float or a NumPy array.

        Raises:
            TypeError: The model has no `evaluate`.
            ValueError: `batches` is the prefetcher that the solver trains on.
        """
        self._require_open()
        with self._holding_signals(), self._call():
            return self._evaluation.metrics([self._totals_of(batches)], None)

    def _totals_of(self, batches: Iterable[Batch]) -> Totals:
        if not hasattr(self.model, "evaluate"):
            raise TypeError(f"{type(self.model).__name__} has no method evaluate(stream, batch)")
        require_own(batches, self.batches, self.stream)
        with self._call(), ExitStack() as stack:
            for watch in self._watches:
                stack.enter_context(watch.paused(self))
            self.synchronize()
            self._refresh_model()
            return self._evaluation.run(until(self._ends_with_this_call, batches), self.timeout)

    def _ends_with_this_call(self) -> bool:
        """Whether a signal is going to raise out of the call between steps that is under way."""
        return self._stop_requests.signals.fatal and not (self._stepping or self._shared)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Pass metrics of this iteration to the callbacks' `on_metrics`, for the log, bar and history."""
        if not self._closed:
            with self._call():
                self._hooks.call("on_metrics", self, metrics)

    # Snapshots

    def snapshot(self) -> Snapshot | None:
        """Wait, and copy all that resuming needs to the host. Every rank calls it.

        Returns:
            The snapshot on rank 0, and None on the others.

        Raises:
            SnapshotError: Some state cannot be stored.
            ValueError: A step is under way, or the call comes from a callback that only one rank has.
        """
        with self._between_steps() as outline:
            return self._state.take(outline)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Take a snapshot, and wait until it is written. Every rank calls it, and rank 0 writes.

        Args:
            path: Whatever goes wrong, this holds the old file or the new one.

        Raises:
            SnapshotError: Some state cannot be stored, or the file cannot be written.
            ValueError: As for `snapshot`.
        """
        self._require_open()
        with self._holding_signals():
            if (saving := self._start_saving(path)) is not None:
                with unhurried(), writing(path):
                    saving.result()

    def _start_saving(
        self, path: str | os.PathLike[str], allow_unsound: Callable[[], object] = lambda: None
    ) -> Future[None] | None:
        with self._between_steps() as outline:
            return self._state.save(outline, path, allow_unsound)

    @contextmanager
    def _between_steps(self) -> Iterator[Outline]:
        """For a snapshot: all ranks have come, and the stream is idle."""
        self._require_all_ranks("a snapshot")
        if self._passes.count:
            raise ValueError("a snapshot cannot be taken in the middle of a step")
        with self._call(), unhurried(together=True), self._peers.aborting_at_timeout():
            if self._hooks.users_have("on_result"):  # which may yet change the model
                self.synchronize()
            self._refresh_model()
            outline = self._state.outline()  # while the device is still at work
            self.synchronize()
            with self._replicas.as_before_settling() if self._shared else nullcontext():
                yield outline

    def restore(
        self, source: str | os.PathLike[str] | Snapshot, *, weights_only: bool = False, seek: bool = True
    ) -> None:
        """Go on from a snapshot. Every rank calls it, and waits until it is loaded.

        All of the snapshot is read and checked before anything changes, in device memory if there is room.
        The rate, the decay and other settings stay this solver's own. The steps that it undoes report no
        further result and no non-finite gradient, so `synchronize` first if you want those.

        Args:
            source: A file or a `Snapshot`.
            weights_only: Whether to take just the weights, and rank 0's buffers and `extra_state`. That works
                with any rule and any number of ranks.
            seek: With False, the batches stay where they are. That is for other data, and for a source that
                cannot reach the saved position, such as a shuffling DataLoader without a seed.

        Raises:
            SnapshotError: The file is unreadable or corrupt, or has a newer format. Or the snapshot differs
                from this run in a name, a shape, a dtype, the rule or the data.
        """
        self._require_all_ranks("restoring")
        if self._stepping and (self._passes.count or self._peekable.held is not None):
            raise ValueError("a snapshot cannot be restored in the middle of a step")
        with self._call(), self._peers.aborting_at_timeout():
            self._refresh_model()
            self._state.restore(source, weights_only, seek)
            self._framework._weights_changed()
            self._segment.give_control()
            if not weights_only:
                self._passes.reset()
                self._intake.reset()
                self._skips.pending, self._skips.unnoted = [], []
                self._had_rows = bool(self._results.window)

    # What the calls share

    @contextmanager
    def _call(self) -> Iterator[None]:
        self._calls += 1
        try:
            self._require_open()
            with self._framework._solver_call():
                yield
        finally:
            self._calls -= 1
            if self._closing:
                self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise Closed("the Solver is closed")

    def _require_all_ranks(self, what: str) -> None:
        self._require_open()
        self._peers.require_own_thread()
        if self._alone and self._shared:
            raise ValueError(
                f"{what} takes every rank, but this callback runs on one. Call a Snapshots' `request`, "
                f"or outside on_metrics {EACH_ITS_OWN}"
            )

    def _refresh_model(self) -> None:
        self._segment.caller_had_control = True
        self._segment.refresh(not self._passes.count)

    @contextmanager
    def _holding_signals(self) -> Iterator[None]:
        """A signal during a long call between steps stops the solver, as one during a step does."""
        if self._stepping or not self._unfinished or self._passes.count:
            yield
            return
        signals = self._stop_requests.signals
        self._unfinished = False  # so that a callback's call does not nest
        with self._stop_requests.listening():
            try:
                yield
            finally:
                self._unfinished = True
            signals.deferred = self._shared
            if signals.caught is not None and not self._shared:
                self._run(0, solving=False)

    # The end

    def close(self) -> None:
        """Release the graphs and the optimizer's state, but nothing that was passed in.

        It waits only for a snapshot that is being written. During another call, as from a callback or another
        thread, it acts as `stop` does, and takes effect at that call's end.

        Raises:
            SnapshotError: That write failed.
        """
        self._closing = True
        if self._calls:
            self._stop_requests.asked |= not self._closed
            return
        self._calls += 1  # for good, so that only one thread gets here
        with ExitStack() as closing:
            closing.callback(lambda: self._stop_requests.close(sys.exception()))
            closing.callback(self._release)
            closing.enter_context(self._framework._solver_call())
            for method in reversed(self._hooks.methods["on_close"]):
                closing.callback(method, self)

    def _release(self) -> None:
        self._closed = True
        self._peers.close_graphs()
        self._passes.close()
        self._results.close()
        self._intake.close()
        self._runner = None
        del self._passes, self._update, self._segment, self._evaluation, self._state, self._peekable
        del self._steady
        vars(self).pop("_replicas", None)
        self._watches, self._hooks = [], Hooks(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """Unless something has raised, first settles and waits for pending steps, so that nothing is lost."""
        try:
            if kind is None and not (self._broken_off or self._closed):
                unsettled = self._runner is not None and self._runner.unsettled
                if unsettled or self._results.enqueued > self._results.collected:
                    with self._call():
                        self._settle()
                        self.synchronize()
        finally:
            self.close()


def _checked(graphs: object) -> Graphs:
    if isinstance(graphs, str) and graphs != "auto":
        raise ValueError(f'graphs must be "auto", True or False, not {graphs!r}')
    return "auto" if graphs == "auto" else bool(graphs)


def _require_wired(
    model: Model, batches: object, optimizer: object, stream: object, comm: object, exchange: object
) -> None:
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
    if not hasattr(model, "forward_backward"):
        raise TypeError(
            f"{type(model).__name__} has no forward_backward: see Model, and cudabind.torch.TorchModel."
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be train.SGD, train.Adam or another rule, or for torch's a cudabind.torch."
            f"TorchOptimizer, not {optimizer if isinstance(optimizer, type) else type(optimizer)}"
        )
    if model.parameters.device is not stream.device:
        raise ValueError(
            f"device mismatch: the parameters are on {model.parameters.device}, but not {stream}"
        )
    if not model.parameters.weights.size:
        raise ValueError("the model has no weights to train")
    require_delivery(batches, stream)
    if exchange is not None and comm is None:
        raise ValueError("an exchange needs comm=")
    if exchange is not None and (isinstance(exchange, type) or not hasattr(exchange, "start")):
        raise TypeError(f"exchange must be one such as train.AverageGradients(), not {exchange!r}")
