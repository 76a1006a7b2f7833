"""The ready-made callbacks: evaluation, logging, a progress bar and a history."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cudabind.train.batches import Batch
from cudabind.train.checks import at_least, library
from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.optim.results import StepResult
from cudabind.train.solver.evaluation import require_own, until
from cudabind.train.solver.hooks import Callback, call_alone, call_users

if TYPE_CHECKING:
    from cudabind.train.solver.solver import Solver


class Evaluate(Callback):
    """Evaluates the model during training and at its end, and reports the metrics to the other callbacks.

    Each evaluation waits for the stream. A stop abandons it.

    Args:
        batches: A `Prefetcher` other than the solver's, whose first epoch is taken each time, or a list of
            batches of buffers.
        every: The steps between two evaluations. With None there are none in between.
        count: The most batches to take.
        at_start: Whether to evaluate the untrained model too.
        sharded: Whether each rank scores its own batches, with rank 0's weights and buffers, and gets the
            metrics over all of them. That is the default if the prefetcher's source has a `size` above 1.
            Otherwise rank 0 evaluates alone, and only its callbacks get `on_metrics`.

    Raises:
        TypeError: `batches` is an iterator, which could be read only once.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        every: int | None = None,
        *,
        count: int | None = None,
        at_start: bool = True,
        sharded: bool | None = None,
    ) -> None:
        if isinstance(batches, Iterator) and not isinstance(batches, Prefetcher):
            raise TypeError(f"a {type(batches).__name__} can be evaluated on only once: give a Prefetcher")
        self._batches, self._at_start = batches, at_start
        self._every = None if every is None else at_least(1, "every", every)
        self._count = None if count is None else at_least(1, "count", count)
        self._latest: int | None = None
        self._sharded = isinstance(batches, Prefetcher) and batches._ranks > 1 if sharded is None else sharded

    def _common_settings(self) -> tuple[object, ...]:
        return (f"Evaluate(every={self._every}, at_start={self._at_start}, sharded=True)",) * self._sharded

    def _is_quiet(self, solver: Solver, iteration: int) -> bool:
        return bool(iteration % self._every if self._every else iteration)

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
        if self._latest == solver.iteration:
            return
        metrics = self._on_all_ranks(solver) if self._sharded and solver._shared else self._on_rank_0(solver)
        if metrics is not None:
            if not metrics:
                raise ValueError(
                    "there is nothing to report: the evaluation counted nothing, or has no metrics"
                )
            self._latest = solver.iteration
            call_alone(type(solver).report, solver, metrics)

    def _on_rank_0(self, solver: Solver) -> dict[str, Any] | None:
        if solver.rank or solver.stopping:
            return None
        metrics = solver.evaluate(self._until_stopped(solver))
        return None if solver.stopping else metrics

    def _on_all_ranks(self, solver: Solver) -> dict[str, Any] | None:
        solver._refresh_model()
        with solver._replicas.as_rank_0():
            totals = solver._totals_of(self._until_stopped(solver))
        # The slowest rank's share is bounded by the communicator's timeout, not by the solver's.
        gather = solver._replicas.patient.from_every_rank
        parts = gather(None if solver.stopping else totals)
        return None if None in parts else solver._evaluation.metrics(parts, gather)

    def _until_stopped(self, solver: Solver) -> Iterator[Batch]:
        return itertools.islice(until(lambda: solver.stopping, self._batches), self._count)


def _listed(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_brief(value)}" for name, value in metrics.items())


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        return " ".join(np.array2string(value, precision=4, threshold=25, edgeitems=2).split())
    return f"[{', '.join(map(_brief, value))}]" if isinstance(value, list) else f"{value:.5g}"


class Log(Callback):
    """On rank 0, writes the smoothed loss and the rate, and each evaluation's metrics. Never waits for a GPU.

    Args:
        every: The steps between two lines.
        write: Takes a line, as `print`, `logger.info` and `tqdm.write` do. It may use the model.
    """

    def __init__(self, every: int = 100, *, write: Callable[[str], object] = print) -> None:
        self._every, self._write = at_least(1, "every", every), write

    def _is_quiet(self, solver: Solver, iteration: int) -> bool:
        return bool(solver.rank or (iteration - solver._results.depth) % self._every)

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if not result.iteration % self._every and not solver.rank and result.smoothed_loss is not None:
            self._write_line(solver, result.iteration, f"loss {result.smoothed_loss:.5g}, lr {result.rate:g}")

    def on_metrics(self, solver: Solver, metrics: Mapping[str, Any]) -> None:
        if not solver.rank:
            self._write_line(solver, solver.iteration, f"evaluated {_listed(metrics)}")

    def _write_line(self, solver: Solver, iteration: int, text: str) -> None:
        call_users(lambda solver: self._write(f"iteration {iteration}: {text}"), solver)


class Progress(Callback):
    """On rank 0, shows a progress bar with the smoothed loss and the latest metrics. Never waits.

    Args:
        **settings: They are passed to tqdm.

    Raises:
        Unavailable: tqdm is missing. Install the `progress` extra.
    """

    def __init__(self, **settings: Any) -> None:
        self._new_bar, self._settings = library("tqdm.auto", "Progress needs tqdm", "progress").tqdm, settings
        self._bar: Any = None
        self._metrics = ""

    def _is_quiet(self, solver: Solver, iteration: int) -> bool:
        return bool(solver.rank) or self._bar is not None  # a new one starts a thread

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if solver.rank:
            return
        if self._bar is None:
            usual: dict[str, Any] = {"total": solver.max_iter, "initial": result.iteration, "unit": "step"}
            self._bar = self._new_bar(**usual | self._settings)
        self._show(result.smoothed_loss)
        self._bar.update(result.iteration + 1 - self._bar.n)

    def on_metrics(self, solver: Solver, metrics: Mapping[str, Any]) -> None:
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

    def on_close(self, solver: Solver) -> None:
        Progress.on_finish(self, solver)


class History(Callback):
    """Keeps the steps' results and the metrics. Never waits.

    Args:
        every: The steps between two results that are kept.

    Attributes:
        steps: The results, oldest first.
        metrics: What was reported, by iteration and then by name.
    """

    def __init__(self, every: int = 1) -> None:
        self._every = at_least(1, "every", every)
        self.steps: list[StepResult] = []
        self.metrics: dict[int, dict[str, Any]] = {}

    def on_result(self, solver: Solver, result: StepResult) -> None:
        if not result.iteration % self._every:
            self.steps.append(result)

    def on_metrics(self, solver: Solver, metrics: Mapping[str, Any]) -> None:
        self.metrics.setdefault(solver.iteration, {}).update(metrics)
