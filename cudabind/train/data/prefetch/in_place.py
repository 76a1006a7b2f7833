"""Lets the GPU gather an ArraySource's rows itself, where that is faster and safe."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Device, RowGather, Stream
from cudabind.errors import CudaError, OutOfMemory, Timeout
from cudabind.train.data.sources.arrays import ArraySource
from cudabind.train.data.sources.protocol import Field, Filled, Source, bytes_of, filled_by
from cudabind.train.user_code import warn
from cudabind.train.worker_group import apart_from_collectives

# For shorter rows, the GPU's misses in its page tables make it no faster than the CPU.
_LEAST_ROW_BYTES = 256
_LEAST_BATCH_BYTES = 16 << 10  # the CPU gathers less than this sooner than the GPU starts
_TRIM_SECONDS = 1.0
_UNLOCK_SECONDS = 5.0  # that closing waits for pending work
_SHARE_OF_CAP = 0.9  # the rest is for the program's own pinned buffers and copies

Load = Callable[[NDArray[np.int64]], object]  # puts these rows into a slot's pinned memory


class Detour(NamedTuple):
    """The CPU's way for fields that are placed. A copy takes less from a running step than a kernel does."""

    gather: Callable[[int], object]
    pinned: dict[int, Buffer]  # where it puts each of them


class ArrayReader:
    """Stands in for an ArraySource, and checks each slot once rather than for each batch.

    Its fields are those that the CPU gathers and, if the GPU gathers any, first the rows' numbers.
    """

    def __init__(self, source: ArraySource, placed: dict[int, Buffer]) -> None:
        self.source, self.placed = source, placed
        staged = [number for number in range(len(source.fields)) if number not in placed]
        self._gather = RowGather([source._arrays[number] for number in staged]) if staged else None
        self.mapped = self._gather is not None and self._gather.mapped
        numbers = [Field(source.fields[0].shape[:1], np.dtype(np.int64))] * bool(placed)
        self.fields = (*numbers, *(source.fields[number] for number in staged))
        self.order, self.most_rows = source._order, source.fields[0].shape[0]
        self.full = None if source._objects else Filled(source._build)  # as every full batch is

    def into(self, out: Sequence[NDArray[Any]]) -> Load:
        gather = self._gather and self._gather.into(out[bool(self.placed) :])
        if gather and not self.placed:
            return gather

        def load(rows: NDArray[np.int64]) -> None:
            out[0][: len(rows)] = rows
            if gather:
                gather(rows)

        return load

    def read(self, index: int, load: Load) -> Filled | None:
        """Past the end, None."""
        if (rows := self.source._rows_of(index)) is None:
            return None
        load(rows)
        full = self.full if len(rows) == self.most_rows else None
        return full or filled_by(self.source, index, len(rows), self.most_rows)

    def full_batches(self, index: int, most: int) -> Iterable[NDArray[np.int64]]:
        """The rows of each, for some that follow in a row."""
        count = min(most, self.order.full_batches_from(index))
        rows = self.order.rows_of(index, count) if count > 0 else None
        return () if rows is None else rows.reshape(-1, self.most_rows)

    def close(self) -> None:
        """Unlock the arrays, once no more gathers are launched. Waits for pending work, for a few seconds."""
        _let_go(self.source, self.placed)

    def detour(self, device: Device, numbers: NDArray[np.int64]) -> Detour:
        """For one slot, given its pinned array of the rows' numbers."""
        pinned = {number: device.pinned(*self.source.fields[number]) for number in self.placed}
        arrays = [self.source._arrays[number] for number in self.placed]
        gather = RowGather(arrays).into([each.numpy() for each in pinned.values()])
        return Detour(lambda rows: gather(numbers[:rows]), pinned)

    def gather(self, stream: Stream, fields: Sequence[Buffer], rows: Buffer) -> None:
        """Fill the first rows of the fields that are placed."""
        for number, array in self.placed.items():
            field = fields[number]
            stream.copy_rows(field.view((len(field), -1), np.uint8)[: len(rows)], array, src_rows=rows)


