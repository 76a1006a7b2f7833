"""The one small all-reduce by which ranks agree: on batches and rows, on stopping, and on snapshots."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Stream
from cudabind.train.distributed.peers import Peers
from cudabind.train.optim.parameters import for_each_real
from cudabind.train.optim.pooling import TOLD
from cudabind.train.optim.update import Update

# Each field is summed over the ranks. The last is followed by one more for each further `Snapshots`.
_BATCHES, _ROWS, _STOPS, _MISSING, _NEXT_IN_DOUBT, _REQUESTS = range(6)
_MOST_FIELDS = 64
_MOST_STEPS_TO_HEAR = 8  # after which the result of a step's call is read, so that nobody waits for it

_ANNOUNCE = f"""
// Without `mine`, the counts are there already. Of a request, it notes the first step that had it, from 1.
__global__ void announce(const long long* mine, const long long* totals, long long* heard, int fields,
                         const long long* iteration, double* own, double* everyones, REAL* share) {{
    for (int k = 0; k < fields; k++) {{
        if (k < {_REQUESTS}) heard[k] = totals[k];
        else if (totals[k] && !heard[k]) heard[k] = *iteration + 1;
    }}
    if (mine) *own = mine[{_ROWS}], *everyones = totals[{_ROWS}];
    *share = *everyones ? *own / *everyones : 0;
}}
"""


def _announce(
    mine: Any,
    totals: Any,
    heard: Any,
    fields: int,
    iteration: Any,
    own: Any,
    everyones: Any,
    share: NDArray[Any],
) -> None:
    for field in range(fields):
        if field < _REQUESTS:
            heard[field] = totals[field]
        elif totals[field] and not heard[field]:
            heard[field] = iteration[0] + 1
    if mine is not None:
        own[0], everyones[0] = mine[_ROWS], totals[_ROWS]
    share[0] = own[0] / everyones[0] if everyones[0] else 0


ANNOUNCE = for_each_real(_ANNOUNCE, _announce)


class ControlAllReduce:
    """Training ends at the first call at which no rank has a batch, or all request a stop.

    A rank with a batch and no request knows that this is not that call, so only the others wait for its
    result. It takes up another's request once it happens to see one. So no rank takes a step too many, and
    none that has work is held up.

    A step cannot be taken back once it is enqueued. So where a rank may lose a batch with its loader's
    processes, there is a call ahead of each pass, which calls the step off if one is missing. A loaded batch
    outlives its loader. If all ranks had this pass's batch at the last call already, none waits for this
    one, and the device always has a pass queued. A rank whose data has ended misses nothing.
    """

    def __init__(self, peers: Peers, update: Update) -> None:
        stream, device, dtype = update.stream, update.stream.device, update.parameters.dtype
        self._peers, self._stream, self._timeout = peers, stream, peers.timeout
        self._results, self._iteration = update.results, update.iteration
        self._lag = min(update.results.depth, _MOST_STEPS_TO_HEAR)
        self.shared = peers.shared
        self._mine, self._told = device.zeros(_MOST_FIELDS, "int64", stream), [0] * _REQUESTS
        self._totals = device.empty(_MOST_FIELDS, "int64", stream) if self.shared else self._mine
        self.rows, self.all_rows = (each[_ROWS : _ROWS + 1] for each in (self._mine, self._totals))
        # All that a loss has counted, and then a table of its terms for each rank, which fills in its own.
        self.counts = device.zeros(1 + peers.size * TOLD, "float64", stream)
        self.all_counts = device.zeros(self.counts.size, "float64", stream) if self.shared else self.counts
        self.counted, self.all_counted = self.counts[:1], self.all_counts[:1]
        self.share = stream.upload(np.ones(1, dtype))
        self._shares = self.counts, self.all_counts, self.share  # the kernel's last arguments
        self._pinned, self._called = device.pinned(_MOST_FIELDS, "int64"), device.event()
        self._pinned.numpy()[...] = 0
        self._heard: Any = self._pinned.numpy().data
        self._heard[_NEXT_IN_DOUBT] = 1  # nothing is known of the first batches
        self._kernel = ANNOUNCE[dtype.name]
        self._kernel.load(device)
        self._first = True  # since the start or the last end, when any request counts at once
        self._requested = self._unanswered = False
        self.owed = False  # whether the step's call, for which this rank need not wait, is yet to be enqueued
        self.next_is_safe: Callable[[], bool] | None = None  # of its batches, if any rank may lose one
        self._in_doubt = False  # whether some rank may lack this pass's batch
        self.called_off = False
        self._passes = 0  # of this step, that are agreed on
        self._requests: list[Callable[[], bool]] = []
        self._heard_by_all = -1  # the current step, from 1, if every rank waits for its call

    @property
    def stop_is_requested(self) -> bool:
        """By any rank, as far as this one knows."""
        return self._requested or self._heard[_STOPS] > 0

    @property
    def has_batch(self) -> bool:
        """As the other ranks were last told."""
        return bool(self._told[_BATCHES])

    def has_told(self, rows: int) -> bool:
        """Whether the device has these rows for the step, or will with the call that is owed."""
        return self._told[_ROWS] == rows and (self.has_batch or not self.shared)

    def _tell(self, field: int, value: int) -> None:
        if self._told[field] != value:
            self._stream.fill(self._mine[field], value)
            self._told[field] = value

    def _add_up(self) -> None:
        stream, fields = self._stream, len(self._told)
        mine, totals = self._mine[:fields], self._totals[:fields]
        self._peers.all_reduce(mine, totals, None, stream)
        stream.launch(self._kernel, 1, 1, mine, totals, self._pinned, fields, self._iteration, *self._shares)

    def _make_call(self) -> None:
        self._peers.run("call", self._add_up, self._stream)
        self.owed = False
        if self.next_is_safe is not None:
            self._stream.record(self._called)

    def flush(self) -> None:
        if self.owed:
            self._make_call()

    # Steps

    def call(self, has_batch: bool, rows: int | None, requested: bool, missing: bool) -> tuple[bool, bool]:
        """Return whether there is another step, and if not, whether a rank requested that.

        None stands for rows that are not known yet. After a wait that was cut short it only waits again,
        since a second call would have no match.
        """
        if not self._unanswered:
            if self.next_is_safe is not None:
                self._tell_of_next(missing, self.next_is_safe)
            self._requested = requested or self.stop_is_requested
            wanted = [has_batch, self._told[_ROWS] if rows is None else rows, self._requested]
            wanted += (*self._told[_MISSING:_REQUESTS], *map(operator.call, self._requests))
            if wanted != self._told:
                for field, value in enumerate(wanted):
                    self._tell(field, value)
            self._passes, self._heard_by_all = 1, self._results.enqueued + 1 if self._first else -1
            if has_batch and not (self._first or self._requested or self._in_doubt):
                self.owed = True
                return True, False
            self._make_call()
            self._unanswered = True
        first, lost = self._first, self._wait_for_answer()
        batches, _, stops = self._heard[:_MISSING]
        self._first = lost or not batches or stops >= (1 if first else self._peers.size)
        if not self._first:
            return True, False
        self._requested, self._heard[_STOPS] = False, 0
        return False, lost or stops > 0

    def repeats(self) -> bool:
        """After a call that was owed: whether the next, for a batch like the last, would be just the same."""
        if self.next_is_safe is not None or self._requested or self._heard[_STOPS]:
            return False
        return not self._requests or list(map(operator.call, self._requests)) == self._told[_REQUESTS:]

    def agree_on(self, passes: int, missing: bool) -> bool:
        """Whether the step may go on to so many passes. A wait that was cut short is taken up again."""
        while self.next_is_safe is not None and not self.called_off and self._passes < passes:
            if not self._unanswered:
                self._tell_of_next(missing, self.next_is_safe)
                self._make_call()
                self._unanswered = self._in_doubt
            self.called_off = self._unanswered and self._wait_for_answer()
            self._passes += 1
        return not self.called_off

    def _tell_of_next(self, missing: bool, next_is_safe: Callable[[], bool]) -> None:
        self._called.synchronize(self._timeout)
        self._in_doubt = any(self._heard[_MISSING:_REQUESTS])
        self._tell(_MISSING, missing)
        self._tell(_NEXT_IN_DOUBT, not next_is_safe())

    def _wait_for_answer(self) -> bool:
        """Return whether a rank has lost its batch."""
        self._stream.record(self._called).synchronize(self._timeout)
        self._unanswered = False
        return self._in_doubt and self._heard[_MISSING] > 0

    # Shares

    def count(self, rows: int) -> None:
        """Work out the shares."""
        if not self.shared and rows != self._told[_ROWS]:
            self._stream.fill(self.counted, rows)
        self._tell(_ROWS, rows)
        if self.shared:
            self._peers.run("call", self._add_up, self._stream)

    def share_by_counts(self, stream: Stream) -> None:
        """Work the shares out again, once `counts` holds what the loss counts and not the rows."""

        def add_up() -> None:
            self._peers.all_reduce(self.counts, self.all_counts, None, stream)
            stream.launch(self._kernel, 1, 1, None, None, None, 0, None, *self._shares)

        if self.shared:
            self._peers.run("counts", add_up, stream)

    def require_rows(self, rows: int) -> None:
        """The shares stand once they are told, even if an exception then discards the step's batches."""
        if self.shared and rows != (told := self._told[_ROWS]):
            error = ValueError(
                f"a step that an exception broke off had {told} rows, and cannot go on with {rows}"
            )
            self._peers.abort(error)
            raise error

    # Requests for a snapshot

    def add_request_field(self, is_requested: Callable[[], bool]) -> int:
        """Before the first call, and in the same order on all ranks."""
        if len(self._told) == _MOST_FIELDS:
            raise ValueError(f"several ranks can have at most {_MOST_FIELDS - _REQUESTS} Snapshots callbacks")
        self._told.append(0)
        self._requests.append(is_requested)
        return len(self._told) - 1

    def is_granted(self, field: int, iteration: int) -> bool:
        """Whether all ranks are to act on a request after so many steps. All get the same answer."""
        heard_by = iteration - self._lag
        if heard_by > self._results.collected:
            with self._peers.aborting_at_timeout():
                self._results.wait_for(heard_by - 1, self._timeout)
        if iteration == self._heard_by_all:
            heard_by = iteration
        since = self._heard[field]  # which is ahead of `iteration` if an older snapshot has been restored
        return bool(since) and not heard_by < since <= iteration

    def withdraw(self, field: int) -> None:
        """On all ranks in the same step. Waits for the stream, whose calls would note the request again."""
        with self._peers.aborting_at_timeout():
            self._stream.synchronize(self._timeout)
        self._heard[field] = 0

    def close(self) -> None:
        self._heard.release()
        self._pinned.close()
        self._called.close()
        self.next_is_safe, self._requests = None, []
