"""A CUDA driver with two GPUs, so that the CUDA back end and its C run without any.

It holds them to the driver's rules on contexts and on who can address which memory, and a twin that raises
is a kernel that faults. It has no cuBLAS or cuRAND, and says nothing of what a real driver does beyond those
rules. The back end keeps its driver for life, so `install` is for a process of its own. It is also a plugin:
`pytest -p support.stand_in_driver --device=cuda`.
"""

import atexit
import ctypes
import os
import struct
import threading
import time
from functools import partial, wraps
from types import SimpleNamespace

from cffi import FFI
from cuda.bindings import driver as real

from cudabind._backends.cuda import backend as cuda
from cudabind._backends.cuda import driver, functions
from cudabind._backends.cuda.compiler import Cubin
from cudabind._backends.host import backend as host
from cudabind._backends.host import sharing
from cudabind._backends.protocol import LEGACY_STREAM, Mapped
from cudabind._native import ffi, lib
from cudabind.comm.nccl import loader
from cudabind.core import Kernel
from support import gate
from support.stand_in_nccl import StandIn

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS = 1, 201, 400, 600, 700
TOO_MANY_PEERS = 711
_FIRST_CONTEXT, _GRANULE = 0x1000, 2 << 20
_FFI = FFI()
_Host = type("_Host", (), dict(vars(host.HostBackend)))  # a copy, which the ledger does not count
_ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10}
_FROM_C = {
    "cuCtxGetCurrent": "size_t *",
    "cuCtxPushCurrent": "size_t",
    "cuCtxPopCurrent": "size_t *",
    "cuThreadExchangeStreamCaptureMode": "int *",
    "cuEventRecord": "size_t, size_t",
    "cuEventQuery": "size_t",
    "cuStreamQuery": "size_t",
    "cuStreamIsCapturing": "size_t, int *",
    "cuStreamWaitEvent": "size_t, size_t, unsigned",
    "cuPointerGetAttributes": "unsigned, int *, int **, size_t",
    "cuMemcpyAsync": "size_t, size_t, size_t, size_t",
    "cuMemcpyBatchAsync": "size_t *, size_t *, size_t *, size_t, void *, void *, size_t, size_t",
    "cuMemsetD8Async": "size_t, unsigned char, size_t, size_t",
    "cuMemsetD16Async": "size_t, unsigned short, size_t, size_t",
    "cuMemsetD32Async": "size_t, unsigned, size_t, size_t",
    "cuMemsetD2D32Async": "size_t, size_t, unsigned, size_t, size_t, size_t",
    "cuLaunchKernel": "size_t" + ", unsigned" * 7 + ", size_t, void *, void *",
    "cuLaunchKernelEx": "size_t *, size_t, void *, void *",
    "cuGraphLaunch": "size_t, size_t",
}


class _Refused(Exception):
    """Has the result code."""


def _require(condition, code):
    if not condition:
        raise _Refused(code)


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.launching = [], None


class _Gpu:
    """A device, its primary context and its pool, which all have its number."""

    def __init__(self, index):
        self.index, self.host = index, _Host(index)
        self.open_to, self.faulted = {index}, False
        self.default_stream = self.host.create_stream(0)
        host._streams[self.default_stream]._thread.name = "stand-in stream"

    def __int__(self):
        return self.index + 1  # as a pool's handle


