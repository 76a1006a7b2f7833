"""Arenas that are used over and over, a cycle at a time."""

from cudabind.workspace.statistics import WorkspaceStats
from cudabind.workspace.workspace import Workspace

__all__ = ["Workspace", "WorkspaceStats"]
