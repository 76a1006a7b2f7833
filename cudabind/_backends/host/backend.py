"""The host back end. As a GPU does, it works on bare addresses and keeps no buffer alive."""

import atexit
import ctypes
import itertools
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind._backends import limits
from cudabind._backends.host.memory import HostMemory, array_at
from cudabind._backends.host.sharing import HostSharing
from cudabind._backends.host.stream import Capture, CapturedPoint, HostStream, Point, Work, running
from cudabind._backends.protocol import (
    PER_THREAD_STREAM,
    STATUS_PAGE,
    Function,
    Parameter,
    Program,
    Sharing,
)
from cudabind.errors import Unavailable, WorkFailed

_EXIT_SECONDS = 5.0
_MOST_SHARED_BYTES, _MOST_CLUSTER = 227 << 10, 16  # the most that any GPU gives

# Shared by all host devices, since a stream may wait for another device's event.
_handles = itertools.count(PER_THREAD_STREAM + 1)
_streams: dict[int, HostStream] = {}
_events: dict[int, Point | CapturedPoint | None] = {}
_graphs: dict[int, list[Work]] = {}


@atexit.register
def _halt_streams() -> None:
    """NumPy's libraries crash or hang if the process ends under a thread that is inside them."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for stream in [stream for stream in list(_streams.values()) if stream.halt()]:
        with suppress(WorkFailed):
            stream.poll(max(deadline - time.monotonic(), 0))


os.register_at_fork(after_in_child=_streams.clear)  # their threads stay with the parent


class _Mark:
    """The place in a graph where a replay records an event."""

    def __init__(self, event: int) -> None:
        self.event = event

    def __call__(self) -> None:
        pass


def _twin_argument(parameter: Parameter, value: Any) -> Any:
    if parameter.pointer or parameter.dtype is None:
        return _with_arrays(value, parameter.pointer and parameter.const)
    return parameter.dtype.type(value).item()


def _with_arrays(value: Any, const: bool) -> Any:
    """NumPy arrays in place of buffers, which may be in a struct's tuple."""
    if isinstance(value, tuple):
        return tuple(_with_arrays(each, const) for each in value)
    if not hasattr(value, "ptr") or not hasattr(value, "readonly"):
        return value
    array = array_at(value.ptr, value.shape, value.dtype, value.strides)
    array.flags.writeable = not (const or value.readonly)
    return array


def _copy_each(copies: list[list[int]]) -> None:
    for dst, src, nbytes in copies:
        ctypes.memmove(dst, src, nbytes)


