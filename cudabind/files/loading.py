"""Brings tensors from files to a device, through the stream's ring."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from cudabind._backends.host.memory import array_at
from cudabind._backends.threads import touch_pages
from cudabind._engine import (
    Buffer,
    Layout,
    Stream,
    admit_sides,
    as_side,
    buffer_in,
    byte_view,
    copy_buffers,
    host_view,
    layout_of,
    observers,
    refuse_in_sequence,
    storage_of,
    stream_state,
    waits,
)
from cudabind._engine.values import native
from cudabind.core.copy import staging, strided
from cudabind.core.copy.axes import runs_between, table_of
from cudabind.errors import BadFile, CaptureError, Timeout, Unavailable
from cudabind.files.finding import Found, Paths, find_tensors
from cudabind.files.format import Kind, require_mapping
from cudabind.files.inspection import Inspect, Inspector
from cudabind.files.reading import OpenFile

CHUNK = 32 << 20
_MOST_SHARING, _SHARED_BLOCK = 256 << 10, 2 << 20  # new tensors up to the first share blocks of the second
_MOST_INSPECTORS = 16


def load_tensors(
    paths: Paths,
    stream: Stream | None,
    names: Iterable[str] | None = None,
    into: Mapping[str, Any] | None = None,
    *,
    slices: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    progress: bool = False,
    inspect: Inspect | None = None,
) -> dict[str, Any]:
    """Load safetensors files, and return buffers by name, which are ready in `stream`'s order.

    `paths` is a file, a list of them, or a Hugging Face folder or index. It loads `names`, or else the
    keys of `into`, or else all. `into` has existing arrays to fill, as a `state_dict` does, and `slices`
    has an index such as `np.s_[:, 512:1024]` for each tensor of which only a part is wanted. With None
    for a stream, the results are NumPy arrays. `progress` shows tqdm's bar. `inspect(name, offset, data)`
    is shown all bytes, piece by piece, in any order and on several threads.

    It waits for the reads, for at most `timeout` seconds, but not for the last uploads. A bad file, name,
    shape or dtype raises `BadFile` before anything is written.
    """
    left, slices = waits.countdown(timeout), {} if slices is None else slices
    if isinstance(names, str):
        raise TypeError("names must be a collection of strings, not one string")
    if isinstance(names, Mapping) and any(hasattr(each, "shape") for each in names.values()):
        raise TypeError("names has arrays, which would not be filled: give them as into=")
    require_mapping("into", {} if into is None else into)
    require_mapping("slices", slices)
    if stream is not None:
        refuse_in_sequence("load_tensors")
        if stream_state(stream).capturing:
            raise CaptureError("load_tensors cannot be captured in a graph")
    wanted = dict.fromkeys(names) if names is not None else None if into is None else dict.fromkeys(into)
    with ExitStack() as stack:
        found = find_tensors(stack, paths, wanted)
        targets = {
            name: _target(stream, name, it) for name, it in (into or {}).items() if name in (wanted or ())
        }
        by_file, special = _plan(found, wanted, targets, slices)
        nbytes = sum(
            file.kinds[name].nbytes for file, own in by_file.items() for name in own if name not in special
        )
        inspector = stack.enter_context(Inspector(inspect, left, _MOST_INSPECTORS))
        advance = _progress(stack, nbytes + sum(it.nbytes for it in special.values()), progress)
        if stream is not None:
            _reserve(stream, nbytes + sum(it.nbytes for it in special.values() if it.target is None))
            if not all(isinstance(it, Buffer) for it in targets.values()):
                stream.synchronize(left())  # as before any copy to the host
        loaded = dict(targets)
        for file, own in by_file.items():
            loaded |= _Loader(file, stream, inspector, advance, left).load(own, special)
            file.require_unchanged()
            file.close()
        inspector.finish()
    return loaded if wanted is None else {name: loaded[name] for name in wanted}


def _reserve(stream: Stream, nbytes: int) -> None:
    """The driver's pool grows far sooner in one step than tensor by tensor."""
    home = stream_state(stream).owner
    if home.is_gpu and home.backend.pooled and nbytes > max(CHUNK, home.backend.cached_bytes()):
        with suppress(MemoryError):  # which the tensors' own allocations deal with
            home.backend.free(home.backend.allocate(nbytes, None))


