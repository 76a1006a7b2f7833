"""Loads NVIDIA's libraries at first use."""

import os
from importlib.resources import files
from typing import Any, NamedTuple

from cffi import FFI

from cudabind.errors import Unavailable


class Library(NamedTuple):
    ffi: Any
    lib: Any


loaded: dict[str, Library] = {}


def declarations(name: str) -> FFI:
    ffi = FFI()
    ffi.cdef((files(__package__) / f"{name}_api.h").read_text())
    return ffi


def locate(name: str) -> str:
    """Load the library, or reuse the copy that another framework loaded, and return its path."""
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            f"lib{name} could not be loaded. Install cudabind's cu13 extra (cu12 for a CUDA 12 driver), "
            "or point CUDA_HOME at a toolkit that has it."
        ) from error


def load(name: str) -> Library:
    """Threads that load at once get the same one, since cffi takes no handle that another `ffi` has made."""
    if name not in loaded:
        ffi = declarations(name)
        loaded.setdefault(name, Library(ffi, ffi.dlopen(locate(name), os.RTLD_NODELETE)))
    return loaded[name]
