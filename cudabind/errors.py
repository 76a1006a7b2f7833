"""The exceptions that cudabind raises. Bad arguments raise ValueError or TypeError instead."""


class Error(Exception):
    """The base of every cudabind exception."""


class _CallError(Error):
    def __init__(self, call: str, code: int, name: str, detail: str = "") -> None:
        super().__init__(call, code, name, detail)
        self.call = call
        self.code = code
        self.name = name
        self.detail = detail

    def __str__(self) -> str:
        summary = f"{self.call} failed with {self.name} ({self.code})"
        return f"{summary}: {self.detail}" if self.detail else summary


class CudaError(_CallError):
    """A call to the driver, cuBLAS or cuRAND failed. Has `call`, `code` and the code's `name`."""


class NcclError(_CallError):
    """A call to NCCL failed. Has `call`, `code` and the code's `name`."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed, even after cudabind reclaimed what it could."""


class Timeout(Error, TimeoutError):
    """A wait passed its deadline."""


class Unavailable(Error):
    """A driver, device or library is missing. The message says how to get it."""


class CompileError(Error):
    """A kernel does not compile. The message holds the compiler's log."""


class CaptureError(Error):
    """The call cannot be part of a graph, or it broke a capture."""


class RaceError(Error):
    """With `CUDABIND_CHECK=1`: nothing orders this call after an earlier one that uses the same memory."""


class Closed(Error, ValueError):
    """An object was used after its `close()`."""


class Forked(Error):
    """A forked child used what belongs to its parent."""


class Aborted(Error):
    """The communicator was aborted, or a peer left it."""


class NonFiniteGradient(Error, FloatingPointError):
    """A gradient was infinite or NaN, and its step changed no weight. Has the step's `iteration`."""

    def __init__(self, message: str, iteration: int) -> None:
        super().__init__(message, iteration)
        self.iteration = iteration

    def __str__(self) -> str:
        return str(self.args[0])


class SnapshotError(Error):
    """A snapshot cannot be written, or is refused. The message names the file and the cause."""


class BadFile(Error, ValueError):
    """A file of tensors is corrupt, or lacks what was asked for. The message names the file and the cause."""
