"""The compiled extension: hot driver calls, the threaded gather and DLPack capsules."""

from _cudabind_ffi import ffi, lib

__all__ = ["ffi", "lib"]
