"""Averages a model's metrics over batches, on the device."""

from collections.abc import Callable, Iterable, Mapping

from cudabind.core import Buffer, Stream
from cudabind.train.model import Batch, Evaluating, require_batch, require_scalar
from cudabind.train.prefetch import Prefetcher
from cudabind.train.sources import Source
from cudabind.train.stepping.segments import Segment, key_of
from cudabind.train.stepping.supply import require_delivery
from cudabind.train.stepping.tally import add_mean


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
    def __init__(self, model: Evaluating, stream: Stream, segment: Segment) -> None:
        self._model, self._stream, self._segment = model, stream, segment
        self._tallies: dict[str, Buffer] = {}

    def run(self, batches: Iterable[Batch], timeout: float | None) -> dict[str, float]:
        for tally in self._tallies.values():
            self._stream.fill(tally, 0)
        for batch in batches:
            require_batch(batch)
            if len(batch[0]):
                self._segment.refresh(between_steps=False, timeout=timeout)
                self._segment.run("evaluate", key_of(batch), self._enqueue, batch)
        sums = {name: self._stream.download(tally, timeout) for name, tally in self._tallies.items()}
        return {name: float(total / rows) for name, (total, rows) in sums.items() if rows}

    def _enqueue(self, batch: Batch) -> None:
        if not isinstance(means := self._model.evaluate(self._stream, batch), Mapping):
            raise TypeError(f"evaluate must return a mapping of names to Buffers, not {means!r}")
        for name, mean in means.items():
            if name not in self._tallies:
                self._tallies[name] = self._stream.device.zeros(2, "float64")
            add_mean(self._stream, self._tallies[name], require_scalar(mean, repr(name)), len(batch[0]))
