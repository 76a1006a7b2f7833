"""The CUDA back end: hot calls through the extension, the rest through cuda.bindings."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.cuda import driver
from cudabind._backends.cuda.driver import fail
from cudabind._backends.cuda.facts import GpuFacts
from cudabind._backends.cuda.functions import Functions
from cudabind._backends.cuda.sharing import CudaSharing
from cudabind._backends.protocol import STATUS_PAGE, Function, Program, Sharing
from cudabind._backends.threads import HUGE_PAGE, threads_for
from cudabind._native import ffi, lib
from cudabind.errors import CudaError

_INVALID_VALUE, _TOO_MANY_PEERS, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 711, 712, 713
_PAGEABLE, _HOST = 0, 1  # memory types
_LEAST_MAPPED = 4 << 20  # from which we page-lock sooner than the driver allocates
_BATCH_COPIES = 13000  # the first driver whose call we use


class _Current:
    __slots__ = ("_context", "_saved_mode")

    def __init__(self, context: int) -> None:
        self._context = context
        self._saved_mode = ffi.new("int *")

    def __enter__(self) -> None:
        try:
            code = lib.cb_enter(self._context, self._saved_mode)
        except BaseException:  # Ctrl-C, which is raised once the call has returned
            self.__exit__()
            raise
        if code:
            fail("cuCtxPushCurrent", code)

    def __exit__(self, *exception: object) -> None:
        lib.cb_leave(self._saved_mode[0])


class CudaBackend:
    """Lives as long as the process, and so do its primary context, pool and modules."""

    strict = False

    def __init__(self, index: int) -> None:
        driver.prepare_hot_calls()
        self.table = lib.cb_driver_table()
        self._cu = driver.bindings()
        facts = GpuFacts(index)
        self.handle = facts.handle
        self.context = int(driver.call("cuDevicePrimaryCtxRetain", self.handle))
        self.capability: tuple[int, ...] = facts.compute_capability()
        self._functions = Functions(facts)
        self._mappings: dict[int, int] = {}  # the sizes of those that we have page-locked
        self.capacity = facts.total_memory()
        self.pooled = bool(facts.attribute("memory_pools_supported"))
        self.batches = driver.version() >= _BATCH_COPIES
        # Of all GPUs, since page-locked memory serves them all.
        self.addresses_registered = all(
            GpuFacts(each).attribute("can_use_host_pointer_for_registered_mem")
            for each in range(driver.call("cuDeviceGetCount"))
        )
        self.index, self._opened_to = index, frozenset[int]()
        self._sharing = CudaSharing(index, self._call, self._ask)
        self.sharing: Sharing = self._sharing
        # Carries allocations and frees only, so waiting for it never waits for anybody's work.
        self._pool_stream = self.create_stream(0)
        if self.pooled:
            self._create_pool(index)

    def _create_pool(self, index: int) -> None:
        """A pool of our own, so that its threshold and trimming leave other frameworks alone."""
        cu = self._cu
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        driver.locate_on(properties.location, index)
        self._pool = self._call("cuMemPoolCreate", properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call("cuMemPoolSetAttribute", self._pool, threshold, cu.cuuint64_t(2**64 - 1))

    def current(self) -> _Current:
        return _Current(self.context)

    def _call(self, function: str, *args: object) -> Any:
        with self.current():
            return driver.call(function, *args)

    def has_faulted(self) -> bool:
        code = self.table.poll_stream(self.context, self._pool_stream, 0, False)
        if faulted := code in driver.FAULT_CODES:
            with suppress(CudaError):
                fail("cuStreamQuery", code)
        return faulted

    def free_memory(self) -> int:
        return int(self._call("cuMemGetInfo"))

    def open_to(self, peer: Any) -> None:
        # Enabling peer access between contexts, as NCCL does, leaves pools out.
        if self.pooled and driver.call("cuDeviceCanAccessPeer", peer.handle, self.handle):
            try:
                self._call("cuMemPoolSetAccess", self._pool, [driver.access_for(peer.index)], 1)
            except CudaError as error:
                if error.code != _TOO_MANY_PEERS:  # eight, without NVSwitch. NCCL cannot have more either.
                    raise
            else:
                self._opened_to |= {peer.index}
                self._sharing.open_to(peer.index)

    def peers_reaching(self, address: int) -> frozenset[int]:
        in_pool = self._opened_to and self._ask(address, "MEMPOOL_HANDLE") == [int(self._pool)]
        return self._opened_to if in_pool else frozenset()

    def allocate(self, nbytes: int, stream: int | None) -> int:
        if not self.pooled:
            return int(self._call("cuMemAlloc", nbytes))
        with self.current():
            address = driver.call("cuMemAllocFromPoolAsync", nbytes, self._pool, stream or self._pool_stream)
            if stream is None:
                driver.call("cuStreamSynchronize", self._pool_stream)
        return int(address)

    def free(self, address: int) -> None:
        if self.pooled:
            self._call("cuMemFreeAsync", address, self._pool_stream)
        else:
            self._call("cuMemFree", address)

    def allocate_pinned(self, nbytes: int) -> int:
        if nbytes < _LEAST_MAPPED or not self.addresses_registered:
            return self._allocate_by_driver(nbytes)
        # The driver takes small pages, and clears them on one thread. Like its memory, this is shared with
        # forked children: a fork would otherwise copy it all, or take the locked pages away.
        if not (address := int(lib.cb_map_shared(nbytes, threads_for(nbytes, HUGE_PAGE)))):
            raise MemoryError
        self._mappings[address] = nbytes
        try:
            self._call("cuMemHostRegister", address, nbytes, self._registering())
        except BaseException:  # Ctrl-C is raised once the driver has done it
            self._unmap(address)
            raise
        return address

    def _unmap(self, address: int) -> None:
        self._unregister(address)
        lib.cb_unmap(address, self._mappings.pop(address))

    def _allocate_by_driver(self, nbytes: int) -> int:
        flags = self._cu.CU_MEMHOSTALLOC_PORTABLE | self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self._call("cuMemHostAlloc", nbytes, flags))

    def free_pinned(self, address: int) -> None:
        if address in self._mappings:
            self._unmap(address)
        else:
            self._call("cuMemFreeHost", address)

    def allocate_status_page(self) -> int:
        return self._allocate_by_driver(STATUS_PAGE)

    def _registering(self, readonly: bool = False) -> int:
        cu = self._cu
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        return int(flags | readonly * cu.CU_MEMHOSTREGISTER_READ_ONLY)

    def register(self, address: int, nbytes: int, readonly: bool) -> None:
        try:
            self._call("cuMemHostRegister", address, nbytes, self._registering(readonly))
        except CudaError as error:
            if error.code == _ALREADY_REGISTERED:
                raise ValueError("part of the array is page-locked already, by another library") from error
            if error.code == _INVALID_VALUE:
                raise ValueError(
                    "the system refuses to page-lock this array. If it maps a file for writing, map the "
                    'file with mode "r" or "c" instead.'
                ) from error
            raise

    def unregister(self, address: int) -> None:
        self._unregister(address)

    def _unregister(self, address: int) -> None:
        try:
            self._call("cuMemHostUnregister", address)
        except CudaError as error:
            if error.code != _NOT_REGISTERED:
                raise

    def _ask(self, address: int, *names: str) -> list[int]:
        wanted = [getattr(self._cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
        return list(map(int, self._call("cuPointerGetAttributes", len(wanted), wanted, address)))

    def locate(self, address: int, nbytes: int) -> str | None:
        kind, managed, index = self._ask(address, "MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
        if kind == _HOST and not managed:
            return "pinned" if self.holds(address, nbytes) else None
        return None if kind == _PAGEABLE else f"cuda:{index}"

    def holds(self, address: int, nbytes: int) -> bool:
        return address + nbytes <= sum(self._ask(address, "RANGE_START_ADDR", "RANGE_SIZE"))

    def addresses(self, address: int) -> bool:
        return self.addresses_registered or self._ask(address, "DEVICE_POINTER") == [address]

    def _pool_bytes(self, which: str) -> int:
        attribute = getattr(self._cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{which}_MEM_CURRENT")
        return int(self._call("cuMemPoolGetAttribute", self._pool, attribute))

    def cached_bytes(self) -> int:
        return self._pool_bytes("RESERVED") - self._pool_bytes("USED") if self.pooled else 0

    def trim(self) -> None:
        if self.pooled:
            self._call("cuStreamSynchronize", self._pool_stream)
            self._call("cuMemPoolTrimTo", self._pool, 0)

    def create_stream(self, priority: int) -> int:
        flags = self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._call("cuStreamCreateWithPriority", flags, priority))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def owns_stream(self, stream: int) -> bool:
        return int(self._call("cuStreamGetCtx", stream)) == self.context

    def inside_stream(self) -> bool:
        return False

    def create_event(self, timing: bool) -> int:
        flags = 0 if timing else self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return int(self._call("cuEventCreate", flags))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def seconds_between(self, start: int, end: int) -> float:
        return float(self._call("cuEventElapsedTime", start, end)) / 1000

    def record_in_replays(self, stream: int, event: int) -> None:
        external = self._cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        self._call("cuEventRecordWithFlags", event, stream, external)

    def copy_between(
        self, stream: int, dst: int, dst_device: Any, src: int, src_device: Any, nbytes: int
    ) -> None:
        # Pool memory is mapped on its own device only, so the driver must be told both contexts.
        self._call("cuMemcpyPeerAsync", dst, dst_device.context, src, src_device.context, nbytes, stream)

    def copy_pitched(
        self, stream: int, dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, height: int
    ) -> None:
        copy = self._cu.CUDA_MEMCPY2D()
        copy.dstMemoryType = copy.srcMemoryType = self._cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.dstPitch, copy.srcDevice, copy.srcPitch = dst, dst_pitch, src, src_pitch
        copy.WidthInBytes, copy.Height = width, height
        self._call("cuMemcpy2DAsync", copy, stream)

    def copy_batch(self, stream: int, table: NDArray[np.int64], at_once: bool) -> None:
        entries = ffi.from_buffer("int64_t[]", table)
        if code := lib.cb_copy_batch(self.context, stream, entries, table.shape[1], at_once):
            fail("cuMemcpyBatchAsync" if at_once else "cuMemcpyAsync", code)

    def load(self, program: Program) -> Function:
        with self.current():
            return self._functions.load(program)

    def allow(self, name: str, function: Function, shared_bytes: int, cluster: int) -> Function:
        with self.current():
            return self._functions.allow(name, function, shared_bytes, cluster)

    def submit(self, stream: int, work: Callable[[], object]) -> None:
        work()

    def begin_capture(self, stream: int) -> None:
        # Global mode would forbid other threads, the prefetcher's among them, to allocate or poll.
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", stream, mode)

    def captured_nodes(self, stream: int) -> Mapping[str, int]:
        with self.current():
            code, status, _, graph, *_ = self._cu.cuStreamGetCaptureInfo(stream)
            if code or status != self._cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                return {}  # it has failed, as ending it will tell
            nodes = self._cu.cuGraphGetNodes(graph, self._cu.cuGraphGetNodes(graph)[2])[1]
            types = [self._cu.cuGraphNodeGetType(node)[1].name for node in nodes]
        return Counter(name.removeprefix("CU_GRAPH_NODE_TYPE_").lower() for name in types)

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
