"""Puts the shortcuts of _native/shortcuts.c in front of the hottest methods.

The Python methods stay the reference: they take every call that a shortcut declines.
"""

import inspect
from collections.abc import Callable

import numpy as np

from cudabind._native import ffi, lib
from cudabind.core.block import Block
from cudabind.core.buffer import Buffer
from cudabind.core.device import Device
from cudabind.core.event import Event
from cudabind.core.kernel import Kernel
from cudabind.core.lane import Lane
from cudabind.core.layout import Layouts
from cudabind.core.ring import Ring
from cudabind.core.stream import Stream
from cudabind.core.watch import Trail, Watch

# What each shortcut stands in front of, by qualified name.
python_methods: dict[str, Callable[..., object]] = {}


def _document(method: Callable[..., object]) -> str:
    """The docstring of a built-in method, whose first line gives `help` and `inspect` its signature."""
    python_methods[method.__qualname__] = method
    parameters = inspect.signature(method).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{method.__name__}(${str(bare)[1:]}\n--\n\n{inspect.getdoc(method)}"


def install() -> None:
    classes = {
        each.__name__: each
        for each in (
            Block,
            Buffer,
            Device,
            Event,
            Kernel,
            Lane,
            Layouts,
            Ring,
            Stream,
            Trail,
            Watch,
            np.ndarray,
        )
    }
    if missing := lib.cb_install_shortcuts(id(classes), id(_document)):
        raise ImportError(
            f"cudabind's extension does not fit its Python code, at {ffi.string(missing).decode()}. "
            "Install cudabind again."
        )
