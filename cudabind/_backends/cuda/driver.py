"""Starts the CUDA driver, and turns its result codes into exceptions."""

import copy
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from cudabind._backends.protocol import refuse_forked
from cudabind._native import ffi, lib
from cudabind.errors import CaptureError, CudaError, Unavailable

_CAPTURE_CODES = range(900, 909)
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
# After one of these, every call in that context gives it again.
FAULT_CODES = frozenset([226, 700, 702, 710, *range(714, 720), 721, 810, 911])
_AFTER_A_FAULT = (
    "Work on the GPU has faulted, and this call was only the first to hear of it. CUDA cannot recover: "
    "restart the process. compute-sanitizer can find the kernel that is to blame."
)

faults: list[CudaError] = []  # the first stands. Never raised, since a traceback would hold buffers.
fault_watchers: list[Callable[[], None]] = []


class _Exhausted(CudaError, MemoryError):
    pass


@cache
def bindings() -> Any:
    """The initialised `cuda.bindings.driver`. Creates no context."""
    from cuda.bindings import driver

    try:
        (code,) = driver.cuInit(0)
    except RuntimeError as error:
        raise Unavailable(
            "no NVIDIA driver: libcuda.so.1 could not be loaded. Install the driver, or use a host "
            'device such as "host:0".'
        ) from error
    if code == _NOT_INITIALIZED:  # cuInit's answer in the child of a process that had called it
        refuse_forked()
    if code:
        raise Unavailable(
            f"the NVIDIA driver offers no GPU: cuInit failed with {code.name}. Check nvidia-smi and "
            'CUDA_VISIBLE_DEVICES, or use a host device such as "host:0".'
        )
    return driver


os.register_at_fork(after_in_child=bindings.cache_clear)


def fault() -> CudaError | None:
    """The first fault that a call on any GPU has met. Asks nothing of the driver."""
    if not faults:
        return None
    error, handled = copy.copy(faults[0]), sys.exception()
    # Clean-up that meets it again is not to print it twice.
    error.__suppress_context__ = isinstance(handled, CudaError) and handled.args == error.args
    return error


def raise_if_faulted() -> None:
    if error := fault():
        raise error


def fail(function: str, code: int) -> NoReturn:
    raise_if_faulted()
    cu, name, text = bindings(), "an unknown code", ""
    with suppress(ValueError):  # a code that is newer than cuda.bindings
        known = cu.CUresult(code)  # before 12.9.6 and 13.2, they take no plain integer
        name = (cu.cuGetErrorName(known)[1] or name.encode()).decode()
        text = (cu.cuGetErrorString(known)[1] or b"").decode()
    if code in FAULT_CODES:
        faults.append(CudaError(function, code, name, f"{text}. {_AFTER_A_FAULT}"))
        for tell in fault_watchers:
            tell()
        raise_if_faulted()
    error = (_Exhausted if code == _OUT_OF_MEMORY else CudaError)(function, code, name, text)
    if code in _CAPTURE_CODES:
        raise CaptureError(str(error)) from error
    raise error


def call(function: str, *args: object) -> Any:
    """Call the driver through cuda.bindings, and return its first output if it has one."""
    code, *outputs = getattr(bindings(), function)(*args)
    if code:
        fail(function, int(code))
    return outputs[0] if outputs else None


def locate_on(location: Any, index: int) -> None:
    """Fill in a `CUmemLocation`."""
    location.type, location.id = bindings().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index


def access_for(index: int) -> Any:
    """A `CUmemAccessDesc` that lets a GPU read and write."""
    access = bindings().CUmemAccessDesc()
    access.flags = bindings().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    locate_on(access.location, index)
    return access


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


def version() -> int:
    """Such as 12040, for CUDA 12.4."""
    return int(call("cuDriverGetVersion"))


@cache
def prepare_hot_calls() -> None:
    """Give the extension its driver functions."""
    built_for, installed = bindings().CUDA_VERSION // 1000, version() // 1000
    if installed < built_for:
        raise Unavailable(
            f"cuda-python {built_for} needs a CUDA {built_for} driver, but this one is for CUDA {installed}. "
            "Update the driver, or install cudabind's cu12 extra for a CUDA 12 driver."
        )
    symbol = lib.cb_symbols()
    while symbol.name:
        if symbol.version <= version():  # or the extension does without it
            name = ffi.string(symbol.name)
            if not (address := call("cuGetProcAddress", name, symbol.version, 0)):
                raise Unavailable(f"the NVIDIA driver lacks {name.decode()}. Update the driver.")
            symbol.address[0] = ffi.cast("void *", int(address))
        symbol += 1
