"""What runs around a solver's steps: evaluation, logging, a progress bar and a history."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from cudabind.errors import Unavailable
from cudabind.train.checks import at_least
from cudabind.train.model import Batch
from cudabind.train.prefetch import Prefetcher
from cudabind.train.stepping.evaluation import first_epoch, require_own
from cudabind.train.stepping.results import StepResult
from cudabind.train.stepping.stopping import Stopped

if TYPE_CHECKING:
    from cudabind.train.solver import Solver

EACH_ITS_OWN = "give each worker its own, with callbacks=lambda worker: [...]"


class Callback:
    """Override what you need. A solver calls its callbacks in their order, on its thread, outside any graph.

    The three `on_step_start`, `on_gradients_ready` and `on_step_end` are called as a step is enqueued: work
    that they put on `solver.stream` runs at that point of the step.
    """

    def on_attach(self, solver: Solver) -> None:
        """The solver has been built."""

    def on_step_start(self, solver: Solver) -> None:
        """The step has its first batch, but no rate yet."""

    def on_gradients_ready(self, solver: Solver) -> None:
        """`parameters.grads` is `iter_size` times the mean gradient: shared among ranks, but not clipped."""

    def on_step_end(self, solver: Solver) -> None:
        """`solver.iteration` now counts this step."""

    def on_result(self, solver: Solver, result: StepResult) -> None:
        """The device has finished a step. Called for each in turn, up to `run_ahead` steps late."""

    def on_metrics(self, solver: Solver, metrics: Mapping[str, float]) -> None:
        """`solver.report` was called, as it is after an evaluation."""

    def on_settle(self, solver: Solver) -> None:
        """The exchange has changed the weights outside a step, as a last average does."""

    def on_finish(self, solver: Solver) -> None:
        """`solve` is over, or a call was stopped, as `solver.stopped` tells. No step is pending."""

    def on_close(self, solver: Solver) -> None:
        """The solver is being closed."""

    def _terms(self) -> tuple[object, ...]:
        """What all ranks must have alike, since it makes collectives."""
        return ()


class Evaluate(Callback):
    """On rank 0, evaluates `every` so many steps and at the end, and reports the metrics.

    `batches` is a `Prefetcher`, of which the first epoch is taken each time, or a list of batches.
    `count` limits them. `at_start` also evaluates the untrained model. A stop abandons an evaluation.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        every: int | None = None,
        *,
        count: int | None = None,
        at_start: bool = True,
    ) -> None:
        if isinstance(batches, Iterator) and not isinstance(batches, Prefetcher):
            raise TypeError(f"a {type(batches).__name__} can be evaluated on only once: give a Prefetcher")
        self._batches, self._at_start = batches, at_start
        self._every = None if every is None else at_least(1, "every", every)
        self._count = None if count is None else at_least(1, "count", count)
        self._latest: int | None = None

    def on_attach(self, solver: Solver) -> None:
        self._latest = None
        solver.evaluate(())  # refuses a model that cannot, before it is trained
        require_own(self._batches, solver.batches, solver.stream)

    def on_step_start(self, solver: Solver) -> None:
        if self._at_start and not solver.iteration:
            self._evaluate(solver)

    def on_step_end(self, solver: Solver) -> None:
        self._latest = None
        if self._every and not solver.iteration % self._every:
            self._evaluate(solver)

    def on_settle(self, solver: Solver) -> None:
        self._latest = None

    def on_finish(self, solver: Solver) -> None:
        if not solver.stopped:
            self._evaluate(solver)

    def _evaluate(self, solver: Solver) -> None:
        solver.synchronize()  # on every rank, so that all hear of a bad gradient in the same step
        if solver.rank or self._latest == solver.iteration or solver.stopping:
            return
        metrics = solver.evaluate(self._until_stopped(solver))
        if not solver.stopping:
            if not metrics:
                raise ValueError("there is nothing to report: the evaluation had no rows, or no metrics")
            self._latest = solver.iteration
            _alone(type(solver).report, solver, metrics)

    def _until_stopped(self, solver: Solver) -> Iterator[Batch]:
        def check() -> None:
            if solver.stopping:
                raise Stopped

        try:
            for batch in itertools.islice(first_epoch(self._batches, check), self._count):
                check()
                yield batch
        except Exception:
            if not solver.stopping:  # a signal may have ended the source's workers too
                raise


