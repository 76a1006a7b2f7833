"""Finds and loads NCCL, and turns its result codes into errors."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cudabind import _native
from cudabind._engine import device_state
from cudabind._native.libraries import declarations, locate
from cudabind.core.device import Device
from cudabind.errors import NcclError, Unavailable

PATH_VARIABLE = "CUDABIND_NCCL_LIBRARY"
OLDEST = (2, 18)
UNHANDLED_CUDA_ERROR, INVALID_USAGE, IN_PROGRESS = 1, 5, 7
_SONAME = "libnccl.so.2"


class Nccl:
    """One loaded copy of the library."""

    def __init__(self, ffi: Any, lib: Any, path: str) -> None:
        self.ffi, self.lib, self.path = ffi, lib, path
        code = ffi.new("int *")
        self.call("ncclGetVersion", code)
        major, rest = divmod(code[0], 10000 if code[0] >= 10000 else 1000)  # 2.9 brought another digit
        self.version = (major, *divmod(rest, 100))
        self.require(OLDEST, "cudabind")
        # Older versions keep a launch's state in the calling thread, and may also launch from it.
        self.borrows_callers = self.version < (2, 27)
        self.sound_groups = self.version >= (2, 22)  # which rewrote how a group becomes a kernel
        self._functions = _native.ffi.new("cb_nccl_functions *")
        for name in dir(self._functions):
            setattr(self._functions, name, _native.ffi.cast("void *", getattr(lib, name)))
        self.functions = int(_native.ffi.cast("uintptr_t", self._functions))

    def require(self, version: tuple[int, int], what: str) -> None:
        if self.version < version:
            needed, found = (".".join(map(str, each)) for each in (version, self.version))
            raise Unavailable(
                f"{what} needs NCCL {needed} or newer, but {self.path} is {found}. "
                f"Install a newer one, or name one in {PATH_VARIABLE}."
            )

    def error(self, call: str, code: int) -> NcclError:
        ffi, lib = self.ffi, self.lib
        name = ffi.typeof("ncclResult_t").elements.get(code)
        # The last error is one buffer for the whole process, so it is a hint only.
        hint = ffi.string(lib.ncclGetLastError(ffi.NULL)).decode(errors="replace").strip().rstrip(".")
        detail = f"NCCL last said: {hint}." if hint else "set NCCL_DEBUG=WARN for details."
        return NcclError(call, code, name or ffi.string(lib.ncclGetErrorString(code)).decode(), detail)

    def call(self, function: str, *args: object) -> None:
        if (code := getattr(self.lib, function)(*args)) and code != IN_PROGRESS:
            raise self.error(function, code)

    def unique_id(self, device: Device) -> bytes:
        out = self.ffi.new("ncclUniqueId *")
        with device_state(device).backend.current():
            self.call("ncclGetUniqueId", out)
        return bytes(self.ffi.buffer(out))

    def allocate(self, device: Device, nbytes: int) -> int:
        out, backend = self.ffi.new("void **"), device_state(device).backend
        if nbytes > backend.free_memory():  # NCCL has no code of its own for that
            raise MemoryError
        with backend.current():
            self.call("ncclMemAlloc", out, nbytes)
        return int(self.ffi.cast("uintptr_t", out[0]))

    def free(self, device: Device, address: int) -> None:
        """May wait for the whole device."""
        with device_state(device).backend.current():
            self.call("ncclMemFree", self.ffi.cast("void *", address))


_opened: dict[str, Nccl] = {}


def load(path: str | None) -> Nccl:
    path = path or os.environ.get(PATH_VARIABLE)
    path = os.path.realpath(path) if path else _usual_path()
    return _opened.get(path) or _opened.setdefault(path, _open(path))  # another thread may be quicker


@cache
def _usual_path() -> str:
    """The copy that is loaded already, or else the one that torch will want: a process can have only one
    by the usual name, and torch fails to import beside an older one."""
    with suppress(OSError):
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
        return os.path.realpath(locate("nccl"))
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        for folder in ("lib", "../nvidia/nccl/lib"):
            if (path := Path(torch.origin).parent / folder / _SONAME).exists():
                return os.path.realpath(path)
    return os.path.realpath(locate("nccl"))


def _open(path: str) -> Nccl:
    flags = os.RTLD_NOW | os.RTLD_NODELETE
    if hasattr(ctypes.CDLL(None), "ncclGetVersion"):
        flags |= os.RTLD_DEEPBIND  # or this copy's calls to itself would go to the one that is global
    ffi = declarations("nccl")
    try:
        return Nccl(ffi, ffi.dlopen(path, flags), path)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{path} could not be loaded as NCCL: {error}") from error
