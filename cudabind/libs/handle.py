"""What the library handles share."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Final

import numpy as np

from cudabind._backends.cuda import driver
from cudabind._engine import Closeable, Stream, device_state, stream_state
from cudabind._native.libraries import Library, load
from cudabind.core.device import Device
from cudabind.errors import Closed, CudaError, OutOfMemory


@lru_cache(64)  # it takes NumPy microseconds
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


class Calls:
    """Checked calls into one library, on one GPU."""

    def __init__(self, name: str, device: Device, name_of: Callable[[Library, int], str]) -> None:
        self._library = load(name)
        self.ffi, self.lib = self._library
        self._name = name
        self._device, self._home = device, device_state(device)
        self._name_of = name_of

    def __call__(self, function: str, *args: object) -> None:
        with self._home.backend.current():
            code = getattr(self.lib, function)(*args)
        if code:
            if self._home.backend.has_faulted():  # for which the libraries have no status of their own
                driver.raise_if_faulted()
            error = CudaError(function, code, self._name_of(self._library, code))
            if "ALLOC" in error.name:
                raise OutOfMemory(f"{self._device} is out of memory: {error}") from error
            raise error

    def handle(self, c_type: str, create: str, destroy: str, *args: object) -> Any:
        """Handles are reused, since destroying one waits for the whole device."""

        def new() -> Any:
            out = self.ffi.new(f"{c_type} *")
            self(create, out, *args)
            return out[0]

        return self._home.resources.reuse(self._name, new, partial(self, destroy))


class StreamBound(Closeable):
    """Holds an engine, which is the library on a GPU and NumPy on a host device."""

    def __init__(self, stream: Stream) -> None:
        stream_state(stream)
        self.stream: Final[Stream] = stream
        """The stream that runs its work."""
        self._engine: Any = None

    def _open(self) -> Any:
        if (engine := self._engine) is None:
            raise Closed(f"{type(self).__name__} on {self.stream.device} is closed")
        stream_state(self.stream)
        return engine

    def close(self) -> None:
        """Release the handle once its pending work is done. Never waits."""
        self._engine = None
        device_state(self.stream.device).resources.collect()