def _listed(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())


class Log(Callback):
    """On rank 0, writes a line `every` so many steps, and one for each evaluation. It never waits.

    `write` takes a line, as `print`, `logger.info` and `tqdm.write` do.
    """

    def __init__(self, every: int = 100, *, write: Callable[[str], object] = print) -> None:
        self._every, self._write = at_least(1, "every", every), write

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if not result.iteration % self._every and not solver.rank and result.smoothed_loss is not None:
            self._write(f"iteration {result.iteration}: loss {result.smoothed_loss:.5g}, lr {result.rate:g}")

    def on_metrics(self, solver: Solver, metrics: Mapping[str, float]) -> None:
        if not solver.rank:
            self._write(f"iteration {solver.iteration}: evaluated {_listed(metrics)}")


class Progress(Callback):
    """On rank 0, a progress bar with the smoothed loss and the latest metrics. `settings` go to tqdm."""

    def __init__(self, **settings: Any) -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise Unavailable("Progress needs tqdm: install cudabind's progress extra") from error
        self._new_bar, self._settings = tqdm, settings
        self._bar: Any = None
        self._metrics = ""

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if solver.rank:
            return
        if self._bar is None:
            usual: dict[str, Any] = {"total": solver.max_iter, "initial": result.iteration, "unit": "step"}
            self._bar = self._new_bar(**usual | self._settings)
        self._show(result.smoothed_loss)
        self._bar.update(result.iteration + 1 - self._bar.n)

    def on_metrics(self, solver: Solver, metrics: Mapping[str, float]) -> None:
        self._metrics = f"; evaluated {_listed(metrics)}"
        if self._bar is not None:
            self._show(solver.loss)

    def _show(self, loss: float | None) -> None:
        if loss is not None:
            self._bar.set_postfix_str(f"loss {loss:.4g}{self._metrics}", refresh=False)

    def on_finish(self, solver: Solver) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_close = on_finish


class History(Callback):
    """Keeps `steps`, the result of `every` so many steps, and `metrics`, what was reported by iteration."""

    def __init__(self, every: int = 1) -> None:
        self._every = at_least(1, "every", every)
        self.steps: list[StepResult] = []
        self.metrics: dict[int, dict[str, float]] = {}

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if not result.iteration % self._every:
            self.steps.append(result)

    def on_metrics(self, solver: Solver, metrics: Mapping[str, float]) -> None:
        self.metrics.setdefault(solver.iteration, {}).update(metrics)


class OnOneRank(Callback):
    """Runs a callback that the other ranks lack, and refuses the solver's calls that would wait for them."""

    def __init__(self, callback: Callback) -> None:
        for name, methods in hooks_of([callback]).items():
            for method in methods:
                setattr(self, name, partial(_alone, method))


def _alone(method: Callable[..., object], solver: Solver, *args: object) -> None:
    was, solver._alone = solver._alone, True
    try:
        method(solver, *args)
    finally:
        solver._alone = was


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def hooks_of(callbacks: Iterable[Callback]) -> dict[str, list[Callable[..., object]]]:
    """For each hook, the methods that override it. The rest would only slow a step."""
    hooks: dict[str, list[Callable[..., object]]] = {name: [] for name in _HOOKS}
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"a callback must be an instance of train.Callback, not {callback!r}")
        for name, methods in hooks.items():
            method = getattr(callback, name)
            if getattr(method, "__func__", None) is not getattr(Callback, name):
                methods.append(method)
    return hooks
