"""Which workspaces' `with` blocks the calling thread or task is in."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudabind.workspace.workspace import Workspace

# Each with the number of its cycle, since a task inherits its creator's blocks and may outlast them.
_entered: ContextVar[tuple[tuple[Workspace, int], ...]] = ContextVar("cudabind workspaces", default=())


def caller() -> object:
    if asyncio := sys.modules.get("asyncio"):  # slow to import, and no task runs without it
        with suppress(RuntimeError):
            return asyncio.current_task() or threading.get_ident()
    return threading.get_ident()


def open_workspaces() -> list[Workspace]:
    """The innermost is last."""
    return [each for each, cycle in _entered.get() if each._depth and each._cycles == cycle]


def enter(outer: list[Workspace], workspace: Workspace) -> None:
    _entered.set(tuple((each, each._cycles) for each in (*outer, workspace)))


def leave(workspace: Workspace) -> None:
    """Not always the innermost: a generator leaves its block when it is closed."""
    entered = _entered.get()
    if places := [place for place, (each, _) in enumerate(entered) if each is workspace]:
        _entered.set(entered[: places[-1]] + entered[places[-1] + 1 :])
