"""Counts what is created and destroyed, below the code that decides when to release it."""

import gc
import itertools
import threading
import time

import cudabind as cb
from cudabind._backends.cuda.backend import CudaBackend
from cudabind._backends.host.backend import HostBackend
from cudabind._engine import opened_devices
from cudabind.comm.nccl.loader import Nccl
from cudabind.core import futures
from cudabind.core.sharing import offers
from cudabind.libs.handle import Calls
from support.internals import backend_of

_LASTING = futures.THREAD_NAME, offers.THREAD_NAME
_PAIRS = {
    "create_stream": "destroy_stream",
    "create_event": "destroy_event",
    "end_capture": "destroy_graph",
    "allocate": "free",
    "allocate_pinned": "free_pinned",
    "register": "unregister",
}
_LIBRARY_CALLS = {
    "cublasCreate_v2": ("cuBLAS handles", 1),
    "cublasDestroy_v2": ("cuBLAS handles", -1),
    "curandCreateGenerator": ("cuRAND generators", 1),
    "curandDestroyGenerator": ("cuRAND generators", -1),
    "ncclCommInitRankConfig": ("NCCL communicators", 1),
    "ncclCommDestroy": ("NCCL communicators", -1),
    "ncclCommAbort": ("NCCL communicators", -1),
}


def live_bytes(device):
    memory = device.memory()
    return memory.device_bytes, memory.pinned_bytes


class Ledger:
    def __init__(self, patch):
        self._handles = {}  # each with the arguments that made it
        self._calls = []
        self._counts = {name: 0 for name, _ in _LIBRARY_CALLS.values()}
        self._lock = threading.Lock()
        for backend in (CudaBackend, HostBackend):
            for create, destroy in _PAIRS.items():
                patch.setattr(backend, create, self._creating(create, getattr(backend, create)))
                patch.setattr(backend, destroy, self._destroying(create, getattr(backend, destroy)))
        patch.setattr(Calls, "__call__", self._counting(Calls.__call__))
        patch.setattr(Nccl, "call", self._counting(Nccl.call))

    def _creating(self, kind, method):
        def create(*args):
            handle = method(*args)
            self._handles[kind, args[1] if kind == "register" else handle] = args
            self._calls.append((kind, args))
            return handle

        return create

    def _destroying(self, kind, method):
        def destroy(backend, handle):
            if kind != "register" or (kind, handle) in self._handles:
                del self._handles[kind, handle]  # raises on a second release
            method(backend, handle)

        return destroy

    def _counting(self, call):
        def counted(owner, function, *args):
            result = call(owner, function, *args)
            if function in _LIBRARY_CALLS:
                name, change = _LIBRARY_CALLS[function]
                with self._lock:
                    self._counts[name] += change
            return result

        return counted

    def calls(self, kind):
        """The arguments of this test's calls to a back end's method."""
        return [args for called, args in self._calls if called == kind]

    def forget_calls(self):
        self._calls.clear()

    def locked_bytes(self):
        position = {"allocate_pinned": 1, "register": 2}
        return sum(args[position[kind]] for (kind, _), args in self._handles.items() if kind in position)

    def census(self):
        """Everything that is alive, as a set."""
        alive = set(self._handles) | {item for item in self._counts.items() if item[1]}
        # A dummy stands for a thread that Python did not start, such as autograd's.
        threads = [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]
        alive |= {("thread", thread) for thread in threads if thread.name not in _LASTING}
        for device in _opened_devices():
            memory = device.memory()
            figures = {"device bytes": memory.device_bytes, "pinned bytes": memory.pinned_bytes}
            figures["page-locked bytes"] = memory.locked_bytes
            if device.kind == "cuda":
                figures["bytes by the driver's count"] = backend_of(device)._pool_bytes("USED")
            alive |= {(name, str(device), count) for name, count in figures.items() if count}
        return alive

    def leaks_since(self, before, patience=10):
        """Threads let go a moment after their work is seen to end, so a leak is what outlasts `patience`."""
        deadline = time.monotonic() + patience
        for attempt in itertools.count():
            if attempt:  # collecting is slow, and seldom needed
                time.sleep(0.002 * (attempt - 1))
                gc.collect()
            for device in _opened_devices():
                try:
                    device.trim(timeout=10)
                except cb.Error:
                    device.memory()  # a stream that the test failed on purpose, and has not dropped yet
            if not (leaks := self.census() - before) or (attempt > 1 and time.monotonic() > deadline):
                return leaks


def _opened_devices():
    return [state.device for state in opened_devices()]
