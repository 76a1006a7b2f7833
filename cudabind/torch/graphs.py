"""Captures through torch, whose allocator and generators must know of a graph."""

import threading
import warnings
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cudabind.torch.streams import Current

# Emptying torch's cache waits for the whole GPU, so it is done only where it saves this much.
_LEAST_RELEASED = 256 << 20
_HEADROOM = 1.25


class _Family:
    """The graphs of one stream. They run in turn, so they share a pool.

    They also end together: destroying one frees the stream's cuBLAS workspace, which the others go on using.
    """

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.pool = torch.cuda.graph_pool_handle()
        self.pool_bytes = 0

    def spare_bytes(self, place: torch.device) -> int:
        """What torch has cached for eager work."""
        return int(torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)) - self.pool_bytes


_families = weakref.WeakValueDictionary[tuple[int, int], _Family]()


def _is_worth_releasing(spare: int, place: torch.device) -> bool:
    """Releasing waits for every GPU. Among worker threads, one may have a collective that waits for us."""
    alone = threading.current_thread() is threading.main_thread()
    return spare >= _LEAST_RELEASED and (alone or torch.cuda.mem_get_info(place)[0] < _HEADROOM * spare)


def needs_room(stream: torch.cuda.Stream) -> bool:
    """An eager pass takes about as much memory as the pool, and cannot use the pool's."""
    if (family := _families.get((stream.device_index, stream.cuda_stream))) is None or not family.pool_bytes:
        return False
    free, _ = torch.cuda.mem_get_info(stream.device)
    return bool(free + family.spare_bytes(stream.device) < _HEADROOM * family.pool_bytes)


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    seen = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = True
        return function(*args, **(kwargs or {}))


class TorchRecorder:
    """Made with its stream and its generator as torch's current ones, as they are for `begin` and `end`."""

    def __init__(self, kept: object) -> None:
        self._stream, self._kept = torch.cuda.current_stream(), kept
        self._handle, place = self._stream.cuda_stream, self._stream.device
        self._state = torch.cuda.default_generators[place.index].graphsafe_get_state()
        self._current, self._has_replayed = Current(self._stream), False
        self.executable: int | None = None
        self._family = _families.setdefault((place.index, self._handle), _Family())
        if _is_worth_releasing(self._family.spare_bytes(place), place):
            torch.cuda.empty_cache()
        self._graph = torch.cuda.CUDAGraph()

    def begin(self) -> None:
        self._reserved = torch.cuda.memory_reserved(self._stream.device)
        # In global mode, the prefetch thread's calls would break the capture.
        self._graph.capture_begin(self._family.pool, capture_error_mode="thread_local")
        self._family.graphs.append(self._graph)

    def end(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the graph of a failed capture is empty
            self._graph.capture_end()
        self._family.pool_bytes += max(torch.cuda.memory_reserved(self._stream.device) - self._reserved, 0)

    def replay(self, stream: int) -> None:
        current = self._current
        if stream != self._handle:
            current = Current(torch.cuda.ExternalStream(stream, self._stream.device))
        with current.block():
            if self._has_replayed:
                self._graph.replay()
            else:
                self._replay_watching()

    def _replay_watching(self) -> None:
        """Ahead of a graph that draws random numbers, torch fills in its generators' offsets."""
        watch, offset = _Operations(), self._state.get_offset()
        # Not as a `with` block, which sets flags that other threads' tracing would see.
        torch._C._push_on_torch_dispatch_stack(watch)
        try:
            self._graph.replay()
        finally:
            torch._C._pop_torch_dispatch_stack(None)
        self._has_replayed = True
        if not watch.seen and self._state.get_offset() == offset:
            self.executable = self._graph.raw_cuda_graph_exec()

    def close(self) -> None:
        del self._graph, self._family, self._kept
