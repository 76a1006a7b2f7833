"""What the two transports share: failure, and the deadline of every wait behind a collective."""

import copy
import threading
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from cudabind.core.buffer import Buffer
from cudabind.core.stream import Stream
from cudabind.errors import Aborted, Error, Timeout

# In the order of NCCL's enums.
OPS = ("sum", "prod", "max", "min", "avg")
DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")

UNIQUE_ID_BYTES = 128


class Collective(NamedTuple):
    """One rank's call."""

    name: str
    rank: int
    stream: Stream
    src: Buffer
    dst: Buffer
    op: str | None = None
    root: int | None = None

    def __str__(self) -> str:
        return f"{self.name} on rank {self.rank}"


class Transport(ABC):
    """The ranks of one communicator that were created together in this process. They fail together.

    A transport is also the watcher that its collectives attach to their streams.
    """

    name: ClassVar[str]
    capturable: ClassVar[bool]

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.timeout = timeout
        self._failure: Error | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def enqueue(self, collective: Collective) -> None: ...

    @abstractmethod
    def leave(self, rank: int) -> None:
        """The rank's last handle is closing."""

    @abstractmethod
    def wait_for_teardown(self, timeout: float) -> None: ...

    @abstractmethod
    def _start_abort(self) -> None:
        """Called once. Must not block."""

    @abstractmethod
    def _look_for_failure(self, operation: str) -> bool:
        """Abort if there is one. Return False if it was not possible to look."""

    @abstractmethod
    def _explain_delay(self) -> str: ...

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def abort(self, failure: Error) -> None:
        """Fail all waits and later calls. The first failure stands. Never blocks."""
        with self._lock:
            if self._failure is None:
                self._failure = copy.copy(failure)  # without the traceback, which holds buffers
                self._start_abort()

    def abort_after(self, operation: str, error: BaseException) -> None:
        """A call that was cut short leaves the ranks out of step."""
        self.abort(Aborted(f"the communicator was aborted: {operation} ended with {error!r}"))

    def check(self, operation: str, waited: float) -> bool:
        looked = self._failure is None and self._look_for_failure(operation)
        self._check_deadline(operation, waited)
        return looked

    def _check_deadline(self, operation: str, waited: float) -> None:
        if self._failure is None and waited > self.timeout:
            self.abort(Timeout(f"{operation} did not finish in {self.timeout:g} s: {self._explain_delay()}"))
        if self._failure is not None:
            raise copy.copy(self._failure)
