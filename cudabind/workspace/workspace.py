"""A workspace's cycles, and the buffers that are taken in them."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Final, Literal, Self

from cudabind._engine import buffer_in, byte_view, device_state, layout_of, storage_of, stream_state, waits
from cudabind._engine.values import DTypeLike, ShapeLike
from cudabind.core import Buffer, Device, Stream
from cudabind.errors import Closed, Error, OutOfMemory
from cudabind.workspace import files, kinds, nesting
from cudabind.workspace.arena import Arena
from cudabind.workspace.sizing import ALIGNMENT, Sizing, as_count
from cudabind.workspace.statistics import WorkspaceStats

_PADDING, _ALIGNED = ALIGNMENT - 1, -ALIGNMENT
_ENDED = "is from a workspace's cycle that has ended. Copy out what must last, with detach or to_parent."

_nesting: nesting.Nesting[Workspace] = nesting.Nesting()


class Workspace:
    """An arena whose buffers last for one cycle, which is one `with` block. Enter it again for each cycle.

    Entering waits for the work that last used the cycle's slot. Entering an open workspace again only nests,
    and from another thread or task it raises `Error`.

    Args:
        device: The device, or its name.
        nbytes: The room for one cycle. Buffers start at multiples of 256 bytes. With 0 it is learned.
        memory: "device", "pinned", "mirrored" for both at one size, or "file" for a mapped file.
        path: The file to create. Without one, the file is temporary.
        existing: Map the file at `path` copy-on-write, in place of creating it.
        learn_cycles: Resize to the peak of this many cycles, not counting those that raised or took
            nothing. By default 1 if `nbytes` is 0, and else 0.
        overallocate: The fraction that is added to a learned or regrown size, if memory allows.
        min_bytes: The least size.
        max_bytes: The greatest size.
        overflow: What happens to a buffer that does not fit. "spill" allocates it separately, "regrow" also
            resizes after that cycle, and "fail" raises `OutOfMemory` once learning is over.
        ring: The number of slots of `nbytes` that cycles take turns in.
        keep: For how many more cycles a cycle's buffers stay usable. It must be less than `ring`.
        stream: Device buffers are ready in this stream's order, and it waits for a slot's device memory in
            place of the host.
        timeout: The most seconds to wait on entering, before `Timeout`.

    Raises:
        OutOfMemory: The arena does not fit. Leaving a cycle raises it too, if a new size does not fit even
            without `overallocate`. Entering then tries again.
        OSError: A new file exists already, or the disk is full.
        ValueError: The settings contradict each other.

    Examples:
        >>> workspace = cb.Workspace(device, stream=stream)
        >>> for step in range(3):
        ...     with workspace:
        ...         stream.fill(workspace.empty(1000, "float32"), step)
        >>> workspace.stats().spills  # only while it learned its size
        1
        >>> workspace.close()
    """

    def __init__(
        self,
        device: Device | str,
        nbytes: int = 0,
        *,
        memory: Literal["device", "pinned", "mirrored", "file"] = "device",
        path: str | os.PathLike[str] | None = None,
        existing: bool = False,
        learn_cycles: int | None = None,
        overallocate: float = 0.3,
        min_bytes: int = 0,
        max_bytes: int | None = None,
        overflow: Literal["spill", "regrow", "fail"] = "spill",
        ring: int = 1,
        keep: int = 0,
        stream: Stream | None = None,
        timeout: float | None = None,
    ) -> None:
        self.device: Final[Device] = Device(device)
        """The device that its buffers are for."""
        self.stream: Final[Stream | None] = stream
        """The stream in whose order its device buffers are ready, if it was given one."""
        self._home = device_state(self.device)
        if memory not in kinds.SIDES:
            raise ValueError(f"memory must be one of {', '.join(kinds.SIDES)}, not {memory!r}")
        if stream is not None:
            self._home.require_own(stream, "order a workspace on")
        self._ring, self._keep = as_count("ring", ring, 1), as_count("keep", keep)
        if keep >= ring:
            raise ValueError(f"keep={keep} needs ring={keep + 1} or more: each live cycle has its own slot")
        if existing and learn_cycles is None:
            learn_cycles = 0
        self._sizing = Sizing(nbytes, learn_cycles, overallocate, min_bytes, max_bytes, overflow)
        self._timeout = waits.seconds_allowed(timeout)
        self._check_file(memory, path, existing)
        path = None if path is None else os.path.expanduser(path)
        self._depth = 0
        self._parent: Workspace | None = None
        self._holder: object = None  # the thread or task that is in a cycle
        self._closed = False
        self._cycles = self._spills = self._spilled_bytes = 0
        self._file: files.NewFile | None = None
        self._existing = path if existing else None
        if existing:
            assert path is not None
            size = files.existing_size(path, max(nbytes, min_bytes))
            self._sizing.nbytes = size if max_bytes is None else min(size, as_count("max_bytes", max_bytes))
            self._arenas = [kinds.in_existing_file(self.device, path)]
        elif memory == "file":
            self._file = files.NewFile(self.device, path)
            self._arenas = [kinds.in_new_file(self.device, self._file, self._ring)]
        else:
            self._arenas = [
                kinds.in_memory(self.device, it, self._ring, stream) for it in kinds.SIDES[memory]
            ]
        self._first = self._arenas[0]
        try:
            self._resize()
        except BaseException:
            if self._file is not None and path is not None:
                self._file.close()
                os.remove(path)  # it is ours and empty, and would be in the way of another try
            raise

    def _check_file(self, memory: str, path: object, existing: bool) -> None:
        if memory != "file" and (path is not None or existing):
            raise ValueError(f'path and existing go with memory="file", not with {memory!r}')
        if existing and (path is None or self._ring > 1 or self._sizing.may_change):
            raise ValueError("an existing file needs its path, and is one slot that cannot learn or regrow")
        if path is not None and self._keep and self._sizing.may_change:
            raise ValueError(
                "a file at a path cannot learn or regrow under cycles that it keeps: give nbytes"
            )

    def _resize(self) -> None:
        """Bring the arenas to the size that is due. What fails here is tried again at the next entry."""
        try:
            for arena in self._arenas:
                if arena.slot_bytes != self._sizing.nbytes:
                    arena.resize(self._sizing.nbytes)
        except OutOfMemory:
            if not self._sizing.give_up_headroom():
                raise
            self._resize()

    @staticmethod
    def current() -> Workspace | None:
        """The innermost workspace that this thread or task is in."""
        return entered[-1] if (entered := _nesting.open_workspaces()) else None

    @property
    def parent(self) -> Workspace | None:
        """The workspace that was current when this cycle began."""
        return self._parent

    def __enter__(self) -> Self:
        """Begin a cycle. Inside one, entering again only nests."""
        me, entered = nesting.caller(), _nesting.open_workspaces()
        self._home.refuse_forked()
        if self._closed:
            raise Closed(f"{self} is closed")
        if self._holder is not None and (self._holder != me or self not in entered):
            raise Error(f"{self} is in a cycle on another thread or task: give each a workspace of its own")
        if self._holder is None:
            self._holder = me
            try:
                self._begin()
            except BaseException:
                self._holder = None
                raise
        self._depth += 1
        _nesting.enter(self, partial(self._is_in, self._cycles))
        return self

    def _is_in(self, cycle: int) -> bool:
        return bool(self._depth) and self._cycles == cycle

    def _begin(self) -> None:
        if self.stream is not None:
            stream_state(self.stream).refuse_capture("a workspace's cycle")
        self._finish()  # in case Ctrl-C or an error cut the last cycle's end short
        self._resize()
        slot, left = self._cycles % self._ring, waits.countdown(self._timeout)
        for arena in self._arenas:
            arena.wait_for(slot, left)
        for arena in self._arenas:
            arena.begin(slot)
        self._cycles += 1  # only now, or Ctrl-C could skip a slot and so reach one that is kept
        self._parent = self.current()
        if self._file is not None:
            self._file.spilled = 0

    def _finish(self) -> None:
        for arena in self._arenas:
            arena.finish(self._keep, _ENDED)

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        try:
            _nesting.leave(self)
            if not (self._depth or self._closed or self._home.forked):
                self._sizing.after_cycle(self._demand(), exception[0] is None)
                self._finish()
                self._resize()
        finally:
            if not self._depth:
                self._holder = self._parent = None

    def _demand(self) -> int:
        return max(arena.offset + arena.spilled for arena in self._arenas)

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Take uninitialised memory for this cycle, on the device if it is mirrored. Only a spill can wait.

        Args:
            shape: An integer, or a sequence of them.
            dtype: As for `Device.empty`.

        Raises:
            Closed: No cycle is open.
            OutOfMemory: The buffer does not fit, and `overflow` is "fail" or the spill fails.
        """
        return self._take(self._first, shape, dtype)

    def pinned(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """As `empty`, from the pinned memory of a pinned or a mirrored workspace.

        Raises:
            TypeError: The workspace has no pinned memory.
        """
        if not (arena := self._arenas[-1]).pinned:
            raise TypeError(f'{self} has no pinned memory: make it with memory="pinned" or "mirrored"')
        return self._take(arena, shape, dtype)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, stream: Stream | None = None) -> Buffer:
        """As `empty`, filled with zeros. Host memory is filled at once.

        Args:
            shape: An integer, or a sequence of them.
            dtype: As for `Device.empty`.
            stream: The stream that fills device memory, as for `copy_in`.

        Raises:
            TypeError: Device memory needs a stream, and there is none.
        """
        if self._first.kind != "device":
            buffer = self.empty(shape, dtype)
            byte_view(buffer, 0, buffer.nbytes).numpy().fill(0)
        else:
            stream = self._stream_for(stream)
            stream.fill(buffer := self.empty(shape, dtype), 0)
            self._ready_after(stream)
        return buffer

    def _take(self, arena: Arena, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        layout = layout_of(shape, dtype)
        start, nbytes = arena.next, layout.nbytes
        if (end := start + nbytes) <= arena.end and (storage := arena.storage) is not None:
            arena.next = (end + _PADDING) & _ALIGNED
            return buffer_in(storage, start, layout, arena.pinned)
        if arena.end < 0:
            raise Closed(f"{self} is closed" if self._closed else f"{self} is not in a cycle: use `with`")
        if nbytes and not self._sizing.may_spill:
            raise OutOfMemory(
                f"{self} is full: {nbytes:,} bytes were asked for, and this cycle has taken "
                f"{arena.offset:,} of its {arena.slot_bytes:,}"
            )
        if nbytes and self._existing is not None:
            warnings.warn(
                f"{self._existing} has no room for a buffer of {nbytes:,} bytes at offset {arena.offset:,}, "
                "so that buffer does not show the file's contents",
                RuntimeWarning,
                stacklevel=3,
            )
        spill = arena.spill(nbytes)
        if self._file is not None:
            self._file.spilled += nbytes
        self._spills += 1
        self._spilled_bytes += nbytes
        return buffer_in(storage_of(spill), spill.ptr, layout, arena.pinned)

    def _stream_for(self, stream: Stream | None) -> Stream:
        """The stream to work on, after the workspace's own, in whose order its buffers are ready."""
        if (chosen := stream or self.stream) is None:
            raise TypeError(f"this needs a stream, since {self} was made without one")
        if stream_state(chosen) is not stream_state(self.stream or chosen) and self.stream is not None:
            chosen.wait(self.stream)
        return chosen

    def _ready_after(self, stream: Stream | None) -> None:
        """Order the workspace's own stream after another that has filled one of its buffers."""
        if (
            self.stream is not None
            and stream is not None
            and stream_state(stream) is not stream_state(self.stream)
        ):
            self.stream.wait(stream)

    def copy_in(self, buffer: Buffer, stream: Stream | None = None) -> Buffer:
        """Copy a buffer into this workspace's open cycle, and return the copy.

        To or from a file, this waits as `Stream.copy` does.

        Args:
            buffer: Any buffer. A pinned one stays pinned if the workspace has pinned memory.
            stream: The stream that copies. By default the workspace's. Another one first waits for the
                workspace's stream, which then waits for the copy.

        Raises:
            TypeError: There is no stream.
            Closed: No cycle is open, or the buffer's own cycle has ended.
        """
        arena = self._arenas[-1] if kinds.kind_of(buffer) == "pinned" else self._first
        copy = self._fill(self._take(arena, buffer.shape, buffer.dtype), buffer, stream)
        self._ready_after(stream)
        return copy

    def detach(self, buffer: Buffer, stream: Stream | None = None) -> Buffer:
        """As `copy_in`, but into ordinary memory of the same kind, which outlasts every cycle.

        The copy is ready in the order of the stream that makes it.
        """
        kind = kinds.kind_of(buffer)
        memory = kinds.ordinary(buffer.device, kind, buffer.nbytes)
        return self._fill(memory.view(buffer.shape, buffer.dtype), buffer, stream)

    def to_parent(self, buffer: Buffer, stream: Stream | None = None) -> Buffer:
        """Call the parent's `copy_in`, or `detach` if there is no parent."""
        if (parent := self._parent) is None:
            return self.detach(buffer, stream)
        return parent.copy_in(buffer, self._stream_for(stream) if stream or self.stream else None)

    def _fill(self, dst: Buffer, src: Buffer, stream: Stream | None) -> Buffer:
        if kinds.kind_of(dst) == kinds.kind_of(src) == "file":
            dst.numpy()[...] = src.numpy()
        else:
            self._stream_for(stream).copy(dst, src, timeout=self._timeout)
        return dst

    def stats(self) -> WorkspaceStats:
        """Return the sizes and counts so far. Never waits, and still works after `close`."""
        arenas, demand = self._arenas, self._demand()
        return WorkspaceStats(
            nbytes=self._first.slot_bytes,
            arena_bytes=sum(arena.nbytes for arena in arenas),
            device_offset=sum(arena.offset for arena in arenas if arena.kind == "device"),
            host_offset=sum(arena.offset for arena in arenas if arena.kind != "device"),
            cycle_bytes=demand,
            last_cycle_bytes=self._sizing.last,
            peak_cycle_bytes=max(self._sizing.peak, demand),
            spills=self._spills,
            spilled_bytes=self._spilled_bytes,
            live_spilled_bytes=sum(arena.live_spilled for arena in arenas),
            cycles=self._cycles,
            laps=(self._cycles - bool(self._depth)) // self._ring,
            learning=self._sizing.learning,
        )

    def close(self) -> None:
        """Release the arena and the spills, and invalidate their buffers. Never waits.

        Pending work keeps its memory. A file at a `path` stays, with a `RuntimeWarning` if it lacks buffers
        that the last cycle spilled.
        """
        self._closed = True
        if not self._home.forked:
            for arena in self._arenas:
                arena.finish(0, "is from a workspace that is closed")
                arena.resize(0)
            self._home.resources.collect()
        if self._file is not None:
            self._file.close()

    def __repr__(self) -> str:
        return f"Workspace({' and '.join(arena.kind for arena in self._arenas)} memory for {self.device})"
