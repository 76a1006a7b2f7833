"""The small all-reduce that starts each step: who has a batch, of how many rows, and who is asked to stop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.distributed.traffic import Traffic
from cudabind.train.optim.parameters import REALS
from cudabind.train.optim.pooling import TOLD
from cudabind.train.segments import Segment

_BATCHES, _ROWS, _STOPS = range(3)

_ANNOUNCE = """
// Without `mine`, the counts are there already.
__global__ void announce(const long long* mine, const long long* totals, long long* heard, double* own,
                         double* everyones, REAL* share) {
    for (int k = 0; mine && k < 3; k++) heard[k] = totals[k];
    if (mine) *own = mine[1], *everyones = totals[1];
    *share = *everyones ? *own / *everyones : 0;
}
"""


def _announce(mine: Any, totals: Any, heard: Any, own: Any, everyones: Any, share: NDArray[Any]) -> None:
    if mine is not None:
        heard[...], own[0], everyones[0] = totals, mine[_ROWS], totals[_ROWS]
    share[0] = own[0] / everyones[0] if everyones[0] else 0


ANNOUNCE = {dtype: Kernel(_ANNOUNCE.replace("REAL", real), twin=_announce) for dtype, real in REALS.items()}


class ControlAllReduce:
    """Training ends at the first call at which no rank has a batch, or all request a stop.

    A rank with a batch and no request knows that this is not that call, so only the others wait for its
    result. It takes up another's request once it happens to see one. So no rank takes a step too many, and
    none that has work is held up.
    """

    def __init__(self, traffic: Traffic, stream: Stream, dtype: np.dtype[Any], timeout: float | None) -> None:
        self._traffic, self._stream, self._timeout, device = traffic, stream, timeout, stream.device
        self.shared = traffic.shared
        self._mine, self._told = device.zeros(3, "int64", stream), [0, 0, 0]
        self._totals = device.empty(3, "int64", stream) if self.shared else self._mine
        self.rows, self.all_rows = (each[_ROWS : _ROWS + 1] for each in (self._mine, self._totals))
        # All that a loss has counted, and then a table of its terms for each rank, which fills in its own.
        self.counts = device.zeros(1 + traffic.comm.size * TOLD, "float64", stream)
        self.all_counts = device.zeros(self.counts.size, "float64", stream) if self.shared else self.counts
        self.counted, self.all_counted = self.counts[:1], self.all_counts[:1]
        self.share = stream.upload(np.ones(1, dtype))
        self._pinned, self._called = device.pinned(3, "int64"), device.event()
        self._heard: Any = self._pinned.numpy().data
        self._heard[_STOPS] = 0
        self._kernel = ANNOUNCE[dtype.name]
        self._kernel.load(device)
        self.segment = Segment(stream, guard=traffic.guard)
        self._first = True  # since the start or the last end, when any request counts at once
        self._requested = self._unanswered = False

    @property
    def stop_is_requested(self) -> bool:
        """By any rank, as far as this one knows."""
        return self._requested or self._heard[_STOPS] > 0

    def _tell(self, field: int, value: int) -> None:
        if self._told[field] != value:
            self._stream.fill(self._mine[field], value)
            self._told[field] = value

    def _enqueue(self, stream: Stream, own: Buffer, total: Buffer) -> int:
        sent = self._traffic.bytes_sent
        self._traffic.all_reduce(own, total, None, stream)
        told = (own, total, self._pinned) if own is self._mine else (None, None, None)
        stream.launch(self._kernel, 1, 1, *told, self.counts, self.all_counts, self.share)
        return self._traffic.bytes_sent - sent

    def _add_up(self, segment: Segment, *operands: object) -> None:
        before = self._traffic.bytes_sent
        self._traffic.bytes_sent = before + segment.run("call", self._enqueue, *operands)

    def count(self, rows: int | None) -> None:
        """Work out the shares. None stands for rows that are not known yet."""
        if rows is not None:
            if not self.shared and rows != self._told[_ROWS]:
                self._stream.fill(self.counted, rows)
            self._tell(_ROWS, rows)
        if self.shared:
            self._add_up(self.segment, self._stream, self._mine, self._totals)

    def share_by_counts(self, segment: Segment, stream: Stream) -> None:
        """Work the shares out again, once `counts` holds what the loss counts and not the rows."""
        if self.shared:
            self._add_up(segment, stream, self.counts, self.all_counts)

    def require_rows(self, rows: int) -> None:
        """The shares stand once they are told, even if an exception then discards the step's batches."""
        if self.shared and rows != (told := self._told[_ROWS]):
            cause = f"a step that an exception broke off had {told} rows, and cannot go on with {rows}"
            self._traffic.comm.abort(timeout=0, reason=cause)
            raise ValueError(cause)

    @property
    def has_batch(self) -> bool:
        """As the other ranks were last told."""
        return bool(self._told[_BATCHES])

    def call(self, has_batch: bool, rows: int | None, requested: bool) -> tuple[bool, bool]:
        """Return whether there is another step, and if not, whether a rank requested that.

        After a wait that was cut short it only waits again, since a second call would have no match.
        """
        if not self._unanswered:
            self._requested = requested or self.stop_is_requested
            self._tell(_BATCHES, has_batch)
            self._tell(_STOPS, self._requested)
            self.count(rows)
            if has_batch and not (self._first or self._requested):
                return True, False
            self._unanswered = True
        self._stream.record(self._called).synchronize(self._timeout)
        first, self._first, self._unanswered = self._first, False, False
        batches, _, stops = self._heard
        if batches and stops < (1 if first else self._traffic.comm.size):
            return True, False
        self._first, self._requested, self._heard[_STOPS] = True, False, 0
        return False, stops > 0

    def close(self) -> None:
        self.segment.clear()
        self._heard.release()
        self._pinned.close()
        self._called.close()
