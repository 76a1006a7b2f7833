"""Arenas that are used over and over, a cycle at a time."""

from cudabind.workspace.workspace import Workspace, WorkspaceStats

__all__ = ["Workspace", "WorkspaceStats"]
