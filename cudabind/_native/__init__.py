"""The compiled extension: hot driver calls, threaded copies, DLPack capsules and two small types."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from _cudabind_ffi import ffi, lib

if TYPE_CHECKING:

    class Resource:
        value: Any

        def __init__(self, value: Any, notify: Callable[[Any], object], claim: object) -> None: ...

    class Exporter: ...

else:
    lib.cb_types(id(_types := []))
    Resource, Exporter = _types

__all__ = ["Exporter", "Resource", "ffi", "lib"]
