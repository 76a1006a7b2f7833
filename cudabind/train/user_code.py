"""Tells a user's code from cudabind's own and from frameworks'."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import thread
from pathlib import PurePath
from traceback import FrameSummary, walk_stack

_PACKAGE = PurePath(__file__).parents[1]
_LIBRARIES = {"torch", "cupy", "cupyx", "cupy_backends"}
_THREADING = PurePath(threading.__file__), PurePath(thread.__file__)  # where a thread of cudabind's begins


def is_users(method: Callable[..., object]) -> bool:
    """cudabind's own callbacks leave the model alone, and so need not pay for what guards it."""
    return not str(getattr(getattr(method, "func", method), "__module__", "")).startswith("cudabind.train.")


def _is_plumbing(path: PurePath) -> bool:
    """The engine's frames have relative paths."""
    return (
        path.is_relative_to(_PACKAGE) or path.is_relative_to("cudabind/_engine") or path.stem == "contextlib"
    )


def _is_a_frameworks(filename: str) -> bool:
    return "-packages" in filename and not _LIBRARIES.isdisjoint(PurePath(filename).parts)


def user_line(stack: Iterable[FrameSummary]) -> str | None:
    """The innermost line that is not cudabind's, nor if possible a framework's."""
    frames = [it for it in stack if not _is_plumbing(PurePath(it.filename))]
    own = [it for it in frames if not _is_a_frameworks(it.filename)]
    return next((f"{it.filename}:{it.lineno}: {it.line}" for it in reversed(own or frames)), None)


def warn(message: str) -> None:
    """At the user's line that led here, if this thread has one."""
    paths = (PurePath(frame.f_code.co_filename) for frame, _ in walk_stack(sys._getframe()))
    users = (level for level, it in enumerate(paths, 1) if not (_is_plumbing(it) or it in _THREADING))
    warnings.warn(message, RuntimeWarning, stacklevel=next(users, 2))
