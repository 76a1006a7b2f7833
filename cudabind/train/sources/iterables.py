"""Batches that something else has put together."""

import secrets
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from cudabind.core import RowGather
from cudabind.errors import Closed
from cudabind.train.sources.items import Form, arrays_in
from cudabind.train.sources.loaders import raise_if_abandoned
from cudabind.train.sources.protocol import at_least, batched, checked_rank

_END = object()
_LEAST_THREADED = 1 << 20


class _Turns:
    """Shared by all passes over an iterable that has but one iterator. A DataLoader with persistent workers
    hangs if a new pass resets it while the thread of a loop that was left early is still inside."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.latest: object = None  # stands for the pass that has the iterator


_turns = weakref.WeakValueDictionary[int, _Turns]()


class _Pass:
    def __init__(self, batches: Iterable[object], epoch: int) -> None:
        self._batches = batches  # so that its id stays its own
        shared = isinstance(batches, Iterator) or getattr(batches, "persistent_workers", False)
        self._turns = _turns.setdefault(id(batches), _Turns()) if shared else _Turns()
        self.epoch, self.taken, self.broken = epoch, 0, False
        with self._turns.lock:
            self._turns.latest = self._token = object()
            self._iterator = iter(batches)

    def take(self, wanted: bool = True) -> object:
        with self._turns.lock:
            if self._turns.latest is not self._token:
                raise Closed("a newer pass has taken over the iterable's one iterator")
            if self.broken:
                raise ValueError("a generator cannot go on after it has raised an exception")
            self.taken += 1  # first, so that a batch which raises has had its turn
            try:
                return next(self._iterator, _END)
            except Exception:
                self.broken = isinstance(self._iterator, Generator)
                if wanted or self.broken:
                    raise
                return None


def _tell_samplers(loader: object, epoch: int) -> None:
    """The caller cannot, since the prefetch thread is ahead."""
    outer = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    for sampler in {id(it): it for it in (*outer, *(getattr(it, "sampler", None) for it in outer))}.values():
        if (tell := getattr(sampler, "set_epoch", None)) is not None:
            tell(epoch)


class IterableSource:
    """Ready batches from an iterable, such as a torch DataLoader. For one prefetcher at a time.

    A batch is an array, or tuples, lists and dicts of them, which are flattened into fields. The first is
    taken here, for its shapes and dtypes. Later ones may have fewer rows, or up to `batch_size` if that is
    given. To reach a position, the batches before it in its epoch are read and thrown away.

    Other than one epoch needs an iterable with `len`, and calls its samplers' `set_epoch`.
    `seed`, `rank` and `size` are only what a `Transform` draws by. Without a seed, it draws anew each time.
    """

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
        self.seed: Final = secrets.randbits(64) if seed is None else at_least(0, "seed", seed)
        self.rank, self.size = checked_rank(rank, size)
        most = None if batch_size is None else at_least(1, "batch_size", batch_size)
        self._epochs = None if epochs is None else at_least(0, "epochs", epochs)
        self.batches_per_epoch: Final = None if epochs == 1 else _length_of(batches)
        self._batches: Iterable[object] | None = batches
        self._pass: _Pass | None = self._begin(batches, 0)
        self._first = self._pass.take()
        self._form = None
        if self._first is not _END:
            self._form = Form(arrays := arrays_in(self._first), "batch 0", axis=1)
            most = most or max(len(array) for array in arrays.values())
        self.fields: Final = batched(self._form.rows if self._form else (), most or 0)

    def _begin(self, batches: Iterable[object], epoch: int) -> _Pass:
        if self.batches_per_epoch:
            _tell_samplers(batches, epoch)
        return _Pass(batches, epoch)

    def _batch(self, index: int) -> object:
        batches, current, length = self._batches, self._pass, self.batches_per_epoch
        if batches is None or current is None:
            raise Closed("the IterableSource is closed")
        epoch, step = divmod(index, length) if length else (0, index)
        whole = epoch > current.epoch and current.taken == length and not current.broken
        if whole and current.take(wanted=False) is not _END:
            raise self._wrong_length(current)
        if self._form is None or (self._epochs is not None and epoch >= self._epochs):
            return _END
        batch, self._first = self._first, _END
        if batch is not _END and not index:
            return batch
        if epoch != current.epoch or step < current.taken:
            if isinstance(batches, Iterator):
                raise ValueError(
                    f"cannot go back to batch {index}: a {type(batches).__name__} can be read only once, "
                    f"and is at batch {current.taken}"
                )
            current = self._pass = self._begin(batches, epoch)
        while (batch := current.take(wanted=current.taken == step)) is not _END and current.taken <= step:
            raise_if_abandoned()
        if length and batch is _END:
            raise self._wrong_length(current)
        return batch

    def _wrong_length(self, current: _Pass) -> ValueError:
        return ValueError(
            f"epoch {current.epoch} does not have the {self.batches_per_epoch} batches that len gave"
        )

    def read(self, index: int, out: Sequence[NDArray[Any]]) -> int | None:
        """Write batch `index` into the first rows of `out`, and return how many. Past the end, None."""
        if (batch := self._batch(index)) is _END or self._form is None:
            return None
        arrays = self._form.in_order(arrays_in(batch), f"batch {index}")
        rows = len(arrays[0])
        if len({len(array) for array in arrays}) > 1:
            raise ValueError(f"the fields of batch {index} differ in length: {list(map(len, arrays))}")
        if rows > len(out[0]):
            raise ValueError(
                f"batch {index} has {rows} rows, but there is room for {len(out[0])}. "
                "Give the largest size with IterableSource(batches, batch_size)."
            )
        for array, target in zip(arrays, out, strict=True):
            if array.nbytes >= _LEAST_THREADED and array.flags.c_contiguous and array.dtype.isnative:
                RowGather([array]).into([target])(np.arange(rows))
            else:
                target[:rows] = array
        return rows

    def close(self) -> None:
        """Let go of the iterable, as dropping the source does."""
        self._batches, self._pass, self._first = None, None, _END

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _length_of(batches: Any) -> int:
    try:
        return len(batches)
    except TypeError as error:
        raise TypeError(f"other than one epoch needs an iterable with len: {error}") from None
