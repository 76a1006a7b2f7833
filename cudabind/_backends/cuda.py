"""The CUDA back end: hot calls through the extension, the rest through cuda.bindings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cudabind._backends import driver
from cudabind._backends.compiler import compile_cubin
from cudabind._backends.driver import fail
from cudabind._backends.protocol import Geometry, Program
from cudabind._native import ffi, lib

_NOT_READY = 600


class CudaBackend:
    """Lives as long as the process, and so do its primary context, pool and modules."""

    def __init__(self, index: int) -> None:
        driver.prepare_hot_calls()
        self._cu = cu = driver.bindings()
        device = driver.call("cuDeviceGet", index)
        self._context = int(driver.call("cuDevicePrimaryCtxRetain", device))
        attribute = cu.CUdevice_attribute
        major = driver.call(
            "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
        )
        minor = driver.call(
            "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
        )
        self._arch = f"sm_{major}{minor}"
        self._functions: dict[tuple[str, str, tuple[str, ...]], int] = {}

        # A pool of our own, so that its threshold and trimming leave other frameworks alone.
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        self._pool = self._call("cuMemPoolCreate", properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call("cuMemPoolSetAttribute", self._pool, threshold, cu.cuuint64_t(2**64 - 1))
        # Carries allocations and frees only, so waiting for it never waits for anybody's work.
        self._pool_stream = self.create_stream(0)

    @contextmanager
    def current(self) -> Iterator[None]:
        saved_mode = ffi.new("int *")
        if code := lib.cb_enter(self._context, saved_mode):
            fail("cuCtxPushCurrent", code)
        try:
            yield
        finally:
            lib.cb_leave(saved_mode[0])

    def _call(self, function: str, *args: object) -> Any:
        with self.current():
            return driver.call(function, *args)

    def allocate(self, nbytes: int, stream: int | None) -> int:
        with self.current():
            address = driver.call("cuMemAllocFromPoolAsync", nbytes, self._pool, stream or self._pool_stream)
            if stream is None:
                driver.call("cuStreamSynchronize", self._pool_stream)
        return int(address)

    def free(self, address: int) -> None:
        self._call("cuMemFreeAsync", address, self._pool_stream)

    def allocate_pinned(self, nbytes: int) -> int:
        flags = self._cu.CU_MEMHOSTALLOC_PORTABLE | self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self._call("cuMemHostAlloc", nbytes, flags))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def poison(self, address: int, nbytes: int) -> None:
        pass

    def _pool_bytes(self, which: str) -> int:
        attribute = getattr(self._cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{which}_MEM_CURRENT")
        return int(self._call("cuMemPoolGetAttribute", self._pool, attribute))

    def cached_bytes(self) -> int:
        return self._pool_bytes("RESERVED") - self._pool_bytes("USED")

    def trim(self) -> None:
        self._call("cuStreamSynchronize", self._pool_stream)
        self._call("cuMemPoolTrimTo", self._pool, 0)

    def create_stream(self, priority: int) -> int:
        flags = self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._call("cuStreamCreateWithPriority", flags, priority))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def poll_stream(self, stream: int, seconds: float) -> bool:
        code = lib.cb_poll_stream(self._context, stream, seconds)
        if code and code != _NOT_READY:
            fail("cuStreamQuery", code)
        return not code

    def inside_stream(self) -> bool:
        return False

    def create_event(self, timing: bool) -> int:
        flags = 0 if timing else self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return int(self._call("cuEventCreate", flags))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def poll_event(self, event: int, seconds: float, spin: bool) -> bool:
        code = lib.cb_poll_event(self._context, event, seconds, spin)
        if code and code != _NOT_READY:
            fail("cuEventQuery", code)
        return not code

    def seconds_between(self, start: int, end: int) -> float:
        return float(self._call("cuEventElapsedTime", start, end)) / 1000

    def record(self, stream: int, event: int) -> None:
        if code := lib.cb_record(self._context, stream, event):
            fail("cuEventRecord", code)

    def wait(self, stream: int, event: int) -> None:
        if code := lib.cb_wait(self._context, stream, event):
            fail("cuStreamWaitEvent", code)

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        if code := lib.cb_copy(self._context, stream, dst, src, nbytes):
            fail("cuMemcpyAsync", code)

    def copy_between(
        self, stream: int, dst: int, dst_device: Any, src: int, src_device: Any, nbytes: int
    ) -> None:
        # Pool memory is mapped on its own device only, so the driver must be told both contexts.
        self._call("cuMemcpyPeerAsync", dst, dst_device._context, src, src_device._context, nbytes, stream)

    def fill(self, stream: int, dst: int, pattern: bytes, count: int) -> None:
        if code := lib.cb_fill(self._context, stream, dst, pattern, len(pattern), count):
            fail("cuMemsetAsync", code)

    def load(self, program: Program) -> int:
        key = (program.source, program.name, program.options)
        if key not in self._functions:
            cubin = compile_cubin(program, self._arch)
            module = self._call("cuModuleLoadData", cubin.image)
            self._functions[key] = int(self._call("cuModuleGetFunction", module, cubin.symbol))
        return self._functions[key]

    def launch(
        self, stream: int, function: int, geometry: Geometry, packed: bytes, arguments: Sequence[Any]
    ) -> None:
        if code := lib.cb_launch(self._context, stream, function, *geometry, packed, len(packed)):
            fail("cuLaunchKernel", code)

    def submit(self, stream: int, work: Callable[[], object]) -> None:
        work()

    def begin_capture(self, stream: int) -> None:
        # Global mode would forbid other threads, the prefetcher's among them, to allocate or poll.
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", stream, mode)

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call("cuStreamIsCapturing", stream))

    def end_capture(self, stream: int) -> int:
        template = self._call("cuStreamEndCapture", stream)
        try:
            return int(self._call("cuGraphInstantiate", template, 0))
        finally:
            self._call("cuGraphDestroy", template)

    def destroy_graph(self, graph: int) -> None:
        self._call("cuGraphExecDestroy", graph)

    def take_graph(self, graph: int) -> int:
        return graph

    def replay(self, stream: int, body: int) -> None:
        if code := lib.cb_replay(self._context, stream, body):
            fail("cuGraphLaunch", code)