class _Driver:
    """Methods return what cuda.bindings would give after the result code."""

    most_peers = 8

    def __init__(self, count):
        self.gpus = [_Gpu(index) for index in range(count)]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # only as UUIDs, and only all of them
        self.cards = [int(each[4:6]) for each in visible.split(",")] if "GPU-" in visible else range(count)
        self.accesses = {}
        self.apart = {}  # the mappings that are in no pool
        self.owners = {gpu.default_stream: gpu for gpu in self.gpus}  # of streams, events and graphs
        self.memory = {}  # the size and the GPU of each range. Pinned ones have none.
        self.graphs = {}
        self.thread = _Thread()

    def _sound(self, gpu):
        _require(not gpu.faulted, ILLEGAL_ADDRESS)
        return gpu

    def _current(self):
        _require(self.thread.contexts, INVALID_CONTEXT)
        return self._sound(self.gpus[self.thread.contexts[-1] - _FIRST_CONTEXT])

    def _owner(self, handle):
        _require(handle in self.owners, INVALID_HANDLE)
        return self._sound(self.owners[handle])

    def _own(self, handle):
        """The current GPU, which must be the handle's."""
        _require((gpu := self._current()) is self._owner(handle), INVALID_HANDLE)
        return gpu

    def _stream(self, handle):
        """The default stream is the current GPU's, and orders nothing here: cudabind's are non-blocking."""
        return self._current().default_stream if handle == LEGACY_STREAM else handle

    def _made(self, handle):
        self.owners[handle] = self._current()
        return handle

    def _range(self, address):
        ranges = self.memory.copy().items()
        return next(((at, *it) for at, it in ranges if at <= address < at + it[0]), None)

    def _reaches(self, gpu, address):
        return (found := self._range(address)) and (found[2] is None or gpu.index in self._open_to(*found))

    def _open_to(self, start, size, gpu):
        return {gpu.index, *self.accesses.get(start, ())} if start in self.apart else gpu.open_to

    def cuGetErrorName(self, code):
        return real.CUresult(code).name.encode()

    def cuGetErrorString(self, code):
        return b"an illegal memory access was encountered" if code == ILLEGAL_ADDRESS else b"refused"

    def cuDriverGetVersion(self):
        return real.CUDA_VERSION

    def cuDeviceGetCount(self):
        return len(self.gpus)

    def cuDeviceGet(self, index):
        return index

    def cuDevicePrimaryCtxRetain(self, index):
        return _FIRST_CONTEXT + index

    def cuDeviceGetAttribute(self, attribute, index):
        return _ATTRIBUTES.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 1)

    def cuDeviceGetName(self, room, index):
        return b"Stand-in"

    def cuDeviceGetUuid(self, index):
        return SimpleNamespace(bytes=bytes([self.cards[index]]) * 16)

    def cuDeviceGetPCIBusId(self, room, index):
        return b"0000:0%d:00.0" % index

    def cuMemGetInfo(self):
        return (1 << 30) - self.cuMemPoolGetAttribute(self._current(), None), 1 << 30

    def cuDeviceTotalMem(self, index):
        return 1 << 30

    def cuDeviceCanAccessPeer(self, index, peer):
        return index != peer

    def cuCtxGetCurrent(self, out=None):
        context = self.thread.contexts[-1] if self.thread.contexts else 0
        if out is not None:
            out[0] = context
        return context

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        out[0] = self.thread.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    def cuMemPoolCreate(self, properties):
        return self.gpus[properties.location.id]

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        pass

    def cuMemPoolGetAttribute(self, pool, attribute):
        ranges = self.memory.copy().items()
        return sum(size for at, (size, gpu) in ranges if gpu is self._sound(pool) and at not in self.apart)

    def cuMemPoolSetAccess(self, pool, accesses, count):
        for pair in [(pool, self.gpus[each.location.id]) for each in accesses]:
            peers = [
                {*gpu.open_to, *(it.index for it in self.gpus if gpu.index in it.open_to)} for gpu in pair
            ]
            full = any(len(each) > self.most_peers for each in peers)
            _require(pair[1].index in peers[0] or not full, TOO_MANY_PEERS)
            pool.open_to.add(pair[1].index)

    def cuMemPoolGetAccess(self, pool, location):
        return 3 * (location.id in pool.open_to)

    def cuMemPoolTrimTo(self, pool, nbytes):
        self._sound(pool).host.trim()

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        _require(self._own(stream) is pool, INVALID_VALUE)
        self.memory[address := pool.host.allocate(nbytes, None)] = nbytes, pool
        return address

    def cuMemFreeAsync(self, address, stream):
        _require((gpu := self._own(stream)) is self.memory.pop(address)[1], INVALID_VALUE)
        gpu.host.free(address)

    def _set_apart(self, mapped):
        self.apart[mapped.address], self.memory[mapped.address] = mapped, (mapped.nbytes, self._current())
        return mapped.address

    def cuMemAlloc(self, nbytes):
        return self._set_apart(sharing.create(nbytes))

    def cuMemFree(self, address):
        self._current()
        del self.memory[address]
        sharing.unmap(self.apart.pop(address))

    cuIpcCloseMemHandle = cuMemFree

    def cuIpcGetMemHandle(self, address):
        handle, mapped = real.CUipcMemHandle(), self.apart[address]
        ctypes.memmove(handle.getPtr(), struct.pack("3q", os.getpid(), mapped.handle, mapped.nbytes), 24)
        return handle

    def cuIpcOpenMemHandle(self, handle, flags):
        process, file, nbytes = struct.unpack("3q", ctypes.string_at(handle.getPtr(), 24))
        _require(process != os.getpid(), INVALID_CONTEXT)
        with open(f"/proc/{process}/fd/{file}", "r+b") as opened:
            return self._set_apart(sharing.open_file(opened.fileno(), nbytes))

    def cuMemGetAllocationGranularity(self, properties, option):
        return _GRANULE

    def cuMemCreate(self, nbytes, properties, flags):
        _require(
            nbytes and not nbytes % _GRANULE and properties.location.id == self._current().index,
            INVALID_VALUE,
        )
        os.ftruncate(file := lib.cb_memory_file(), nbytes)
        return file

    def cuMemExportToShareableHandle(self, handle, kind, flags=0):
        return self._current() and os.dup(handle)

    cuMemImportFromShareableHandle = cuMemExportToShareableHandle

    def cuMemRelease(self, handle):
        os.close(handle)

    def cuMemAddressReserve(self, nbytes, alignment, address, flags):
        return int(lib.cb_map_shared(nbytes, 1))

    def cuMemAddressFree(self, address, nbytes):
        _require(address not in self.apart, INVALID_VALUE)
        lib.cb_unmap(address, nbytes)

    def cuMemMap(self, address, nbytes, offset, handle, flags):
        _require(os.fstat(handle).st_size == nbytes, INVALID_VALUE)
        in_place = 0x11  # MAP_SHARED | MAP_FIXED
        ctypes.CDLL(None).mmap(
            ctypes.c_size_t(address), ctypes.c_size_t(nbytes), 3, in_place, handle, ctypes.c_size_t(0)
        )
        self.apart[address] = Mapped(address, nbytes, None)

    def cuMemSetAccess(self, address, nbytes, accesses, count):
        self.memory[address] = nbytes, self._current()
        self.accesses.setdefault(address, set()).update(each.location.id for each in accesses)

    def cuMemUnmap(self, address, nbytes):
        _require(self.apart.pop(address, None), INVALID_VALUE)
        self.memory.pop(address, None), self.accesses.pop(address, None)

    def cuMemHostGetDevicePointer(self, address, flags):
        _require(self._range(address), INVALID_VALUE)
        return address

    def cuStreamWriteValue64(self, stream, address, value, flags):
        _require(self._reaches(gpu := self._own(stream), address), INVALID_VALUE)
        gpu.host.sharing.write_counter(stream, address, value, tuple)

    def cuStreamWaitValue64(self, stream, address, value, flags):
        _require(self._reaches(gpu := self._own(stream), address), INVALID_VALUE)
        gpu.host.sharing.wait_for_counter(stream, address, value)

    def cuMemHostAlloc(self, nbytes, flags):
        _require(flags & real.CU_MEMHOSTALLOC_PORTABLE, INVALID_VALUE)
        self.memory[address := self._current().host.allocate(nbytes, None)] = nbytes, None
        return address

    def cuMemFreeHost(self, address):
        self._current().host.free(address)
        del self.memory[address]

    def cuMemHostRegister(self, address, nbytes, flags):
        _require(self._current() and flags & real.CU_MEMHOSTREGISTER_PORTABLE, INVALID_VALUE)
        self.memory[address] = nbytes, None

    def cuMemHostUnregister(self, address):
        self._current()
        del self.memory[address]

    def cuPointerGetAttributes(self, count, attributes, *rest):
        *out, address = rest
        start, size, gpu = self._range(address) or (0, 0, None)
        known = {"MEMORY_TYPE": 2 if gpu else int(size > 0), "DEVICE_ORDINAL": gpu.index if gpu else 0}
        known |= {"IS_MANAGED": 0, "RANGE_START_ADDR": start, "RANGE_SIZE": size}
        known["MEMPOOL_HANDLE"] = int(gpu) if gpu and start not in self.apart else 0
        known["IS_LEGACY_CUDA_IPC_CAPABLE"] = start in self.apart and self.apart[start].handle is not None
        if out:  # from C
            out[0][0][0], out[0][1][0] = known["MEMORY_TYPE"], known["DEVICE_ORDINAL"]
            return None
        return [known[each.name.removeprefix("CU_POINTER_ATTRIBUTE_")] for each in attributes]

    def cuStreamCreateWithPriority(self, flags, priority):
        stream = self._made(self._current().host.create_stream(priority))
        host._streams[stream]._thread.name = "stand-in stream"
        return stream

    def cuStreamDestroy(self, stream):
        self._owner(stream).host.destroy_stream(stream)
        del self.owners[stream]

    def cuStreamGetCtx(self, stream):
        stream = self._stream(stream)
        return _FIRST_CONTEXT + self._owner(stream).index

    def cuStreamQuery(self, stream):
        stream = self._stream(stream)
        _require(self._owner(stream).host.poll_stream(stream, 0), NOT_READY)

    def cuStreamSynchronize(self, stream):
        self._owner(stream).host.poll_stream(stream, 60)

    def cuStreamWaitEvent(self, stream, event, flags):
        stream = self._stream(stream)
        self._owner(stream).host.wait(stream, event)

    def cuEventCreate(self, flags):
        return self._made(self._current().host.create_event(True))

    def cuEventDestroy(self, event):
        self._owner(event).host.destroy_event(event)
        del self.owners[event]

    def cuEventRecord(self, event, stream):
        stream = self._stream(stream)
        _require((gpu := self._owner(stream)) is self._owner(event), INVALID_HANDLE)
        gpu.host.record(stream, event)

    def cuEventRecordWithFlags(self, event, stream, flags):
        _require((gpu := self._owner(stream)) is self._owner(event), INVALID_HANDLE)
        gpu.host.record_in_replays(stream, event)

    def cuEventQuery(self, event):
        _require(self._owner(event).host.poll_event(event, 0, False), NOT_READY)

    def cuEventElapsedTime(self, start, end):
        _require((gpu := self._owner(start)) is self._owner(end), INVALID_HANDLE)
        return 1000 * gpu.host.seconds_between(start, end)

    def cuMemcpyAsync(self, dst, src, nbytes, stream):
        gpu = self._own(stream)
        _require(self._reaches(gpu, dst) and self._reaches(gpu, src), INVALID_VALUE)
        gpu.host.copy(stream, dst, src, nbytes)

    def cuMemcpyBatchAsync(self, dsts, srcs, sizes, count, attributes, firsts, kinds, stream):
        _require(not self._own(stream).host.is_capturing(stream), INVALID_VALUE)
        for at in range(count):
            self.cuMemcpyAsync(dsts[at], srcs[at], sizes[at], stream)

    def cuMemcpy2DAsync(self, it, stream):
        gpu, dst, src = self._own(stream), int(it.dstDevice), int(it.srcDevice)
        _require(self._reaches(gpu, dst) and self._reaches(gpu, src), INVALID_VALUE)
        gpu.host.copy_pitched(stream, dst, it.dstPitch, src, it.srcPitch, it.WidthInBytes, it.Height)

    def cuMemcpyPeerAsync(self, dst, dst_context, src, src_context, nbytes, stream):
        for address, context in ((dst, dst_context), (src, src_context)):
            _require(self._range(address)[2] is self.gpus[context - _FIRST_CONTEXT], INVALID_VALUE)
        if (found := self._range(dst))[0] in self.apart or len(
            found[2].open_to
        ) == 1:  # or it is lost, as by some real drivers
            self._own(stream).host.copy(stream, dst, src, nbytes)

    def _fill(self, width, dst, value, count, stream):
        _require(self._reaches(gpu := self._own(stream), dst), INVALID_VALUE)
        gpu.host.fill(stream, dst, value.to_bytes(width, "little"), count)

    def cuMemsetD8Async(self, *args):
        self._fill(1, *args)

    def cuMemsetD16Async(self, *args):
        self._fill(2, *args)

    def cuMemsetD32Async(self, *args):
        self._fill(4, *args)

    def cuMemsetD2D32Async(self, dst, pitch, value, width, height, stream):
        def fill():
            for row in range(height):
                ctypes.memmove(dst + row * pitch, value.to_bytes(4, "little") * width, 4 * width)

        _require(self._reaches(gpu := self._own(stream), dst), INVALID_VALUE)
        gpu.host.submit(stream, fill)

    def cuModuleLoadDataEx(self, image, *options):
        return self._current()

    def cuModuleGetFunction(self, module, symbol):
        return 0  # so that a launch comes with its twin

    def cuFuncGetAttribute(self, attribute, function):
        return 48 << 10 if "DYNAMIC" in attribute.name else 0

    def cuFuncSetAttribute(self, function, attribute, value):
        self._current()

    def cuLaunchKernelEx(self, config, function, *arguments):
        self.cuLaunchKernel(function, *[None] * 7, config[4])

    def cuLaunchKernel(self, function, *rest):
        stream, (program, arguments), self.thread.launching = rest[7], self.thread.launching, None
        gpu = self._own(stream)
        buffers = [each for each in arguments if getattr(each, "nbytes", 0) and hasattr(each, "ptr")]
        legal = all(self._reaches(gpu, each.ptr) for each in buffers)
        work = partial(program.twin, *map(host._twin_argument, program.parameters, arguments))
        gpu.host.submit(stream, partial(self._run, gpu, legal, work))

    def _run(self, gpu, legal, work):
        try:
            _require(legal, ILLEGAL_ADDRESS)
            work()
        except Exception:
            atexit.unregister(host._halt_streams)
            gpu.faulted = True
            threading.Event().wait()  # whatever waits for this stream does so for ever

    def cuStreamBeginCapture(self, stream, mode):
        self._own(stream).host.begin_capture(stream)

    def cuStreamIsCapturing(self, stream, out):
        stream = self._stream(stream)
        out[0] = self._owner(stream).host.is_capturing(stream)

    def cuStreamGetCaptureInfo(self, stream):
        return 1, 0, stream

    def cuGraphGetNodes(self, stream, room=0):
        count = sum(self._owner(stream).host.captured_nodes(stream).values())
        return [real.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL] * min(room, count), count

    def cuGraphNodeGetType(self, node):
        return node

    def cuStreamEndCapture(self, stream):
        backend = self._own(stream).host
        self.graphs[graph] = backend.take_graph(graph := self._made(backend.end_capture(stream)))
        return graph

    def cuGraphInstantiate(self, template, flags):
        return template

    def cuGraphDestroy(self, template):
        pass

    def cuGraphExecDestroy(self, graph):
        self._owner(graph)
        del self.graphs[graph], self.owners[graph]

    def cuGraphLaunch(self, graph, stream):
        _require((gpu := self._own(stream)) is self._owner(graph), INVALID_VALUE)
        gpu.host.replay(stream, self.graphs[graph])


