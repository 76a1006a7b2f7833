"""The exceptions that cudabind raises. Bad arguments raise ValueError or TypeError instead."""


class Error(Exception):
    """The base of every cudabind exception."""


class _CallError(Error):
    def __init__(self, call: str, code: int, name: str, detail: str = "") -> None:
        super().__init__(call, code, name, detail)
        self.call: str = call
        """The name of the function that failed."""
        self.code: int = code
        """Its status code."""
        self.name: str = name
        """The name of that code."""
        self.detail: str = detail
        """What else is known of the cause. It may be empty."""

    def __str__(self) -> str:
        summary = f"{self.call} failed with {self.name} ({self.code})"
        return f"{summary}: {self.detail}" if self.detail else summary


class CudaError(_CallError):
    """A call to the driver, NVRTC, cuBLAS or cuRAND failed."""


class NcclError(_CallError):
    """A call to NCCL failed."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed, even after cudabind reclaimed what it could."""


class Timeout(Error, TimeoutError):
    """A wait passed its deadline."""


class Unavailable(Error):
    """A driver, device or library is missing. The message says how to get it."""


class CompileError(Error):
    """A kernel does not compile, or its binary does not load. The message holds the log."""


class CaptureError(Error):
    """The call cannot be part of a graph or a prepared sequence, or it broke a capture."""


class RaceError(Error):
    """With `CUDABIND_CHECK=1`: nothing orders this call after an earlier one that uses the same memory."""


class Closed(Error, ValueError):
    """An object was used after `close()`, or a buffer or shared handle after its memory has gone."""


class Forked(Error):
    """A forked child used what belongs to its parent."""


class Aborted(Error):
    """The communicator was aborted, a peer left it, or the owner of a shared event died."""


class WorkFailed(Error):
    """A twin or a submitted function raised on a host stream. That exception is this one's `__cause__`."""


class NonFiniteGradient(Error, FloatingPointError):
    """A gradient was infinite or NaN, and its step changed no weight."""

    def __init__(self, message: str, iteration: int) -> None:
        super().__init__(message, iteration)
        self.iteration: int = iteration
        """The iteration of that step."""

    def __str__(self) -> str:
        return str(self.args[0])


class SnapshotError(Error):
    """A snapshot cannot be written, or is refused. The message names the file and the cause."""


class BadFile(Error, ValueError):
    """A file of tensors is corrupt, or lacks what was asked for. The message names the file and the cause."""
