"""Safe, thin CUDA and NCCL objects. Importing loads no CUDA library."""

from cudabind._debug.races import check_if_asked
from cudabind._debug.timeline.tracing import trace
from cudabind.comm import Comm
from cudabind.core import (
    Buffer,
    Device,
    Event,
    Graph,
    Kernel,
    Memory,
    PreparedSequence,
    Recorder,
    RowGather,
    SharedEvent,
    SharedHandle,
    Stream,
    Transferer,
    as_numpy,
    devices,
    running_time,
    span,
    unchecked,
    wait_until,
)
from cudabind.errors import (
    Aborted,
    BadFile,
    CaptureError,
    Closed,
    CompileError,
    CudaError,
    Error,
    Forked,
    NcclError,
    NonFiniteGradient,
    OutOfMemory,
    RaceError,
    SnapshotError,
    Timeout,
    Unavailable,
    WorkFailed,
)
from cudabind.files import Saving, TensorList, list_tensors, load_tensors, save_tensors
from cudabind.libs import Blas, Random
from cudabind.workspace import Workspace, WorkspaceStats

check_if_asked()
del check_if_asked

__version__ = "0.1.0"  # a literal, which the build reads without importing the package

__all__ = [
    "Aborted",
    "BadFile",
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
    "Forked",
    "Graph",
    "Kernel",
    "Memory",
    "NcclError",
    "NonFiniteGradient",
    "OutOfMemory",
    "PreparedSequence",
    "RaceError",
    "Random",
    "Recorder",
    "RowGather",
    "Saving",
    "SharedEvent",
    "SharedHandle",
    "SnapshotError",
    "Stream",
    "TensorList",
    "Timeout",
    "Transferer",
    "Unavailable",
    "WorkFailed",
    "Workspace",
    "WorkspaceStats",
    "as_numpy",
    "devices",
    "list_tensors",
    "load_tensors",
    "running_time",
    "save_tensors",
    "span",
    "trace",
    "unchecked",
    "wait_until",
]
