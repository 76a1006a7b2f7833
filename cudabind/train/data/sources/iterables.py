"""Batches that something else has put together."""

import operator
import secrets
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Final, Self

from numpy.typing import NDArray

from cudabind.errors import Closed
from cudabind.train.checks import at_least
from cudabind.train.data.sources import data_loaders
from cudabind.train.data.sources.forms import BatchForm
from cudabind.train.data.sources.loaders import raise_if_abandoned
from cudabind.train.data.sources.protocol import (
    Field,
    Filled,
    Internals,
    Room,
    begins_epoch,
    length_of,
    read_through,
)
from cudabind.train.data.sources.rows import checked_rank, total_batches

END = object()


class _Turns:
    """Shared by all passes over an iterable that has but one iterator. A DataLoader with persistent workers
    hangs if a new pass resets it while the thread of a loop that was left early is still inside."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.latest: object = None  # stands for the pass that has the iterator


_turns = weakref.WeakValueDictionary[int, _Turns]()


class Pass:
    """One pass over an iterable. An exception may cost it one batch, none, or all that are left.

    Its batch 0 follows the `unwanted` ones, and begins at `place` in the epoch's order. Where there are
    epochs, it must have `length` batches from there on.
    """

    def __init__(
        self, batches: Iterable[object], epoch: int, length: int | None, place: int, unwanted: int
    ) -> None:
        self._batches = batches  # so that its id stays its own
        shared = isinstance(batches, Iterator) or getattr(batches, "persistent_workers", False)
        self._turns = _turns.setdefault(id(batches), _Turns()) if shared else _Turns()
        self._fails_by_the_batch = data_loaders.fails_by_the_batch(batches)
        self.epoch, self.length, self.place, self.taken = epoch, length, place, -unwanted
        self._unwanted = unwanted
        self.broken = False  # it has raised, and is known to have lost its place
        self._failed_at: int | None = None  # the latest value of `taken` that raised
        with self._turns.lock:
            self._turns.latest = self._token = object()
            self._iterator = iter(batches)

    def take(self, wanted: bool = True) -> object:
        """The next batch, or END. An unwanted batch's exception is dropped only where it harms no other."""
        with self._turns.lock:
            if self._turns.latest is not self._token:
                raise Closed("a newer pass has taken over the iterable's one iterator")
            if self.broken:
                raise ValueError(f"a {type(self._batches).__name__} cannot go on after an exception")
            self.taken += 1  # first, so that a batch which raises has had its turn
            try:
                batch = next(self._iterator, END)
            except Exception as error:
                self.broken = isinstance(self._iterator, Generator)
                if data_loaders.is_timeout(error) and not self.broken:
                    self.taken -= 1
                    raise
                self._failed_at = self.taken
                if not wanted:
                    if self._fails_by_the_batch:
                        return None
                    hint = "" if self.broken else " If it cost just that batch, seek the same position again."
                    number = self._unwanted + self.taken - 1
                    error.add_note(f"Raised while skipping batch {number} of epoch {self.epoch}.{hint}")
                raise
            if batch is END:
                self._refuse_early_end()
            return batch

    def _refuse_early_end(self) -> None:
        """Only once, since without a length the bad batch may just have been the last."""
        failed_at, self._failed_at = self._failed_at, None
        if failed_at is None:
            return
        if self.taken <= (length_of(self._batches, operator.length_hint) or failed_at + 1):
            self.taken -= 1
            raise ValueError(
                f"the {type(self._batches).__name__} ended after its exception at batch {failed_at - 1}: "
                "batches may be lost"
            )