class HostBackend:
    pooled = strict = addresses_registered = batches = True
    table, context = None, 0
    capability: tuple[int, ...] = ()

    def __init__(self, index: int) -> None:
        self._name = f"host:{index}"
        self._memory = HostMemory()
        self.capacity = limits.memory()
        self.sharing: Sharing = HostSharing(self.submit)

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def has_faulted(self) -> bool:
        return False  # failed work ends only its own stream

    def free_memory(self) -> int:
        available = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        return min(int(available[0]) << 10, self.capacity)

    def open_to(self, peer: Any) -> None:
        pass

    def allocate(self, nbytes: int, stream: int | None) -> int:
        return self._memory.allocate(nbytes)

    def free(self, address: int) -> None:
        self._memory.free(address)

    def allocate_pinned(self, nbytes: int) -> int:
        return self._memory.allocate(nbytes)

    def free_pinned(self, address: int) -> None:
        self._memory.free(address)

    def allocate_status_page(self) -> int:
        return self._memory.allocate(STATUS_PAGE)

    def register(self, address: int, nbytes: int, readonly: bool) -> None:
        pass

    def unregister(self, address: int) -> None:
        pass

    def locate(self, address: int, nbytes: int) -> str | None:
        return self._name  # any memory can stand in for a host device's

    def holds(self, address: int, nbytes: int) -> bool:
        return True

    def addresses(self, address: int) -> bool:
        return True

    def cached_bytes(self) -> int:
        return self._memory.quarantined_bytes

    def trim(self) -> None:
        self._memory.trim()

    def create_stream(self, priority: int) -> int:
        handle = next(_handles)
        _streams[handle] = HostStream(self._name)
        return handle

    def destroy_stream(self, stream: int) -> None:
        _streams.pop(stream).stop()

    def owns_stream(self, stream: int) -> bool:
        return False  # no other framework has host streams

    def poll_stream(self, stream: int, seconds: float) -> bool:
        return _streams[stream].poll(seconds)

    def inside_stream(self) -> bool:
        return hasattr(running, "stream")

    def create_event(self, timing: bool) -> int:
        handle = next(_handles)
        _events[handle] = None
        return handle

    def destroy_event(self, event: int) -> None:
        del _events[event]

    def poll_event(self, event: int, seconds: float, spin: bool) -> bool:
        point = _events[event]
        return not isinstance(point, Point) or point.stream.poll(seconds, point.position)

    def seconds_between(self, start: int, end: int) -> float:
        first, last = _events[start], _events[end]
        assert isinstance(first, Point)
        assert isinstance(last, Point)
        return last.time - first.time

    def record(self, stream: int, event: int) -> None:
        _events[event] = _streams[stream].record()

    def record_in_replays(self, stream: int, event: int) -> None:
        _streams[stream].enqueue(_Mark(event))

    def wait(self, stream: int, event: int) -> None:
        if (point := _events[event]) is not None:
            _streams[stream].wait(point)

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        self.submit(stream, partial(ctypes.memmove, dst, src, nbytes))

    def peers_reaching(self, address: int) -> set[int]:
        return set()

    def copy_between(
        self, stream: int, dst: int, dst_device: Any, src: int, src_device: Any, nbytes: int
    ) -> None:
        self.copy(stream, dst, src, nbytes)

    def copy_pitched(
        self, stream: int, dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, height: int
    ) -> None:
        target, source = (
            array_at(address, (height, width), np.dtype(np.uint8), (pitch, 1))
            for address, pitch in ((dst, dst_pitch), (src, src_pitch))
        )
        self.submit(stream, partial(np.copyto, target, source))

    def copy_batch(self, stream: int, table: NDArray[np.int64], at_once: bool) -> None:
        self.submit(stream, partial(_copy_each, table.T.tolist()))

    def fill(self, stream: int, dst: int, pattern: bytes, count: int) -> None:
        width = len(pattern)
        dtype = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
        target = array_at(dst, (count,), dtype)
        self.submit(stream, partial(np.copyto, target, np.frombuffer(pattern, dtype)))

    def load(self, program: Program) -> Function:
        if program.twin is None:
            raise Unavailable(f"kernel {program.name} cannot run on {self._name}: give it a NumPy twin=")
        return Function(0, _MOST_SHARED_BYTES, _MOST_CLUSTER, None)

    def allow(self, name: str, function: Function, shared_bytes: int, cluster: int) -> Function:
        raise ValueError(f"shared_bytes can be at most {_MOST_SHARED_BYTES} on any GPU, not {shared_bytes}")

    def launch(self, stream: int, program: Program, arguments: Sequence[Any]) -> None:
        assert program.twin is not None
        self.submit(stream, partial(program.twin, *map(_twin_argument, program.parameters, arguments)))

    def submit(self, stream: int, work: Callable[[], object]) -> None:
        _streams[stream].refuse_own_thread()
        _streams[stream].enqueue(work)

    def begin_capture(self, stream: int) -> None:
        _streams[stream].capture = Capture(_streams[stream])

    def is_capturing(self, stream: int) -> bool:
        return _streams[stream].capture is not None

    def captured_nodes(self, stream: int) -> Mapping[str, int]:
        capture = _streams[stream].capture
        return {"kernel": len(capture.work)} if capture and capture.work else {}

    def end_capture(self, stream: int) -> int:
        work = _streams[stream].end_capture()
        handle = next(_handles)
        _graphs[handle] = work
        return handle

    def destroy_graph(self, graph: int) -> None:
        _graphs.pop(graph, None)

    def take_graph(self, graph: int) -> list[Work]:
        return _graphs.pop(graph)

    def replay(self, stream: int, body: list[Work]) -> None:
        start = 0
        for end, work in enumerate(body):
            if isinstance(work, _Mark):
                self.submit(stream, partial(_streams[stream].run_all, body[start:end]))
                self.record(stream, work.event)
                start = end + 1
        self.submit(stream, partial(_streams[stream].run_all, body[start:]))
