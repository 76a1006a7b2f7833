"""Averages or adds up a model's metrics over batches, on the device."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cudabind.core import Buffer, Event, Stream
from cudabind.train.batches import Batch, require_batch, rows_of
from cudabind.train.checks import within
from cudabind.train.data.peekable import require_delivery
from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.data.sources.protocol import Source
from cudabind.train.model import Evaluating, Mean, Sum
from cudabind.train.optim.pooling import COUNTS, SUMS, divisors
from cudabind.train.optim.tally import add_mean, require_numbers, require_scalar
from cudabind.train.solver.graphs import ModelSegment
from cudabind.train.solver.stopping import Stopped

# By name: the tally, the table of terms if there is one, the shape, and whether it is a Sum.
Totals = Mapping[str, tuple[list[float], list[list[float]] | None, Sequence[int], bool]]

_MOST_QUEUED = 2  # batches, so that a stop soon abandons an evaluation


def until(stopping: Callable[[], bool], batches: Iterable[Batch]) -> Iterator[Batch]:
    """An evaluation's batches, which end early at a stop, even while their source is stalled."""

    def check() -> None:
        if stopping():
            raise Stopped

    try:
        if isinstance(batches, Prefetcher):  # whose source is endless, unless it was told otherwise
            if batches.position:
                batches.seek(0)
            batches = batches.epoch(check=check)
        for batch in batches:
            check()
            yield batch
    except Exception:
        if not stopping():  # a signal may have ended the source's workers too
            raise


def require_own(batches: object, training: object, stream: Stream) -> None:
    if isinstance(batches, Source):
        raise TypeError("evaluation takes batches of Buffers: put a Prefetcher in front of the source")
    require_delivery(batches, stream)
    if batches is training and isinstance(batches, Prefetcher):
        raise ValueError("evaluation rewinds its Prefetcher, so it needs one of its own")


class Evaluation:
    def __init__(self, model: Evaluating, stream: Stream, segment: ModelSegment) -> None:
        self._model, self._stream, self._segment, self._framework = model, stream, segment, segment.framework
        self._tallies: dict[str, tuple[Buffer, tuple[int, ...], bool]] = {}  # with the shape, and if a Sum

    def run(self, batches: Iterable[Batch], timeout: float | None) -> Totals:
        stream, queued = self._stream, deque[Event]()
        with self._framework._evaluating():
            for tally, *_ in self._tallies.values():
                stream.fill(tally, 0)
            for batch in batches:
                require_batch(batch)
                if rows_of(batch):
                    self._segment.refresh(between_steps=False)
                    self._segment.run_pass(False, batch, self._enqueue)
                    queued.append(stream.record())
                if len(queued) > _MOST_QUEUED:
                    queued.popleft().synchronize(timeout)
            sums = {name: stream.download(it[0], timeout).tolist() for name, it in self._tallies.items()}
            terms = self._framework._terms_of_metrics()
            return {
                name: (sums[name], terms.get(name), shape, summed)
                for name, (_, shape, summed) in self._tallies.items()
            }

    def _enqueue(self, batch: Batch) -> None:
        if not isinstance(metrics := self._model.evaluate(self._stream, batch), Mapping):
            raise TypeError(f"evaluate must return a mapping of names to Buffers, not {metrics!r}")
        for name, metric in self._framework._with_counts(metrics).items():
            if isinstance(metric, Mean | Sum):
                value, count = require_numbers(metric.value, repr(name)), getattr(metric, "count", 1)
            else:
                value, count = require_scalar(metric, repr(name)), rows_of(batch)
            if isinstance(count, Buffer):
                require_scalar(count, f"the count of {name!r}", whole=True)
            else:
                within(0, math.inf, f"the count of {name!r}", count)
            add_mean(self._stream, self._tally(name, value, isinstance(metric, Sum)), value, count)

    def _tally(self, name: str, value: Buffer, summed: bool) -> Buffer:
        shape = () if value.size == 1 else value.shape
        if name not in self._tallies:
            self._tallies[name] = self._stream.device.zeros(value.size + 1, "float64"), shape, summed
        tally, *known = self._tallies[name]
        if known != [shape, summed]:
            raise ValueError(f"the metric {name!r} must keep its kind, and its shape of {known[0]}")
        return tally

    def metrics(
        self, parts: Sequence[Totals], gather: Callable[[object], list[Any]] | None
    ) -> dict[str, Any]:
        """Of these ranks' totals. A name that counted nothing has none."""
        metrics: dict[str, Any] = {}
        for name, (*_, shape, summed) in {name: it for part in parts for name, it in part.items()}.items():
            tallies, tables, *_ = zip(*(part[name] for part in parts if name in part), strict=True)
            if any(tables) and not (shape or summed):
                value = _sum_of_terms(tallies, tables)
            else:
                *sums, count = np.sum(tallies, 0)
                value = np.reshape(sums, shape) / (1 if summed else count) if count else None
            if value is not None:
                metrics[name] = value if shape else float(value)
        return metrics and metrics | self._framework._own_metrics(gather)


def _sum_of_terms(tallies: Sequence[list[float]], tables: Sequence[list[list[float]]]) -> Any:
    """A rank's tally is that of its first term."""
    terms = np.array(tables)
    terms[:, [SUMS, COUNTS], 0] = tallies
    counted = terms[:, COUNTS] != 0
    return (terms[:, SUMS][counted] / divisors(terms)[counted]).sum() if counted.any() else None
