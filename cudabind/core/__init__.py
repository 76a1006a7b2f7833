"""Devices, streams, events, buffers, kernels and graphs: one class each, over either back end."""

from cudabind.core import shortcuts
from cudabind.core.buffer import Buffer
from cudabind.core.device import Device, devices
from cudabind.core.event import Event
from cudabind.core.gather import gather_rows
from cudabind.core.graph import Graph
from cudabind.core.kernel import Kernel
from cudabind.core.memory import Memory
from cudabind.core.stream import Stream

shortcuts.install()

__all__ = ["Buffer", "Device", "Event", "Graph", "Kernel", "Memory", "Stream", "devices", "gather_rows"]