def _with_code(method):
    def call(*args):
        try:
            result = method(*args)
            return (0, *result) if isinstance(result, tuple) else (0, result)
        except _Refused as refusal:
            return refusal.args[0], None

    return call


def _callback(call, parameters):
    return _FFI.callback(f"int({parameters})", lambda *args: call(*args)[0], INVALID_VALUE)


def _spin(flags, nanoseconds):
    deadline = time.monotonic() + nanoseconds / 1e9
    while not (flags[0] or flags[1]):
        time.sleep(0.001)
        flags[1] = time.monotonic() > deadline


def install(count=2):
    """Before any GPU is opened. The stand-in for NCCL comes along."""
    it, nccl = _Driver(count), StandIn()
    calls = {name: _with_code(getattr(it, name)) for name in dir(it) if name.startswith("cu")}
    callbacks = {name.encode(): _callback(calls[name], parameters) for name, parameters in _FROM_C.items()}
    calls["cuGetProcAddress"] = lambda name, *_: (0, int(_FFI.cast("size_t", callbacks[name])))
    constants = {name: value for name, value in vars(real).items() if name.startswith(("CU", "cuuint"))}
    bindings = SimpleNamespace(**constants, **calls)

    usual = lib.cb_driver_table()
    table = ffi.new("cb_backend *", usual[0])

    @ffi.callback(ffi.typeof(table.launch))
    def launch_with_twin(context, stream, launch):
        it.thread.launching = ctypes.cast(int(ffi.cast("size_t", launch.twin)), ctypes.py_object).value
        return usual.launch(context, stream, launch)

    @wraps(start := cuda.CudaBackend.__init__)
    def start_with_twins(backend, index):
        start(backend, index)
        backend.table, table.launch = table, launch_with_twin

    cuda.CudaBackend.__init__ = start_with_twins
    functions.compile_cubin = lambda *args: Cubin(b"", b"")
    functions._parameter_sizes = lambda function: None
    driver.bindings, loader.load = lambda: bindings, nccl.load
    gate.SPIN = Kernel(gate.SPIN._program.code, twin=_spin)


def pytest_load_initial_conftests():
    install()
