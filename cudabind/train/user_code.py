"""Tells a user's code from cudabind's own and from frameworks'."""

from collections.abc import Callable, Iterable
from pathlib import PurePath
from traceback import FrameSummary

_PACKAGE = PurePath(__file__).parents[1]
_LIBRARIES = {"torch", "cupy", "cupyx", "cupy_backends"}


def is_users(method: Callable[..., object]) -> bool:
    """cudabind's own callbacks leave the model alone, and so need not pay for what guards it."""
    return not str(getattr(getattr(method, "func", method), "__module__", "")).startswith("cudabind.train.")


def _is_plumbing(path: PurePath) -> bool:
    """The engine's frames have relative paths."""
    return (
        path.is_relative_to(_PACKAGE) or path.is_relative_to("cudabind/_engine") or path.stem == "contextlib"
    )


def user_line(stack: Iterable[FrameSummary]) -> str | None:
    """The innermost line that is not cudabind's, nor if possible a framework's."""
    paths = [(frame, PurePath(frame.filename)) for frame in stack]
    paths = [(it, path) for it, path in paths if not _is_plumbing(path)]
    own = [
        (it, path)
        for it, path in paths
        if "-packages" not in it.filename or _LIBRARIES.isdisjoint(path.parts)
    ]
    return next((f"{it.filename}:{it.lineno}: {it.line}" for it, _ in reversed(own or paths)), None)
