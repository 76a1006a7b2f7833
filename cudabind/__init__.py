"""Safe, thin CUDA and NCCL objects. Importing loads no CUDA library."""

from cudabind.comm import Comm
from cudabind.core import Buffer, Device, Event, Graph, Kernel, Memory, Stream, devices, gather_rows
from cudabind.errors import (
    Aborted,
    CaptureError,
    Closed,
    CompileError,
    CudaError,
    Error,
    NcclError,
    OutOfMemory,
    Timeout,
    Unavailable,
)
from cudabind.libs import Blas, Random

__all__ = [
    "Aborted",
    "Blas",
    "Buffer",
    "CaptureError",
    "Closed",
    "Comm",
    "CompileError",
    "CudaError",
    "Device",
    "Error",
    "Event",
    "Graph",
    "Kernel",
    "Memory",
    "NcclError",
    "OutOfMemory",
    "Random",
    "Stream",
    "Timeout",
    "Unavailable",
    "devices",
    "gather_rows",
]