def reader_for(source: Source, device: Device, depth: int, wanted: bool | None) -> ArrayReader | None:
    """`wanted=None` takes the faster way for each field, and True raises if one cannot be read in place."""
    if not isinstance(source, ArraySource) or getattr(source.read, "__func__", None) is not ArraySource.read:
        if wanted:
            raise ValueError(
                f"in_place=True needs an ArraySource with its own `read`, not {type(source).__name__}"
            )
        return None
    if wanted and not device.addresses_registered:
        raise ValueError(
            f"in_place=True needs kernels that can address registered memory, and {device} has none"
        )
    placed: dict[int, Buffer] = {}
    choosing = wanted is None and has_a_link(device) and device.addresses_registered
    try:
        for number, array in enumerate(source._arrays):
            if wanted and array.size:
                placed[number] = _place(array, device.register(_span(array, number)))
            elif choosing and array.size and _is_faster(source.fields[number]):
                with suppress(ValueError, OutOfMemory, CudaError, Timeout):
                    if (whole := _lock_if_fitting(source, number, device, depth)) is not None:
                        placed[number] = _place(array, whole)
        if placed:
            rows = next(iter(placed.values()))
            with device.stream() as stream:  # so that no batch waits for the kernel to load
                stream.copy_rows(device.empty((0, rows.shape[1]), np.uint8), rows, src_rows=[])
        return ArrayReader(source, placed)
    except BaseException:
        _let_go(source, placed)
        raise


def _let_go(source: ArraySource, placed: dict[int, Buffer]) -> None:
    """A locked array makes its owner's `non_blocking` copies asynchronous, and `pin_memory()` an alias."""
    for each in placed.values():
        each.close()
    if placed:
        device = next(iter(placed.values())).device
        arrays = [source._arrays[number] for number in placed]
        apart_from_collectives(partial(_unlock, device, arrays), _UNLOCK_SECONDS)


def _unlock(device: Device, arrays: Sequence[NDArray[Any]], timeout: float) -> None:
    try:
        with suppress(CudaError):  # after a fault, which the program's own calls report
            for array in arrays:
                device.unregister(array, timeout=timeout)
    except Timeout as error:
        warn(f"a Prefetcher's arrays stay page-locked until device.trim(), since {error}")


def has_a_link(device: Device) -> bool:
    return device.kind == "cuda"


def _is_faster(field: Field) -> bool:
    return bytes_of(field) > _LEAST_BATCH_BYTES and bytes_of(field) >= _LEAST_ROW_BYTES * field.shape[0]


def _owner(array: NDArray[Any]) -> NDArray[Any] | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if array.flags.owndata and not array.dtype.hasobject else None


def _span(array: NDArray[Any], number: int) -> NDArray[np.uint8]:
    """The bytes to lock: all that NumPy allocated, since the driver fails a copy that is locked in part."""
    whole = array if (owner := _owner(array)) is None else owner
    if not (array.dtype.isnative and array[:1].flags.c_contiguous and whole.flags.forc):
        raise ValueError(
            f"array {number} cannot be read in place: it needs contiguous rows, in native byte order"
        )
    return np.asarray(whole).ravel("K").view(np.uint8)


def _lock_if_fitting(source: ArraySource, number: int, device: Device, depth: int) -> Buffer | None:
    array = source._arrays[number]
    span = _span(array, number)
    with suppress(ValueError):
        if (locked := device.wrap(span)).pinned:
            return locked
    # The extent of another library's memory is not known, a mapped file is to stay on disk, and locking
    # takes about as long as a pass over the array.
    if _owner(array) is None or span.nbytes > 2 * array.nbytes or source._order.epochs in (0, 1):
        return None
    memory, slots = device.memory(), depth * sum(map(bytes_of, source.fields))
    in_use = memory.locked_bytes - memory.cached_pinned_bytes
    if in_use + slots + span.nbytes > _SHARE_OF_CAP * device.pinned_limit:
        return None
    # Or a loop over shards would pile up those of prefetchers that it only drops.
    if memory.cached_pinned_bytes > span.nbytes // 2:
        device.trim(timeout=_TRIM_SECONDS)
    return device.register(span)


def _place(array: NDArray[Any], whole: Buffer) -> Buffer:
    """Its rows as bytes, given the locked memory that holds them."""
    with whole:
        shape, strides = (len(array), array[:1].nbytes), (array.strides[0], 1)
        return whole.device.wrap_pointer(
            array.ctypes.data, shape, np.uint8, array, strides=strides, readonly=True
        )