def _progress(stack: ExitStack, nbytes: int, wanted: bool) -> Callable[[int], object]:
    if not wanted:
        return int
    try:
        from tqdm import tqdm
    except ImportError as error:
        raise Unavailable("a progress bar needs tqdm: install cudabind's progress extra") from error
    return stack.enter_context(tqdm(desc="loading", total=nbytes, unit="B", unit_scale=True)).update


# Checks


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    run: int  # the bytes that lie end to end in the file
    starts: int | NDArray[np.int64]  # of each run
    target: Buffer | NDArray[Any] | None


def _whole(file: OpenFile, name: str, target: Any = None) -> _Tensor:
    kind = file.kinds[name]
    return _Tensor(name, kind.shape, kind.dtype, kind.nbytes, kind.nbytes, file.starts[name], target)


def _target(stream: Stream | None, name: str, array: object) -> Any:
    try:
        side = host_view(array) if stream is None else as_side(stream, array, True, None)
        admit_sides(stream, side, None)
        if stream is not None:
            observers.check_ahead("load_tensors", stream_state(stream), side)
    except (BufferError, TypeError, ValueError) as error:
        error.add_note(f"That array is into[{name!r}].")
        raise
    return side


def _plan(
    found: Found, wanted: Mapping[str, None] | None, targets: dict[str, Any], slices: Mapping[str, Any]
) -> tuple[dict[OpenFile, list[str]], dict[str, _Tensor]]:
    """The names to load from each file, and those of the tensors that are sliced or have a target."""
    tied = _tied(targets, found)
    for name in (*(wanted or ()), *slices):
        if name not in found.tensors and name not in tied and name not in found.unopened:
            raise found.lacking(name)

    def is_loaded(name: str) -> bool:
        return (wanted is None or name in wanted) and name not in tied

    by_file: dict[OpenFile, list[str]] = {file: [] for file in found.files}
    for name, file in found.tensors.items():
        if wanted is None or is_loaded(name):
            by_file[file].append(name)
    special = {}
    for name in (each for each in {**targets, **slices} if each in found.tensors):
        it = _whole(file := found.tensors[name], name, target := targets.get(name))
        special[name] = it = _sliced(it, file.starts[name], slices[name]) if name in slices else it
        if target is not None and (target.shape != it.shape or native(target.dtype) != it.dtype):
            part = "a slice of " * (name in slices)
            raise BadFile(
                f"{file.path} has {part}{name!r} as {it.dtype} of shape {it.shape}, but it is to go into "
                f"{target.dtype} of shape {target.shape}. Nothing is converted."
            )
    return by_file, {name: it for name, it in special.items() if is_loaded(name)}


def _tied(targets: dict[str, Any], found: Found) -> set[str]:
    """The names that need no loading, since they are the same array as one that is loaded.

    Files leave tied weights out. If they have several, the last wins, as in `load_state_dict`.
    """
    alike: dict[object, list[str]] = {}
    for name, it in targets.items():
        if it.size:
            address = it.ptr if isinstance(it, Buffer) else it.ctypes.data
            alike.setdefault((address, it.shape, it.strides, it.dtype), []).append(name)
    tied, loaded = set(), []
    for names in alike.values():
        if (last := next((name for name in names[::-1] if name in found.tensors), None)) is not None:
            tied |= set(names) - {last}
            loaded.append((*byte_bounds(_outline(targets[last])), last))
    reaching: list[tuple[int, str]] = []
    for start, end, name in sorted(loaded):
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            if np.shares_memory(_outline(targets[name]), _outline(targets[other])):
                raise ValueError(f"into[{other!r}] and into[{name!r}] overlap in part")
        reaching.append((end, name))
    return tied


