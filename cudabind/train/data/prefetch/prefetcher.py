"""The consumer's side of prefetching."""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, Final, Self

from cudabind.core import Event, PreparedSequence, Stream, running_time, span
from cudabind.errors import CaptureError, Closed, Timeout
from cudabind.train.checks import at_least, checked_timeout
from cudabind.train.data.prefetch.feeds import NOTHING, Feed, ThreadFeed
from cudabind.train.data.prefetch.lending import Wrap
from cudabind.train.data.prefetch.slots import Slot, Slots
from cudabind.train.data.prefetch.statistics import PrefetchStats
from cudabind.train.data.sources.arrays import ArraySource
from cudabind.train.data.sources.items import has_columns
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.protocol import Source, changes_shape, internals_of, length_of
from cudabind.train.data.sources.rows import for_one_reader
from cudabind.train.data.sources.sharding import Shard
from cudabind.train.data.transform import Transforms, fitted

_STOP_SECONDS = 0.25  # after which a thread that is stuck in its source is abandoned
_CLOSED = "the Prefetcher is closed"


class Prefetcher:
    """Loads batches and uploads them, ahead of the stream that uses them.

    Iterating yields batches of device buffers, through all the source's epochs. Each is ready in `stream`'s
    order, and stays valid for as long as anything refers to it. `len` gives the batches of one epoch, or
    raises `TypeError` if the source does not say.

    Making a prefetcher allocates its slots and loads its kernels, which may wait for the device. It also
    waits for queued work that writes an `ArraySource`'s arrays, such as a download into pinned memory.

    Over a bare DataLoader or list, a second loop raises `ValueError` in place of being empty, or a third if
    the first began midway. `islice` counts as a loop. Over a source, further loops are just empty.

    Args:
        source: A source, or any iterable of ready batches.
        stream: The stream that will use the batches.
        depth: The number of slots of pinned and device memory, beside one spare.
        transform: A `Transform` for the first field, a sequence with one or None for each field, or a mapping
            by the batch's keys.
        wrap: Makes another framework's array of a buffer, and must share the memory, as `torch.from_dlpack`
            does. It is called once for each slot and set of shapes if it gives buffers or torch's, CuPy's or
            NumPy's arrays, and otherwise for every batch. On a host device it makes each batch wait for its
            data, since a CPU framework computes at once.
        position: The batch to start at.
        in_place: Whether the GPU gathers an `ArraySource`'s rows itself, which page-locks the arrays. By
            default it does where that is faster and fits `pinned_limit`. False locks nothing. True locks
            every field or raises, and also takes an unpinned tensor or `np.load(path, mmap_mode="r")`.
        timeout: The most seconds to wait for a batch, or for writes to the arrays.

    Attributes:
        batch_size: The rows of a full batch.
        batches_per_epoch: The source's, or None if it has none.

    Raises:
        TypeError: `source` is a path, an array or a mapping, which each need a source around them.
        ValueError: A transform does not fit its field, `wrap` copies, or `in_place=True` is not possible.
        OutOfMemory: The slots do not fit.
        Timeout: Writes to the arrays did not finish in time.

    Examples:
        >>> stream = cb.Device("host").stream()
        >>> with train.Prefetcher(train.ArraySource(np.arange(5), 2), stream) as batches:
        ...     [stream.download(x).tolist() for (x,) in batches.epoch()]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        source: Source | Iterable[object],
        stream: Stream,
        depth: int = 3,
        *,
        transform: Transforms = None,
        wrap: Wrap | None = None,
        position: int = 0,
        in_place: bool | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(stream, Stream):
            raise TypeError(
                f"stream must be a cudabind Stream, not {type(stream).__name__}. See wrap_stream."
            )
        self._timeout = checked_timeout(timeout)
        depth, position = at_least(1, "depth", depth), at_least(0, "position", position)
        # Such as a DataLoader, which a second loop would go through again.
        self._was_repeatable = not isinstance(source, Source | Iterator)
        source = for_one_reader(_as_source(source))
        self._source: Source | None = source
        self.stream: Final[Stream] = stream
        self.batches_per_epoch: Final[int | None] = getattr(source, "batches_per_epoch", None)
        self._total_batches = internals_of(source)._total_batches
        self._ranks: int = getattr(source, "size", 1)  # among which the data is split
        if (rows := internals_of(source)._batch_size) is None:
            rows = int(source.fields[0][0][0]) if source.fields else 0
        self.batch_size: Final[int] = rows  # of a full batch
        if (length := self.batches_per_epoch) is None:
            length = length_of(source._batches if isinstance(source, IterableSource) else source)
        self._length = length
        # A framework on the CPU computes at once, and not in the stream's order.
        self._waits_on_host = wrap is not None and stream.device.kind == "host"
        self._wait_for_writes()
        slots = Slots(source, stream, depth, fitted(transform, source), in_place, wrap)
        self._meter, self._queue = slots.meter, slots.queue
        self._feeds: list[Feed] = []  # the one in use, until `close`. A list, for the finalizer to share.
        weakref.finalize(self, _stop_each, self._feeds)
        self._start(slots, position, None)

    def _wait_for_writes(self) -> None:
        """The gathers read arrays at once, though a download into them may still be queued."""
        source, stream = self._source, self.stream
        source = source._sharder.source if isinstance(source, Shard) else source
        if isinstance(source, ArraySource) and not stream.capturing:
            for array in source._arrays:
                # A copy out of a host array waits for such writes, even if it takes no rows.
                with stream.device.empty((0, *array.shape[1:]), array.dtype.newbyteorder("=")) as nothing:
                    stream.copy_rows(nothing, array, src_rows=[], timeout=self._timeout)

    def _start(self, slots: Slots, position: int, previous: Feed | None) -> None:
        feed = Feed(slots, position) if slots.quick else ThreadFeed(slots, position, previous)
        slots.meter.stalls.running = slots.meter.late_stalls.running = False
        self._began_midway, self._end_was_told = True, False
        self._feeds[:] = [feed]  # first, so that after Ctrl-C a seek has happened or has not
        feed.begin()
        if previous is not None:
            previous.stop()

    def _open(self) -> Feed:
        try:
            return self._feeds[0]
        except IndexError:
            raise Closed(_CLOSED) from None

    def _open_outside_capture(self) -> Feed:
        feed = self._open()
        if self.stream.capturing:
            raise CaptureError(
                "a batch cannot be taken during a capture: take it first, then capture its use"
            )
        return feed

    def _flush(self, *others: PreparedSequence, poll: tuple[Event, ...] = ()) -> None:
        """Enqueue what is queued, and other sequences behind it."""
        feed = self._feeds[0] if self._feeds else None
        if others and feed is not None and feed.slots.quick:  # the next fill asks after this one
            poll += (feed.ring[feed.filled % feed.depth].arrived,)
        try:
            self._queue.enqueue(*others, poll=poll)
        except Closed:
            if self._source is None:  # by another thread, and with it the slots' streams
                raise Closed(_CLOSED) from None
            raise
        self._queue.clear()
        if feed is not None and not feed.slots.quick:
            feed.release()

    def _notes_ahead(self) -> tuple[list[Any], int]:
        """So many of the next batches come with these notes, and without allocating or the user's code."""
        feed = self._open()
        slots = (feed.ring[(feed.taken + ahead) % feed.depth] for ahead in range(feed.depth))
        notes = [it.note for it in takewhile(bool, map(Slot.untouched_and_full, slots)) if it]
        full = feed.slots.arrays.order.full_batches_from(self.position) if feed.slots.arrays else 0
        return notes, full if len(notes) == feed.depth else min(full, len(notes))

    def __len__(self) -> int:
        """The batches of one epoch, as for a DataLoader. Raises TypeError if the source does not say."""
        if self._length is None:
            raise TypeError("the Prefetcher has no len: its source has neither one nor batches_per_epoch")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        # One empty loop may follow a loop that began midway, since `islice` calls this for each few batches.
        if self._was_repeatable and self._end_was_told and not self._began_midway:
            _require_empty(self._open())
        self._began_midway = not self._end_was_told and any(feed.taken for feed in self._feeds)
        return self

    def take(self, *, check: Callable[[], object] | None = None) -> Any:
        """Return the next batch, as `next` does. Waits until it is loaded, and on a GPU not for its upload.

        An exception from the source is raised in its batch's place, and ends the iteration. A failed
        collective on `stream` may be raised here too. After that, go on with a new prefetcher at the old
        position.

        Args:
            check: Is called every 20 ms while the source is late, and may raise to give up.

        Raises:
            StopIteration: The source has ended.
            Timeout: No batch came in time. After this or Ctrl-C, asking again gives the same batch.
            CaptureError: `stream` is capturing.
            Closed: The prefetcher is closed.
        """
        self._open_outside_capture()
        return self._take(check, False)[0]

    __next__ = take

    def _take(
        self, check: Callable[[], object] | None, deferring: bool, stream_timeout: float | None = None
    ) -> tuple[Any, Any, Slot]:
        """As `Slot.batch`, and the slot. With `deferring`, the batch is ready only after `_flush`.

        `stream_timeout` bounds the part of the wait that is for the stream, and not for the source.
        """
        feed = self._feeds[0] if self._feeds else self._open()
        for taken in feed.untouched if deferring else ():  # Ctrl-C at the end of a `next` would lose it
            return taken
        meter, stream, asked, feed.untouched = self._meter, self.stream, time.perf_counter(), NOTHING
        deadline = running_time() + self._timeout if self._waits_on_host and self._timeout else 0
        if self._queue or not deferring:  # what an exception has left. It also refuses to be in a sequence.
            self._flush()
        slots = feed.slots
        feed.returned = slots.take_back(feed.returned, feed.taken)
        late = (feed.filled == feed.taken and not slots.quick) or meter.late_stalls.running
        stalls = meter.late_stalls if late else meter.stalls
        try:
            tracing = span("prefetch wait", stream)
            if (timed := stalls.count >= stalls.due) or late or tracing:
                self._flush()
                deferring = False
            if timed:
                stalls.start(stream)
            with tracing:
                left = self._timeout
                if stream_timeout is not None and (left is None or left > stream_timeout):
                    waited = feed.wait_for_stream(stream_timeout, check)
                    left = left and max(left - waited, 0)
                feed.wait(left, check)
                if came := feed.filled > feed.taken and not feed.stopped:
                    slot = feed.ring[feed.taken % feed.depth]
                    if self._waits_on_host:
                        self._flush()
                        limits = self._timeout and max(deadline - running_time(), 0), stream_timeout
                        slot.ready.synchronize(min((it for it in limits if it is not None), default=None))
                    wait = slot.sequences.get("take") or slots.prepare(slot, "take", stream.wait, slot.ready)
                    self._queue.extend(wait)
                if not (came and deferring):
                    self._flush()
            if came and timed:
                stalls.stop(stream)
        except BaseException as error:
            self._give_up(error, feed, asked)
            raise
        if not came:
            stalls.running, self._end_was_told = False, True
            raise _end_of(feed)
        taken, now = (*slot.batch(), slot), time.perf_counter()
        meter.began, meter.latest = meter.began or asked, now
        meter.waited += now - asked
        stalls.count += 1
        feed.taken += 1
        if deferring and taken[1] is not None and not feed.stopped:
            feed.untouched = feed.take_untouched()
        return taken

    def _give_up(self, error: BaseException, feed: Feed, asked: float) -> None:
        """Raises a clearer error, where there is one."""
        self._meter.began, waited = self._meter.began or asked, time.perf_counter() - asked
        self._meter.waited += waited
        if isinstance(error, Closed) and feed.stopped:
            raise _end_of(feed) from None
        # An earlier Timeout is that of a collective, which the stream is behind.
        if isinstance(error, Timeout) and self._timeout is not None and waited >= self._timeout:
            raise Timeout(
                f"no batch came in {self._timeout:g} s: the source or the stream is stalled"
            ) from None

    def epoch(self, *, check: Callable[[], object] | None = None) -> Iterator[Any]:
        """Iterate over the rest of the current epoch, or of a source without epochs. Waits as `take` does.

        Args:
            check: As for `take`.

        Raises:
            ValueError: No epoch is left, so that a loop over epochs would otherwise do nothing.
        """
        length, first = self.batches_per_epoch, self.position
        end = first + length - first % length if length else math.inf

        def take() -> Any:
            try:
                batch = self.take(check=check) if self.position < end else None
            except StopIteration:
                batch = None
            if batch is None and self.position == first:
                _require_empty(self._open())
            return batch

        return iter(take, None)  # which, unlike a generator, goes on after a Timeout

    @property
    def position(self) -> int:
        """The number of the next batch, counted through all epochs. Batches fetched ahead do not count."""
        for feed in self._feeds:
            return feed.start + feed.taken
        return self._last_position

    @property
    def _next_is_known(self) -> bool:
        """Whether the next batch, or the end, comes without a wait for the source."""
        feed = self._open()
        return feed.slots.quick or feed.filled > feed.taken or (feed.ended and not feed.failed)

    def seek(self, position: int) -> None:
        """Go on from another batch, even after the end or an exception.

        It ends the current batch, as asking for the next does. It waits only for queued work that writes an
        `ArraySource`'s arrays. Loading starts once a read that is under way is over.

        An iterable gets to the position by reading and discarding batches. An exception among those is raised
        in place of the next batch, since it may have cost the iterable its place. Only a DataLoader over an
        indexable dataset is known to lose just that batch, and goes on. A generator cannot go back, even to a
        batch that was only fetched ahead.

        Args:
            position: An earlier value of `position`, or any other batch's number.

        Raises:
            Timeout: Writes to the arrays did not finish in time.
            CaptureError: `stream` is capturing.
        """
        position, feed = at_least(0, "position", position), self._open_outside_capture()
        self._wait_for_writes()
        feed.untouched = NOTHING
        feed.returned = feed.slots.take_back(feed.returned, feed.taken)
        self._flush()
        self._start(feed.slots, position, feed)

    def stats(self) -> PrefetchStats:
        """Where the time has gone so far. Never waits, and still works after `close`."""
        return self._meter.read()

    def close(self) -> None:
        """Stop loading, and unlock the arrays that were read in place.

        It waits at most 0.25 s for a stuck source, and then abandons its thread. Unlocking waits up to 5 s
        for the GPUs' pending work. Pending work on `stream` keeps its batches, another framework's too.
        Dropping a prefetcher does not wait, and the process's exit waits at most a second.
        """
        for feed in self._feeds.copy():
            feed.last, self._source = True, None
            feed.stop()
            feed.slots.close()
            self._last_position = feed.start + feed.taken
            self._feeds.clear()
            feed.join(_STOP_SECONDS)
            if feed.slots.arrays is not None:
                feed.slots.arrays.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop_each(feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.stop()


def _require_empty(feed: Feed) -> None:
    """Only a source without any batch may give an epoch without any."""
    position = feed.start + feed.taken
    if feed.failed:
        raise ValueError(f"the source failed at batch {position}: go on with `seek`")
    if position:
        raise ValueError(
            f"no epoch is left after batch {position}. Give the source more `epochs`; "
            "for a DataLoader, with IterableSource(loader, epochs=None)."
        )


def _end_of(feed: Feed) -> BaseException:
    failure, feed.failure = feed.failure, None
    if feed.stopped:
        return Closed(_CLOSED)
    if isinstance(failure, StopIteration):  # which would pass for a clean end
        error = RuntimeError("the source raised StopIteration")
        error.__cause__ = failure
        return error
    return StopIteration() if failure is None else failure


def _as_source(given: Source | Iterable[object]) -> Source:
    if not isinstance(given, Source):
        if (
            isinstance(given, str | bytes | os.PathLike)
            or hasattr(given, "dtype")
            or has_columns(given)
            or not isinstance(given, Iterable)
        ):
            raise TypeError(
                f"expected a source or an iterable of batches, not {type(given).__name__}. "
                "See ArraySource, NpySource, HDF5Source and DatasetSource."
            )
        return IterableSource(given)
    rows = {tuple(shape[:1]) for shape, _ in given.fields}
    if (len(rows) > 1 or () in rows) and not changes_shape(given):
        raise ValueError(f"a source's fields must all have the same number of rows: {given.fields}")
    return given
