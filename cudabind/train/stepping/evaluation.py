"""Averages a model's metrics over batches, on the device."""

import math
from collections.abc import Callable, Iterable, Mapping

from cudabind.core import Buffer, Stream
from cudabind.train.checks import within
from cudabind.train.model import Batch, Evaluating, FrameworkModel, Mean, require_batch
from cudabind.train.prefetch import Prefetcher
from cudabind.train.sources import Source
from cudabind.train.stepping.model_segment import ModelSegment
from cudabind.train.stepping.supply import require_delivery
from cudabind.train.stepping.tally import add_mean, require_scalar

Totals = Mapping[str, list[float]]  # by name, the weighted sum and the sum of the counts


def first_epoch(batches: Iterable[Batch], check: Callable[[], object] | None = None) -> Iterable[Batch]:
    """A prefetcher's source is endless, unless it was told otherwise."""
    if not isinstance(batches, Prefetcher):
        return batches
    if batches.position:
        batches.seek(0)
    return batches.epoch(check=check)


def require_own(batches: object, training: object, stream: Stream) -> None:
    if isinstance(batches, Source):
        raise TypeError("evaluation takes batches of Buffers: put a Prefetcher in front of the source")
    require_delivery(batches, stream)
    if batches is training and isinstance(batches, Prefetcher):
        raise ValueError("evaluation rewinds its Prefetcher, so it needs one of its own")


class Evaluation:
    def __init__(self, model: Evaluating, stream: Stream, segment: ModelSegment) -> None:
        self._model, self._stream, self._segment = model, stream, segment
        self._tallies: dict[str, Buffer] = {}

    def run(self, batches: Iterable[Batch], timeout: float | None) -> Totals:
        with self._segment.evaluating():
            return self._run(batches, timeout)

    def _run(self, batches: Iterable[Batch], timeout: float | None) -> Totals:
        for tally in self._tallies.values():
            self._stream.fill(tally, 0)
        for batch in batches:
            require_batch(batch)
            if len(batch[0]):
                self._segment.refresh(between_steps=False)
                self._segment.run_pass(False, batch, self._enqueue)
        return {name: self._stream.download(tally, timeout).tolist() for name, tally in self._tallies.items()}

    def _enqueue(self, batch: Batch) -> None:
        if not isinstance(means := self._model.evaluate(self._stream, batch), Mapping):
            raise TypeError(f"evaluate must return a mapping of names to Buffers, not {means!r}")
        if isinstance(self._model, FrameworkModel):
            means = self._model._with_counts(means)
        for name, mean in means.items():
            if name not in self._tallies:
                self._tallies[name] = self._stream.device.zeros(2, "float64")
            value, count = (mean.value, mean.count) if isinstance(mean, Mean) else (mean, len(batch[0]))
            if isinstance(count, Buffer):
                require_scalar(count, f"the count of {name!r}", whole=True)
            else:
                within(0, math.inf, f"the count of {name!r}", count)
            add_mean(self._stream, self._tallies[name], require_scalar(value, repr(name)), count)


def means_of(*parts: Totals) -> dict[str, float]:
    """A name that counted nothing has no mean."""
    means = {}
    for name in {name: None for part in parts for name in part}:
        total, count = map(sum, zip(*(part[name] for part in parts if name in part), strict=True))
        if count:
            means[name] = total / count
    return means