class IterableSource(Internals):
    """Ready batches from an iterable, such as a torch DataLoader. For one prefetcher at a time.

    A batch is an array, or tuples, lists and mappings of arrays and other objects. Making the source waits
    for the first batch, which fixes the form and the dtypes. With `persistent_workers`, it also waits for a
    read that an earlier source has under way. When a later batch is read, a change of dtype raises
    `TypeError`. A batch without arrays, or a flattened one with other fields, raises `ValueError`.

    A field may be an array in some batches and None or another object in others, and a dict's keys may come
    and go, in any order. Only a field that a transform takes must be an array in the first batch.

    The first batch also decides which inner tuples and lists hold rows, and so keep their form, and which
    only group fields, and so are flattened. A batch with a mapping is never flattened.

    - From torch's `default_collate`, none of them holds rows.
    - From another collate function, a list or a tuple with an item for each sample holds rows, as
      `zip(*samples)` gives them.
    - From anything else, a list with an item for each row holds rows, and a tuple groups fields.

    Items that differ in dtype or number of axes, while all arrays have one length, are fields. Any other list
    stays a list if the arrays differ in length. So `([a, b], [c, d])` is flattened if all four have one
    length, other than two. Two fields in a list are taken for rows if the batch has two rows, so group fields
    in a tuple.

    Args:
        batches: They must be shuffled and sharded already.
        batch_size: Only makes room for so many rows from the start. Shapes may change in any axis.
        epochs: How often to go through the iterable. None is endless. With any number but 1, each epoch calls
            its samplers' `set_epoch`.
        seed: Fixes a `Transform`'s draws, which are otherwise new each time. A seed also replaces a
            DataLoader's and its sampler's `generator` each epoch, with ones that follow from the seed, the
            rank and the epoch, so that its shuffle can be resumed.
        rank: Which rank's draws a `Transform` makes.
        size: The number of ranks, for those draws.

    Attributes:
        batches_per_epoch: The iterable's length, or None with `epochs=1`.
        fields: The arrays of the first batch.

    Raises:
        TypeError: `epochs` is not 1, and the iterable has no `len`.

    Examples:
        >>> source = train.IterableSource([np.zeros(2), np.zeros(3)], epochs=2)
        >>> with train.Prefetcher(source, cb.Device("host").stream()) as batches:
        ...     [len(x) for (x,) in batches]
        [2, 3, 2, 3]
    """

    _changes_shape = True

    def __init__(
        self,
        batches: Iterable[object],
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        seed: int | None = None,
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self.seed: Final[int] = secrets.randbits(64) if seed is None else at_least(0, "seed", seed)
        self._seeded = seed is not None
        rank, size = checked_rank(rank, size)
        self.rank: Final[int] = rank
        self.size: Final[int] = size
        most = None if batch_size is None else at_least(1, "batch_size", batch_size)
        self._epochs = None if epochs is None else at_least(0, "epochs", epochs)
        self.batches_per_epoch: Final[int | None] = None if epochs == 1 else _epoch_length(batches)
        length = self.batches_per_epoch or length_of(batches, operator.length_hint) or None
        self._total_batches = total_batches(length, self._epochs)
        self._batches: Iterable[object] | None = batches
        self._order = data_loaders.order_of_loader(batches, has_epochs=epochs != 1)
        self._pass: Pass | None = self._begin(batches, 0)
        self._first = self._pass.take()
        collation = data_loaders.collation_of(batches)
        self._form = form = None if self._first is END else BatchForm(self._first, collation)
        self._paths = form.paths if form else []
        self._batch_size = (most or form.rows) if form else 0
        fields = form.fields if form else []
        if form and form.is_even:
            fields = [it._replace(shape=(self._batch_size, *it.shape[1:])) for it in fields]
        self.fields: Final[tuple[Field, ...]] = tuple(fields)

    def _begin(self, batches: Iterable[object], epoch: int, place: int = 0) -> Pass:
        if self.batches_per_epoch:
            data_loaders.set_epoch(batches, epoch)
        if self._seeded:
            data_loaders.set_generators(batches, self.seed, self.rank, epoch)
        length, unwanted = self.batches_per_epoch, 0
        if place and self._order is not None:
            batches, unwanted = data_loaders.rest_of(batches, self._order, place)
            length = length and self._order.batches_from(place)
        return Pass(batches, epoch, length, place, unwanted)

    def _locate(self, index: int) -> tuple[int, int, int]:
        """As `Order.locate`."""
        if self._order is not None and self._order.start is not None:
            return self._order.locate(index)
        epoch, step = divmod(index, self.batches_per_epoch) if self.batches_per_epoch else (0, index)
        return epoch, 0, step

    def _batch(self, index: int) -> object:
        batches, current, length = self._batches, self._pass, self.batches_per_epoch
        if batches is None or current is None:
            raise Closed("the IterableSource is closed")
        epoch, place, step = self._locate(index)
        if epoch > current.epoch and current.taken == current.length and not current.broken:
            self._finish(current)
        if self._form is None or (self._epochs is not None and epoch >= self._epochs):
            return END
        if self._first is not END and not (epoch or place or step):
            batch, self._first = self._first, END
            return batch
        if isinstance(batches, Iterator):
            current = self._read_on(batches, current, epoch, step)
        else:
            current = self._pass_with(batches, current, epoch, place, step)
        batch = current.take() if self._skip_to(current, step) else END
        if batch is END and length:
            raise self._wrong_length(current)
        if place and batch is not END and (order := self._order) is not None:
            first = order.place_of(index)[1]
            # The rest of an epoch may leave a rank's last batch without rows.
            if first + (order.rank - first) % order.size >= order.rows:
                return self._form.without_rows(batch)
        return batch

    def _pass_with(self, batches: Iterable[object], current: Pass, epoch: int, place: int, step: int) -> Pass:
        anew = (epoch, place) != (current.epoch, current.place) or step < current.taken or current.broken
        in_turn = not anew and step == current.taken and self._first is END
        if (place or step) and not in_turn and data_loaders.shuffles_anew(batches):
            if not data_loaders.can_be_seeded(batches):
                raise _cannot_resume("give its sampler a `set_epoch` that fixes the order")
            if not self._seeded:
                raise _cannot_resume("run with IterableSource(loader, seed=...)")
        self._first = END
        if anew:
            current = self._pass = self._begin(batches, epoch, place)
        return current

    def _read_on(self, batches: Iterator[object], current: Pass, epoch: int, step: int) -> Pass:
        """An iterator that has epochs is only known to rewind at its end."""
        if (epoch, step) < (current.epoch, current.taken):
            raise ValueError(
                f"cannot go back to batch {step} of epoch {epoch}: a {type(batches).__name__} can be read "
                f"only once, and has been fetched up to batch {current.taken} of epoch {current.epoch}"
            )
        self._first = END
        while current.epoch < epoch:
            self._finish(current)
            current = self._pass = self._begin(batches, current.epoch + 1)
        return current

    def _skip_to(self, current: Pass, step: int) -> bool:
        while current.taken < step:
            raise_if_abandoned()
            if current.take(wanted=False) is END:
                return False
        return True

    def _finish(self, current: Pass) -> None:
        length = current.length or 0
        if not self._skip_to(current, length) or (current.taken == length and current.take() is not END):
            raise self._wrong_length(current)

    def _wrong_length(self, current: Pass) -> ValueError:
        return ValueError(
            f"epoch {current.epoch} does not have the {self.batches_per_epoch} batches that len gave"
        )

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """As `ArraySource.read`. To reach a batch, it reads and discards those before it in its epoch.

        Raises:
            ValueError: The batch does not fit `out`, or the iterable cannot get to it.
        """
        return read_through(self._fill, index, out)

    def _fill(self, index: int, room: Room) -> Filled | None:
        if (batch := self._batch(index)) is END or self._form is None:
            return None
        return self._form.fill(batch, index, room)

    def _begins_epoch(self, index: int) -> bool:
        return bool(self.batches_per_epoch) and begins_epoch(index, self._locate)

    def close(self) -> None:
        """Let go of the iterable, as dropping the source does. A DataLoader may then wait for its workers."""
        self._batches, self._pass, self._first = None, None, END

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _cannot_resume(remedy: str) -> ValueError:
    return ValueError(
        "cannot resume within an epoch: the loader shuffles anew, and would lose or repeat "
        f"rows. Go on from the epoch's start, or {remedy}."
    )


def _epoch_length(batches: Any) -> int:
    try:
        return len(batches)
    except TypeError as error:
        raise TypeError(f"other than one epoch needs an iterable with len: {error}") from None
