"""Devices, kernels and captures, and the policy that the engine's streams, events and buffers follow."""

from cudabind._engine import Buffer, Event, Graph, PreparedSequence, Stream, as_numpy, set_policy, span
from cudabind._engine.clock import running_time
from cudabind._engine.observers import unchecked
from cudabind._engine.waits import wait_until
from cudabind.core import policy
from cudabind.core.capture import Recorder
from cudabind.core.copy.row_gather import RowGather
from cudabind.core.copy.transferer import Transferer
from cudabind.core.device import Device, devices
from cudabind.core.kernel import Kernel
from cudabind.core.memory.allocator import Memory
from cudabind.core.sharing.handles import SharedHandle
from cudabind.core.sharing.shared_events import SharedEvent

set_policy(policy)

__all__ = [
    "Buffer",
    "Device",
    "Event",
    "Graph",
    "Kernel",
    "Memory",
    "PreparedSequence",
    "Recorder",
    "RowGather",
    "SharedEvent",
    "SharedHandle",
    "Stream",
    "Transferer",
    "as_numpy",
    "devices",
    "running_time",
    "span",
    "unchecked",
    "wait_until",
]
