"""Starts the CUDA driver, and turns its result codes into exceptions."""

import os
from functools import cache
from typing import Any, NoReturn

from cudabind._backends.protocol import refuse_forked
from cudabind._native import ffi, lib
from cudabind.errors import CaptureError, CudaError, Unavailable

_CAPTURE_CODES = range(900, 909)
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3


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


def fail(function: str, code: int) -> NoReturn:
    _, name = bindings().cuGetErrorName(code)
    _, text = bindings().cuGetErrorString(code)
    kind = _Exhausted if code == _OUT_OF_MEMORY else CudaError
    error = kind(function, code, (name or b"an unknown code").decode(), (text or b"").decode())
    if code in _CAPTURE_CODES:
        raise CaptureError(str(error)) from error
    raise error


def call(function: str, *args: object) -> Any:
    """Call the driver through cuda.bindings, and return its first output if it has one."""
    code, *outputs = getattr(bindings(), function)(*args)
    if code:
        fail(function, int(code))
    return outputs[0] if outputs else None


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


@cache
def prepare_hot_calls() -> None:
    """Give the extension its driver functions."""
    built_for, installed = bindings().CUDA_VERSION // 1000, call("cuDriverGetVersion") // 1000
    if installed < built_for:
        raise Unavailable(
            f"cuda-python {built_for} needs a CUDA {built_for} driver, but this one is for CUDA {installed}. "
            "Update the driver, or install cudabind's cu12 extra for a CUDA 12 driver."
        )
    symbol = lib.cb_symbols()
    while symbol.name:
        name = ffi.string(symbol.name)
        address = call("cuGetProcAddress", name, symbol.version, 0)
        if not address:
            raise Unavailable(f"the NVIDIA driver lacks {name.decode()}. Update the driver.")
        symbol.address[0] = ffi.cast("void *", int(address))
        symbol += 1