def _outline(array: Buffer | NDArray[Any]) -> NDArray[Any]:
    """At the same addresses. It must never be read."""
    return (
        array_at(array.ptr, array.shape, array.dtype, array.strides) if isinstance(array, Buffer) else array
    )


def _sliced(it: _Tensor, start: int, index: Any) -> _Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if not (
            (isinstance(part, int | np.integer) and not isinstance(part, bool))
            or part is ...
            or (isinstance(part, slice) and part.step in (None, 1))
        ):
            raise TypeError(
                f"slices[{it.name!r}] takes integers, slices without a step and ..., not {part!r}"
            )
    try:  # an array whose addresses are the file's offsets, and which is never read
        view = array_at(start, it.shape, it.dtype)[(*parts, *(() if ... in parts else (...,)))]
    except IndexError as error:
        raise IndexError(f"slices[{it.name!r}] does not fit its shape {it.shape}: {error}") from None
    it = it._replace(shape=view.shape, nbytes=view.nbytes)
    if not view.nbytes:
        return it
    runs = runs_between(
        view.shape, layout_of(view.shape, it.dtype).strides, view.shape, view.strides, view.itemsize, False
    )
    assert runs is not None
    return it._replace(
        run=runs.run, starts=table_of(runs, 0, view.ctypes.data)[1] if runs.axes else view.ctypes.data
    )


# Reading


class _Loader:
    """Of one file. It lists pieces until they fill a slot, and then reads and uploads them together."""

    def __init__(
        self,
        file: OpenFile,
        stream: Stream | None,
        inspector: Inspector,
        advance: Callable[[int], object],
        left: staging.Left,
    ) -> None:
        self._file, self._stream, self._inspector, self._advance = file, stream, inspector, advance
        self._left, self._room = left, CHUNK
        if stream is not None:
            home = stream_state(stream).owner
            if home.allocator.pinned_room() < 2 * staging.SLOTS * CHUNK:
                self._room = min(staging.largest_slot(home), CHUNK)
        self._clear()

    def _clear(self) -> None:
        self._used = 0
        self._pieces: list[Any] = []  # tables of places in the slot, offsets in the file, and sizes
        self._uploads: list[tuple[Buffer, int]] = []  # each with its place
        self._shown: list[tuple[str, int, int, int]] = []

    def load(self, names: list[str], special: dict[str, _Tensor]) -> dict[str, Any]:
        stream, kinds, loaded = self._stream, self._file.kinds, dict[str, Any].fromkeys(names)
        if stream is not None:
            most = min(_MOST_SHARING, self._room // 2)
            small = [name for name in names if kinds[name].nbytes <= most and name not in special]
            loaded.update(self._to_shared_blocks(stream, small))
        for name in [name for name, it in loaded.items() if it is None]:
            it = special.get(name) or _whole(self._file, name)
            if stream is None or isinstance(it.target, np.ndarray):
                loaded[name] = self._to_host(it)
            else:
                loaded[name] = dst = (
                    stream.device.empty(it.shape, it.dtype) if it.target is None else it.target
                )
                for start, part in staging.parts_of(dst, self._room) if it.nbytes else ():
                    self._list(it, start, part.nbytes, self._place_for(part))
        if stream is not None:
            self._flush(stream)
        return loaded

    def _to_shared_blocks(self, stream: Stream, names: list[str]) -> Iterator[tuple[str, Buffer]]:
        """An allocation and a copy for each would take far longer than their bytes."""
        layouts = list(map(_layout_of, map(self._file.kinds.__getitem__, names)))
        starts = np.fromiter(map(self._file.starts.__getitem__, names), np.int64)
        sizes = np.fromiter(map(attrgetter("nbytes"), layouts), np.int64)
        views: list[Buffer] = []
        for own, offsets in staging.groups_of(sizes, min(_SHARED_BLOCK, self._room)):
            block = stream.device.empty(offsets[-1], np.uint8)
            addresses = (block.ptr + offsets[:-1]).tolist()
            views += map(buffer_in, repeat(storage_of(block)), addresses, layouts[own], repeat(False))
            if block.nbytes:
                places = self._place_for(block) + offsets[:-1]
                self._pieces.append(np.array([places, starts[own], sizes[own]])[:, sizes[own] > 0])
                if self._inspector.wanted:
                    self._shown += zip(
                        names[own], repeat(0), places.tolist(), sizes[own].tolist(), strict=False
                    )
        return zip(names, views, strict=True)

    def _place_for(self, dst: Buffer) -> int:
        if self._used + dst.nbytes > self._room and self._stream is not None:
            self._flush(self._stream)
        place, self._used = self._used, staging.aligned(self._used + dst.nbytes)
        self._uploads.append((dst, place))
        return place

    def _list(self, it: _Tensor, start: int, nbytes: int, place: int) -> None:
        """These of a tensor's bytes are to be read to `place`."""
        if isinstance(it.starts, int):
            self._pieces.append(((place,), (it.starts + start,), (nbytes,)))
        else:
            edges = np.arange(start // it.run, (start + nbytes - 1) // it.run + 2) * it.run
            cut = np.clip(edges, start, start + nbytes)
            offsets = it.starts[edges[:-1] // it.run] + cut[:-1] - edges[:-1]
            self._pieces.append((cut[:-1] - start + place, offsets, np.diff(cut)))
        if self._inspector.wanted:
            self._shown.append((it.name, start, place, nbytes))

    def _read(self, address: int) -> None:
        if not self._left():
            raise Timeout(f"{self._file.path} was still being read at the deadline")
        pieces = np.concatenate(self._pieces, axis=1)
        pieces[0] += address
        self._file.read(pieces)
        self._advance(int(pieces[2].sum()))

    def _show(self, memory: NDArray[np.uint8]) -> None:
        self._inspector.add(
            (name, start, memory[at : at + nbytes]) for name, start, at, nbytes in self._shown
        )
        self._clear()

    def _flush(self, stream: Stream) -> None:
        if not self._uploads:
            return
        slot, memory = staging.slot_for(stream, (self._used,), np.dtype(np.uint8), self._left, self._room)
        self._read(slot.ptr)
        plain = []
        for dst, place in self._uploads:
            if dst.contiguous and not dst.pinned and dst.device is stream.device:
                plain.append((dst, place))
            else:
                copy_buffers(stream, dst, byte_view(slot, place, dst.nbytes))
        if plain:  # by the copy engines, since a kernel would first have to be compiled
            table = np.array([(dst.ptr, slot.ptr + place, dst.nbytes) for dst, place in plain]).T
            strided.by_engines(
                stream, table, strided.Operands((slot,), tuple(dst for dst, _ in plain), "load")
            )
        self._show(memory)

    def _to_host(self, it: _Tensor) -> NDArray[Any]:
        if self._stream is not None:
            self._flush(self._stream)
        target: Any = it.target
        direct = target is not None and target.flags.c_contiguous and target.dtype == it.dtype
        landing: NDArray[Any] = target if direct else np.empty(it.shape, it.dtype)
        memory = landing.reshape(-1).view(np.uint8)
        for start in range(0, it.nbytes, CHUNK):
            touch_pages(memory.ctypes.data + start, nbytes := min(CHUNK, it.nbytes - start))
            self._list(it, start, nbytes, start)
            self._read(memory.ctypes.data)
            self._show(memory)
        if target is not None and not direct:
            target[...] = landing
        return landing if target is None else target


@lru_cache(1024)
def _layout_of(kind: Kind) -> Layout:
    return layout_of(kind.shape, kind.dtype)
